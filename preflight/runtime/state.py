"""All that one task has learnt. The runner keeps it, and the supervisor always holds a recent copy."""

from dataclasses import dataclass, field
from typing import Any

from preflight import __version__
from preflight.model.findings import Blame, Finding, merged, named, skipped
from preflight.model.launch import Launch
from preflight.model.measurements import Measurements, combined
from preflight.model.report import Backend, RankReport, Run, Summary, Verdicts, summary_of
from preflight.node import limits
from preflight.runtime import task_rules
from preflight.runtime.control.messages import JoinReply
from preflight.runtime.selection import Selection


@dataclass
class RunState:
    run_id: str
    host: str
    ranks: tuple[int, ...]
    world_size: int
    leads: bool
    """Writes the summary. Task 0, unless the roll call finds a rival with a better claim."""
    backend: Backend | None = None
    versions: dict[str, str] = field(default_factory=dict)
    instance: str | None = None
    store: str | None = None
    port: int | None = None
    joined: JoinReply | None = None
    selection: Selection | None = None
    findings: list[Finding] = field(default_factory=list)
    measurements: Measurements = field(default_factory=Measurements)
    agreed: bool = False
    """The leader has told this task the job's final verdict."""
    skip_reasons: dict[str, str] = field(default_factory=dict)
    """For every check: why it is a skip, if it has no finding."""
    temporary_paths: set[str] = field(default_factory=set)
    """Files and folders that the supervisor removes, however the run ends."""
    # The rest is known only to the leader.
    roster: list[tuple[int, str]] = field(default_factory=list)
    absent: list[tuple[int, str | None]] = field(default_factory=list)
    job_findings: list[Finding] = field(default_factory=list)
    job_measurements: Measurements = field(default_factory=Measurements)

    @classmethod
    def opened(cls, launch: Launch, host: str) -> "RunState":
        return cls(
            launch.report_id, host, (launch.rank,), launch.world, launch.rank == 0, findings=list(launch.findings)
        )

    @property
    def blame(self) -> Blame:
        return Blame(self.ranks, [self.host])

    def with_limit_named(self, finding: Finding) -> Finding:
        """Under a low `ulimit` anything may break, and the limit is then the cause."""
        limit = limits.too_low() if task_rules.may_be_a_limit(finding, self.host) else None
        return task_rules.limit_too_low(limit, finding, self.blame) if limit else finding

    def reports(
        self, launch: Launch, strict: bool, started_at: float, duration_s: float = 0
    ) -> tuple[list[RankReport], Summary]:
        """A report for each of this task's ranks, and the job as this task sees it."""
        own = merged(self.findings)
        skips = [named(check, skipped(why)) for check, why in self.skip_reasons.items()]
        job = Run(
            **dict(combined([self.job_measurements, self.measurements])),
            run_id=self.run_id,
            instance=self.instance,
            launcher=launch.launcher,
            slurm=launch.slurm,
            backend=self.backend,
            world_size=self.world_size,
            store=self.store,
            versions={"preflight": __version__} | self.versions,
            strict=strict,
            started_at=round(started_at, 3),
            duration_s=round(duration_s, 3),
            findings=_complete([*own, *self.job_findings], skips),
        )
        verdicts, reports = Verdicts(own, strict), []
        for rank in self.ranks:
            # A warning about other ranks is left out, unless it is all that its check has to say.
            mine = [found for found in own if found.fails(strict) or not found.ranks or rank in found.ranks]
            mine += {found.check: found for found in own if all(found.check != each.check for each in mine)}.values()
            fields: dict[str, Any] = dict(job) | dict(self.measurements) | {"findings": _complete(mine, skips)}
            reports.append(RankReport(**fields, rank=rank, host=self.host, verdict=verdicts.verdict(rank, self.host)))
        return reports, summary_of(job, self.roster or [(rank, self.host) for rank in self.ranks], self.absent)


def _complete(findings: list[Finding], skips: list[Finding]) -> list[Finding]:
    """Every check ends in a finding, however the run ends."""
    found = {finding.check for finding in findings}
    return merged([*findings, *(skip for skip in skips if skip.check not in found)])
