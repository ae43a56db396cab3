"""A healthy run beside the smoke test, and the cost of the light commands: `python -m benchmarks.speed [RUNS]`."""

import compileall
import statistics
import sys
import tempfile
import time

import psutil

from tests.lab.hosts import Lab
from tests.lab.job import PREFLIGHT, ROOT, Process, free_port

SMOKE, FLOOR = ROOT / "benchmarks/smoke.py", ROOT / "benchmarks/floor.py"


def seconds(start):
    began = time.monotonic()
    results = [process.finish() for process in start()]
    assert all(result.code == 0 for result in results), results[0].text
    return time.monotonic() - began


def compare(title, runs, preflight, others):
    """They take turns, in an order that is reversed each time. The first turn only warms the caches.

    Means, because on a machine that swings between two speeds a median jumps from one to the other.
    """
    starts = {"preflight": preflight} | others
    times = {name: [] for name in starts}
    for turn in range(runs + 1):
        for name in list(starts)[:: 1 if turn % 2 else -1]:
            times[name].append(seconds(starts[name]))
    ours = times["preflight"][1:]
    for name in others:
        theirs = times[name][1:]
        low, _, high = statistics.quantiles([a / b for a, b in zip(ours, theirs, strict=True)])
        one, other = statistics.mean(ours), statistics.mean(theirs)
        print(f"{title}: preflight {one:.2f} s, {name} {other:.2f} s, ratio {one / other:.2f}", end=" ")
        print(f"(half of the turns give {low:.2f} to {high:.2f})", flush=True)


def supervisor_megabytes(command):
    process, peak = Process(command), 0
    while process.popen.poll() is None:
        peak = max(peak, psutil.Process(process.pid).memory_info().rss)
        time.sleep(0.005)
    process.finish()
    return peak / 1e6


def main(runs):
    compileall.compile_dir(ROOT / "preflight", quiet=1)  # As pip does.
    with tempfile.TemporaryDirectory() as folder:
        flags = ["--backend", "gloo", "--report-dir", folder]
        one_node = [*PREFLIGHT, *flags, "--nproc-per-node", 4]
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", 4, "--master-port"]
        others = {
            "smoke test": lambda: [Process([*torchrun, free_port(), SMOKE])],
            "bare import": lambda: [Process([sys.executable, "-c", "import torch.distributed"])],
        }
        compare("4 ranks on one node", runs, lambda: [Process(one_node)], others)
        with Lab(4) as lab:

            def on_each_host(*command):
                return lambda: [lab.start_task(host, command=command) for host in range(4)]

            others = {"smoke test": on_each_host(sys.executable, SMOKE), "floor": on_each_host(sys.executable, FLOOR)}
            compare("1 rank on each of 4 hosts", runs, on_each_host(*PREFLIGHT, *flags), others)
        print(f"supervisor: {supervisor_megabytes(one_node):.0f} MB at its peak")
    for arguments in (["--help"], ["node"]):
        times = [seconds(lambda: [Process([*PREFLIGHT, *arguments])]) for _ in range(runs)]  # noqa: B023
        print(f"preflight {arguments[0]}: {statistics.median(times):.2f} s")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 11)
