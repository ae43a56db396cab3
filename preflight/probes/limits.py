"""This process's resource limits, and its room in /dev/shm."""

import os
import re
import resource
from pathlib import Path

from preflight.model.software import Limits
from preflight.model.transport import SharedMemory
from preflight.probes.sysfs import read

_CAP_IPC_LOCK = 1 << 14


def limits() -> Limits:
    return Limits(
        memlock=None if _may_lock_anything() else _soft(resource.RLIMIT_MEMLOCK),
        open_files=_soft(resource.RLIMIT_NOFILE),
        stack=_soft(resource.RLIMIT_STACK),
    )


def shared_memory(path: str = "/dev/shm") -> SharedMemory:
    try:
        space, device = os.statvfs(path), os.stat(path).st_dev
    except OSError:
        return SharedMemory()
    # A tmpfs that is mounted with no size reports no blocks.
    free = space.f_bavail * space.f_frsize if space.f_blocks else os.sysconf("SC_AVPHYS_PAGES") * resource.getpagesize()
    return SharedMemory(free if os.access(path, os.W_OK) else 0, device)


def _soft(which: int) -> int | None:
    soft = resource.getrlimit(which)[0]
    return None if soft == resource.RLIM_INFINITY else soft


def _may_lock_anything() -> bool:
    capabilities = re.search(r"^CapEff:\s*([0-9a-f]+)", read(Path("/proc/self/status")), re.MULTILINE)
    return bool(capabilities and int(capabilities[1], 16) & _CAP_IPC_LOCK)
