"""Reads nccl-tests' output as people paste it. Every row is either read or refused."""

import math
import re
from dataclasses import dataclass, field

from preflight.model.collectives import OPS
from preflight.model.errors import BadInput
from preflight.model.frozen import frozen
from preflight.model.measurements import SweepRow
from preflight.model.text import clipped, size_text

GATHER_OR_EXCHANGE = "all_gather or all_to_all"
"""With their checks off, the two print the same columns."""


@frozen
class Table:
    """One run of one collective."""

    op: str
    """One of `OPS`, or the name of another test, such as broadcast."""
    rows: tuple[SweepRow, ...]
    """By size, from the in-place columns: torch's all-reduce is in place. A size that repeats has its median."""
    possible_ranks: range | None = None
    """Rounded figures may fit several counts."""

    @property
    def ranks(self) -> int | None:
        return self.possible_ranks[0] if self.possible_ranks and len(self.possible_ranks) == 1 else None


_TYPE_BYTES = {
    **dict.fromkeys(("int8", "uint8", "char", "f8e4m3", "f8e5m2"), 1),
    **dict.fromkeys(("half", "bfloat16"), 2),
    **dict.fromkeys(("float", "int", "int32", "uint32"), 4),
    **dict.fromkeys(("double", "int64", "uint64"), 8),
}
_OP_OF_TEST = {op.replace("_", ""): op for op in OPS}
_MOST_RANKS = 10**7
_LONGEST_LINE = 2000
_ROUNDING = 0.0075
"""Of a figure with two decimals, and a little more."""

_NUMBER = r"[0-9]{1,12}(?:\.[0-9]{1,9})?(?:e[-+]?[0-9]{1,2})?"
_TIMING = rf" ({_NUMBER}) ({_NUMBER}) ({_NUMBER}) ({_NUMBER}|N/A)"
_HEAD = re.compile(rf"(?<![\w.])(?<![0-9],)([0-9]{{1,15}}) ([0-9]{{1,15}}) ({'|'.join(_TYPE_BYTES)})\b")
# size, count, type, [redop], [root], then time, algbw, busbw and errors: out of place, and in place. With a report of
# each iteration, four more figures follow each of the two.
_ROW = re.compile(
    rf"{_HEAD.pattern}(?: ([a-z]+))?(?: (-?[0-9]{{1,7}}))?{_TIMING}(?:(?: {_NUMBER}){{4}})?{_TIMING}(?![\w.,])"
)
_RATES = rf" {_NUMBER} [0-9]+\.[0-9]{{2}} [0-9]+\.[0-9]{{2}} (?:{_NUMBER}|N/A)"
_REST_OF_ROW = re.compile(rf"^(?: (?:-?{_NUMBER}|N/A))+$|(?:{_RATES}){{1,2}}$")
_HEADLESS = re.compile(rf"(?:{_RATES}){{2}}$")
_TAG = re.compile(
    r"\x1b\[[0-9;]*[A-Za-z]|\[(?:[\w.-]{1,80}@)?[0-9,]{1,20}\](?:<std(?:out|err)>)?:?|^\s*[0-9]{1,7}:(?=\s)|\|"
)
# A row is printed in three pieces, so the host name of a log line may be glued to the last word of one.
_LOG = re.compile(
    r"(?<![\w./-])(-1|N/A|sum|none|float|[0-9](?:e[-+][0-9]{2})?)?"
    r"[\w.-]{1,80}:[0-9]+:[0-9]+ \[[0-9]+\] (?:\S+ )?NCCL .*"
)
_RANK = re.compile(r" Rank ([0-9]{1,7}) (?:Group [0-9]+ )?(?:Pid|on)\b")
_NAME = re.compile(r"Collective test (starting|concluded): (\w{1,40})")
_COMMAND = re.compile(r"\b(all_gather|alltoall)_perf\b")
_FAILED = re.compile(r"Out of bounds values ?: ?[0-9]+ FAILED")


@frozen
class _Row:
    timed: SweepRow
    parts: float
    """The size over that of `count` elements: the ranks, in a collective that splits its buffer among them."""
    kind: tuple[str, str | None]
    """The type and the redop."""
    rooted: bool
    out_of_place_only: bool
    """Only that result was checked, as in the two tests that cannot run in place."""
    checked: bool


@dataclass
class _Run:
    name: str | None = None
    command: str | None = None
    listed_ranks: int = 0
    header: str = ""
    rows: list[_Row] = field(default_factory=list)


def tables(text: str) -> list[Table]:
    """Raises BadInput for a row that cannot be read, and for a run whose results were wrong."""
    runs, pending = [_Run()], ""

    def before_rows() -> _Run:
        if runs[-1].rows:
            runs.append(_Run())
        return runs[-1]

    for line in map(_cleaned, text.splitlines()):
        if head := _HEAD.search(line):
            _refuse_if_unread(pending)
            pending = line[head.start() :]
        elif pending and (rest := _REST_OF_ROW.search(line)):
            pending += rest[0]
        elif _HEADLESS.search(line):
            _refuse_if_unread(line)
        elif _FAILED.search(line):
            raise BadInput("is of a run whose results were wrong (Out of bounds values: FAILED)")
        elif named := _NAME.search(line):
            (before_rows() if named[1] == "starting" else runs[-1]).name = named[2].removesuffix("_perf")
        elif " nThread " in line:
            before_rows()
        elif rank := _RANK.search(line):
            run = before_rows()
            run.listed_ranks = max(run.listed_ranks, int(rank[1]) + 1)
        elif " algbw busbw " in line:
            before_rows().header = line
        elif command := _COMMAND.search(line):
            before_rows().command = command[1]
        if (found := _ROW.match(pending)) and (" i_min " not in runs[-1].header or found[0].count(" ") > 14):
            pending = ""
            _add(runs, found)
    _refuse_if_unread(pending)
    return [_table(run) for run in runs if run.rows]


def _cleaned(line: str) -> str:
    """Without launchers' tags and NCCL's log, and with one space before each word."""
    if len(line) > _LONGEST_LINE and (head := _HEAD.search(" ".join(line.split()))):
        raise BadInput(f"the row for {head[1]} bytes is in a line of {len(line)} characters. Keep the line breaks")
    line = line[:_LONGEST_LINE]
    if "NCCL " in line and (log := _LOG.search(line)):
        before = line[: log.start()]
        line = before + (log[1] or "") * bool(re.search(r"(?<!\S)[0-9.]+\s+\S*\s*$", _TAG.sub(" ", before)))
    line = "".join(f" {word}" for word in _TAG.sub(" ", line).split())
    if len(_HEAD.findall(line)) > 1:
        raise BadInput(f"several rows are in one line. Keep the line breaks: {clipped(line.strip(), 120)}")
    return line


def _refuse_if_unread(row: str) -> None:
    if row:
        raise BadInput(f"a row is cut short, or its numbers are not as in 12.34: {clipped(row.strip(), 120)}")


def _add(runs: list[_Run], found: re.Match[str]) -> None:
    size, count, type_name, redop, root, _, _, _, wrong, time_us, algbw, busbw, wrong_in_place = found.groups()
    # Before 2.13 the column held the largest rounding error, which is below 1.
    if any(each != "N/A" and float(each) >= 1 for each in (wrong, wrong_in_place)):
        raise BadInput(f"is of a run whose results were wrong (#wrong is not 0 at {size_text(int(size))})")
    if not int(size):  # Less than one element for each rank, so nothing was sent.
        return
    row = _Row(
        SweepRow(bytes=int(size), time_us=float(time_us), algbw_GBps=float(algbw), busbw_GBps=float(busbw)),
        parts=int(size) / (max(int(count), 1) * _TYPE_BYTES[type_name]),
        kind=(type_name, redop),
        rooted=int(root or -1) >= 0,
        out_of_place_only=wrong != "N/A" and wrong_in_place == "N/A",
        checked=wrong_in_place != "N/A",
    )
    run = runs[-1]
    if run.rows and (row.timed.bytes < run.rows[-1].timed.bytes or row.kind != run.rows[-1].kind):
        runs.append(_Run())
    runs[-1].rows.append(row)


def _table(run: _Run) -> Table:
    fastest = max(run.rows, key=lambda row: row.timed.algbw_GBps)
    name = run.name or _test_of(run, fastest)
    op = _OP_OF_TEST.get(name.replace("_", ""), name)
    by_size: dict[int, list[SweepRow]] = {}
    for row in run.rows:
        by_size.setdefault(row.timed.bytes, []).append(row.timed)
    rows = tuple(sorted(same, key=lambda row: row.busbw_GBps)[len(same) // 2] for same in by_size.values())
    # A paste may have lost some of the lines that list the ranks, so the figures overrule them.
    counts: range | None = None
    if op == "all_reduce":
        counts = _all_reduce_ranks(fastest.timed, _ROUNDING)
        if run.listed_ranks in _all_reduce_ranks(fastest.timed, 2 * _ROUNDING):
            counts = None
    elif fastest.parts > 1 and fastest.parts.is_integer():
        counts = range(int(fastest.parts), int(fastest.parts) + 1)
    return Table(op, rows, counts or (range(run.listed_ranks, run.listed_ranks + 1) if run.listed_ranks else None))


def _test_of(run: _Run, row: _Row) -> str:
    """Older releases do not print which test they are."""
    redop = row.kind[1]
    reduces, splits = redop not in (None, "none"), row.parts > 1.5
    if row.rooted:
        return "gather or scatter" if splits else "reduce" if reduces else "broadcast"
    if not splits:
        two_ranks = 2 in _all_reduce_ranks(row.timed, _ROUNDING) and row.timed.algbw_GBps > 10 * _ROUNDING
        if not reduces:
            return "send_recv" if two_ranks else f"a test with the redop {redop or 'none'}"
        return "send_recv" if row.out_of_place_only or (two_ranks and run.listed_ranks > 2) else "all_reduce"
    if reduces:
        return "reduce_scatter"
    if row.out_of_place_only:
        return "all_to_all"
    if redop is None and run.header:  # Before 2.13 only alltoall_perf had a redop column, which it left empty.
        return "all_to_all" if " redop " in run.header else "all_gather"
    return "all_gather" if row.checked else run.command or GATHER_OR_EXCHANGE


def _all_reduce_ranks(row: SweepRow, error: float) -> range:
    """The n for which busbw = algbw x 2(n - 1)/n."""
    if row.algbw_GBps <= error:
        return range(1, _MOST_RANKS)
    low, high = (
        2 / max(2 - (row.busbw_GBps + off) / (row.algbw_GBps - off), 2 / _MOST_RANKS) for off in (-error, error)
    )
    return range(math.ceil(low), math.floor(high) + 1) if low < _MOST_RANKS else range(0)
