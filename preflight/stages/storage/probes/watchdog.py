"""Runs probes so that a mount which never answers costs one timeout, and holds up nothing else.

A process that waits for FUSE or a hard NFS mount may outlive SIGKILL. So the worker only watches, and the probes run in
a child that nobody waits for and that holds none of the task's descriptors.
"""

import os
import signal
import traceback
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from preflight.model import Call
from preflight.runtime.process.channel import Channel
from preflight.runtime.process.children import end_child, fork, in_background, wait_readable
from preflight.runtime.workers import Workers
from preflight.stages.storage.facts import Trouble, Volume
from preflight.system import clock, mounts, progress

_MOST_LINKS = 40
_NFS_CACHE_S = 60
"""The default of acdirmax, which the mount table then leaves out."""


class Unprobed(Exception):
    """Not for any fault of a filesystem's."""


class Trail:
    """Says what a probe is about to do, so that a hang or an error has a path and a mount."""

    def __init__(self, table: Sequence[mounts.Mount], tell: Callable[[tuple[str, str]], None] = lambda at: None):
        self._table, self._tell, self._at = table, tell, ("look up", "/")

    def step(self, step: str, path: Path) -> Path:
        """`path` must have no link in it. Restarts the timeout."""
        self._at = step, str(path)
        self._tell(self._at)
        return path

    def resolve(self, path: Path, within: Path | None = None) -> Path:
        """Like `Path.resolve`, a name at a time: a link may lead to the mount that hangs. `within` has no link."""
        real, names, links = within or Path("/"), list((path if within else path.absolute()).parts), 0
        while names:
            name = names.pop(0)
            real = real.parent if name == ".." else real / name
            if links < _MOST_LINKS and os.path.islink(self.step("look up", real)):
                names, real, links = [*real.readlink().parts, *names], real.parent, links + 1
        return real

    def volume(self, path: Path) -> Volume:
        if not (mount := mounts.holding(path, self._table)):
            return Volume()
        given = (int(option.partition("=")[2]) for option in mount.options if option.startswith("acdirmax="))
        nfs = mount.filesystem in ("nfs", "nfs4")
        return Volume(mount.point, mount.filesystem, next(given, _NFS_CACHE_S) if nfs else None)

    def trouble(self, error: OSError | None = None) -> Trouble:
        """At the last step. Without an error, it hung."""
        step, path = self._at
        details = (error.errno or 0, error.strerror or str(error)) if error else ()
        return Trouble(step, path, self.volume(Path(path)), *details)


Probe = Callable[[Trail], Any]


def watched(workers: Workers, *probes: Probe) -> list[Any]:
    """Run them all at once. Returns each one's value, or its `Trouble`. The op timeout is for one step."""
    [outcome] = workers.run([Call(watch, probes, workers.op_timeout, torch=False)], alone=True)
    if outcome.value is None:
        raise Unprobed(outcome.ending)
    return outcome.value


def watch(probes: Sequence[Probe], patience_s: float) -> list[Any]:
    (ours, theirs), table = Channel.pair(), mounts.mounts()
    pid = fork(partial(_serve, probes, theirs))
    theirs.close()
    trails, heard = [Trail(table) for _ in probes], dict.fromkeys(range(len(probes)), clock.now())
    results: dict[int, Any] = {}
    hung = False
    while heard:
        progress.mark("wait for the filesystems")
        wait_readable([ours], clock.TICK_S)
        for index, done, value in ours.drain():
            if isinstance(value, Exception):
                raise value
            if done:
                results[index] = value
                heard.pop(index, None)
            elif index in heard:
                trails[index].step(value[0], Path(value[1]))
                heard[index] = clock.now()
        if ours.closed and heard:
            raise ChildProcessError("the process that probed the filesystems was killed")
        for index in [index for index, at in heard.items() if clock.now() - at > patience_s]:
            results[index], hung = trails[index].trouble(), True
            del heard[index]
    if hung:
        os.kill(pid, signal.SIGKILL)
    else:
        end_child(pid)
    return [results[index] for index in range(len(probes))]


def _let_go(keep: int) -> None:
    """Close the descriptors but `keep`: the launcher and the other tasks wait for some of them to close."""
    nothing = os.open(os.devnull, os.O_RDWR)
    for descriptor in (0, 1, 2):
        os.dup2(nothing, descriptor)
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        if descriptor > 2 and descriptor != keep:
            os.closerange(descriptor, descriptor + 1)


def _serve(probes: Sequence[Probe], parent: Channel) -> None:
    _let_go(parent.fileno())
    table = mounts.mounts()

    def run(index: int) -> None:
        trail = Trail(table, lambda at: parent.send((index, False, at)))
        try:
            value = probes[index](trail)
        except OSError as error:
            value = trail.trouble(error)
        except Exception:
            value = RuntimeError(traceback.format_exc(-1))
        parent.send((index, True, value))

    for future in [in_background(partial(run, index)) for index in range(len(probes))]:
        future.result()
