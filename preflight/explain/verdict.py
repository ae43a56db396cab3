"""What a rule concludes, and the words that it uses for processes."""

from collections.abc import Iterable, Sequence

from preflight.explain.events import Event
from preflight.explain.evidence import Confidence
from preflight.explain.lines import Who
from preflight.model.causes import Cause
from preflight.model.frozen import frozen
from preflight.model.text import clipped, counted, host_ranges, number_ranges, ranks_text

STACKS = "srun --overlap --jobid=JOB python -m preflight stacks"

_LONGEST_LIST = 60


@frozen
class Diagnosis:
    cause: Cause
    confidence: Confidence
    message: str
    proof: Sequence[Event]
    culprits: Sequence[Who] = ()
    also: Sequence[Cause] = ()
    fix: str = ""


def meaning(event: Event) -> str:
    return event.signature.means.format_map(event.fields)


def rank_list(ranks: Iterable[int]) -> str:
    distinct = set(ranks)
    text = ranks_text(distinct)
    return text if len(text) <= _LONGEST_LIST else counted(len(distinct), "rank")


def names(whos: Iterable[Who]) -> str:
    """Processes, by the best name that the logs have for them: "ranks 1-3", "local rank 7 on gpu4", or nothing."""
    distinct = set(whos)
    if ranks := [who.rank for who in distinct if who.rank is not None]:
        return rank_list(ranks)
    hosts = clipped(host_ranges(who.host for who in distinct if who.host), _LONGEST_LIST)
    for field, noun in (("local_rank", "local rank"), ("pid", "pid"), ("task", "task")):
        if numbers := {getattr(who, field) for who in distinct} - {None}:
            listed = f"{noun}{'s' if len(numbers) > 1 else ''} {clipped(number_ranges(numbers), _LONGEST_LIST)}"
            return f"{listed} on {hosts}" if hosts else listed
    return hosts
