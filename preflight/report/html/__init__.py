"""A summary as one HTML file, with no script and nothing to fetch."""

import json
from collections import Counter
from datetime import datetime, timezone
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from preflight.model.findings import Finding
from preflight.model.report import Summary
from preflight.model.text import clipped, counted, printable, size_text
from preflight.report import digest
from preflight.report.html.budgets import tightest
from preflight.report.html.curve import Curve
from preflight.report.html.grid import grid_rows, host_verdicts
from preflight.report.html.heat import Heat
from preflight.report.html.rails import shading, slowest_first
from preflight.report.tables import rate_text

if TYPE_CHECKING:
    from jinja2 import Environment, Template


def page(summary: Summary) -> str:
    stages = digest.stage_results(summary)
    return template("page.html.j2").render(
        summary=summary,
        stages=stages,
        problems=digest.problems(summary),
        verdicts=Counter(rank.verdict for rank in summary.ranks),
        rows=grid_rows(summary, stages),
        host_verdicts=host_verdicts(summary),
        curve=Curve(summary.sweep) if summary.sweep else None,
        heat=Heat(summary.paths) if summary.paths else None,
        others=[each for each in summary.collectives if each.op != "all_reduce" and each.sweep],
        nodes=slowest_first(summary),
        rail_shade=shading(summary),
        topologies=sorted(summary.topologies, key=lambda topology: -len(topology.hosts)),
        bars=tightest(summary.budgets),
        started=_date(summary.started_at),
    )


def template(name: str) -> "Template":
    return _environment().get_template(name)


def compile_templates() -> None:
    """Those of `page`, which is most of its time."""
    for name in set(_environment().list_templates(["j2", "css"])) - {"history.html.j2"}:
        template(name)


@cache
def _environment() -> "Environment":
    from jinja2 import Environment, FileSystemLoader, StrictUndefined

    environment = Environment(
        loader=FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        finalize=_spelt_out,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals |= {"digest": digest, "counted": counted}
    environment.filters |= {"size": size_text, "rate": rate_text, "clipped": clipped, "evidence": _evidence}
    return environment


def _spelt_out(value: object) -> object:
    """Plain strings only: a macro's output is already markup."""
    return printable(value) if type(value) is str else value


def _evidence(finding: Finding) -> dict[str, str]:
    """What the finding's card does not show already."""
    return {
        name: clipped(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str), 600)
        for name, value in list(finding.evidence.items())[:20]
        if name not in ("log", "candidates", "headline")
    }


def _date(seconds: float) -> str | None:
    if not 0 < seconds < 2**35:
        return None
    return datetime.fromtimestamp(seconds, timezone.utc).strftime("%Y-%m-%d %H:%M:%S UTC")
