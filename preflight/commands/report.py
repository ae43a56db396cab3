"""`preflight report`: merge a folder's rank reports, and write them in one format."""

import json
import math
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from pydantic import ValidationError

from preflight.config.sources import suggestion
from preflight.model.errors import BadInput, Exit
from preflight.model.merge import newest_run, same_run, summarised
from preflight.model.report import SCHEMA_VERSION, RankReport, Summary
from preflight.model.text import clipped, counted
from preflight.render.html import page
from preflight.render.junit import junit
from preflight.render.lines import one_line, wants_colour
from preflight.render.prometheus import metrics
from preflight.render.terminal import screen

MAX_FILE_BYTES = 64 * 2**20
MAX_RANKS = 2**20
_RANK_FILE = re.compile(r"rank--?\d+(\..+)?\.json", re.DOTALL)
_NAMES_SHOWN = 20

_DOCUMENTS: dict[str, Callable[[Summary], str]] = {
    "json": lambda summary: json.dumps(summary.model_dump(mode="json"), indent=1) + "\n",
    "html": page,
    "junit": junit,
    "prometheus": metrics,
}
FORMATS = ("text", *_DOCUMENTS)

Model = TypeVar("Model", RankReport, Summary)


class _Damaged(Exception):
    """Why a file is of no use."""


def report(directory: Path, format: str) -> int:
    """Write the newest run in `directory`, or the one summary.json that it names, to standard output."""
    if format not in FORMATS:
        raise BadInput(f"unknown format {format!r}: use one of {', '.join(FORMATS)}.{suggestion(format, FORMATS)}")
    summary = _from_file(directory) if os.path.isfile(directory) else _from_folder(directory)
    if format == "text":
        text = screen(summary, colour=wants_colour(sys.stdout), folder=str(directory)) + "\n"
        sys.stdout.buffer.write(text.encode(sys.stdout.encoding, "backslashreplace"))
    else:
        sys.stdout.buffer.write(_DOCUMENTS[format](summary).encode())
    sys.stdout.flush()
    return Exit.PASSED if summary.verdict == "pass" else Exit.FAILED


def _from_file(path: Path) -> Summary:
    try:
        return _read(path, Summary)
    except _Damaged as damage:
        raise BadInput(one_line(f"{path} is not a usable summary.json ({damage}); give a report folder")) from None


def _from_folder(folder: Path) -> Summary:
    try:
        names = sorted(os.listdir(folder), key=lambda name: (len(name), name))
    except OSError as error:
        raise BadInput(one_line(f"cannot read {folder}: {error.strerror}")) from None
    reports = _usable([folder / name for name in names if _RANK_FILE.fullmatch(name)], RankReport)
    leaders = next(iter(_usable([folder / name for name in names if name == "summary.json"], Summary).values()), None)
    if not reports:
        if leaders:
            _note(f"no usable rank report in {folder}: showing its summary.json")
            return leaders
        raise BadInput(one_line(f"no usable rank-N.json in {folder}.{_nearby_run(folder)}"))
    run = newest_run(reports)
    if others := [path.name for path in reports if path not in run]:
        shown = ", ".join(others[:_NAMES_SHOWN]) + (", ..." if len(others) > _NAMES_SHOWN else "")
        _note(f"left out {counted(len(others), 'report')} of another run: {shown}")
    if not leaders or not any(same_run(leaders, report) for report in run.values()):
        return summarised(list(run.values()))
    summary = summarised(list(run.values()), {rank.rank: rank.host for rank in leaders.ranks if rank.host})
    if _missing(summary) > _missing(leaders):
        _note(f"the leader heard from more ranks than have a report here: see preflight report {folder}/summary.json")
    return summary


def _missing(summary: Summary) -> int:
    return sum(rank.verdict == "missing" for rank in summary.ranks)


def _nearby_run(folder: Path) -> str:
    """People point at preflight-reports/ itself, which holds a folder for each run."""
    ages = {}
    for path in folder.glob("*/rank-*.json"):
        if os.path.isfile(path):
            ages[path.parent] = os.path.getmtime(path)
    return f" Did you mean {max(ages, key=lambda run: ages[run])}?" if ages else ""


def _usable(paths: list[Path], model: type[Model]) -> dict[Path, Model]:
    reports = {}
    for path in paths:
        try:
            reports[path] = _read(path, model)
        except _Damaged as damage:
            _note(f"left out {path}, which is damaged: {damage}")
    return reports


def _read(path: Path, model: type[Model]) -> Model:
    text = _text(path)
    try:
        content = json.loads(text, parse_float=_finite, parse_constant=_finite)
    except (ValueError, RecursionError) as error:
        raise _Damaged(f"not JSON ({error})") from None
    version = content.get("schema_version") if isinstance(content, dict) else None
    if type(version) is not int or version < 1:
        raise _Damaged("no schema_version")
    if version > SCHEMA_VERSION:
        known = f"this preflight reads up to {SCHEMA_VERSION}"
        raise BadInput(one_line(f"{path} has the newer schema_version {version}, and {known}: upgrade preflight"))
    try:
        report = model.model_validate_json(text, strict=True)
    except ValidationError as invalid:
        problem = invalid.errors()[0]
        raise _Damaged(clipped(f"{'.'.join(map(str, problem['loc'])) or 'content'}: {problem['msg']}", 160)) from None
    if report.world_size > MAX_RANKS:
        raise _Damaged(f"world_size is above {MAX_RANKS}")
    return report


def _text(path: Path) -> str:
    try:
        # Opening a named pipe would wait for a writer.
        if not path.is_file():
            raise _Damaged("not a regular file")
        if path.stat().st_size > MAX_FILE_BYTES:
            raise _Damaged("larger than 64 MiB")
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise _Damaged(error.strerror) from None
    except UnicodeDecodeError:
        raise _Damaged("not UTF-8 text") from None


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{clipped(text, 20)} is not a finite number")
    return number


def _note(text: str) -> None:
    print(f"preflight: {one_line(text)}", file=sys.stderr)
