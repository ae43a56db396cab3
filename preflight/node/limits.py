"""This process's resource limits, and its room in /dev/shm."""

import contextlib
import re
import resource
import threading
from pathlib import Path
from typing import Literal

from preflight.model.frozen import frozen
from preflight.system.sysfs import read


@frozen
class Rlimits:
    """Soft limits. None is unlimited."""

    memlock: int | None
    open_files: int | None
    stack: int | None


Resource = Literal["cores", "memory", "shm", "files", "processes"]


LimitKind = Literal["affinity", "slurm", "cgroup", "host", "mount", "ulimit"]


@frozen
class Limit:
    resource: Resource
    free: float
    kind: LimitKind
    source: str
    """Where it was read, in words."""
    key: str | None = None
    """Tasks of one machine whose limits have the same key share it. None if each process has its own."""


_CAP_IPC_LOCK = 1 << 14


def rlimits() -> Rlimits:
    return Rlimits(
        memlock=None if _may_lock_anything() else _soft(resource.RLIMIT_MEMLOCK),
        open_files=_soft(resource.RLIMIT_NOFILE),
        stack=_soft(resource.RLIMIT_STACK),
    )


def _soft(which: int) -> int | None:
    soft = resource.getrlimit(which)[0]
    return None if soft == resource.RLIM_INFINITY else soft


def _may_lock_anything() -> bool:
    """The capability counts only in the first user namespace, and not under enroot's or podman's remapped root."""
    if read(Path("/proc/self/uid_map")).split() not in ([], ["0", "0", str(2**32 - 1)]):
        return False
    capabilities = re.search(r"^CapEff:\s*([0-9a-f]+)", read(Path("/proc/self/status")), re.MULTILINE)
    return bool(capabilities and int(capabilities[1], 16) & _CAP_IPC_LOCK)


@frozen
class LowLimit:
    """A limit under which a task cannot run, with its value as `ulimit` shows it."""

    flag: str
    value: int | None


_ENOUGH_BYTES = 4 * 2**30
"""Of address space. A CUDA build of torch maps about this much."""
_ENOUGH_THREADS = 64


def too_low() -> LowLimit | None:
    for flag, which in (("-v", resource.RLIMIT_AS), ("-d", resource.RLIMIT_DATA)):
        if 0 <= (size := resource.getrlimit(which)[0]) < _ENOUGH_BYTES:
            return LowLimit(flag, size // 1024)
    if _can_start(_ENOUGH_THREADS):
        return None
    count = resource.getrlimit(resource.RLIMIT_NPROC)[0]
    return LowLimit("-u", None if count == resource.RLIM_INFINITY else count)


def _can_start(count: int) -> bool:
    """By trying, because the limit counts all of a user's threads, spares root, and has a twin in the cgroup."""
    done, started = threading.Event(), []
    usual_size = threading.stack_size(2**18)
    with contextlib.suppress(RuntimeError):
        for _ in range(count):
            (thread := threading.Thread(target=done.wait)).start()
            started.append(thread)
    threading.stack_size(usual_size)
    done.set()
    for thread in started:
        thread.join()
    return len(started) == count
