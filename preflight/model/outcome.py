"""How a piece of work in a worker process ended."""

from collections.abc import Callable, Mapping
from enum import Enum, auto
from typing import Any, Generic, Literal, TypeVar

from preflight.model.frozen import frozen
from preflight.model.text import exit_text

T = TypeVar("T")


class Phase(Enum):
    """What kind of work a step is. Rules go by this, and a step's words are only shown."""

    WORK = auto()
    IMPORT_TORCH = auto()
    IMPORT_LOADER = auto()
    BUILD_LOADER = auto()
    DRIVER_START = auto()
    DRIVER_QUERY = auto()
    GPU_QUERY = auto()
    CONNECT = auto()
    REFORM = auto()


@frozen
class Ending:
    """Why a worker gave no value, and where it was."""

    how: Literal["raised", "died", "timed-out", "cancelled"]
    step: str
    waiting: bool = False
    """The step waits for other ranks, so being stuck in it is no evidence against this one."""
    idle_s: float = 0
    error: str = ""
    """The exception as "Type: text", if it raised."""
    exit_code: int | None = None
    """If it died. Negative for a signal."""
    stopped: bool = False
    """The kernel showed the process as stopped."""
    phase: Phase = Phase.WORK

    def __str__(self) -> str:
        if self.how == "raised":
            return f"raised {self.error} during '{self.step}'"
        if self.how == "died":
            return f"{exit_text(self.exit_code or 0)} during '{self.step}'"
        state = "was stopped (SIGSTOP or a debugger)" if self.stopped else f"made no progress for {self.idle_s:.0f} s"
        return f"{state} during '{self.step}'"


@frozen
class Outcome(Generic[T]):
    """The work's `value`, unless it has an `ending`."""

    value: T | None = None
    ending: Ending | None = None
    partial: tuple[Any, ...] = ()
    """What the work passed to `progress.emit` on its way."""


class Call(Generic[T]):
    """A module-level function and its arguments, for a worker whose environment also has `env`.

    A worker without `torch` is a fifth of the size, and so much quicker to start and to end.
    """

    def __init__(
        self, function: Callable[..., T], *args: object, env: Mapping[str, str] | None = None, torch: bool = True
    ) -> None:
        self.function, self.args, self.env, self.torch = function, args, dict(env or {}), torch
