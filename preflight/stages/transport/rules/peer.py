"""Do direct copies between GPUs work?"""

from collections.abc import Mapping, Sequence
from statistics import median_high

from preflight.model import Cause, Check, Decision, Finding, Gathered, Outcome
from preflight.model.frozen import frozen
from preflight.model.text import counted
from preflight.node.topology import GpuLinks, PeerCopy
from preflight.stages.gpu.rules.work import ending_text
from preflight.stages.transport.rules.settings import uses_p2p

COPY = Check(
    "transport.p2p",
    "Do copies between local GPUs arrive intact, and at the speed of their link?",
    otherwise="another task of this node made the copies",
)

_SLOW = 0.5


@frozen
class CopyEnd:
    """A GPU at one end of a copy."""

    label: str
    links: GpuLinks


@frozen
class CopyAssignment:
    """The GPUs between which a task is to copy."""

    bus_ids: tuple[str, ...] = ()
    reason: str | None = None
    """Why some of the node's pairs are copied by no task."""


SeenAndUsed = tuple[set[str], set[str]]
"""The bus ids of the GPUs that CUDA shows a task, and of those that its ranks use."""


def assign_copies(posts: Gathered[SeenAndUsed]) -> Decision[CopyAssignment]:
    """The first task that sees a set of the job's GPUs copies between them, so that no pair is loaded twice."""
    replies: dict[int, CopyAssignment] = {}
    for node in posts.by_node():
        used = {bus_id for _, (_, own) in node for bus_id in own}
        assigned: dict[int, set[str]] = {}
        for task, (seen, _) in node:
            if len(seen & used) > 1 and not any(seen & used <= earlier for earlier in assigned.values()):
                assigned[task.index] = seen & used
        reason = None if used in assigned.values() else "GPUs that no task sees together were not tried"
        if not assigned:
            reason = "each task sees only its own GPU" if len(used) > 1 else "one GPU on each node"
        for task, _ in node:
            if task.index in assigned or not assigned:
                replies[task.index] = CopyAssignment(tuple(assigned.get(task.index, ())), reason)
    return Decision(replies=[replies.get(task.index, CopyAssignment()) for task, _ in posts])


def copies(outcome: Outcome[None], ends: Mapping[int, CopyEnd], level: str) -> list[Finding]:
    """`ends` is by CUDA's ordinal."""
    done = [item for item in outcome.partial if isinstance(item, PeerCopy)]
    faults = [((copy.source, copy.target), "arrived corrupted") for copy in done if not copy.intact]
    if ending := outcome.ending:
        begun = outcome.partial[-1] if outcome.partial else None
        # A process may map only eight peers over PCIe, and a rank never needs as many.
        if not isinstance(begun, tuple) or any(text in ending.error for text in ("peer mapping", "out of memory")):
            return [*_broken(faults, ends, level), COPY.skipped(f"the copying {ending_text(ending)}")]
        faults.append((begun, f"{ending_text(ending)}, and later pairs were not tried"))
    if faults:
        return _broken(faults, ends, level)
    if not done:
        return [COPY.skipped("no two of these GPUs claim peer access")]
    low, high = min(copy.GBps for copy in done), max(copy.GBps for copy in done)
    rates = {f"{ends[copy.source].label} to {ends[copy.target].label}": round(copy.GBps, 1) for copy in done}
    return _slow(done, ends) or [
        COPY.passed(f"peer copies are intact, at {low:.0f} to {high:.0f} GB/s", evidence={"GBps": rates})
    ]


def _broken(faults: Sequence[tuple[tuple[int, int], str]], ends: Mapping[int, CopyEnd], level: str) -> list[Finding]:
    """One finding, since one bad setting breaks every pair. It fails if NCCL would use such a path."""
    if not faults:
        return []
    used = [((a, b), what) for (a, b), what in faults if uses_p2p(ends[a].links, ends[b].links, level) is not False]
    (source, target), what = (used or faults)[0]
    link = ends[source].links.link_to(ends[target].links)
    more = f" So did {counted(len(faults) - 1, 'other')}." if len(faults) > 1 else ""
    return [
        (COPY.failed if used else COPY.warned)(
            Cause.P2P_BROKEN,
            f"A copy from {ends[source].label} to {ends[target].label} over {link} {what}.{more}"
            + ("" if used else " NCCL does not use P2P at that distance, but tensor.to() does."),
            fix="Exclude the node, and have its NVLinks checked." if link.startswith("NV") else None,
            evidence={"pairs": [[ends[each].label for each in pair] for pair, _ in faults]},
        )
    ]


def _slow(done: Sequence[PeerCopy], ends: Mapping[int, CopyEnd]) -> list[Finding]:
    """Copies over one kind of link should be alike."""

    def link(copy: PeerCopy) -> str:
        return ends[copy.source].links.link_to(ends[copy.target].links)

    def usual(copy: PeerCopy) -> float:
        return median_high(other.GBps for other in done if link(other) == link(copy))

    worst = min(done, key=lambda copy: copy.GBps / usual(copy))
    if worst.GBps >= _SLOW * usual(worst):
        return []
    return [
        COPY.warned(
            Cause.SLOW_TRANSPORT,
            f"A copy from {ends[worst.source].label} to {ends[worst.target].label} runs at {worst.GBps:.1f} GB/s, "
            f"and others over {link(worst)} at {usual(worst):.1f}.",
            fix="Have the links of those GPUs checked: nvidia-smi nvlink -e; lspci -vv.",
        )
    ]
