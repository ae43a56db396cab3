"""What a job may use of its hosts, and what its dataloaders mean to use."""

from dataclasses import field
from typing import Literal

from preflight.model.frozen import frozen
from preflight.model.outcome import Phase
from preflight.node.limits import Resource
from preflight.node.resources import Resources
from preflight.node.topology import NcclSetup


@frozen
class Batch:
    """One batch, by the way it travels from a worker to its rank."""

    tensor_bytes: int
    """Through /dev/shm."""
    other_bytes: int = 0
    """Pickled: arrays, strings and other objects."""
    descriptors: int = 1

    @property
    def size(self) -> int:
        return self.tensor_bytes + self.other_bytes


@frozen
class LoaderPlan:
    """The dataloader of one rank."""

    workers: int | None = None
    """None if there is no plan, and the question is how many would fit."""
    prefetch: int = 2
    batch: Batch | None = None
    pinned: bool = False
    gpu: bool = False
    epoch_batches: int | None = None
    dataset_bytes: int = 0
    """What building the loader adds to the rank's own process."""
    worker_bytes: int | None = None
    """A worker's private memory at its peak, if measured."""
    samples: int = 32
    """In a batch."""
    viewed_bytes: int = 0
    """Tensors of which every batch is a view: each worker moves them to /dev/shm whole, once."""
    busy: float | None = None
    """The share of its time that a worker spends on a core, if measured."""
    paced_cores: float | None = None
    """What all the workers use if the training takes a batch only every --step-time."""
    nccl_shm_bytes: tuple[float, float] = (0, 0)
    """This rank's share of the least and the most that NCCL takes of /dev/shm."""


@frozen
class Speed:
    """How fast one rank's loader is."""

    rates: dict[int, float]
    """Batches a second, by the number of workers. A pass with too few batches gives none."""
    cpu_s: float = 0
    """Of the workers, for one batch."""
    adjustable: bool = True
    """Its DataLoader was found."""
    obstacle: str = ""
    """What went wrong with another number of workers than its own."""


@frozen
class Sharding:
    samples: str | None = None
    """Equal on ranks that read the same. None if that cannot be told."""
    whole: bool = False
    """The rank's sampler takes all of its dataset, so `samples` is of that dataset read in order."""
    workers_differ: bool | None = None
    """Known only of an iterable dataset."""


@frozen
class Demand:
    """What one task brings to the budget."""

    resources: Resources
    plan: LoaderPlan
    nccl: NcclSetup | None = None
    """None on gloo."""
    speeds: dict[int, Speed] = field(default_factory=dict)
    """By rank."""


@frozen
class LoaderStats:
    plan: LoaderPlan
    """The loader's own settings, and the sizes that were seen."""
    ran_workers: int
    """Fewer than the loader's own, if those would have filled the machine."""
    batches: int
    first_batch_s: float
    speed: Speed
    length: int | None
    """From len(), if it has one."""
    ended: bool = False
    """`batches` is its true length."""
    sharding: Sharding = Sharding()
    without_arguments: bool = False
    """The command of `run` does not show the training's arguments."""

    @property
    def batches_per_s(self) -> float | None:
        return self.speed.rates.get(self.ran_workers)


@frozen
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
    phase: Phase = Phase.WORK


@frozen
class LoaderRun:
    rank: int
    measurement: LoaderStats | None = None
    trouble: Trouble | None = None
    alone: bool = False
    """No job-wide group could form, so it ran in a group of one."""
