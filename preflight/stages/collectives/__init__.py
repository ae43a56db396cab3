"""Do the groups form, compute the right values, reach the bandwidth of their links, and form again?"""

from dataclasses import replace
from functools import partial

from preflight.config import Config
from preflight.config.options import DEFAULT_MAX_BYTES
from preflight.model import NOBODY, Blame, Decision, Gathered, checks_in
from preflight.model.findings import StageName
from preflight.model.report import Backend
from preflight.node.software import version_of
from preflight.runtime.context import Context
from preflight.runtime.plan import Stage
from preflight.stages.collectives import fabric, sweeps
from preflight.stages.collectives.diagnosis import diagnose
from preflight.stages.collectives.facts import ALL_TO_ALL_RANKS, SweepPlan
from preflight.stages.collectives.pairs import short_timeout
from preflight.stages.collectives.probes import form_again, work_in_job
from preflight.stages.collectives.rules import bandwidth, floors, group, slow_nodes
from preflight.stages.collectives.survey import survey
from preflight.stages.collectives.trial import (
    Layout,
    Trial,
    attempt,
    each_node,
    each_rail,
    each_rank,
    every_node,
    group_timeout,
    only_the_whole_job,
    whole_job,
)

_FAST_FABRIC_BYTES = 2**30
"""At 128 MiB a cluster of H100s reaches only about half of its rate."""
_RAIL_BYTES = 2**16


def sweep_plan(config: Config, backend: Backend, torch: str | None = None) -> SweepPlan:
    """Sizes double from the smallest, in whole floats, and end at the largest."""
    reach_all = bool(config.max_bytes or config.min_busbw)
    size, enough = (max(limit // 4 * 4, 4) for limit in (config.min_bytes, config.max_bytes or DEFAULT_MAX_BYTES))
    largest = _FAST_FABRIC_BYTES if backend == "nccl" and not reach_all else enough
    sizes = [size << power for power in range(largest.bit_length()) if size << power < largest] + [largest]
    budget_s, iterations = (10, 20) if backend == "nccl" else (0.4, 4)
    return SweepPlan(
        tuple(sizes),
        budget_s,
        iterations,
        reach_all,
        min_busbw=config.min_busbw or 0,
        crawl_GBps=floors.CRAWL_GBPS if backend == "nccl" else 0,
        ops=tuple(op for op in config.collectives if not group.lacking(op, backend, version_of(torch))),
        enough_bytes=enough,
    )


def run(context: Context) -> str | None:
    node, size = context.node, context.node.job
    if node.backend == "gloo" and not context.config.wants("collectives"):
        return "gloo uses only TCP"  # It was only `transport.used` that needed a group.
    plan = sweep_plan(context.config, node.backend, node.versions.get("torch"))
    if size.ranks == 1:  # No data moves, so there is nothing to time.
        plan = replace(plan, sizes=plan.sizes[:1], iterations=0)
    try:
        _try_groups(context, plan, together=True)
    except _NoRoom as no_room:
        full = no_room.trial.everyone
        # What DDP needs may still fit: the all-reduce, in one group at a time.
        context.workers.release()
        if size.nodes > 1 and context.wants(slow_nodes.SLOW_NODE):
            context.report(slow_nodes.SLOW_NODE.skipped("/dev/shm has no room for send_recv"))
        if _try_groups(context, replace(plan, ops=("all_reduce",)), together=False):
            context.compare("room", None, None, lambda _: group.only_all_reduce_fits(full))
    return "one rank moves no data" if size.ranks == 1 else None


class _NoRoom(Exception):
    """/dev/shm filled up while it held the buffers of more than one group's all-reduce."""

    def __init__(self, trial: Trial) -> None:
        self.trial = trial


def _try_groups(context: Context, plan: SweepPlan, together: bool) -> bool:
    """Whether all worked. Groups that are `together` live side by side in the ranks' own workers, as in training."""
    backend, size, address = context.node.backend, context.node.job, context.new_group()
    assert address
    in_job = partial(work_in_job, address)
    in_parts, nodes = size.nodes > 1 and not only_the_whole_job(context), None
    if in_parts and size.nodes < size.ranks:
        plan = replace(plan, budget_s=plan.budget_s / 2)
        # gloo connects the whole job as the default group is formed, so there a node is alone only in fresh workers.
        nodes = attempt(context, each_node, plan, kept=in_job if together and backend == "nccl" else None)
        if not _sound(context, each_node, plan, nodes, together):
            return False
    with fabric.counting_errors(context):
        job = attempt(context, whole_job, plan, kept=in_job)
    if not _sound(context, whole_job, plan, job, together, beside_others=bool(nodes)):
        return False
    broken, slow = _slow_ranks(context, plan, job) if together else (None, NOBODY)
    if broken and not _sound(context, whole_job, plan, broken, together):
        return False
    if on_rails := together and in_parts and (size.nodes < size.ranks or size.ranks > ALL_TO_ALL_RANKS):
        brief = replace(plan, sizes=(min(_RAIL_BYTES, plan.sizes[-1]),), iterations=0)
        rails = attempt(context, each_rail, brief, kept=in_job)
        if not _sound(context, each_rail, brief, rails, together, beside_others=True):
            return False
    context.report(*group.passed(backend, size.ranks, job.work.rows, bool(nodes), on_rails))
    if together:
        context.report(*group.operations(context.config.collectives, plan, backend, size.ranks, on_rails))
    if context.wants(group.AGAIN):
        _form_again(context, every_node if nodes else whole_job)
    context.workers.release()
    sweeps.judge(context, plan, nodes, job, slow)
    fabric.run_diagnostics(context, group_timeout(context))
    return True


def _sound(
    context: Context, layout: Layout, plan: SweepPlan, trial: Trial, together: bool, beside_others: bool = False
) -> bool:
    """If it is not, its cause is reported."""
    if trial.ok:
        return True

    def look(posts: Gathered[None]) -> Decision[bool]:
        full = group.out_of_shm(trial.everyone)
        return Decision(
            replies=[any(beside_others or each.op not in (None, "all_reduce") for each in full)] * len(posts)
        )

    if together and "all_reduce" in plan.ops and context.gather("full", None, None, look, bool):
        raise _NoRoom(trial)
    diagnose(context, layout, plan, trial)
    return False


def _slow_ranks(context: Context, plan: SweepPlan, job: Trial) -> tuple[Trial | None, Blame]:
    if context.node.job.nodes > 1 and context.wants(slow_nodes.SLOW_NODE):
        if "send_recv" in plan.ops:
            return survey(context, job)
        context.report(slow_nodes.SLOW_NODE.skipped("--collectives has no send_recv"))
    return None, NOBODY


def _form_again(context: Context, layout: Layout) -> None:
    """What keeps a process from forming a second group does so at any size, and a small one costs least."""
    plan = SweepPlan((1024,), budget_s=0, iterations=0, again=True)
    trial, alone = attempt(context, layout, plan, kept=form_again), Trial()
    if not trial.ok and not only_the_whole_job(context):
        alone = attempt(context, each_rank, plan, timeout=short_timeout(context), independent=True)
    timeout = group_timeout(context)
    context.compare("again", None, None, lambda _: group.formed_again(trial.everyone, alone.everyone, timeout))


_BLOCKED_BY: tuple[StageName, ...] = ("rendezvous", "launch", "host", "gpu", "interface")
STAGE = Stage(
    "collectives",
    (*checks_in(group, bandwidth, slow_nodes), *fabric.CHECKS),
    run,
    blocked_by=_BLOCKED_BY,
    frees_gpus=True,
)
