"""Gets a traceback out of any process of the loader, whether it raises, crashes or hangs, and reads it."""

import ctypes
import faulthandler
import linecache
import os
import re
import signal
import sysconfig
import traceback
from collections.abc import Callable
from importlib.util import find_spec
from itertools import takewhile
from multiprocessing.queues import Queue
from pathlib import Path

import preflight
from preflight.model.frozen import frozen
from preflight.model.text import clipped
from preflight.node.limits import Resource

DUMP_SIGNAL = signal.SIGURG
"""Ignored by default, so it harms no process that the loader started by itself."""
UNSENT = "A worker could not send its batch:\n"

_PR_SET_PDEATHSIG = 1
_FRAME = re.compile(r'^ +File "(.+)", line ([0-9]+)(?:,? in (.+))?$', re.MULTILINE)
_COLLECTIVE = re.compile("barrier|broadcast|reduce|gather|scatter|all_to_all|send|recv|_new_process_group_helper")
_SHORTAGES: tuple[tuple[Resource, str], ...] = (
    ("files", r"Too many open files|received 0 items of ancdata"),
    ("shm", r"[Bb]us error|unable to (write to|allocate shared memory\(shm\) for|resize) file </torch_"),
    ("memory", r"MemoryError|can't allocate memory|Cannot allocate memory"),
    ("processes", r"can't start new thread|BlockingIOError: \[Errno 11\]"),
)


@frozen
class StackDumper:
    """Makes a process write its stack to `path` when it crashes or is asked to. Serves as a `worker_init_fn`."""

    path: str
    then: Callable[[int], None] | None = None

    def __call__(self, worker: int) -> None:
        self.attend()
        if self.then:
            self.then(worker)

    def attend(self) -> None:
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL), 0, 0, 0)
        notes = os.open(self.path, os.O_WRONLY | os.O_APPEND)
        faulthandler.disable()  # torch has replaced the handlers that a forked worker inherits.
        faulthandler.enable(notes, all_threads=False)
        faulthandler.register(DUMP_SIGNAL, notes, all_threads=False)

        def unsent(*_: object) -> None:
            os.write(notes, (UNSENT + traceback.format_exc()).encode(errors="replace"))

        # Left alone, the queue drops such a batch and the rank waits for it for ever.
        setattr(Queue, "_on_queue_feeder_error", staticmethod(unsent))  # noqa: B010


def frames(text: str) -> list[tuple[str, str, str]]:
    """The file, line and function of each frame in a traceback or a stack dump, the deepest first."""
    found = _FRAME.findall(text)
    return found if "most recent call first" in text else found[::-1]


def _torch_folder() -> str:
    spec = find_spec("torch")
    return f"{Path(spec.origin).parent}/" if spec and spec.origin else "torch/"


def users_line(text: str) -> str:
    """The deepest line of the user's own, or failing that of an installed package other than torch."""
    # A forked process also has on its stack all that led to the fork.
    ours = f"{Path(preflight.__file__).parent}/"
    called = takewhile(lambda frame: not frame[0].startswith(ours) and frame[2] != "_worker_loop", frames(text))
    candidates = [frame for frame in called if not frame[0].startswith((_torch_folder(), "<"))]
    installed = [frame for frame in candidates if re.search(r"/(site|dist)-packages/", frame[0])]
    own = [frame for frame in candidates if frame not in installed]
    own = [frame for frame in own if not frame[0].startswith(f"{sysconfig.get_path('stdlib')}/")]
    for file, line, function in (own or installed)[:1]:
        place = f"{file.removeprefix(f'{os.getcwd()}/')}:{line}" + (f" in {function}" if function else "")
        code = linecache.getline(file, int(line)).strip()
        return clipped(f"{place}: {code}" if code else place, 300)
    return ""


def in_collective(text: str) -> bool:
    """Whether the deepest frame is a call that needs the other ranks."""
    return any(
        file.endswith("torch/distributed/distributed_c10d.py") and _COLLECTIVE.search(function)
        for file, _, function in frames(text)[:1]
    )


def last_error(text: str) -> str:
    """The exception that ends a traceback. For one that a worker passed on, that is the original."""
    lines = text[max((frame.end() for frame in _FRAME.finditer(text)), default=0) :].splitlines()
    start = next((index for index, line in enumerate(lines) if line[:1].strip()), 0)
    return clipped(" ".join(" ".join(lines[start:]).split()), 400)


def shortage(error: str) -> Resource | None:
    return next((resource for resource, pattern in _SHORTAGES if re.search(pattern, error)), None)
