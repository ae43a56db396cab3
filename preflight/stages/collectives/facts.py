"""Facts about process groups."""

from dataclasses import field
from typing import Literal

from preflight.explain.live import Clue
from preflight.model import Cause, Ending
from preflight.model.collectives import Op, OpKey
from preflight.model.frozen import frozen
from preflight.model.measurements import SweepRow
from preflight.model.report import Backend

Hops = Literal["node", "nvswitch", "rdma", "tcp"]
"""Between the GPUs of a node, through the NVSwitches of H100 and later, or between nodes."""

Group = tuple[int, ...]
"""The job's ranks that form one process group."""

HALF_TYPES: dict[Backend, str] = {"nccl": "bfloat16", "gloo": "float16"}
ALL_TO_ALL_RANKS = 128
"""An all-to-all connects every pair of ranks. Training keeps it to groups of about this size, and so does a sweep."""


@frozen
class SweepPlan:
    """What a group does once it has formed."""

    sizes: tuple[int, ...]
    budget_s: float
    iterations: int = 20
    """The most that a size is timed over. 0 only checks the sums."""
    reach_all: bool = False
    """The budget cuts no size, unless the group is `too_slow`."""
    min_busbw: float = 0
    """What the largest size must reach."""
    crawl_GBps: float = 0
    ops: tuple[Op, ...] = ("all_reduce",)
    enough_bytes: int = 2**62
    """Only a fast fabric goes on to larger sizes."""
    again: bool = False
    """A fresh worker then destroys the group, and forms it a second time."""

    def ops_for(self, ranks: int) -> list[Op]:
        unfit = "send_recv" if ranks == 1 else "all_to_all" if ranks > ALL_TO_ALL_RANKS else None
        return [op for op in self.ops if op != unfit]

    def too_slow(self, size: int, seconds: float, ranks: int) -> bool:
        """Whether an all-reduce took so long that larger ones cannot change the verdict."""
        rate = SweepRow.timed(self.sizes[-1] if self.min_busbw else size, seconds * 1e6, ranks).busbw_GBps
        return rate < (self.min_busbw or self.crawl_GBps)


@frozen
class Member:
    """One rank's part in one group."""

    rank: int
    group: int
    index: int
    size: int
    ranks: Group = ()
    """All the members, unless they are the whole job."""


@frozen
class Seat:
    """Where a rank works."""

    backend: Backend
    device: int | None
    free_host_bytes: int
    job_ranks: int


@frozen
class WrongValue:
    op: Op
    dtype: str
    bytes: int
    position: int
    got: str
    expected: float
    source: int | None = None
    """The index of the member that sent it, unless it is a sum."""


@frozen
class Sweep:
    """What a rank that got to the end has seen."""

    rows: tuple[SweepRow, ...] = ()
    """Of the all-reduce."""
    wrong: WrongValue | None = None
    cut_short: bool = False
    """The sweep ran out of time."""
    others: dict[OpKey, tuple[SweepRow, ...]] = field(default_factory=dict)
    spoilt: bool = False
    """Some rank had a wrong value, which ended the work."""
    logged_bytes: int | None = None
    """The length of NCCL's log when the other collectives began. They connect ranks that an all-reduce does not."""

    @property
    def by_op(self) -> dict[Op, tuple[SweepRow, ...]]:
        """Those that were timed."""
        every: dict[Op, tuple[SweepRow, ...]] = {"all_reduce": self.rows}
        return {op: rows for op, rows in (every | self.others).items() if rows}


@frozen
class PairRound:
    """How pairs of ranks are measured in one round."""

    bytes: int
    messages: int
    """The most in each direction."""
    window_s: float
    """After this long no other message is begun."""
    extra_s: float


@frozen
class PairReading:
    GBps: float
    latency_s: float


@frozen
class RankResult:
    member: Member
    host: str
    work: Sweep | None = None
    ending: Ending | None = None
    clue: Clue | None = None
    warning: str = ""
    """NCCL's first WARN line, if the rank failed."""
    in_nccl: bool = False
    """It failed after NCCL had begun its log, so it was not stuck on the way there."""
    op: Op | None = None
    """The collective that it failed in."""

    @property
    def ok(self) -> bool:
        return self.work is not None and self.work.wrong is None


@frozen
class Workaround:
    """A setting that turns one mechanism off. If the group then works, that mechanism is at fault."""

    settings: dict[str, str]
    cause: Cause
    cost: str
    acts_on: tuple[Hops, ...] = ("node", "rdma", "tcp")
