"""The processes of a running loader: what they use, and how to end them without a trace."""

import contextlib
import os
import re
import time
from collections.abc import Iterable
from pathlib import Path

import psutil

from preflight.probes.resources import SHM, process_status
from preflight.probes.sysfs import read


def descendants() -> list[psutil.Process]:
    """Less the helpers that multiprocessing and torch start for themselves."""
    return [
        process
        for process in psutil.Process().children(recursive=True)
        if not re.search("resource_tracker|torch_shm_manager", read(Path(f"/proc/{process.pid}/cmdline")))
    ]


def written_bytes(pid: int) -> int:
    """The private and shared memory that a process has mapped, inherited pages included."""
    status = process_status(pid)
    return status.get("RssAnon", 0) + status.get("RssShmem", 0)


def peak_private_bytes(pid: int, batch_bytes: int) -> int:
    """What a worker adds to its rank at its fullest. `batch_bytes` of that peak were in /dev/shm, not its own."""
    try:
        regions = psutil.Process(pid).memory_maps(grouped=False)
    except psutil.Error:
        return 0
    private: int = sum(region.private_dirty for region in regions if region.perms.endswith("p"))
    status = process_status(pid)
    freed = status.get("VmHWM", 0) - status.get("RssAnon", 0) - status.get("RssFile", 0) - batch_bytes
    return private + max(freed, 0) + status.get("VmPTE", 0)


def wanted_core_s(pid: int) -> float | None:
    """Time spent on a core or queueing for one. None if the kernel does not say."""
    times = read(Path(f"/proc/{pid}/schedstat")).split()[:2]
    return sum(map(int, times)) / 1e9 or None


def members() -> list[psutil.Process]:
    """All that this process started, oldest first. Orphans are found by the process group, which it leads."""
    found = set(psutil.Process().children(recursive=True))
    for pid in psutil.pids():
        with contextlib.suppress(OSError, psutil.Error):
            if os.getpgid(pid) == os.getpid() != pid:
                found.add(psutil.Process(pid))
    return sorted(found, key=lambda process: process.pid)


def freeze() -> list[psutil.Process]:
    """Stop all that this process started, so that it takes no more memory."""
    for process in (processes := psutil.Process().children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            process.suspend()
    return processes


def end(known: Iterable[int], spared: int | None) -> None:
    """Kill all but one, and remove what they had in /dev/shm by name. `known` may be dead already."""
    processes = members()
    named = {file for process in processes for file in _semaphores(process.pid)}
    doomed = [process for process in processes if process.pid != spared]
    for process in doomed:
        with contextlib.suppress(psutil.Error):
            process.kill()
    _await(doomed, 2)
    named.update(file for pid in {*known, *(each.pid for each in processes)} for file in SHM.glob(f"torch_{pid}_*"))
    for file in named:
        with contextlib.suppress(OSError):
            file.unlink()


def _semaphores(pid: int) -> list[Path]:
    """Those of spawned workers' queues. A process maps one under a temporary name, so the inode has to tell."""
    lines = read(Path(f"/proc/{pid}/maps")).splitlines()
    inodes = {int(line.split()[4]) for line in lines if f" {SHM}/sem." in line}
    files = os.scandir(SHM) if inodes else ()
    return [Path(file) for file in files if file.name.startswith("sem.mp-") and file.inode() in inodes]


def _await(processes: list[psutil.Process], seconds: float) -> None:
    """A zombie has let go of its memory, and most of these are not ours to reap."""
    deadline = time.monotonic() + seconds
    while any("VmRSS" in process_status(process.pid) for process in processes) and time.monotonic() < deadline:
        time.sleep(0.005)
