"""preflight's own verdicts in a log: its screen, a task's few lines, or its JSON."""

import json
import re
from collections.abc import Iterator

from preflight.model import Cause, Finding
from preflight.model.frozen import frozen
from preflight.model.report import RankReport, Summary
from preflight.model.secrets import redacted
from preflight.report.summary import Report

_CAUSES = {cause.value: cause for cause in Cause}
MARKS = (b"FAIL", b"PASSED", b'"sweep":')
_ENDING = re.compile(r"(?:PASSED|FAILED) in -?\d+\.\d s(?:[.,]| with )|preflight (?:PASSED|FAILED)(?::| with )")
_TITLE = re.compile(rf"(FAIL|warn) ({'|'.join(_CAUSES)})(?: on (.{{1,400}}))?$", re.MULTILINE)
_JSON = re.compile(r'\{\s{0,9}"sweep":')
_HOSTS = re.compile(r"([^,\[\s]{1,253})(?:\[([\d,-]+)\]?([^,\s]*))?")
_MOST_LISTED = 100_000
_MOST_DOCUMENTS = 8


@frozen
class OwnRun:
    """How a run of preflight ended, and where that is written. With no `failure`, it passed."""

    failure: Finding | None
    file: str
    line: int
    whole: bool
    """It is the leader's account of the job, and not one task's."""

    @classmethod
    def reported(cls, report: Report, file: str, line: int = 1) -> "OwnRun":
        failures = sorted(
            (found for found in report.findings if found.fails(report.strict)), key=lambda found: not found.fails()
        )
        return cls(failures[0] if failures else None, file, line, isinstance(report, Summary))


def own_runs(file: str, block: bytes, first_line: int) -> Iterator[OwnRun]:
    if any(mark in block for mark in MARKS):
        text = block.decode(errors="replace")
        yield from _documents(file, text, first_line)
        yield from _screens(file, text, first_line)


def _documents(file: str, text: str, first_line: int) -> Iterator[OwnRun]:
    for start in [found.start() for found in _JSON.finditer(text)][-_MOST_DOCUMENTS:]:
        try:
            content, end = json.JSONDecoder().raw_decode(text, start)
            report = RankReport.model_validate(content) if "rank" in content else Summary.model_validate(content)
        except (ValueError, RecursionError):
            continue
        yield OwnRun.reported(
            report, file, first_line + text.count("\n", 0, end if report.verdict == "pass" else start)
        )


def _screens(file: str, text: str, first_line: int) -> Iterator[OwnRun]:
    """A screen's verdict follows its problems, and a task's comes before them. A paste may have no verdict."""
    marks = sorted([*_TITLE.finditer(text), *_ENDING.finditer(text)], key=re.Match.start)
    titles: list[re.Match[str]] = []
    brief: re.Match[str] | None = None
    line, reached = first_line, 0

    def run(title: re.Match[str] | None, whole: bool) -> OwnRun:
        nonlocal line, reached
        at = max((title or mark).start(), reached)
        line, reached = line + text.count("\n", reached, at), at
        return OwnRun(title and _finding(text, title), file, line, whole)

    for mark in marks:
        if mark.re is _TITLE and brief:
            yield run(mark, whole=False)
            brief = None
        elif mark.re is _TITLE:
            titles.append(mark)
        elif mark[0].startswith("preflight FAILED"):
            brief = mark
        elif "PASSED" in mark[0]:
            titles.clear()
            yield run(None, whole=True)
        elif titles:
            # Other tasks' lines may stand above the leader's screen.
            top = text.rfind("preflight: ", reached, titles[-1].start())
            shown = [title for title in titles if title.start() > top]
            yield run(min(shown, key=lambda title: title[1] != "FAIL"), whole=True)
            titles.clear()
    if failure := next((title for title in titles if title[1] == "FAIL"), None):
        yield run(failure, whole=False)


def _finding(text: str, title: re.Match[str]) -> Finding:
    """The message and the fix are the indented lines below, after a label or a time as wide as the title's."""
    margin = len(text[max(title.start() - 300, 0) : title.start()].rpartition("\n")[2])
    lines = []
    for line in text[title.end() + 1 : title.end() + 8000].split("\n")[:-1]:
        if not line.startswith("  ", margin):
            break
        if not line.startswith("  | ", margin):
            lines.append(line[margin:].strip())
    message, _, fix = redacted("\n".join(["", *lines])).partition("\nFix: ")
    cause = _CAUSES[title[2]]
    who = re.sub(r"\.\.\. \d+ in all", "", title[3] or "")
    hosts, ranks, *_ = *re.split(r"(?:^| \()ranks? ", who), ""
    return Finding(
        check="explain.cause",
        status="fail",
        cause=cause,
        ranks=sorted({int(number) for number in _listed(ranks)}),
        hosts=sorted(
            {head + number + tail for head, some, tail in _HOSTS.findall(hosts) for number in _listed(some) or [""]}
        ),
        message=message.strip() or cause.meaning,
        fix=fix or cause.remedy,
    )


def _listed(text: str) -> list[str]:
    """08-10,15 -> 08, 09, 10, 15."""
    return [
        f"{number:0{len(low)}}"
        for low, high in re.findall(r"([0-9]{1,9})(?:-([0-9]{1,9}))?", text)
        for number in range(int(low), int(high or low) + 1)[:_MOST_LISTED]
    ]
