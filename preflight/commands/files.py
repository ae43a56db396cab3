"""Writes a run's reports into its folder."""

import json
import os
import re
from pathlib import Path

from preflight.model.report import RankReport
from preflight.render import html
from preflight.runtime.supervisor import Result


def file_safe(name: str) -> str:
    return re.sub(r"[^\w.-]", "_", name, flags=re.ASCII)[:80]


def write_reports(folder: Path, result: Result) -> None:
    """Raises OSError. The rank files come first: under SIGTERM there may be little time."""
    folder.mkdir(parents=True, exist_ok=True)
    for report in result.reports:
        _write_rank(folder, report)
    if result.leads:
        _draft(folder, result.summary.model_dump_json(indent=1)).replace(folder / "summary.json")
        _draft(folder, html.page(result.summary)).replace(folder / "report.html")
    elif not result.agreed and _is_earlier_run(folder / "summary.json", result.reports[0]):
        for name in ("summary.json", "report.html"):  # No leader will replace them, and they would pass for this run's.
            (folder / name).unlink(missing_ok=True)


def _draft(folder: Path, text: str) -> Path:
    """A hidden file with the whole text, so that a report appears at once or not at all."""
    draft = folder / f".{os.urandom(8).hex()}.tmp"
    try:
        draft.write_text(text + "\n", encoding="utf-8")
    except OSError:
        draft.unlink(missing_ok=True)
        raise
    return draft


def _write_rank(folder: Path, report: RankReport) -> None:
    draft, path = _draft(folder, report.model_dump_json(indent=1)), folder / f"rank-{report.rank}.json"
    if _is_earlier_run(path, report):
        path.unlink(missing_ok=True)
    try:
        os.link(draft, path)  # Unlike a rename, it never replaces.
    except OSError:  # The name is taken, or this filesystem has no hard links.
        beside = folder / f"rank-{report.rank}.{file_safe(report.host)}.{os.getpid()}.json"
        draft.replace(beside if path.exists() else path)
    else:
        draft.unlink()


def _is_earlier_run(path: Path, report: RankReport) -> bool:
    """As opposed to this run's, or that of a second claimant to the rank, which ran at the same time."""
    try:
        other = json.loads(path.read_bytes())
        same_run = report.instance is not None and other["instance"] == report.instance
        return not same_run and bool(other["started_at"] + other["duration_s"] < report.started_at)
    except FileNotFoundError:
        return False
    except (ValueError, KeyError, TypeError):
        return True
