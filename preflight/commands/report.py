"""`preflight report`: merge a folder's rank reports, and write them in one format."""

import json
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path

from preflight.commands.report_reader import Damaged, Model, read_report
from preflight.config.sources import suggestion
from preflight.model.errors import BadInput, Exit
from preflight.model.merge import newest_run, same_run, summarised
from preflight.model.report import RankReport, Summary
from preflight.model.text import counted
from preflight.render.html import page
from preflight.render.junit import junit
from preflight.render.lines import one_line, wants_colour
from preflight.render.prometheus import metrics
from preflight.render.terminal import screen

_RANK_FILE = re.compile(r"rank--?\d+(\..+)?\.json", re.DOTALL)
_NAMES_SHOWN = 20

_DOCUMENTS: dict[str, Callable[[Summary], str]] = {
    "json": lambda summary: json.dumps(summary.model_dump(mode="json"), indent=1) + "\n",
    "html": page,
    "junit": junit,
    "prometheus": metrics,
}
FORMATS = ("text", *_DOCUMENTS)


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
        return read_report(path, Summary)
    except Damaged as damage:
        what = "only one rank's report" if _RANK_FILE.fullmatch(path.name) else f"not a usable summary.json ({damage})"
        raise BadInput(one_line(f"{path} is {what}.{_nearby_run(path.parent, '')}")) from None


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
        nearby = _nearby_run(folder, "*/", "preflight-reports/*/")
        raise BadInput(one_line(f"{folder} holds no usable rank-N.json.{nearby}"))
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


def _nearby_run(folder: Path, *places: str) -> str:
    """People point at a file of the run, at preflight-reports/ itself, or at the job's working directory."""
    ages = {}
    for path in (path for place in places for path in folder.glob(f"{place}rank-*.json")):
        if os.path.isfile(path):
            ages[path.parent] = os.path.getmtime(path)
    return f" Did you mean {max(ages, key=lambda run: ages[run])}?" if ages else ""


def _usable(paths: list[Path], model: type[Model]) -> dict[Path, Model]:
    reports = {}
    for path in paths:
        try:
            reports[path] = read_report(path, model)
        except Damaged as damage:
            _note(f"left out {path}, which is damaged: {damage}")
    return reports


def _note(text: str) -> None:
    print(f"preflight: {one_line(text)}", file=sys.stderr)
