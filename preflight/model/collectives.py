"""Facts about process groups."""

from dataclasses import dataclass

from preflight.model.causes import Cause
from preflight.model.figures import SweepRow
from preflight.model.outcome import Ending

Group = tuple[int, ...]
"""The job's ranks that form one process group."""


@dataclass(frozen=True)
class Plan:
    """What a group does once it has formed."""

    sizes: tuple[int, ...]
    budget_s: float
    iterations: int = 20
    """The most that a size is timed over. 0 only checks the sums."""
    reach_all: bool = False
    """No size is cut to keep the budget."""
    form_again: bool = False


@dataclass(frozen=True)
class Member:
    """One rank's part in one group."""

    rank: int
    group: int
    index: int
    size: int


@dataclass(frozen=True)
class WrongSum:
    bytes: int
    elements: int
    position: int
    got: str
    expected: float


@dataclass(frozen=True)
class Work:
    """What a rank that got to the end has seen."""

    rows: tuple[SweepRow, ...] = ()
    wrong: WrongSum | None = None


@dataclass(frozen=True)
class Clue:
    """A cause that a rank's own error or NCCL log shows."""

    cause: Cause
    line: str
    fix: str


@dataclass(frozen=True)
class Result:
    member: Member
    host: str
    work: Work | None = None
    ending: Ending | None = None
    clue: Clue | None = None
    warning: str = ""
    """NCCL's first WARN line, if the rank failed."""

    @property
    def ok(self) -> bool:
        return self.work is not None and self.work.wrong is None


@dataclass(frozen=True)
class Switch:
    """A setting that turns one mechanism off. If the group then works, that mechanism is at fault."""

    settings: dict[str, str]
    cause: Cause
    cost: str
