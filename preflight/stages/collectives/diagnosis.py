"""After a group has failed: find the rank, then the setting that gets round it."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field

from preflight.checks import collectives, workarounds
from preflight.model.collectives import Plan, Switch
from preflight.model.findings import Finding, merged
from preflight.model.job import Ruling, Seat
from preflight.runtime.task import Task
from preflight.stages.collectives.pairs import short_timeout, try_small_groups
from preflight.stages.collectives.trial import Layout, Trial, attempt, group_timeout, only_the_whole_job
from preflight.stages.host import settings_of


@dataclass(frozen=True)
class _Inquiry:
    """What is known, and what is still worth trying."""

    switches: list[int]
    findings: list[Finding] = field(default_factory=list)
    small_groups: bool = False
    wrong_bytes: int = 0


def diagnose(task: Task, layout: Layout, plan: Plan, failed: Trial) -> None:
    """Record why a trial failed."""
    results, backend = failed.everyone, task.kit.backend
    convicted = collectives.dead_or_frozen(results, group_timeout(task))
    known = convicted or collectives.own_errors(results)

    def open_inquiry(posts: list[tuple[Seat, _Inquiry]]) -> Ruling[_Inquiry]:
        inquiry = _Inquiry(
            switches=[] if convicted else sorted({number for _, offer in posts for number in offer.switches}),
            findings=merged(known or [collectives.group_failed(results, [])])[:3],
            small_groups=not known and not only_the_whole_job(task),
            wrong_bytes=max((each.work.wrong.bytes for each in results if each.work and each.work.wrong), default=0),
        )
        return Ruling(replies=[inquiry] * len(posts))

    untried = workarounds.untried_switches(backend, dict(os.environ) | settings_of(task))
    inquiry = task.ask(_Inquiry(untried), open_inquiry, _Inquiry)
    task.learn(inquiry.findings)  # In case the deadline or a signal ends the trials.
    telling_size = inquiry.wrong_bytes or (plan.sizes[-1] if backend == "nccl" else 2**20)
    brief = Plan((8, telling_size), budget_s=0, iterations=0, reach_all=True)
    rounds = try_small_groups(task, collectives.failed_groups(results), brief) if inquiry.small_groups else []
    helpful = _one_that_helps(task, layout, plan, [workarounds.SWITCHES[backend][n] for n in inquiry.switches])

    def conclude(_: object) -> list[Finding]:
        findings = known or [collectives.group_failed(results, rounds)]
        return [workarounds.worked_around(finding, helpful) if helpful else finding for finding in findings]

    task.compare(None, conclude)
    task.retract(inquiry.findings)


def _one_that_helps(task: Task, layout: Layout, plan: Plan, switches: Sequence[Switch]) -> Switch | None:
    """NCCL reads its settings once, so each needs fresh workers. A fault that has gone by itself credits none."""

    def works(settings: dict[str, str]) -> bool:
        timeout = task.config.op_seconds(task.world_size) if task.kit.backend == "nccl" else short_timeout(task)
        return attempt(task, layout, plan, env=settings, timeout=timeout).ok

    helpful = next((switch for switch in switches if works(switch.settings)), None)
    return None if helpful and works({}) else helpful
