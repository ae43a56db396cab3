"""Which nodes a job with `--use-nodes` keeps. The leader decides, in the round that ends an attempt."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import field

from preflight.model import Cause, Check, Finding, TaskInfo
from preflight.model.causes import EXCLUDES
from preflight.model.frozen import frozen
from preflight.model.measurements import Measurements
from preflight.model.report import Summary
from preflight.model.text import counted
from preflight.report.peers import against_peers
from preflight.runtime.task_rules import is_internal

_ENOUGH = Check("launch.use-nodes", "Does the job have as many nodes as --use-nodes says?")
_LAUNCH_MISTAKES = (Cause.RANK_DUPLICATE, Cause.WORLD_SIZE_MISMATCH, Cause.LAUNCHED_TWICE)
"""The tasks' numbers cannot be trusted after one of these."""
_OF_A_LINK = (Cause.SLOW_LINK, Cause.PEER_UNREACHABLE, Cause.MTU_MISMATCH)
_MOST_FAULTS, _MOST_RATES = 20, 64
"""Every task is sent these."""


@frozen
class Selection:
    """With nothing `dropped`, the attempt's verdict is the job's."""

    nodes_present: int
    dropped: tuple[int, ...] = ()
    """Tasks, by the launcher's numbers."""
    dropped_hosts: tuple[str, ...] = ()
    faults: tuple[Finding, ...] = ()
    measurements: Measurements = field(default_factory=Measurements)
    """What was found, and measured, on those hosts."""


def too_few_nodes(nodes: int, wanted: int) -> Finding:
    message = f"--use-nodes is {wanted}, but the job has only {counted(nodes, 'node')}."
    fix = f"Start it on {wanted} nodes and a spare one, as with `srun -N{wanted + 1}`."
    return _ENOUGH.failed(Cause.WORLD_SIZE_MISMATCH, message, fix=fix)


def best_first(hosts: Sequence[str], summary: Summary) -> list[str]:
    """Hosts with a warning about their hardware come last, and before them the slowest. Equals keep their order."""
    suspect = Counter(
        host for found in summary.findings if found.cause and EXCLUDES in found.cause.policy for host in found.hosts
    )
    paths = {(path.source, path.target): path.gbit_per_s for path in summary.paths}
    shares = against_peers({rate.host: rate.share for rate in summary.node_rates}, paths)
    return sorted(hosts, key=lambda host: (suspect[host], -shares.get(host, 1)))


def select(summary: Summary, present: Mapping[int, TaskInfo], task_hosts: Sequence[str], wanted: int) -> Selection:
    """`present` are the tasks of this round, by the launcher's numbers. `task_hosts` has "" for an unknown host.

    A failure costs only its culprits: it may have kept later stages from finding another, which then needs a spare.
    """
    hosts = list(dict.fromkeys(task.host for task in present.values()))
    nothing = Selection(len(hosts))
    if failures := [found for found in summary.findings if found.fails(summary.strict)]:
        if any(found.cause in _LAUNCH_MISTAKES or is_internal(found) for found in failures):
            return nothing
        bad = _culprits(failures, present.values(), best_first(hosts, summary)) | _incomplete(present, task_hosts)
        kept = set(hosts) - bad
    else:
        kept = set(best_first(hosts, summary)[:wanted])
    dropped = [number for number in range(len(task_hosts)) if number not in present or present[number].host not in kept]
    if len(kept) < wanted or not dropped:
        return nothing
    names = {task_hosts[number] for number in dropped} - {""}
    faults = [found for found in summary.findings if found.cause and _only_on(found, names, kept, summary.strict)]
    faults = [found.model_copy(update={"status": "fail"}) if found.fails(summary.strict) else found for found in faults]
    faults.sort(key=lambda found: not found.fails())
    paths = [path for path in summary.paths if path.source in names or path.target in names]
    rates = [rate for rate in summary.node_rates if rate.host in names]
    measured = Measurements(paths=paths[:_MOST_RATES], node_rates=rates[:_MOST_RATES])
    return Selection(len(hosts), tuple(dropped), tuple(sorted(names)), tuple(faults[:_MOST_FAULTS]), measured)


def _only_on(found: Finding, dropped: set[str], kept: set[str], strict: bool) -> bool:
    """A warning that is about a kept host too will be found again."""
    return found.fails(strict) or (bool(dropped.intersection(found.hosts)) and kept.isdisjoint(found.hosts))


def _culprits(failures: Sequence[Finding], tasks: Collection[TaskInfo], ranking: Sequence[str]) -> set[str]:
    host_of = {rank: task.host for task in tasks for rank in task.ranks}
    culprits: set[str] = set()
    links = []
    for found in failures:
        hosts = set(found.hosts) or {host_of[rank] for rank in found.ranks if rank in host_of}
        if found.cause in _OF_A_LINK and len(hosts) == 2:
            links.append(hosts)
        else:
            culprits |= hosts
    for ends in links:  # Without one of its ends, a link is not used.
        if culprits.isdisjoint(ends):
            culprits.update([host for host in ranking if host in ends][-1:])
    return culprits


def _incomplete(present: Mapping[int, TaskInfo], task_hosts: Sequence[str]) -> set[str]:
    """Hosts that have lost a task. One that never came, from nobody knows where, is missed where tasks are fewest."""
    lost = {host for number, host in enumerate(task_hosts) if number not in present}
    counts = Counter(task.host for task in present.values())
    most = max(counts.values()) if "" in lost else 0
    return lost | {host for host, count in counts.items() if count < most}
