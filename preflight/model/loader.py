"""What became of running the user's own dataloader on one rank."""

from dataclasses import dataclass
from typing import Literal

from preflight.model.resources import Plan, Resource

JOINING = "joining a gloo group"


@dataclass(frozen=True)
class Measurement:
    plan: Plan
    """The loader's own settings, and the sizes that were seen."""
    ran_workers: int
    """Fewer than the loader's own, if those would have filled the machine."""
    batches: int
    first_batch_s: float
    batches_per_s: float | None
    """None if there were too few batches to tell."""
    length: int | None
    """From len(), if it has one."""
    ended: bool = False
    """`batches` is its true length."""


@dataclass(frozen=True)
class Trouble:
    how: Literal["raised", "died", "hung", "stopped", "unusable"]
    """`stopped` by preflight, as memory was running out."""
    step: str
    detail: str
    where: str = ""
    """The deepest line of the user's own code."""
    lacked: Resource | None = None
    waiting: bool = False
    """It was inside torch.distributed, so the fault may be another rank's."""
    grown_bytes: int = 0


@dataclass(frozen=True)
class Trial:
    rank: int
    measurement: Measurement | None = None
    trouble: Trouble | None = None
    alone: bool = False
    """No job-wide group could form, so it ran in a group of one."""


@dataclass(frozen=True)
class Trials:
    """Those of one task's ranks."""

    ranks: tuple[Trial, ...]
