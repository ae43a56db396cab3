"""Is the all-reduce as fast as its links, the user's floor and an earlier run say it should be?"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import median_high
from typing import Any

from preflight.checks import floors
from preflight.checks.floors import Link
from preflight.model.baseline import Baseline
from preflight.model.causes import Cause
from preflight.model.figures import SweepRow
from preflight.model.findings import Check, Finding, as_warning
from preflight.model.job import Seat, blaming
from preflight.model.report import Backend
from preflight.model.text import counted, size_text
from preflight.model.transport import Kind, Platform, Wiring

BANDWIDTH = Check("collectives.bandwidth", "Does the job's all-reduce reach its floor?")
NODES = Check(
    "collectives.node-bandwidth", "Does each node's own all-reduce reach its floor, and keep up with its peers?"
)
BASELINE = Check("collectives.baseline", "Is the all-reduce as fast as it was in --baseline?")
REACH = Check("collectives.max-bytes", "Did the sweep reach the --max-bytes that was given?")

_SLOWER, _FAR_SLOWER = 0.8, 0.5
_BRAKES = (
    *("NCCL_ALGO", "NCCL_PROTO", "NCCL_MAX_NCHANNELS", "NCCL_MAX_NRINGS", "NCCL_MAX_CTAS", "NCCL_NTHREADS"),
    *("NCCL_BUFFSIZE", "TORCH_NCCL_NAN_CHECK", "CUDA_LAUNCH_BLOCKING"),
)


@dataclass(frozen=True)
class Measured:
    """One task's node, swept alone, and the links that it has."""

    rows: tuple[SweepRow, ...] = ()
    gpus: tuple[Wiring, ...] = ()
    kinds: tuple[Kind, ...] = ()
    """The transports that NCCL used within the node."""
    platform: Platform = field(default_factory=Platform)
    cards: tuple[int, ...] = ()
    """NCCL's numbers for the cards, other than sockets, by which its ranks left the node."""
    rdma_gbit: tuple[float, ...] = ()
    """The rates of the node's usable RDMA ports."""
    tcp_gbit: float | None = None
    """The slowest of NCCL's socket interfaces."""
    brakes: tuple[str, ...] = ()
    cpus: tuple[int, ...] = ()
    """Those that it may run on."""
    cpu_quota: float | None = None


@dataclass(frozen=True)
class Demands:
    backend: Backend
    min_busbw: float | None = None
    """It takes the place of the job's derived floor. Those of its nodes stand."""
    baseline: Baseline | None = None


@dataclass(frozen=True)
class _Group:
    """Some ranks, their sweep and their slowest link."""

    seats: Sequence[Seat]
    rows: Sequence[SweepRow]
    link: Link | None
    handicap: str | None
    """The fix for something that can hold healthy links below their model."""
    blame: Mapping[str, Any]

    @property
    def ranks(self) -> int:
        return sum(len(seat.ranks) for seat in self.seats)


class Review:
    """The job's sweep and each node's, against all that is demanded of them."""

    def __init__(self, posts: Sequence[tuple[Seat, Measured]], rows: Sequence[SweepRow], demands: Demands) -> None:
        self._demands = demands
        by_node: dict[int, list[tuple[Seat, Measured]]] = {}
        for seat, measured in posts:
            by_node.setdefault(seat.node, []).append((seat, measured))
        nodes = [_node(node) for node in by_node.values()]
        seats, link, blame = [seat for seat, _ in posts], nodes[0].link, nodes[0].blame
        if len(nodes) > 1:
            links = [node.link for node in nodes if node.link] + [_network(node) for node in by_node.values()]
            link, blame = floors.across_nodes(links, len(nodes)), {}
        if demands.min_busbw or demands.backend != "nccl":
            link = None
        self._job = _Group(seats, rows, link, next((node.handicap for node in nodes if node.handicap), None), blame)
        self._nodes = [node for node in nodes if node.rows] if len(nodes) > 1 else []

    def floors(self) -> dict[int, float]:
        """The job's, by message size."""
        job = self._job
        if self._demands.min_busbw:
            return {job.rows[-1].bytes: self._demands.min_busbw}
        return {row.bytes: floor for row in job.rows if job.link and (floor := job.link.floor(row.bytes, job.ranks))}

    def findings(self, pairs: str = "", blame: Mapping[str, Any] | None = None) -> list[Finding]:
        """`pairs` and `blame` are what tests of pairs of ranks showed, for a job below the user's floor."""
        largest, floor = self._job.rows[-1], self._demands.min_busbw
        if floor and largest.busbw_GBps < floor:
            message = f"{_seen(largest)}, twice, and --min-busbw is {floor:g}. {pairs}"
            job = BANDWIDTH.failed(Cause.LOW_BANDWIDTH, message.strip(), fix=self._job.handicap, **(blame or {}))
        else:
            job = _below_floor(BANDWIDTH, self._job) or self._job_passed()
        return [job, *self._each_node(), *self._against_baseline()]

    def _job_passed(self) -> Finding:
        job, largest = self._job, self._job.rows[-1]
        floor = self.floors().get(largest.bytes)
        text = f"busbw {largest.busbw_GBps:.3g} GB/s at {size_text(largest.bytes)}, "
        shown = {"arithmetic": job.link.explain(largest.bytes, job.ranks)} if job.link and floor else {}
        return BANDWIDTH.passed(text + (f"floor {floor:.3g}" if floor else "no floor"), headline=True, **shown)

    def _each_node(self) -> list[Finding]:
        if not self._nodes:
            return []
        # The budget may have cut some sweeps shorter than others.
        size = min(node.rows[-1].bytes for node in self._nodes)
        rates = [next((row for row in node.rows if row.bytes >= size), node.rows[-1]) for node in self._nodes]
        alike: dict[tuple[int, Link | None], list[float]] = {}
        for node, row in zip(self._nodes, rates, strict=True):
            alike.setdefault((node.ranks, node.link), []).append(row.busbw_GBps)
        usual = {kind: median_high(values) for kind, values in alike.items()}
        findings = [
            _below_floor(NODES, node) or _behind_peers(node, row, usual[node.ranks, node.link])
            for node, row in zip(self._nodes, rates, strict=True)
        ]
        low, high = min(row.busbw_GBps for row in rates), max(row.busbw_GBps for row in rates)
        text = f"{counted(len(rates), 'node')} alone: busbw {low:.3g} to {high:.3g} GB/s at {size_text(size)}"
        return [finding for finding in findings if finding] or [NODES.passed(text)]

    def _against_baseline(self) -> list[Finding]:
        """A baseline of one node's size is for each node. One of any other size than the job's cannot fail it."""
        baseline = self._demands.baseline
        if not baseline:
            return []
        if baseline.backend not in (None, self._demands.backend):
            return [
                BASELINE.skipped(f"{baseline.name} is of {baseline.backend}, and this run of {self._demands.backend}")
            ]
        if baseline.ranks == self._job.ranks:
            return [_compared(self._job, baseline)]
        findings = [_compared(node, baseline) for node in self._nodes if node.ranks == baseline.ranks]
        worse = [finding for finding in findings if finding.cause]
        return worse or findings[:1] or [as_warning(_compared(self._job, baseline))]


def brakes(environ: Mapping[str, str]) -> tuple[str, ...]:
    """The settings in force that can hold a healthy machine below its model."""
    return tuple(name for name in _BRAKES if environ.get(name, "0") not in ("", "0"))


def reach(largest: int, asked: int, backend: Backend) -> Finding:
    """The time budget does not cut a size that was asked for, so only memory can have."""
    if largest >= asked:
        return REACH.passed(f"the sweep reached {size_text(largest)}")
    memory = "GPU" if backend == "nccl" else "host"
    return REACH.warned(
        Cause.GPU_OOM if backend == "nccl" else Cause.HOST_OOM,
        f"The sweep stopped at {size_text(largest)}, short of the {size_text(asked)} of --max-bytes: "
        f"its buffer may take only a quarter of the {memory} memory that is free for a rank.",
        fix=f"Pass --max-bytes {largest}, or leave {size_text(4 * asked)} of {memory} memory free for each rank.",
    )


def best(first: Sequence[SweepRow], second: Sequence[SweepRow]) -> tuple[SweepRow, ...]:
    """The first sweep, with the second's rows where they are faster."""
    again = {row.bytes: row for row in second}
    return tuple(min(row, again.get(row.bytes, row), key=lambda row: row.time_us) for row in first)


def _node(posts: Sequence[tuple[Seat, Measured]]) -> _Group:
    seats, first = [seat for seat, _ in posts], posts[0][1]
    gpus = [gpu for _, measured in posts for gpu in measured.gpus]
    kinds = {kind for _, measured in posts for kind in measured.kinds}
    link = floors.within_node(gpus, kinds, first.platform) if len(gpus) > 1 else None
    return _Group(seats, first.rows, link, _handicap([measured for _, measured in posts], len(gpus)), blaming(seats))


def _handicap(tasks: Sequence[Measured], gpus: int) -> str | None:
    """A rank spins on a core while it waits for its GPU, so ranks that share cores time each other's turns."""
    if names := sorted({name for task in tasks for name in task.brakes}):
        return f"unset {' '.join(names)}  # which can slow NCCL down"
    cpus = len({cpu for task in tasks for cpu in task.cpus})
    cores = min(cpus or math.inf, *(task.cpu_quota or math.inf for task in tasks))
    if cores < gpus:
        return f"Give each rank a core (Slurm: --cpus-per-gpu). {gpus} ranks share {cores:g}, which slows the sweep."
    return None


def _network(posts: Sequence[tuple[Seat, Measured]]) -> Link:
    """Each task's log shows only the cards of its own ranks."""
    cards, first = {card for _, measured in posts for card in measured.cards}, posts[0][1]
    if cards and first.rdma_gbit:
        return floors.over_rdma(first.rdma_gbit, len(cards))
    return floors.over_tcp(first.tcp_gbit)


def _seen(row: SweepRow) -> str:
    return f"busbw is {row.busbw_GBps:.3g} GB/s at {size_text(row.bytes)}"


def _below_floor(check: Check, group: _Group) -> Finding | None:
    """Only a firm floor fails, and only at the largest size: a dip before it is more likely NCCL's tuning."""
    link = group.link
    low = [row for row in group.rows if link and row.busbw_GBps < (link.floor(row.bytes, group.ranks) or 0)]
    if not link or not low:
        return None
    row = low[-1]
    fails = link.firm and not group.handicap and row is group.rows[-1]
    where = "Within this node" if link.nodes == 1 else f"Across {link.nodes} nodes"
    return (check.failed if fails else check.warned)(
        Cause.LOW_BANDWIDTH,
        f"{where}, {_seen(row)}{', twice' if fails else ''}. The floor: {link.explain(row.bytes, group.ranks)}.",
        fix=group.handicap,
        **group.blame,
    )


def _behind_peers(node: _Group, row: SweepRow, usual: float) -> Finding | None:
    if not node.link or row.bytes < floors.SMALLEST_JUDGED or row.busbw_GBps >= _SLOWER * usual:
        return None
    message = f"Within this node, {_seen(row)}. Nodes with the same links reach {usual:.3g}."
    return NODES.warned(Cause.LOW_BANDWIDTH, message, **node.blame)


def _compared(group: _Group, baseline: Baseline) -> Finding:
    row = next((row for row in reversed(group.rows) if row.bytes in baseline.busbw_GBps), None)
    if not row:
        return BASELINE.skipped(f"{baseline.name} has none of the sizes that were swept")
    before = baseline.busbw_GBps[row.bytes]
    share = row.busbw_GBps / before
    other = "" if baseline.ranks == group.ranks else f", which had {baseline.ranks or 'an unknown number of'} ranks"
    text = f"{_seen(row)}: {share:.0%} of the {before:.3g} in {baseline.name}{other}"
    if share >= _SLOWER:
        return BASELINE.passed(text, share=round(share, 3))
    judge = BASELINE.failed if share < _FAR_SLOWER and row.bytes >= floors.SMALLEST_JUDGED else BASELINE.warned
    return judge(Cause.LOW_BANDWIDTH, f"{text}.", share=round(share, 3), **group.blame)
