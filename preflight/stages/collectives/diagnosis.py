"""After a group has failed: find the rank, then the setting that gets round it."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

from preflight.checks import collectives
from preflight.model.collectives import Plan, Result, Switch
from preflight.model.findings import Finding
from preflight.model.job import Ruling, Seat
from preflight.runtime.task import Task
from preflight.stages.collectives.pairs import short_timeout, try_small_groups
from preflight.stages.collectives.trial import Layout, Trial, attempt, whole_job
from preflight.stages.host import settings_of


@dataclass(frozen=True)
class _Inquiry:
    """What is still worth trying."""

    switches: list[int]
    small_groups: bool = False
    bytes: int = 0
    """A size at which the fault should show again."""


def diagnose(task: Task, layout: Layout, failed: Trial) -> None:
    """Record why a trial failed."""
    results, backend = failed.everyone, task.kit.backend
    settings = dict(os.environ) | settings_of(task)
    convicted = collectives.dead_or_frozen(results, task.op_timeout)
    known = convicted or collectives.own_errors(results)

    def plan_inquiry(posts: list[tuple[Seat, _Inquiry]]) -> Ruling[_Inquiry]:
        switches = [] if convicted else sorted({number for _, offer in posts for number in offer.switches})
        return Ruling(
            replies=[_Inquiry(switches, not known and layout is whole_job, _telling_size(results))] * len(posts)
        )

    inquiry = task.ask(_Inquiry(collectives.untried_switches(backend, settings)), plan_inquiry, _Inquiry)
    plan = Plan((8, inquiry.bytes), budget_s=0, iterations=0, reach_all=True)
    rounds = try_small_groups(task, plan) if inquiry.small_groups else None
    switches = [collectives.SWITCHES[backend][number] for number in inquiry.switches]
    helpful = _first_that_helps(task, layout, plan, switches)

    def conclude(_: object) -> list[Finding]:
        findings = known or [collectives.group_failed(results, rounds)]
        return [collectives.worked_around(finding, helpful) if helpful else finding for finding in findings]

    task.compare(None, conclude)


def _telling_size(results: Sequence[Result]) -> int:
    return max([2**20, *(result.work.wrong.bytes for result in results if result.work and result.work.wrong)])


def _first_that_helps(task: Task, layout: Layout, plan: Plan, switches: Sequence[Switch]) -> Switch | None:
    """NCCL reads its settings once, so each needs fresh workers."""
    timeout = task.op_timeout if task.kit.backend == "nccl" else short_timeout(task)
    return next((each for each in switches if attempt(task, layout, plan, env=each.settings, timeout=timeout).ok), None)
