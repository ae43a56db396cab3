"""The job as the roll call finds it."""

from dataclasses import dataclass, field

from preflight.model.report import Backend


@dataclass(frozen=True)
class Kit:
    """What one task has to work with."""

    backend: Backend = "gloo"
    gpus: tuple[str, ...] = ()
    """The model of each GPU that CUDA shows this task, in CUDA's order. Empty on gloo."""
    versions: dict[str, str] = field(default_factory=dict)
    """Of torch, cuda, nccl and driver, where known: "2.13.0+cu126", "12.6", "2.27.5", "580.65.06"."""


@dataclass(frozen=True)
class Place:
    """One rank, and the index among its task's visible GPUs that it should use (None on gloo; may be out of range)."""

    rank: int
    device: int | None


@dataclass(frozen=True)
class Seat:
    """One task's part in the job."""

    task: int
    host: str
    machine: str
    """The kernel's boot id: equal for containers on one machine."""
    node: int
    """Equal for tasks that share a host name and a network, and counted from 0 in task order."""
    local_rank: int
    """Position among the tasks of this node."""
    places: tuple[Place, ...]
    """If the roll call failed, every place carries the launcher's rank."""
    node_tasks: int
    node_ranks: int

    @property
    def ranks(self) -> tuple[int, ...]:
        return tuple(dict.fromkeys(place.rank for place in self.places))
