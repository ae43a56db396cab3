"""Are the collectives as fast as their links, the user's floor and an earlier run say they should be?"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import field, replace
from functools import cache
from statistics import median_high

from preflight.model import NOBODY, Blame, Cause, Check, Finding, Gathered, TaskInfo, as_warning, blaming, grouped
from preflight.model.collectives import Op
from preflight.model.frozen import frozen
from preflight.model.measurements import SweepRow
from preflight.model.network import Network
from preflight.model.report import Backend
from preflight.model.text import counted, size_text
from preflight.node.baseline import Baseline
from preflight.node.pci import Platform
from preflight.node.topology import GpuLinks, TransportKind
from preflight.stages.collectives.facts import Sweep
from preflight.stages.collectives.rules import floors
from preflight.stages.collectives.rules.floors import Link, NodeLinks
from preflight.stages.collectives.rules.group import GROUP, VALUES

BANDWIDTH = Check("collectives.bandwidth", "Do the job's collectives reach their floors?", needs=(GROUP, VALUES))
NODES = Check(
    "collectives.node-bandwidth",
    "Does each node's own all-reduce reach its floor, and keep up with its peers?",
    needs=(GROUP, VALUES),
    otherwise="needs two nodes, each with two ranks",
)
BASELINE = Check(
    "collectives.baseline",
    "Are the collectives as fast as they were in --baseline?",
    needs=(GROUP, VALUES),
    otherwise="needs --baseline",
)
REACH = Check(
    "collectives.max-bytes",
    "Did the sweep reach the --max-bytes that was given?",
    needs=(GROUP, VALUES),
    otherwise="needs --max-bytes",
)

_SLOWER, _FAR_SLOWER, _FAR_SLOWER_WHEN_SMALL = 0.8, 0.5, 0.2
_SLOWING_SETTINGS = (
    *("NCCL_ALGO", "NCCL_PROTO", "NCCL_MAX_NCHANNELS", "NCCL_MAX_NRINGS", "NCCL_MAX_CTAS", "NCCL_NTHREADS"),
    *("NCCL_BUFFSIZE", "TORCH_NCCL_NAN_CHECK", "CUDA_LAUNCH_BLOCKING"),
)


@frozen
class Measured:
    """One task's node, swept alone, and the links that it has."""

    rows: tuple[SweepRow, ...] = ()
    gpus: tuple[GpuLinks, ...] = ()
    kinds: tuple[TransportKind, ...] = ()
    """The transports that NCCL used within the node."""
    platform: Platform = field(default_factory=Platform)
    network: Network | None = None
    """The node's way to the others."""
    slowing_settings: tuple[str, ...] = ()
    cpus: tuple[int, ...] = ()
    """Those that it may run on."""
    cpu_quota: float | None = None
    cut_short: bool = False


@frozen
class Demands:
    backend: Backend
    min_busbw: float | None = None
    """It takes the place of the job's derived floor. Those of its nodes stand."""
    baseline: Baseline | None = None


@frozen
class SweptGroup:
    """Some ranks, their sweep and their slowest link."""

    ranks: int
    rows: Sequence[SweepRow]
    cut_short: bool
    link: Link | None
    """None where the links set no floor: on gloo, or with --min-busbw."""
    slowdown_fix: str | None = None
    """The fix for something that can hold healthy links below their model."""
    blame: Blame = NOBODY
    op: Op = "all_reduce"

    @property
    def judged(self) -> Sequence[SweepRow]:
        """The large sizes. A sweep that was too slow to reach them is judged where it ended."""
        large = [row for row in self.rows if row.bytes >= floors.SMALLEST_JUDGED]
        return large or (self.rows[-1:] if self.cut_short else ())

    @property
    def floors(self) -> dict[int, float]:
        """The largest size is judged, where the curve is flattest.

        Before it, healthy fabrics dip as NCCL changes its algorithm. Only one node's all-reduce is smooth enough to
        have a floor there, and a looser one.
        """
        link, judged = self.link, self.judged
        if not (link and link.GBps and judged):
            return {}
        earlier = judged[:-1] if link.nodes == 1 and link.op == "all_reduce" else ()
        loose = {row.bytes: floors.LOOSE * link.model(row.bytes, self.ranks) for row in earlier}
        return loose | {judged[-1].bytes: link.floor(judged[-1].bytes, self.ranks)}

    def nearest(self, size: int) -> SweepRow:
        return next((row for row in self.rows if row.bytes >= size), self.rows[-1])

    def seen(self, row: SweepRow) -> str:
        return f"{self.op} busbw is {row.busbw_GBps:.3g} GB/s at {size_text(row.bytes)}"


class Review:
    """The job's sweeps and each node's, against all that is demanded of them."""

    def __init__(self, posts: Sequence[tuple[TaskInfo, Measured]], job: Sweep, demands: Demands) -> None:
        """If the all-reduce did not run, the first of the other collectives takes its place."""
        self._demands = demands
        by_node = Gathered(posts).by_node()
        links = [_links(node) for node in by_node]
        nodes = [_node(node, its_links) for node, its_links in zip(by_node, links, strict=True)]
        ranks = sum(node.ranks for node in nodes)
        slowdown_fix = next((node.slowdown_fix for node in nodes if node.slowdown_fix), None)
        blame = nodes[0].blame if len(nodes) == 1 else NOBODY
        derived = demands.backend == "nccl" and not demands.min_busbw
        self._jobs: dict[Op, SweptGroup] = {}
        for op, rows in job.by_op.items():
            link = floors.slowest_link(links, len(nodes), ranks, op) if derived else None
            self._jobs[op] = SweptGroup(ranks, rows, job.cut_short, link, slowdown_fix, blame, op)
        self._first = next(iter(self._jobs.values()))
        self._nodes = [node for node in nodes if node.rows] if len(nodes) > 1 else []

    def floors(self, op: Op = "all_reduce") -> dict[int, float]:
        """The job's, by message size."""
        if self._demands.min_busbw and op == self._first.op:
            return {self._first.rows[-1].bytes: self._demands.min_busbw}
        return self._jobs[op].floors if op in self._jobs else {}

    def findings(self, pairs: str = "", blame: Blame = NOBODY) -> list[Finding]:
        """`pairs` and `blame` are what tests of pairs of ranks showed, for a job that fails."""
        return [*self._whole_job(pairs, blame), *self._each_node(), *self._against_baseline()]

    def _whole_job(self, pairs: str, blame: Blame) -> list[Finding]:
        """What slows the all-reduce slows the others too, so they are reported only where it is fast."""
        (job, *others), floor = self._jobs.values(), self._demands.min_busbw
        if floor and job.rows[-1].busbw_GBps < floor:
            message = f"{job.seen(job.rows[-1])}, twice, and --min-busbw is {floor:g}.{_ended(job)} {pairs}"
            return [BANDWIDTH.failed(Cause.LOW_BANDWIDTH, message.strip(), fix=job.slowdown_fix, blame=blame)]
        if low := below_floor(BANDWIDTH, replace(job, blame=job.blame if blame == NOBODY else blame), pairs):
            return [low]
        slow = [as_warning(low) for other in others if (low := below_floor(BANDWIDTH, other, twice=False))]
        return slow or [not_low(BANDWIDTH, job, floor, " without --min-busbw")]

    def _each_node(self) -> list[Finding]:
        if not self._nodes:
            return []
        alike = grouped(self._nodes, lambda node: (node.ranks, node.link))

        @cache
        def usual(ranks: int, link: Link | None, size: int) -> float:
            return median_high(peer.nearest(size).busbw_GBps for peer in alike[ranks, link])

        # The budget cuts some sweeps shorter than others, so each node meets its peers at its own largest size.
        findings = [
            below_floor(NODES, node) or _behind_peers(node, usual(node.ranks, node.link, node.rows[-1].bytes))
            for node in self._nodes
        ]
        size = min(node.rows[-1].bytes for node in self._nodes)
        rates = [node.nearest(size).busbw_GBps for node in self._nodes]
        text = (
            f"{counted(len(rates), 'node')} alone: busbw {min(rates):.3g} to {max(rates):.3g} GB/s at {size_text(size)}"
        )
        unjudged = next((node for node in self._nodes if not node.floors), None)
        rest = NODES.skipped(f"{text}, not judged: {_no_floor(unjudged)}") if unjudged else NODES.passed(text)
        return [finding for finding in findings if finding] or [rest]

    def _against_baseline(self) -> list[Finding]:
        """A baseline of one node's size is for each node. One of any other size than the job's cannot fail it."""
        baseline = self._demands.baseline
        if not baseline:
            return []
        if baseline.backend not in (None, self._demands.backend):
            return [
                BASELINE.skipped(f"{baseline.name} is of {baseline.backend}, and this run of {self._demands.backend}")
            ]
        jobs = [_compared(job, baseline) for op, job in self._jobs.items() if op in baseline.busbw_GBps]
        if baseline.ranks != self._first.ranks:
            alike = [node for node in self._nodes if node.ranks == baseline.ranks and node.op in baseline.busbw_GBps]
            nodes = [_compared(node, baseline) for node in alike]
            jobs = [finding for finding in nodes if finding.cause] or nodes[:1] or list(map(as_warning, jobs))
        return jobs or [BASELINE.skipped(f"{baseline.name} has none of the collectives that ran")]


def slowing_settings(environ: Mapping[str, str]) -> tuple[str, ...]:
    """The settings in force that can hold a healthy machine below its model."""
    return tuple(name for name in _SLOWING_SETTINGS if environ.get(name, "0") not in ("", "0"))


def reach(job: Sweep, asked: int, backend: Backend) -> Finding:
    """Only memory, or a group that is already known to be too slow, cuts a size that was asked for."""
    largest = job.rows[-1].bytes
    if job.cut_short:
        return REACH.skipped(f"the all-reduce was too slow to go past {size_text(largest)}")
    if largest >= asked:
        return REACH.passed(f"the sweep reached {size_text(largest)}")
    memory = "GPU" if backend == "nccl" else "host"
    return REACH.warned(
        Cause.GPU_OOM if backend == "nccl" else Cause.HOST_OOM,
        f"The sweep stopped at {size_text(largest)}, short of the {size_text(asked)} of --max-bytes: "
        f"its buffer may take only a quarter of the {memory} memory that is free for a rank.",
        fix=f"Pass --max-bytes {largest}, or leave {size_text(4 * asked)} of {memory} memory free for each rank.",
    )


def best(first: Sweep, second: Sweep) -> Sweep:
    """The faster row of each size that either sweep has."""
    slowest_first = sorted([*first.rows, *second.rows], key=lambda row: (row.bytes, -row.time_us))
    return Sweep(tuple({row.bytes: row for row in slowest_first}.values()), cut_short=second.cut_short)


def _links(posts: Sequence[tuple[TaskInfo, Measured]]) -> NodeLinks:
    tasks = [measured for _, measured in posts]
    gpus, kinds = [gpu for task in tasks for gpu in task.gpus], {kind for task in tasks for kind in task.kinds}
    return NodeLinks(gpus, kinds, tasks[0].platform, next((task.network for task in tasks if task.network), None))


def _node(posts: Sequence[tuple[TaskInfo, Measured]], links: NodeLinks) -> SweptGroup:
    tasks, first = [task for task, _ in posts], posts[0][1]
    link = floors.within_node(links) if len(links.gpus) > 1 else None
    slowdown_fix = _slowdown_fix([measured for _, measured in posts], len(links.gpus))
    ranks = sum(len(task.ranks) for task in tasks)
    return SweptGroup(ranks, first.rows, first.cut_short, link, slowdown_fix, blaming(tasks))


def _slowdown_fix(tasks: Sequence[Measured], gpus: int) -> str | None:
    """A rank spins on a core while it waits for its GPU, so ranks that share cores time each other's turns."""
    if names := sorted({name for task in tasks for name in task.slowing_settings}):
        return f"unset {' '.join(names)}  # which can slow NCCL down"
    cpus = len({cpu for task in tasks for cpu in task.cpus})
    cores = min(cpus or math.inf, *(task.cpu_quota or math.inf for task in tasks))
    if cores < gpus:
        return f"Give each rank a core (Slurm: --cpus-per-gpu). {gpus} ranks share {cores:g}, which slows the sweep."
    return None


def _ended(group: SweptGroup) -> str:
    return " The sweep was too slow to go further." if group.cut_short else ""


def _no_floor(group: SweptGroup) -> str:
    if not group.link:
        return "gloo has no floor"
    if not group.link.GBps:
        return f"{group.link.arithmetic}, so there is no floor"
    return f"sizes below {size_text(floors.SMALLEST_JUDGED)} have no floor"


def below_floor(check: Check, group: SweptGroup, pairs: str = "", twice: bool = True) -> Finding | None:
    """Only a firm floor or a crawl fails, and only at the largest size: a dip before it is likelier NCCL's tuning."""
    link, floor = group.link, group.floors
    if not link or not group.judged:
        return None
    floor = floor or {group.rows[-1].bytes: floors.CRAWL_GBPS}
    if not (low := [row for row in group.rows if row.busbw_GBps < floor.get(row.bytes, 0)]):
        return None
    row = low[-1]
    model = link.model(row.bytes, group.ranks)
    fails = row.busbw_GBps < max(link.fails_below * model, floors.CRAWL_GBPS)
    fails = fails and not group.slowdown_fix and row is group.rows[-1]
    where = "Within this node" if link.nodes == 1 else f"Across {link.nodes} nodes"
    shown = link if row is group.rows[-1] else replace(link, share=floors.LOOSE)
    why = shown.explain(row.bytes, group.ranks) if model else f"{floors.CRAWL_GBPS} GB/s, a fifth of gigabit Ethernet"
    ended = _ended(group) * (row.bytes < floors.SMALLEST_JUDGED)
    sentences = [
        f"{where}, {group.seen(row)}{', twice' * (fails and twice)}.{ended}",
        pairs,
        f"The floor: {why}.",
    ]
    judge = check.failed if fails else check.warned
    return judge(Cause.LOW_BANDWIDTH, " ".join(filter(None, sentences)), fix=group.slowdown_fix, blame=group.blame)


def not_low(check: Check, group: SweptGroup, min_busbw: float | None = None, hint: str = "") -> Finding:
    """A pass, or a skip where there was no floor."""
    largest = group.rows[-1]
    text = f"{group.op} busbw {largest.busbw_GBps:.3g} GB/s at {size_text(largest.bytes)}"
    if not (floor := min_busbw or group.floors.get(largest.bytes)):
        return check.skipped(f"{text}, not judged: {_no_floor(group)}{hint}")
    shown = {"arithmetic": group.link.explain(largest.bytes, group.ranks)} if group.link else {}
    return check.passed(f"{text}, floor {floor:.3g}", evidence=shown)


def _behind_peers(node: SweptGroup, usual: float) -> Finding | None:
    if not node.floors or node.rows[-1].busbw_GBps >= _SLOWER * usual:
        return None
    message = f"Within this node, {node.seen(node.rows[-1])}. Nodes with the same links reach {usual:.3g}."
    return NODES.warned(Cause.LOW_BANDWIDTH, message, blame=node.blame)


def _compared(group: SweptGroup, baseline: Baseline) -> Finding:
    common = (
        (row, rate)
        for row in reversed(group.rows)
        for size, rate in baseline.busbw_GBps[group.op].items()
        if math.isclose(size, row.bytes, rel_tol=0.01)  # A size is trimmed to a multiple of the ranks.
    )
    if not (largest := next(common, None)):
        return _slower_than_larger(group, baseline)
    row, before = largest
    share = row.busbw_GBps / before
    other = "" if baseline.ranks == group.ranks else f", which had {baseline.ranks or 'an unknown number of'} ranks"
    text = f"{group.seen(row)}: {share:.0%} of the {before:.3g} in {baseline.name}{other}"
    if share >= _SLOWER:
        return BASELINE.passed(text, evidence={"share": round(share, 3)})
    limit = _FAR_SLOWER if row.bytes >= floors.SMALLEST_JUDGED else _FAR_SLOWER_WHEN_SMALL * (row in group.judged)
    judge = BASELINE.failed if share < limit else BASELINE.warned
    return judge(Cause.LOW_BANDWIDTH, f"{text}.", blame=group.blame, evidence={"share": round(share, 3)})


def _slower_than_larger(group: SweptGroup, baseline: Baseline) -> Finding:
    """A sweep that never got to the baseline's sizes still fails if a smaller one took far longer than they did."""
    row, (size, before) = group.rows[-1], min(baseline.busbw_GBps[group.op].items())
    if not group.cut_short or size < row.bytes or row.busbw_GBps * size / row.bytes >= _FAR_SLOWER * before:
        return BASELINE.skipped(f"{baseline.name} has none of the sizes of {group.op} that were swept")
    message = f"{group.seen(row)}.{_ended(group)} {baseline.name} has {before:.3g} at {size_text(size)}."
    return BASELINE.failed(Cause.LOW_BANDWIDTH, message, blame=group.blame)
