"""After a group has failed: find the rank, then the setting that gets round it."""

import os
from collections.abc import Mapping
from dataclasses import field, replace
from functools import partial

from preflight.model import Decision, Finding, TaskInfo, merged
from preflight.model.collectives import Op
from preflight.model.frozen import frozen
from preflight.runtime.context import Context
from preflight.stages.collectives import fabric
from preflight.stages.collectives.facts import Hops, SweepPlan
from preflight.stages.collectives.pairs import behind_nvswitches, short_timeout, try_small_groups
from preflight.stages.collectives.rules import group, workarounds
from preflight.stages.collectives.trial import (
    Layout,
    Trial,
    attempt,
    each_node,
    group_timeout,
    only_the_whole_job,
    whole_job,
)
from preflight.stages.interface import select
from preflight.stages.interface.rules.findings import PATHS


@frozen
class _Ideas:
    """What one task could change."""

    untried: list[int]
    interface: dict[str, str]


@frozen
class _Inquiry:
    """What is known, and what is still worth trying."""

    untried: list[int]
    findings: list[Finding] = field(default_factory=list)
    small_groups: bool = False
    wrong_bytes: int = 0
    ops: tuple[Op, ...] = ()
    """The collectives that failed."""
    other_interface: bool = False


def diagnose(context: Context, layout: Layout, plan: SweepPlan, failed: Trial) -> None:
    """Record why a trial failed."""
    if layout is whole_job and context.node.backend == "nccl" and context.node.job.nodes > 1:
        fabric.judge_log(context, failed.logs, worked=False)
    results = failed.everyone
    convicted = group.dead_or_frozen(results, group_timeout(context))
    known = convicted or group.own_errors(results)

    def open_inquiry(posts: list[tuple[TaskInfo, _Ideas]]) -> Decision[_Inquiry]:
        wrong = max((each.work.wrong.bytes for each in results if each.work and each.work.wrong), default=0)
        settled = convicted or any(map(group.hidden_peers, results))
        inquiry = _Inquiry(
            untried=[] if settled else sorted({number for _, offer in posts for number in offer.untried}),
            findings=merged(known or [group.group_failed(results, [])])[:3],
            small_groups=not known and not only_the_whole_job(context),
            wrong_bytes=wrong,
            ops=tuple(op for op in plan.ops if any(each.op == op for each in results)),
            other_interface=not known and not wrong and any(offer.interface for _, offer in posts),
        )
        return Decision(replies=[inquiry] * len(posts))

    ideas = _ideas(context, layout)
    inquiry = context.gather("ideas", ideas, _Ideas, open_inquiry, _Inquiry)
    plan = replace(plan, ops=inquiry.ops or plan.ops[:1])
    with context.provisionally(inquiry.findings):
        if inquiry.other_interface and _interface_helps(context, layout, plan, ideas.interface):
            cured = partial(workarounds.cured, inquiry.findings[0])
            context.compare("cures", ideas.interface, dict[str, str], cured)
            return
        backend = context.node.backend
        telling_size = inquiry.wrong_bytes or (min(plan.sizes[-1], plan.enough_bytes) if backend == "nccl" else 2**20)
        brief = SweepPlan((8, telling_size), budget_s=0, iterations=0, reach_all=True, ops=plan.ops)
        groups = group.failed_groups(results)
        rounds, fails_alone = try_small_groups(context, groups, brief) if inquiry.small_groups else ([], False)
        untried = [workarounds.WORKAROUNDS[backend][number] for number in inquiry.untried]
        untried = [each for each in untried if not (fails_alone and each.acts_on == ("node",))]
        helpful = next((each for each in untried if _works(context, layout, plan, each.settings)), None)
        if helpful and _works(context, layout, plan, {}):  # A fault that has gone by itself credits none.
            helpful = None

        def conclude(_: object) -> list[Finding]:
            findings = known or [group.group_failed(results, rounds)]
            return [workarounds.worked_around(finding, helpful) if helpful else finding for finding in findings]

        context.compare("conclusion", None, None, conclude)


def _ideas(context: Context, layout: Layout) -> _Ideas:
    """Every trial that fails may cost a timeout, so only what bears on the failed groups is offered."""
    settings, backend = context.node.nccl_settings, context.node.backend
    spans_nodes = context.node.job.nodes > 1 and layout is not each_node
    routes: list[Hops] = ["tcp"]
    if any(port.fabric.verbs for port in context.node.rdma_ports):
        routes.append("rdma")
    if not spans_nodes or only_the_whole_job(context):  # Otherwise each node has passed alone.
        routes.append("node")
    if behind_nvswitches(context):
        routes.append("nvswitch")
    interface = context.node.better_interface
    if spans_nodes and not context.wants(PATHS):
        interface = workarounds.likelier_interface(select(context))
    return _Ideas(workarounds.untried(backend, dict(os.environ) | settings, routes), interface)


def _works(context: Context, layout: Layout, plan: SweepPlan, settings: Mapping[str, str]) -> bool:
    """NCCL reads its settings once, so each needs fresh workers."""
    node = context.node
    timeout = max(context.config.op_seconds(node.job.ranks) * (node.backend == "nccl"), short_timeout(context))
    return attempt(context, layout, plan, env=settings, timeout=timeout).ok


def _interface_helps(context: Context, layout: Layout, plan: SweepPlan, settings: Mapping[str, str]) -> bool:
    """Where plain sockets have already shown the interface to be dead, the group need not fail a second time."""
    return _works(context, layout, plan, settings) and (context.wants(PATHS) or not _works(context, layout, plan, {}))
