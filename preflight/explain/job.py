"""The job as its logs show it: its ranks, its troubles, and which of those were only consequences."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Hashable, Iterable
from functools import cached_property

from preflight.explain.events import Event
from preflight.explain.identity import identified, process
from preflight.explain.scan import Logs
from preflight.explain.signatures import ASIDES, Role
from preflight.model.causes import Cause

FIRST_HAND = (Role.FAULT, Role.CRASH, Role.EXCEPTION)
COMPLAINTS = (Role.WAITED, Role.LOST)

_MOST_RANKS = 1 << 17
_NO_TROUBLE = (*ASIDES, Role.WARNING, Role.HARMLESS, Role.UNRECOGNISED)
_WENT_ON = 1000
"""A job that writes this many lines without trouble has survived what came before them."""
_IGNORED_TRACEBACK = 40
_WHILE_STARTING = (Cause.PORT_IN_USE, Cause.NAME_RESOLUTION, Cause.MASTER_UNREACHABLE, Cause.RANK_MISSING)
_ALSO_AFTER_A_FAILURE = (*_WHILE_STARTING, Cause.GPU_BUSY, Cause.DATALOADER_BROKEN)
"""What a job meets as it is torn down or restarted."""


def earliest(events: Iterable[Event]) -> Event:
    first, *others = events
    for event in others:
        if event.before(first):
            first = event
    return first


class _Firsts:
    """The earliest of some events in each file, which is enough to ask whether any came before another event."""

    def __init__(self, events: Iterable[Event]) -> None:
        self._in_file: dict[str, Event] = {}
        for event in events:
            self._in_file.setdefault(event.file, event)
        timed = [event for event in self._in_file.values() if event.time]
        self._overall = [earliest(timed)] if timed else []

    def precede(self, event: Event) -> bool:
        own = self._in_file.get(event.file)
        return any(first.before(event) for first in [*self._overall, *([own] if own else [])])


class Job:
    def __init__(self, logs: Logs) -> None:
        self.logs = logs
        self.events = identified(logs.events, several_files=len(logs.lengths) > 1)
        troubles = _real([event for event in self.events if event.role not in _NO_TROUBLE], self.events)
        survived = _survived(troubles, self.having(Role.PROGRESS, among=self.events), logs.lengths)
        remaining = [event for event in troubles if event not in survived]
        # If the job failed and nothing else says why, it did not survive after all.
        if remaining and all(event.role is Role.TEARDOWN for event in remaining):
            survived, remaining = set(), troubles
        self.survived = [event for event in troubles if event in survived]
        self.troubles = remaining

    def having(self, *roles: Role, among: list[Event] | None = None) -> list[Event]:
        return [event for event in (self.troubles if among is None else among) if event.role in roles]

    def named(self, signature: str) -> list[Event]:
        return [event for event in self.events if event.id == signature]

    @cached_property
    def seen_ranks(self) -> set[int]:
        return {event.who.rank for event in self.events if event.who.rank is not None and event.who.rank < _MOST_RANKS}

    @cached_property
    def world(self) -> int | None:
        """The job's size, if a line gives one that fits the ranks seen."""
        sizes = [event.number("world") or 0 for event in self.events]
        sizes += [(event.number("count") or 0) + 1 for event in self.named("gloo-group")]
        size = max(sizes, default=0)
        return size if max(self.seen_ranks, default=0) < size <= _MOST_RANKS else None

    @cached_property
    def ranks(self) -> set[int]:
        """Those that must exist."""
        return set(range(self.world or max(self.seen_ranks, default=-1) + 1))

    @cached_property
    def hosts(self) -> dict[int | None, str]:
        return {event.who.rank: event.who.host for event in self.events if event.who.host}

    @cached_property
    def originals(self) -> list[Event]:
        """The troubles that did not follow from an earlier one."""
        echoes = _Echoes(self.troubles)
        return [event for event in self.troubles if not echoes.include(event)]


class _Echoes:
    """Tells the troubles that a process had only because another failed first."""

    def __init__(self, troubles: list[Event]) -> None:
        self._own: defaultdict[Hashable, dict[Role, Event]] = defaultdict(dict)
        for event in troubles:
            if event.id not in ("traceback", "local-peer-closed", "failed", "abort", "told-of-timeout"):
                self._own[process(event)].setdefault(event.role, event)
        distress = (*COMPLAINTS, Role.SYMPTOM, Role.VAGUE, Role.STOPPED)
        self._distress = _Firsts(each for each in troubles if each.role in distress and each.id != "traceback")
        self._timeouts = _Firsts(each for each in troubles if each.role is Role.WAITED)
        self._losses = _Firsts(each for each in troubles if each.role is Role.LOST)
        self._job_cancelled = _Firsts(each for each in troubles if each.id == "terminated" and "pid" not in each.fields)
        failures = _Firsts(each for each in troubles if each.role in (*FIRST_HAND, *COMPLAINTS))
        self._torn_down = _Firsts(each for each in troubles if each.role is Role.TEARDOWN and failures.precede(each))

    def include(self, event: Event) -> bool:
        if event.signature.cause in _ALSO_AFTER_A_FAILURE and self._torn_down.precede(event):
            return True
        if event.role is Role.FAULT:
            return event.signature.likely and self._after_own(event, *COMPLAINTS)
        if event.role in (Role.SYMPTOM, Role.VAGUE):
            unsure = event.signature.likely or event.role is Role.VAGUE
            return self._timeouts.precede(event) or (unsure and self._losses.precede(event))
        return event.role in (Role.CRASH, Role.EXCEPTION) and self._died_of_another(event)

    def _died_of_another(self, event: Event) -> bool:
        if "report" in event.fields and self._timeouts.precede(event):
            return True
        if event.id == "sigkill" and self._job_cancelled.precede(event):
            return True
        if process(event) is None:
            return self._distress.precede(event)
        return self._after_own(event, *COMPLAINTS, Role.SYMPTOM, Role.VAGUE, Role.TEARDOWN)

    def _after_own(self, event: Event, *roles: Role) -> bool:
        own = self._own.get(process(event), {}) if process(event) is not None else {}
        # A launcher reports a death after it happened, in whatever file.
        reported = "report" in event.fields
        return any(
            not event.before(own[role]) if reported and role is not Role.TEARDOWN else own[role].before(event)
            for role in roles
            if role in own
        )


def _real(troubles: list[Event], events: list[Event]) -> list[Event]:
    """Without the lines that look like trouble, but that healthy jobs print too."""
    ignored = _Lines(event for event in events if event.id == "ignored-exception")
    closings = [event for event in troubles if event.id == "local-peer-closed"]
    # At a normal exit every process closes its connections; it is a loss if several see the same one go alone.
    one_left = len({event.fields["peer_local_rank"] for event in closings}) == 1 < len(set(map(process, closings)))
    if closings == troubles and any(event.id in ("destroyed", "finished") for event in events):
        return []

    # The store's host may leave first when the job is done, and the others then complain.
    done = any(event.id == "finished" for event in events) and all(event.id == "store-closed" for event in troubles)
    details = {(event.file, event.line, process(event)) for event in troubles if event.signature.generic}
    details -= {(event.file, event.line, process(event)) for event in troubles if event.id == "traceback"}

    def is_real(event: Event) -> bool:
        if event.role is Role.EXCEPTION and (event.file, event.line + 1, process(event)) in details:
            return False
        if event.role is Role.EXCEPTION or event.id == "traceback":
            # A traceback's first frame may be what shows that it is harmless.
            until = event.line + 1 if event.id == "traceback" else event.line
            return not ignored.any_in(event.file, event.line - _IGNORED_TRACEBACK, until)
        if event.id == "still-joining":
            return event.number("count") != event.number("world")
        return one_left or event.id != "local-peer-closed"

    return [] if done else list(filter(is_real, troubles))


class _Lines:
    """The line numbers of some events, by file."""

    def __init__(self, events: Iterable[Event]) -> None:
        self._lines: defaultdict[str, list[int]] = defaultdict(list)
        for event in events:
            self._lines[event.file].append(event.line)

    def next_after(self, file: str, line: int) -> int | None:
        lines = self._lines[file]
        return lines[at] if (at := bisect_right(lines, line)) < len(lines) else None

    def any_in(self, file: str, after: int, until: int) -> bool:
        return (line := self.next_after(file, after)) is not None and line <= until


def _survived(troubles: list[Event], progress: list[Event], lengths: dict[str, int]) -> set[Event]:
    """The troubles that the job got over: retries that succeeded, and exceptions that were caught."""
    serious = _Lines(event for event in troubles if not event.signature.survivable)
    fatal = _Lines(event for event in troubles if event.role not in FIRST_HAND and not event.signature.survivable)
    first_hand = _Lines(event for event in troubles if event.role in FIRST_HAND)
    steps, finishes = _Lines(progress), _Lines(event for event in progress if event.id == "finished")

    in_training = _Lines(
        event
        for event in troubles
        if event.id in ("watchdog", "gloo-timeout", "gpu-allocation", "kernel-bug")
        or (event.role is Role.EXCEPTION and event.who.rank is not None)
    )

    def got_over(event: Event) -> bool:
        file, line, end = event.file, event.line, lengths[event.file]
        next_trouble = serious.next_after(file, line)
        went_on = (next_trouble or end) - line >= _WENT_ON
        if not event.signature.survivable:
            finished = finishes.any_in(file, line, end) and not fatal.any_in(file, line - 1, end)
            return event.role is Role.FAULT and (
                finished or (went_on and first_hand.any_in(file, line + _WENT_ON, end))
            )
        # Other ranks' progress may be written after an exception that ends the job.
        if event.role is Role.EXCEPTION:
            return went_on or (not next_trouble and finishes.any_in(file, line, end))
        reached = (steps, in_training) if event.signature.cause in _WHILE_STARTING else (steps,)
        return went_on or any(lines.any_in(file, line, next_trouble or end) for lines in reached)

    return set(filter(got_over, troubles))
