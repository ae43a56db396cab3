"""How work in a worker tells the runner where it is. Outside a worker these calls do nothing."""

from collections.abc import Callable

from preflight.model.frozen import frozen
from preflight.model.outcome import Phase


@frozen
class Mark:
    step: str
    waiting: bool = False
    extra_s: float = 0
    phase: Phase = Phase.WORK


@frozen
class Partial:
    value: object


listeners: list[Callable[[Mark | Partial], None]] = []


def mark(step: str, phase: Phase = Phase.WORK, *, waiting: bool = False, extra_s: float = 0) -> None:
    """Begin a step, which restarts the worker's timeout and adds `extra_s` to it. `waiting`: it needs other ranks."""
    for listener in listeners:
        listener(Mark(step, waiting, extra_s, phase))


def emit(value: object) -> None:
    """Hand over a result now, so that it survives a later hang or crash."""
    for listener in listeners:
        listener(Partial(value))
