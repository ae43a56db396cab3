"""The job as the roll call finds it."""

from collections.abc import Sequence
from typing import Generic, TypeVar

from preflight.model.findings import Blame, Finding
from preflight.model.frozen import frozen
from preflight.model.measurements import Measurements

R = TypeVar("R")


@frozen
class RankAssignment:
    """One rank, and the index among its task's visible GPUs that it should use (None on gloo; may be out of range)."""

    rank: int
    device: int | None


@frozen
class TaskInfo:
    """One task's part in the job."""

    index: int
    """Position in task order: the launcher's rank, unless the roll call failed. Never the same for two tasks."""
    host: str
    machine: str
    """The kernel's boot id: equal for containers on one machine."""
    node: int
    """Equal for tasks that share a host name and a network, and counted from 0 in task order."""
    local_rank: int
    """Position among the tasks of this node."""
    assignments: tuple[RankAssignment, ...]
    """If the roll call failed, every assignment has the launcher's rank."""
    node_tasks: int = 1
    node_ranks: int = 1

    @property
    def ranks(self) -> tuple[int, ...]:
        return tuple(dict.fromkeys(assigned.rank for assigned in self.assignments))


@frozen
class Job:
    ranks: int = 1
    nodes: int = 1
    instance: str = ""
    """Random, and the same on all the tasks of this run."""


@frozen
class Decision(Generic[R]):
    """The leader's answer to one round of facts."""

    findings: Sequence[Finding] = ()
    """Every task gets these, so they must be few."""
    replies: Sequence[R] = ()
    """One for each task, in the order of their facts."""
    measurements: Measurements | None = None
    """Kept by the leader."""


def blaming(tasks: Sequence[TaskInfo]) -> Blame:
    return Blame([rank for task in tasks for rank in task.ranks], [task.host for task in tasks])
