"""torch's flight-recorder dumps, one for each rank: the collectives that it entered last."""

import io
import json
import math
import os
import pickle
import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple, NoReturn

from pydantic import BaseModel

from preflight.explain.events import Event, stated
from preflight.explain.lines import Who
from preflight.explain.verdict import STACKS, Diagnosis, rank_list
from preflight.model.causes import Cause
from preflight.model.frozen import frozen
from preflight.model.grouping import grouped
from preflight.model.text import clipped

_KEPT = 64
"""Of each group's calls, this many from the first that did not finish, and as many before it."""
_MOST_RANKS = 1 << 17
_EVEN = ("all_reduce", "broadcast", "reduce", "_all_gather_base", "_reduce_scatter_base")
"""Operations whose size must be the same on every rank."""
_RANK = re.compile(r"([0-9]{1,6})(?:\.[a-z]+)?$")


class _Entry(BaseModel):
    process_group: tuple[str, str]
    collective_seq_id: int
    profiling_name: str
    input_sizes: list[list[int]] = []
    input_dtypes: list[str] = []
    state: str = ""
    retired: bool = False
    is_p2p: bool = False
    frames: Any = ()


class _Group(BaseModel):
    ranks: str


class _File(BaseModel):
    entries: list[_Entry] = []
    pg_config: dict[str, _Group] = {}


class _DataOnly(pickle.Unpickler):
    """A pickle can run code only through a name that it looks up."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError("it holds more than data")


class Call(NamedTuple):
    op: str
    size: str
    completed: bool
    """Only NCCL says so. gloo retires a call that timed out just as one that succeeded."""
    pending: bool
    place: str


@frozen
class Dump:
    file: str
    rank: int
    calls: dict[str, dict[int, Call]]
    """By group and sequence number."""
    members: dict[str, str]
    sends: bool
    """A send or a receive has not finished."""


def is_dump(head: bytes) -> bool:
    keys = b"pg_config" in head or b"collective_seq_id" in head
    return keys and bool(re.match(rb'\x80[\x02-\x05]|(?:\xef\xbb\xbf)?\s*\{\s*"\w+":\s*["\[{]', head))


def load(file: str, data: bytes) -> Dump:
    """Raises ValueError, with the reason."""
    if not (rank := _RANK.search(os.path.basename(file))):
        raise ValueError("a flight-recorder dump's name must end in its rank")
    try:
        content = _File.model_validate(_DataOnly(io.BytesIO(data)).load() if data[0] == 0x80 else json.loads(data))
    except Exception:  # A damaged pickle may raise anything.
        raise ValueError("a flight-recorder dump that is damaged, holds code, or is from before torch 2.4") from None
    calls = {}
    for group, entries in grouped((e for e in content.entries if not e.is_p2p), lambda e: e.process_group[0]).items():
        first = next((at for at, entry in enumerate(entries) if _is_pending(entry)), len(entries))
        kept = [*entries[max(first - _KEPT, 0) : first + _KEPT], entries[-1]]
        calls[group] = {entry.collective_seq_id: _call(entry) for entry in kept}
    members = {name: group.ranks for name, group in content.pg_config.items()}
    return Dump(file, int(rank[1]), calls, members, any(e.is_p2p and _is_pending(e) for e in content.entries))


def _is_pending(entry: _Entry) -> bool:
    return entry.state != "completed" and not (entry.retired and entry.profiling_name.startswith("gloo"))


def _call(entry: _Entry) -> Call:
    op = entry.profiling_name.rpartition(":")[2]
    count = sum(math.prod(shape[:16]) for shape in entry.input_sizes)
    size = f" of {count} {'/'.join(sorted(set(entry.input_dtypes)))}".rstrip() if op in _EVEN else ""
    frames = [each for each in entry.frames if isinstance(each, dict)] if isinstance(entry.frames, list) else []
    places = ((each.get("filename"), each.get("line")) for each in frames)
    own = (
        f"{file}:{line}"
        for file, line in places
        if isinstance(file, str) and isinstance(line, int) and file.endswith(".py") and "/torch/" not in file
    )
    return Call(
        clipped(op, 60), size, entry.state == "completed", _is_pending(entry), "/".join(next(own, "").split("/")[-2:])
    )


def diagnose(dumps: Iterable[Dump]) -> Diagnosis | None:
    by_rank = {dump.rank: dump for dump in dumps}
    groups: defaultdict[str, dict[int, Dump]] = defaultdict(dict)
    for dump in by_rank.values():
        for group in dump.calls:
            groups[group][dump.rank] = dump
    mismatches = (_mismatch(group, members) for group, members in groups.items())
    return next(filter(None, mismatches), None) or _stall(groups, by_rank)


def _proof(dump: Dump, group: str, seq: int) -> Event:
    call = dump.calls[group][seq]
    where = f", at {call.place}" if call.place else ""
    return stated(dump.file, 1, Who(rank=dump.rank), f"call {seq} of group {group} is {call.op}{call.size}{where}")


def _mismatch(group: str, members: dict[int, Dump]) -> Diagnosis | None:
    for seq in sorted({seq for dump in members.values() for seq in dump.calls[group]}):
        entered = (dump for dump in members.values() if seq in dump.calls[group])
        kinds = grouped(entered, lambda dump: "".join(dump.calls[group][seq][:2]))  # noqa: B023
        if len(kinds) > 1:
            sides = sorted(kinds.items(), key=lambda side: len(side[1]))
            odd = sides[:-1] if len(sides[-1][1]) > len(sides[-2][1]) else sides
            told = "; ".join(f"{rank_list(each.rank for each in side)} called {kind}" for kind, side in sides[-3:])
            return Diagnosis(
                Cause.COLLECTIVE_MISMATCH,
                "certain",
                f"The ranks disagree on call {seq} of group {clipped(group, 40)}: {told}.",
                [_proof(side[0], group, seq) for _, side in sides],
                [Who(rank=dump.rank) for _, side in odd for dump in side],
            )
    return None


def _members(group: str, present: dict[int, Dump]) -> set[int]:
    """gloo lists only its newest group, and without a name. Group 0 has every rank."""
    listed = next(iter(present.values())).members
    text = listed.get(group, listed.get("", "") if group == "0" else "")
    return {int(rank) for rank in re.findall(r"[0-9]{1,6}", text)[:_MOST_RANKS]} | present.keys()


def _stall(groups: dict[str, dict[int, Dump]], dumps: dict[int, Dump]) -> Diagnosis | None:
    """A rank that is behind in one group may be waiting in another, and is then a victim too."""
    behind: dict[int, tuple[str, int, Dump]] = {}
    waiting = {rank for rank, dump in dumps.items() if dump.sends}
    unfinished: list[Event] = []
    for group, present in groups.items():
        last = {rank: max(dump.calls[group]) for rank, dump in present.items()}
        leader = present[max(last, key=last.__getitem__)]
        top, members = last[leader.rank], _members(group, present)
        if leader.calls[group][top].completed:
            continue
        late = {rank for rank in members & dumps.keys() if last.get(rank, 0) < top}
        # A rank that is stuck or dead often leaves no dump. If most have none, they were just not given.
        absent = members - dumps.keys()
        if not late and len(absent) < len(present):
            late = absent
        if late:
            # On a GPU the others run ahead, so what counts is the first call that the last rank did not enter.
            seq = min(last.get(rank, top - 1) for rank in late) + 1
            waiting |= {rank for rank in last if last[rank] >= seq}
            behind |= dict.fromkeys(late, (group, seq if seq in leader.calls[group] else top, leader))
        elif all(dump.calls[group][last[rank]].pending for rank, dump in present.items()):
            unfinished.append(
                _proof(leader, group, min(seq for seq, call in leader.calls[group].items() if call.pending))
            )
    if culprits := behind.keys() - waiting:
        group, seq, leader = behind[min(culprits)]
        lacking = "" if culprits <= dumps.keys() else ", or left no dump"
        return Diagnosis(
            Cause.RANK_STALLED,
            "likely",
            f"{rank_list(culprits).capitalize()} never entered call {seq} of group {clipped(group, 40)} "
            f"({leader.calls[group][seq].op}){lacking}, and {rank_list(waiting)} waited there or behind it.",
            [_proof(leader, group, seq), *_last_calls(dumps.get(min(culprits)), group)],
            [Who(rank=rank) for rank in culprits],
            [Cause.RANK_CRASHED, Cause.COLLECTIVE_MISMATCH],
            f"Read that rank's own output, and what it does before that call. While a job hangs: {STACKS}",
        )
    if len({group for group, _, _ in behind.values()}) > 1:
        proof = {group: _proof(leader, group, seq) for group, seq, leader in behind.values()}
        message = "The ranks wait for each other in different groups, so they call them in different orders."
        return Diagnosis(Cause.COLLECTIVE_MISMATCH, "likely", message, list(proof.values()))
    if unfinished := unfinished + [_proof(leader, group, seq) for group, seq, leader in behind.values()]:
        message = "A call did not finish, but in these dumps no rank stands out."
        also = [Cause.IB_ERROR, Cause.PEER_UNREACHABLE, Cause.GPU_HARDWARE, Cause.RANK_STALLED]
        fix = "Give explain every rank's dump and output. If all entered the call, a GPU or the network has stopped."
        return Diagnosis(Cause.UNKNOWN, "undecided", message, unfinished, also=also, fix=fix)
    return None


def _last_calls(dump: Dump | None, group: str) -> list[Event]:
    return [_proof(dump, group, max(dump.calls[group]))] if dump and group in dump.calls else []
