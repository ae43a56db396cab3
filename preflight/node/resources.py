"""Reads every limit on this task's cores, memory, /dev/shm, open files and processes."""

import contextlib
import os
import resource
from collections.abc import Iterator
from pathlib import Path

from preflight.model.frozen import frozen
from preflight.model.text import size_text
from preflight.node.cgroups import Cgroups
from preflight.node.limits import Limit
from preflight.system.sysfs import SHM, read_table


@frozen
class Resources:
    """All that confines one task."""

    cpus: str
    """The affinity mask, in hexadecimal."""
    limits: tuple[Limit, ...]
    own_bytes: int = 0
    """The memory of this process, which has imported torch. The training gets it back, and needs as much per rank."""
    threads: int = 1
    """OMP_NUM_THREADS."""


@frozen
class SharedMemory:
    """/dev/shm."""

    free: int | None = None
    """None if the mount has no limit."""
    device: str = ""


def read_resources(files_of: int = 0) -> Resources:
    """`files_of` is the process whose limit on open files counts; this one by default."""
    cgroups = Cgroups()
    limits = (*cgroups.cores(), *memory_limits(cgroups), *shm_limits(), *cgroups.processes(), *_ulimits(files_of))
    threads = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return Resources(
        cpus=f"{sum(1 << cpu for cpu in os.sched_getaffinity(0)):x}",
        limits=limits,
        own_bytes=process_status(os.getpid()).get("RssAnon", 0),
        threads=max(int(threads), 1) if threads.isdecimal() and len(threads) < 7 else 1,
    )


def process_status(pid: int) -> dict[str, int]:
    return read_table(Path(f"/proc/{pid}/status"))


def memory_limits(cgroups: Cgroups) -> Iterator[Limit]:
    yield from cgroups.memory()
    available = read_table(Path("/proc/meminfo")).get("MemAvailable")
    if available is not None:
        # Under lxcfs the file describes one container, and the machine's other containers have their own.
        own = any(mount.point == "/proc/meminfo" for mount in cgroups.mounts)
        yield Limit("memory", available, "host", "MemAvailable in /proc/meminfo", os.uname().nodename if own else "")


def shm_limits() -> Iterator[Limit]:
    try:
        space, device = os.statvfs(SHM), SHM.stat().st_dev
    except OSError as error:
        yield Limit("shm", 0, "mount", f"{SHM}: {error.strerror}", "")
        return
    if not os.access(SHM, os.W_OK):
        yield Limit("shm", 0, "mount", f"{SHM} is not writable", str(device))
    elif space.f_blocks:  # A tmpfs of size 0 has no limit of its own.
        source = f"{SHM} of {size_text(space.f_blocks * space.f_frsize)}"
        yield Limit("shm", space.f_bavail * space.f_frsize, "mount", source, str(device))


def _ulimits(files_of: int) -> Iterator[Limit]:
    yield Limit("files", resource.prlimit(files_of, resource.RLIMIT_NOFILE)[0], "ulimit", "ulimit -n")
    most, user = resource.getrlimit(resource.RLIMIT_NPROC)[0], os.getuid()
    if most != resource.RLIM_INFINITY and user != 0:  # Root is exempt.
        yield Limit("processes", max(most - _threads_of(user), 0), "ulimit", f"ulimit -u of {most}", f"{user}:{most}")


def _threads_of(user: int) -> int:
    """A process's task folder has a link for each thread, and stat is far cheaper than reading its status."""
    threads = 0
    for name in filter(str.isdecimal, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            folder = os.stat(f"/proc/{name}/task")
            threads += max(folder.st_nlink - 2, 1) if folder.st_uid == user else 0
    return threads


def shared_memory() -> SharedMemory:
    mount = next(shm_limits(), None)
    return SharedMemory(int(mount.free), mount.key or "") if mount else SharedMemory()
