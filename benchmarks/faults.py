"""The fault matrix, beside the smoke test's outcome, as a Markdown table: `python -m benchmarks.faults [WORD...]`."""

import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil

from tests.faults.matrix import ALL_REDUCE, FAULTS, NO_SOCKET_TESTS, mistakes, run_preflight, start
from tests.lab.hosts import Lab
from tests.lab.job import ROOT

TIMEOUTS = {"join": 4, "op": 3, None: 0}
SMOKE_CAP_S = 75
STARTING = threading.Lock()


def when_ready(tasks):
    """When the last task has imported torch, which no timeout counts. Its runner forks the spawner straight after."""
    for task in tasks:
        while task.popen.poll() is None and len(psutil.Process(task.pid).children(recursive=True)) < 2:
            time.sleep(0.02)
    return time.monotonic()


def wait_until_idle(tasks):
    for task in tasks:
        while task.popen.poll() is None and psutil.Process(task.pid).cpu_percent(interval=0.5):
            pass


def smoke_outcome(fault):
    # It has no options, and never calls the functions at which some faults strike.
    points = {function for _, function in fault.sabotage.values()} - {ALL_REDUCE, "torch.__version__"}
    if points or (fault.flags and fault.flags != NO_SOCKET_TESTS):
        return "does not apply"
    with Lab(fault.hosts, fault.mtu) as lab:
        with STARTING:  # One job at a time, so that the cap does not count its imports.
            tasks = start(lab, fault, str(ROOT / "benchmarks/smoke.py"), lambda host: [])
            wait_until_idle(tasks.values())
        deadline = time.monotonic() + SMOKE_CAP_S
        survivors = [task for host, task in tasks.items() if host not in fault.sabotage]
        codes = [task.finish(max(deadline - time.monotonic(), 0)).code for task in survivors]
        for host in fault.sabotage:
            tasks[host].finish(0)
    return "hangs" if None in codes else "fails" if any(codes) else "passes"


def judge(fault):
    """Whether the verdict is right, and its cells of the table."""
    timeouts = (TIMEOUTS["join"] if fault.waits == "join" else 60, TIMEOUTS["op"] if fault.waits == "op" else 30)
    ready = []
    outcomes = run_preflight(fault, *timeouts, on_start=lambda tasks: ready.append(when_ready(tasks)))
    past_s, wrong = time.monotonic() - ready[0] - TIMEOUTS[fault.waits], mistakes(fault, outcomes)
    blamed = ", ".join(f"h{host}" for host in sorted(fault.culprits)) or "candidates only"
    blamed = f"WRONG: {wrong[0]}" if wrong else blamed
    cells = f"| {fault.name} | `{fault.cause}` | {blamed} | {fault.waits or 'none'} | {past_s:.1f} |"
    print(cells, file=sys.stderr, flush=True)
    return not wrong, cells


def main(words):
    faults = [fault for fault in FAULTS if not words or any(word in fault.name for word in words)]
    verdicts = [judge(fault) for fault in faults]
    with ThreadPoolExecutor(8) as pool:  # Mostly waiting, and not timed.
        smoke = list(pool.map(smoke_outcome, faults))
    print("| Fault | Cause | Blamed | Timeout | Verdict, s past it | Smoke test |\n|---|---|---|---|---|---|")
    for (_, cells), baseline in zip(verdicts, smoke, strict=True):
        print(cells, baseline, "|")
    right = sum(right for right, _ in verdicts)
    print(f"\n{right} of {len(faults)} verdicts are right.")
    return right < len(faults)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
