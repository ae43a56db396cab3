"""Works out which rank each event is about, from the lines that give a process two of its names."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import replace

from preflight.explain.events import Event
from preflight.explain.lines import NOBODY, Who

_MOST_NAMESAKES = 8
_RANK_FILE = re.compile(r"(?<![a-z])(?<!local_)(?<!node_)rank[-_.]?(\d{1,7})(?!\d)[^/]*(?:/std(?:out|err)[^/]*)?$")
# torchrun's --log-dir, and paddle's.
_LOCAL_RANK_FILE = re.compile(r"(?:attempt_\d+/|workerlog\.)(\d{1,3})(?:/[^/]+)?$")


def short(host: str) -> str:
    """A host's name without its domain. An address stays whole."""
    return host if re.fullmatch(r"[\d.]+|.*:.*", host) else host.partition(".")[0]


def process(event: Event) -> Hashable | None:
    """Equal for two events of one process; None if the line could be anybody's."""
    who = event.who
    if who.rank is not None:
        return who.rank
    if who.pid is not None:
        return who.host or event.file, "pid", who.pid
    if who.local_rank is not None:
        return who.host or event.file, who.task, who.local_rank
    return None if who.task is None else ("task", who.task)


def identified(events: list[Event], several_files: bool) -> list[Event]:
    """The same events, each with all that the logs tell of its process."""
    events = [_with(event, _own_names(event)) for event in events]
    known = _Directory(events)
    events = [_with(event, known.completed(event)) for event in events]
    if _tasks_are_ranks(events):
        events = [_with(event, event.who.plus(Who(rank=event.who.task))) for event in events]
    owners = _owners(events) if several_files else {}
    events = [_with(each, each.who.plus(owners.get(each.file, NOBODY))) for each in events]
    hosts = _sole((event.who.rank, event.who.host) for event in events if event.who.rank is not None)
    return [_with(event, event.who.plus(Who(host=hosts.get(event.who.rank)))) for event in events]


def _with(event: Event, who: Who) -> Event:
    return event if who == event.who else replace(event, who=who)


def _own_names(event: Event) -> Who:
    who = event.who._replace(host=event.who.host and short(event.who.host))
    if event.id == "first-collective":
        who = who.plus(Who(rank=event.number("member")))
    if "pid" in event.fields or "report" in event.fields:
        return who
    if named := _RANK_FILE.search(event.file):
        return who.plus(Who(rank=int(named[1])))
    if named := _LOCAL_RANK_FILE.search(event.file):
        return who.plus(Who(local_rank=int(named[1])))
    return who


def _sole(pairs: Iterable[tuple[Hashable, str | None]]) -> dict[Hashable, str]:
    """The keys that have just one value."""
    values: defaultdict[Hashable, set[str]] = defaultdict(set)
    for key, value in pairs:
        if value is not None:
            values[key].add(value)
    return {key: each.pop() for key, each in values.items() if len(each) == 1}


class _Directory:
    """Ranks, under each of their other names. A name that two ranks share identifies neither."""

    def __init__(self, events: list[Event]) -> None:
        self._ranks: defaultdict[Hashable, dict[int, Who]] = defaultdict(dict)
        # NCCL numbers a process anew in each communicator, and only the largest is the job.
        world = max((event.number("world") or 0 for event in events if "member" in event.fields), default=0)
        for event in events:
            who = event.who
            if event.id == "communicator" and event.number("world") == world:
                who = who.plus(Who(rank=event.number("member")))
            if who.rank is not None:
                for name in _names(event.file, who):
                    self._ranks[name][who.rank] = who.plus(self._ranks[name].get(who.rank, NOBODY))

    def completed(self, event: Event) -> Who:
        for name in _names(event.file, event.who):
            known = self._ranks.get(name, {})
            whos = known.values() if len(known) <= _MOST_NAMESAKES else []
            fitting = [who for who in whos if who.plus(event.who) == event.who.plus(who)]
            if len(fitting) == 1:
                return event.who.plus(fitting[0])
        return event.who


def _names(file: str, who: Who) -> Iterator[Hashable]:
    if who.pid is not None:
        yield file, who.task, "pid", who.pid
        yield file, "pid", who.pid
        if who.host:
            yield who.host, "pid", who.pid
    if who.local_rank is not None:
        yield file, who.task, "local", who.local_rank


def _tasks_are_ranks(events: list[Event]) -> bool:
    """Not if srun started a launcher on each node, or any line shows a task with another rank."""
    if any(event.id == "terminated" and "pid" in event.fields for event in events):
        return False
    whos = [event.who for event in events]
    return all(who.local_rank is None and (None in (who.task, who.rank) or who.task == who.rank) for who in whos)


def _owners(events: list[Event]) -> dict[str, Who]:
    """The files that hold a single process's output, so that their unsigned lines are its lines too."""
    writers: defaultdict[str, dict[Hashable, Who]] = defaultdict(dict)
    for event in events:
        if (key := process(event)) is not None:
            writers[event.file][key] = event.who.plus(writers[event.file].get(key, NOBODY))
    shared = {event.file for event in events if "tasks" in event.fields or event.id in ("torchrun-row", "terminated")}
    return {file: each.popitem()[1] for file, each in writers.items() if len(each) == 1 and file not in shared}
