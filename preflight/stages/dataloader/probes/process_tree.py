"""The processes of a running loader: what they use, and how to end them without a trace."""

import contextlib
import os
import re
import time
from collections.abc import Iterable
from pathlib import Path

import psutil

from preflight.model.frozen import frozen
from preflight.node.resources import process_status
from preflight.system import clock, leftovers
from preflight.system.sysfs import read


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


@frozen
class CpuTime:
    running_s: float = 0
    queued_s: float = 0
    """Waiting for a core. 0 if the kernel does not say."""


def cpu_time(pids: Iterable[int]) -> CpuTime:
    """Of those that are still there, with their threads and the children that they have waited for."""
    running = queued = 0.0
    for pid in pids:
        with contextlib.suppress(OSError, psutil.Error):
            times = psutil.Process(pid).cpu_times()
            # The id that clock_getcpuclockid() gives. /proc counts only in ticks of 10 ms.
            running += time.clock_gettime(~pid << 3 | 2) + times.children_user + times.children_system
            queued += sum(map(int, read(Path(f"/proc/{pid}/schedstat")).split()[1:2])) / 1e9
    return CpuTime(running, queued)


def members() -> list[psutil.Process]:
    """All that this process started, oldest first. Orphans are found by the process group, which it leads."""
    found = set(psutil.Process().children(recursive=True))
    for pid in set(leftovers.in_groups([os.getpid()])) - {os.getpid()}:
        with contextlib.suppress(psutil.Error):
            found.add(psutil.Process(pid))
    return sorted(found, key=lambda process: process.pid)


def freeze() -> list[psutil.Process]:
    """Stop all that this process started, so that it takes no more memory."""
    for process in (processes := psutil.Process().children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            process.suspend()
    return processes


def end(spared: int | None) -> None:
    """Kill all but one."""
    doomed = [process for process in members() if process.pid != spared]
    for process in doomed:
        leftovers.record_loader(process.pid)
        with contextlib.suppress(psutil.Error):
            process.kill()
    _await(doomed, 2)


def _await(processes: list[psutil.Process], seconds: float) -> None:
    """A zombie has let go of its memory, and most of these are not ours to reap."""
    deadline = clock.now() + seconds
    while any("VmRSS" in process_status(process.pid) for process in processes) and clock.now() < deadline:
        time.sleep(0.005)
