"""Why a task is no longer there."""

from dataclasses import dataclass
from typing import Literal

from preflight.model.job import Seat


@dataclass(frozen=True)
class Stop:
    """Why a supervisor ends its task early."""

    why: Literal["signal", "deadline", "stall"]
    signal: int = 0


How = Stop | Literal["gone", "silent", "garbled"]


@dataclass(frozen=True)
class Loss:
    """A task that the others lost. It is `gone` if its connections closed, and `silent` if they are still open."""

    seat: Seat
    how: How
    stage: str
    step: str
    silent_s: float = 0
