"""This process's resource limits, and its room in /dev/shm."""

import re
import resource
from pathlib import Path

from preflight.model.software import Limits
from preflight.model.transport import SharedMemory
from preflight.probes.resources import shm_limits
from preflight.probes.sysfs import read

_CAP_IPC_LOCK = 1 << 14


def limits() -> Limits:
    return Limits(
        memlock=None if _may_lock_anything() else _soft(resource.RLIMIT_MEMLOCK),
        open_files=_soft(resource.RLIMIT_NOFILE),
        stack=_soft(resource.RLIMIT_STACK),
    )


def shared_memory() -> SharedMemory:
    mount = next(shm_limits(), None)
    return SharedMemory(int(mount.free), mount.key or "") if mount else SharedMemory()


def _soft(which: int) -> int | None:
    soft = resource.getrlimit(which)[0]
    return None if soft == resource.RLIM_INFINITY else soft


def _may_lock_anything() -> bool:
    capabilities = re.search(r"^CapEff:\s*([0-9a-f]+)", read(Path("/proc/self/status")), re.MULTILINE)
    return bool(capabilities and int(capabilities[1], 16) & _CAP_IPC_LOCK)
