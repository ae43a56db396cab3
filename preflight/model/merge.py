"""Rank reports become one summary, of one run."""

from collections.abc import Mapping, Sequence
from typing import TypeVar

from preflight.model.causes import Cause
from preflight.model.figures import combined
from preflight.model.findings import Finding, merged
from preflight.model.report import Blame, RankReport, RankVerdict, Summary

CLOCK_SKEW_S = 60

Name = TypeVar("Name")
Report = Summary | RankReport


def ended_at(report: Report) -> float:
    return report.started_at + report.duration_s


def same_run(one: Report, other: Report) -> bool:
    """Launchers reuse run ids, so the leader's `instance` decides, and the clock for a task that never met it."""
    if one.run_id != other.run_id:
        return False
    if one.instance and other.instance:
        return one.instance == other.instance
    # In a run that passed, every task met the leader.
    if any(report.instance and report.verdict == "pass" for report in (one, other)):
        return False
    return max(one.started_at, other.started_at) <= min(ended_at(one), ended_at(other)) + CLOCK_SKEW_S


def newest_run(reports: Mapping[Name, RankReport]) -> dict[Name, RankReport]:
    """Those of the reports, at least one, that belong to the run that ended last."""
    newest_first = sorted(reports.values(), key=ended_at, reverse=True)
    # A report with no instance may overlap two runs, and must not join them together.
    anchor = next((r for r in newest_first if r.instance and same_run(r, newest_first[0])), newest_first[0])
    return {name: report for name, report in reports.items() if same_run(report, anchor)}


def summarised(reports: Sequence[RankReport], known_hosts: Mapping[int, str | None] | None = None) -> Summary:
    """The summary of one run's reports. `known_hosts` places the ranks that left none."""
    reports = sorted(reports, key=lambda report: (report.instance is None, report.rank, report.host))
    first = reports[0]
    strict = any(report.strict for report in reports)
    findings = merged(finding for report in reports for finding in report.findings)
    hosts = {rank: f.hosts[0] for f in findings if len(f.hosts) == 1 for rank in f.ranks} | dict(known_hosts or {})
    absent = sorted(set(range(first.world_size)) - {report.rank for report in reports})
    # Once a job has failed, its launcher kills healthy ranks too: their silence is then no evidence against them.
    if not any(finding.fails(strict) for finding in findings):
        findings += _gaps(reports, {rank: hosts.get(rank) for rank in absent})
    blame = Blame(findings, strict)
    ranks = [
        RankVerdict(rank=rank, host=host, verdict=blame.verdict(rank, host))
        for rank, host in dict.fromkeys((report.rank, report.host) for report in reports)
    ] + [RankVerdict(rank=rank, host=hosts.get(rank), verdict="missing") for rank in absent]
    return Summary(
        **dict(combined(reversed(reports))),
        run_id=first.run_id,
        instance=first.instance,
        launcher=first.launcher,
        slurm=first.slurm,
        backend=next((report.backend for report in reports if report.backend), None),
        world_size=first.world_size,
        store=next((report.store for report in reports if report.store), None),
        versions={name: version for report in reversed(reports) for name, version in report.versions.items()},
        strict=strict,
        started_at=min(report.started_at for report in reports),
        # Not the span from the first start to the last end, which would count the skew between clocks.
        duration_s=max(report.duration_s for report in reports),
        findings=findings,
        verdict="fail" if blame.failed else "pass",
        ranks=sorted(ranks, key=lambda rank: rank.rank),
    )


def _gaps(reports: Sequence[RankReport], absent: Mapping[int, str | None]) -> list[Finding]:
    """Why a run with no failure on record is still not a pass."""
    if absent:
        cause, ranks = Cause.RANK_MISSING, sorted(absent)
        message = "No usable report is in this folder: the rank never ran, was killed, or wrote to another disk."
        fix = "Copy every host's rank-*.json into one folder, or give --report-dir a shared filesystem."
    elif any(report.verdict != "pass" for report in reports):
        cause, ranks = Cause.UNKNOWN, sorted({report.rank for report in reports if report.verdict == "fail"})
        message, fix = "A rank's verdict says that the job failed, but no report holds the failure.", cause.remedy
    else:
        return []
    hosts = sorted({host for host in absent.values() if host})
    return [
        Finding(check="report.complete", status="fail", cause=cause, ranks=ranks, hosts=hosts, message=message, fix=fix)
    ]
