"""Compares the ranks' stacks. Those that wait for the others are victims, so the culprit is a rank that does not."""

from collections.abc import Sequence

from preflight.model import Blame, Cause, Check, Finding, Gathered, grouped
from preflight.model.frozen import frozen
from preflight.model.text import clipped, counted, host_ranges, number_ranges, ranks_text
from preflight.stages.stacks.facts import NodeSample, Place, Sample

READ = Check("stacks.read", "Can the stacks of the training's ranks be read?")
COMPARE = Check(
    "stacks.compare",
    "Does the job move, and if not, which rank is not where the others are?",
    otherwise="needs stacks.read",
)

_SHOWN = 3
_KEPT = 16


@frozen
class Rank:
    host: str
    number: int | None
    """None for all, unless every process has one of its own. mp.spawn, for one, passes it as an argument."""
    sample: Sample

    @property
    def place(self) -> Place:
        assert self.sample.place
        return self.sample.place


def ranks_of(nodes: Gathered[NodeSample]) -> list[Rank]:
    found = {(task.node, each.process.pid): (task.host, each) for task, node in nodes for each in node.samples}
    numbers = {each.process.rank for _, each in found.values()}
    known = None not in numbers and len(numbers) == len(found)
    return [Rank(host, each.process.rank if known else None, each) for host, each in found.values()]


def world_of(ranks: Sequence[Rank]) -> int:
    """0 if the ranks have no numbers."""
    return max(
        (max(each.sample.process.world or 0, each.number + 1) for each in ranks if each.number is not None), default=0
    )


def settled(nodes: Gathered[NodeSample]) -> bool:
    """A longer look could not change the verdict."""
    return any(node.problem for _, node in nodes) or all(each.sample.moved for each in ranks_of(nodes))


def _works(rank: Rank) -> bool:
    """One that only twitches may be polling. One that leaves a collective, however briefly, has got through it."""
    return rank.sample.moved and (not rank.sample.stuck or bool(rank.place.waits_in))


def readable(nodes: Gathered[NodeSample]) -> list[Finding]:
    """A node that cannot be read is not at fault for the hang, so none is blamed."""
    troubled = grouped((post for post in nodes if post[1].problem), lambda post: (post[1].problem, post[1].fix))
    if troubled:
        return [
            READ.failed(Cause.UNKNOWN, f"On {host_ranges(task.host for task, _ in posts)}: {problem}", fix=fix)
            for (problem, fix), posts in list(troubled.items())[:_SHOWN]
        ]
    if ranks := ranks_of(nodes):
        return [READ.passed(f"{counted(len(ranks), 'rank')} on {counted(len({each.host for each in ranks}), 'host')}")]
    message = f"No training process of this user was found on {host_ranges(task.host for task, _ in nodes)}."
    fix = "Start it beside the job, as its user and in its container: srun --overlap --jobid=JOB. Or give --pid PID."
    return [READ.failed(Cause.UNKNOWN, message, fix=fix)]


def compare(nodes: Gathered[NodeSample], seconds: int) -> Finding:
    ranks = ranks_of(nodes)
    if stopped := [each for each in ranks if each.sample.stopped]:
        message = f"{_subject(stopped)} stopped, by SIGSTOP or a debugger, at {stopped[0].place.line}."
        return _failed(Cause.RANK_STALLED, message, stopped, ranks, f"kill -CONT {stopped[0].sample.process.pid}")
    held = [each for each in ranks if not each.sample.moved]
    if not held:
        return COMPARE.passed(f"the job is not hung: {counted(len(ranks), 'rank')} moved within {seconds} s")
    waiting = [each for each in held if each.place.waits_in]
    stuck = [each for each in ranks if each.sample.stuck and not each.place.waits_in]
    working = [each for each in ranks if (_works(each) if waiting else each.sample.moved)]
    if working and (not waiting or not stuck or any(each.place.waits_in for each in working)):
        message = f"{_subject(working)} still at work, mostly at {working[0].place.line}. For {seconds} s:"
        fix = "Look again in a minute. If nothing has changed, those that work are in a loop that does not end."
        return COMPARE.warned(Cause.RANK_STALLED, f"{message}\n{_where(held)}", fix=fix, blame=_blame(working))
    # On a GPU, a rank may wait in any call that needs a result.
    unsure = len(stuck) > len(waiting) and any(each.sample.on_gpu and not each.place.in_loader for each in stuck)
    if waiting and stuck and not unsure:
        return _stalled(stuck, ranks, seconds)
    if absent := _absent(nodes, ranks):
        return absent
    most, *rest = _groups(ranks)
    odd = [each for group in rest for each in group]
    if 0 < len(odd) < len(most):
        return _mismatched(odd, ranks) if all(each.place.waits_in for each in odd) else _stalled(odd, ranks, seconds)
    return _undecided(ranks, seconds)


def _stalled(culprits: Sequence[Rank], ranks: Sequence[Rank], seconds: int) -> Finding:
    blamed = set(culprits)
    others = [each for each in ranks if each not in blamed]
    message = f"{_where(culprits)}\n{_where(others)}\nThe job has not moved for {seconds} s."
    fix = "Find what that line waits for. It may be work that only some ranks do, a lock, or a filesystem."
    if any(each.place.in_loader for each in culprits):
        fix = "Find what the dataset waits for: a filesystem, a download, or a lock that was held across the fork."
    return _failed(Cause.RANK_STALLED, message, culprits, ranks, fix)


def _mismatched(culprits: Sequence[Rank], ranks: Sequence[Rank]) -> Finding:
    blamed = set(culprits)
    others = [each for each in ranks if each not in blamed]
    return _failed(Cause.COLLECTIVE_MISMATCH, f"{_where(culprits)}\n{_where(others)}", culprits, ranks)


def _absent(nodes: Gathered[NodeSample], ranks: Sequence[Rank]) -> Finding | None:
    if not (absent := set(range(world_of(ranks))) - {each.number for each in ranks}):
        return None
    hosts = grouped(ranks, lambda each: each.host)
    empty = {task.host for task, _ in nodes} - hosts.keys()
    message = f"No process was found for {clipped(ranks_text(absent), 80)}.\n{_where(ranks)}"
    if len(absent) >= (len(empty) + 1) * max(map(len, hosts.values())):
        return COMPARE.failed(Cause.UNKNOWN, message, fix="Start preflight stacks on every node of the job.")
    fix = "Read that rank's own output: it has ended, or never started."
    return COMPARE.failed(Cause.RANK_MISSING, message, fix=fix, blame=Blame(absent, empty))


def _undecided(ranks: Sequence[Rank], seconds: int) -> Finding:
    calls = {each.place.waits_in for each in ranks}
    message = f"{_where(ranks)}\nNo rank has moved for {seconds} s, and none stands out."
    if len(calls) > 1 and all(calls):
        blame = Blame(candidates=[_names(group) for group in _groups(ranks)[:_KEPT]])
        return COMPARE.failed(Cause.COLLECTIVE_MISMATCH, message, blame=blame, evidence=_evidence(ranks))
    fix = "If one step can take this long, look for longer: --op-timeout 120.\n"
    if all(calls):
        fix += (
            "Else a GPU or the network has stopped, or the calls differ: give the flight recorder's dumps to explain."
        )
    return _failed(Cause.UNKNOWN if all(calls) else Cause.RANK_STALLED, message, [], ranks, fix.strip())


def _failed(cause: Cause, message: str, culprits: Sequence[Rank], ranks: Sequence[Rank], fix: str = "") -> Finding:
    return COMPARE.failed(cause, message, fix=fix, blame=_blame(culprits), evidence=_evidence(ranks))


def _blame(ranks: Sequence[Rank]) -> Blame:
    return Blame([each.number for each in ranks if each.number is not None], [each.host for each in ranks])


def _groups(ranks: Sequence[Rank]) -> list[list[Rank]]:
    """Those with one stack, the most first."""
    return sorted(grouped(ranks, lambda each: each.place.key).values(), key=len, reverse=True)


def _evidence(ranks: Sequence[Rank]) -> dict[str, object]:
    return {
        "stacks": [{"who": _names(group), "frames": list(group[0].place.stack)} for group in _groups(ranks)[-_KEPT:]]
    }


def _names(ranks: Sequence[Rank]) -> str:
    if numbers := [each.number for each in ranks if each.number is not None]:
        return clipped(ranks_text(numbers), 60)
    pids = clipped(number_ranges(each.sample.process.pid for each in ranks), 40)
    return f"pid{'s' if len(ranks) > 1 else ''} {pids} on {clipped(host_ranges(each.host for each in ranks), 40)}"


def _subject(ranks: Sequence[Rank]) -> str:
    names = _names(ranks)
    return f"{names[0].upper()}{names[1:]} {'are' if len(ranks) > 1 else 'is'}"


def _where(ranks: Sequence[Rank]) -> str:
    lines = []
    for group in _groups(ranks)[:_SHOWN]:
        place, worker = group[0].place, group[0].sample.worker_line
        inside = f"in {place.waits_in}, " if place.waits_in else "in the dataloader, " if place.in_loader else ""
        lines.append(
            f"{_subject(group)} {inside}at {place.line}." + (f"\nIts worker is at {worker}." if worker else "")
        )
    return "\n".join(lines)
