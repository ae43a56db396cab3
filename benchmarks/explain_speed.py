"""Measures how fast, and in how much memory, `preflight explain` reads large and hostile logs.

    python benchmarks/explain_speed.py [--megabytes 100 1000] [--folder DIR]

Each case is written to a temporary file, and read by the whole command in a fresh process, start-up included.
"""

import argparse
import gzip
import json
import os
import random
import string
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

MB = 10**6
ENDING = (
    "[rank5]: torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB\n"
    "[rank2]:[E301 10:00:00.1 ProcessGroupNCCL.cpp:616] [Rank 2] Watchdog caught collective operation timeout\n"
)
# A child starts with its parent's peak memory, so a small process stands between this one and the command.
USAGE = """import os, sys
usage = os.wait4(os.spawnv(os.P_NOWAIT, sys.argv[1], sys.argv[1:]), 0)[2]
print(usage[0] + usage[1], usage[2], file=sys.stderr)"""
Lines = Callable[[random.Random, int], str]


def training(dice: random.Random, step: int) -> str:
    """Metrics, a progress bar, and NCCL's trace of each collective."""
    rank, pid = step % 64, 4000 + step % 8
    return (
        f"2025-03-01 09:{step % 60:02}:{step % 59:02},{step % 1000:03} [rank{rank}] INFO step {step} "
        f"loss={dice.random():.5f} lr={dice.random():.2e} tokens/s={dice.randrange(10**6)}\n"
        f"\r\x1b[32m{step % 100}%|{'#' * (step % 20):<20}| {step}/9999999 [01:02, {dice.random():.2f}it/s]\x1b[0m\n"
        f"gpu{rank // 8:02}:{pid}:{pid} [{rank % 8}] NCCL INFO AllReduce: opCount {step:x} sendbuff "
        f"0x{dice.getrandbits(48):x} recvbuff 0x{dice.getrandbits(48):x} count 1048576 datatype 7 op 0 root 0\n"
    )


def flood(dice: random.Random, step: int) -> str:
    """Every line matches a signature."""
    return f"[W socket.cpp:601] [c10d] The IPv6 network addresses of (gpu01, {step % 60000}) cannot be retrieved\n"


def prose() -> Lines:
    """No two lines alike, as when a job prints what its model wrote."""
    dice = random.Random(1)
    words = ["".join(dice.choices(string.ascii_lowercase, k=dice.randint(2, 9))) for _ in range(5000)]
    words += ["the", "is", "of", "to", "with", "not", "in"] * 150 + ["error", "loss", "failed", "memory"] * 3
    return lambda dice, step: f"sample {step}: {' '.join(dice.choices(words, k=20))}\n"


def log(lines: Lines, size: int) -> Iterator[bytes]:
    """The same 20 MB over and over, since nothing that a block shows is remembered for the next."""
    dice, text, step = random.Random(0), bytearray(), 0
    while len(text) < min(size, 20 * MB):
        text += lines(dice, step).encode()
        step += 1
    for _ in range(max(1, round(size / len(text)))):
        yield bytes(text)
    yield ENDING.encode()


def measure(name: str, path: Path, pieces: Iterable[bytes]) -> None:
    with path.open("wb") as file:
        file.writelines(pieces)
    started = time.perf_counter()
    command = [sys.executable, "-m", "preflight", "explain", "--json", str(path)]
    done = subprocess.run([sys.executable, "-Sc", USAGE, *command], capture_output=True, text=True, check=True)
    seconds, size = time.perf_counter() - started, path.stat().st_size / MB
    cpu, peak_kib = map(float, done.stderr.split())
    first = json.loads(done.stdout)["findings"][0]
    figures = f"{size:9.1f}{seconds:9.2f}{size / seconds:8.0f}{cpu:8.2f}{peak_kib * 1024 / MB:9.0f}"
    print(f"{name:<12}{figures}  {first['cause'] or first['status']}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--megabytes", type=int, nargs="+", default=[100, 1000], help="sizes of the training log")
    parser.add_argument("--folder", help="where to write the logs")
    options = parser.parse_args()
    smallest = min(options.megabytes) * MB
    print(f"load {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores")
    print(f"{'log':<12}{'MB':>9}{'seconds':>9}{'MB/s':>8}{'CPU s':>8}{'peak MB':>9}  answer")
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        path = Path(folder) / "job.log"
        measure("small", path, log(training, 50_000))
        for megabytes in options.megabytes:
            measure("training", path, log(training, megabytes * MB))
        measure("flood", path, log(flood, smallest))
        measure("prose", path, log(prose(), smallest))
        measure("one line", path, [b"x" * MB] * 100)
        measure("gzip bomb", path, [gzip.compress(b"step 1\n" * (10 * MB))] * 150)


if __name__ == "__main__":
    main()
