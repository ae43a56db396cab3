"""The report of NCCL's `ncclras`, as text or JSON: processes that do not answer, and ranks that are behind."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pydantic import BaseModel, ValidationError

from preflight.explain.events import Event, stated
from preflight.explain.lines import Who
from preflight.explain.verdict import STACKS, Diagnosis, names
from preflight.model.causes import Cause
from preflight.model.frozen import frozen

MARKS = (b"MISMATCH", b"Communicators... (")
_TEXT_MARK = re.compile(rb"^Communicators\.\.\. \(|^ *#\d+-\d+ \(\w{16}\) (?:MISMATCH|INCOMPLETE)", re.MULTILINE)
_GROUP = re.compile(r"(\d{1,6}) +1 +\d+ +[\d-]+ +(\d{1,7}) +\d+ +[A-Z]+ +[A-Z]+")
_SECTION = re.compile(r"(?:#(\d{1,6})-\d+ \((\w+)\) )?(DEAD|INCOMPLETE|MISMATCH|ERROR|TIMEOUT)")
_OPERATION = re.compile(r"Communicator ranks have different (\w+)")
_COUNT = re.compile(r"(?:(\d{1,7}) ranks have|Rank \d+ has) (?:launched up to operation (\d{1,19})|not launched any)")
_RANK = re.compile(r"Rank (\d{1,7}) .*?managed by process (\d{1,7}) on node (\S{1,253})")
_PROCESS = re.compile(r"Process (\d{1,7}) on node (\S{1,253}) managing")


class Outlier(NamedTuple):
    """A rank that has launched `lead` more operations of one kind than most of its communicator."""

    event: Event
    communicator: str
    op: str
    lead: int


@frozen
class Report:
    silent: Sequence[Event]
    outliers: Sequence[Outlier]
    counts: frozenset[tuple[str, str, int]]


class _Rank(BaseModel):
    rank: int
    host: str
    pid: int
    collective_counts: dict[str, int] = {}


class _Communicator(BaseModel):
    hash: str
    size: int
    ranks: list[_Rank]
    missing_ranks: list[_Rank] = []


class _Json(BaseModel):
    communicators: list[_Communicator]


def is_json(head: bytes) -> bool:
    return head.lstrip().startswith(b"{") and b'"communicators_count"' in head


def from_json(file: str, data: bytes) -> Report:
    """Raises ValueError, with the reason."""
    try:
        communicators = _Json.model_validate_json(data).communicators
    except ValidationError:
        raise ValueError("a report of ncclras that is damaged or cut short") from None
    processes = len({(rank.host, rank.pid) for each in communicators for rank in (*each.ranks, *each.missing_ranks)})
    silent, outliers, counts = list[Event](), list[Outlier](), set[tuple[str, str, int]]()
    for each in sorted(communicators, key=lambda each: -each.size):
        whole = each.size >= processes
        silent += [_event(file, rank, whole, "does not answer") for rank in each.missing_ranks]
        for op in dict.fromkeys(op for rank in each.ranks for op in rank.collective_counts):
            launched = Counter(rank.collective_counts.get(op, 0) for rank in each.ranks)
            usual = max(launched, key=lambda count: (launched[count], count))
            counts |= {(each.hash, op, count) for count in launched}
            for rank in each.ranks:
                if lead := rank.collective_counts.get(op, 0) - usual:
                    event = _event(file, rank, whole, f"has launched {usual + lead} {op}, and most have {usual}")
                    outliers.append(Outlier(event, each.hash, op, lead))
    return Report(silent, outliers, frozenset(counts))


def _event(file: str, rank: _Rank, whole: bool, text: str) -> Event:
    """A communicator's numbering is the job's only if it has every process."""
    return stated(file, 1, Who(rank=rank.rank if whole else None, host=rank.host, pid=rank.pid), text)


def from_text(file: str, block: bytes, first_line: int) -> Iterator[Report]:
    if any(mark in block for mark in MARKS) and _TEXT_MARK.search(block):
        for text in re.split(r"(?m)^(?=Job summary)", block.decode(errors="replace")):
            if _TEXT_MARK.search(text.encode()):
                yield _report(file, text, first_line)
            first_line += text.count("\n")


def _report(file: str, text: str, first_line: int) -> Report:
    silent, outliers, counts = list[Event](), list[Outlier](), set[tuple[str, str, int]]()
    total = re.search(r"\(total\)\n.* (\d{1,7})\n", text)
    whole = {row[1] for row in _GROUP.finditer(text) if total and row[2] == total[1]}
    group = communicator = section = op = ""
    usual: int | None = None
    count = 0
    for number, line in enumerate(map(str.strip, text.split("\n")), first_line):
        if found := _SECTION.fullmatch(line):
            group, communicator, section, op = found[1], found[2], found[3], ""
        elif found := _OPERATION.match(line):
            op, usual = "" if found[1] == "status" else found[1], None
        elif found := _COUNT.match(line):  # The most common count comes first.
            count = int(found[2] or 0)
            usual = count if usual is None else usual
            counts.add((communicator, op, count))
        if found := _RANK.match(line):
            who = Who(rank=int(found[1]) if group in whole else None, host=found[3], pid=int(found[2]))
        elif found := _PROCESS.match(line):
            who = Who(host=found[2], pid=int(found[1]))
        else:
            continue
        if section in ("DEAD", "INCOMPLETE"):
            silent.append(stated(file, number, who, line))
        elif op and usual is not None and count != usual:
            outliers.append(Outlier(stated(file, number, who, line), communicator, op, count - usual))
    return Report(silent, outliers, frozenset(counts))


def diagnose(reports: Sequence[Report]) -> Diagnosis | None:
    """The last report decides. The ranks of a healthy job differ too, so the one before it must show the same."""
    *earlier, last = reports
    if last.silent:
        culprits = [event.who for event in last.silent]
        message = f"NCCL's RAS gets no answer from {names(culprits)}: it is dead, frozen or cut off."
        return Diagnosis(
            Cause.RANK_CRASHED, "likely", message, last.silent, culprits, [Cause.RANK_STALLED, Cause.PEER_UNREACHABLE]
        )
    if not last.outliers or (earlier and earlier[-1].counts != last.counts):
        return None
    ahead = {
        (each.event.who.host, each.event.who.pid, each.communicator): each for each in last.outliers if each.lead > 0
    }
    behind = [each for each in last.outliers if each.lead < 0]
    swapped = [each for each in behind if (each.event.who.host, each.event.who.pid, each.communicator) in ahead]
    # One that is ahead in another communicator is waiting there.
    waiting = {key[:2] for key in ahead}
    late = [each for each in behind if (each.event.who.host, each.event.who.pid) not in waiting]
    chosen = swapped or late or list(ahead.values())
    culprits, first = [each.event.who for each in chosen], chosen[0]
    if swapped:
        other = ahead[first.event.who.host, first.event.who.pid, first.communicator].op
        message = f"NCCL's RAS shows that {names(culprits)} launched {other} where the others launched {first.op}."
        return Diagnosis(Cause.COLLECTIVE_MISMATCH, "likely", message, [each.event for each in chosen], culprits)
    return Diagnosis(
        Cause.RANK_STALLED if late else Cause.COLLECTIVE_MISMATCH,
        "likely",
        f"NCCL's RAS shows {names(culprits)} {'behind' if late else 'ahead of'} the others in {first.op} operations."
        + ("" if earlier else "\nA job that still runs can show this too: append a second report, and explain both."),
        [each.event for each in chosen],
        culprits,
        [Cause.COLLECTIVE_MISMATCH if late else Cause.RANK_STALLED],
        f"Find the line where it is: {STACKS}",
    )
