"""Earlier measurements, from a summary.json or from nccl-tests."""

import math
from collections.abc import Collection, Sequence
from pathlib import Path

from pydantic import ValidationError

from preflight.model.collectives import OPS, Op
from preflight.model.errors import BadInput
from preflight.model.findings import Record
from preflight.model.frozen import frozen
from preflight.model.measurements import SweepRow
from preflight.model.report import Backend
from preflight.node import nccl_tests
from preflight.node.nccl_tests import Table
from preflight.system import progress

_MOST_BYTES = 64 * 2**20


@frozen
class Baseline:
    """What a sweep is compared with."""

    name: str
    busbw_GBps: dict[Op, dict[int, float]]
    """By collective and message size."""
    ranks: int | None = None
    backend: Backend | None = None


class _Collective(Record):
    op: str
    sweep: list[SweepRow]


class _Report(Record):
    world_size: int | None = None
    backend: Backend | None = None
    sweep: list[SweepRow] = []
    collectives: list[_Collective] = []


def load_baseline(path: Path, ops: Collection[Op] = OPS) -> Baseline:
    """`ops` are the collectives that will run."""
    progress.mark(f"read {path}")
    try:
        if path.exists() and not path.is_file():  # Every task reads it, and more than once, which a pipe forbids.
            raise BadInput("not a regular file")
        tables, backend = read_tables(path, ops)
        runs = {op: same for op in ops if (same := [table for table in tables if table.op == op])}
        if repeated := [op for op, same in runs.items() if len(same) > 1]:
            raise BadInput(f"holds more than one run of {repeated[0]}. Keep one")
        counts = {table.ranks for [table] in runs.values()} - {None}
        if len(counts) > 1:
            raise BadInput("holds runs with different numbers of ranks. Keep those of one job")
    except OSError as error:
        raise BadInput(f"--baseline {path}: {error.strerror}") from None
    except BadInput as error:
        raise BadInput(f"--baseline {path}: {error}") from None
    rates = {op: {row.bytes: row.busbw_GBps for row in table.rows if row.busbw_GBps} for op, [table] in runs.items()}
    return Baseline(path.name, rates, next(iter(counts), None), backend)


def read_tables(path: Path, ops: Collection[Op] = OPS) -> tuple[list[Table], Backend | None]:
    """Each run that the file holds. One at least is of `ops`, or BadInput says why not."""
    try:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            text = file.read(_MOST_BYTES + 1)
    except OSError as error:
        raise BadInput("no such file" if isinstance(error, FileNotFoundError) else error.strerror) from None
    if len(text) > _MOST_BYTES:
        raise BadInput("is over 64 MiB. Take NCCL's log out of it: grep -v 'NCCL INFO'")
    if text[:100].count("\0") > 10:
        raise BadInput("not UTF-8 text. Convert it with iconv")
    tables, backend = _from_report(text) if text.lstrip().startswith("{") else (nccl_tests.tables(text), "nccl")
    tables = [table for table in tables if table.rows and table.ranks != 1]
    if not any(table.op in ops and any(row.busbw_GBps for row in table.rows) for table in tables):
        raise BadInput(_lack([table.op for table in tables if table.op not in ops], ops))
    return tables, backend


def _lack(others: Sequence[str], ops: Collection[Op]) -> str:
    if not others:
        return "holds no bus bandwidth. Give nccl-tests' output or a summary.json, of a run with two ranks or more"
    unsure = nccl_tests.GATHER_OR_EXCHANGE in others and {"all_gather", "all_to_all"} & set(ops)
    cure = ". Say which, with a line above it such as: # Collective test starting: all_gather_perf" if unsure else ""
    return f"holds {', '.join(dict.fromkeys(others))}, where it needs {' or '.join(ops)}{cure}"


def _from_report(text: str) -> tuple[list[Table], Backend | None]:
    try:
        report = _Report.model_validate_json(text)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"]))
        raise BadInput(f"not a summary.json: {where}{where and ': '}{first['msg']}") from None
    sweeps = {"all_reduce": report.sweep} | {each.op: each.sweep for each in report.collectives if each.sweep}
    ranks = range(report.world_size, report.world_size + 1) if report.world_size else None
    for row in (row for rows in sweeps.values() for row in rows):
        if not (0 <= row.busbw_GBps < math.inf and 0 < row.bytes < 2**60):
            raise BadInput(f"not a summary.json: a row has busbw_GBps {row.busbw_GBps}, or a size that cannot be")
    tables = [Table(op, tuple(sorted(rows, key=lambda row: row.bytes)), ranks) for op, rows in sweeps.items()]
    return tables, report.backend
