"""Judges the sweeps of the `collectives` stage, and the transports that they used."""

import os
from dataclasses import replace
from functools import partial

from preflight.model import Blame, Decision, Gathered
from preflight.model.collectives import OpKey
from preflight.model.frozen import frozen
from preflight.model.measurements import Measurements, OpSweep
from preflight.node import nccl_log
from preflight.node.cgroups import Cgroups
from preflight.runtime.context import Context
from preflight.stages.collectives import fabric
from preflight.stages.collectives.diagnosis import diagnose
from preflight.stages.collectives.facts import Sweep, SweepPlan
from preflight.stages.collectives.pairs import find_slow
from preflight.stages.collectives.rules import bandwidth, floors
from preflight.stages.collectives.trial import Layout, Trial, attempt, each_node, whole_job


@frozen
class _Standing:
    """The leader's word on the sweeps so far, so that every task takes the same next step."""

    floors: dict[OpKey, dict[int, float]]
    failing: bool
    test_pairs: bool


def judge(context: Context, plan: SweepPlan, nodes: Trial | None, job: Trial, slow: Blame) -> None:
    """`nodes` is the sweep of each node alone: None where that is the job itself, or no node has two ranks.

    `slow` are the ranks that pairs of nodes have shown to be slow.
    """
    config, work, alone = context.config, job.work, nodes.work if nodes else Sweep()
    if not work.by_op:
        return
    demands = bandwidth.Demands(context.node.backend, config.min_busbw, context.node.baseline)
    measured = bandwidth.Measured(alone.rows, cut_short=alone.cut_short)
    if context.node.backend == "nccl":
        fabric.judge_log(context, job.logs)
        measured = _with_links(context, measured, nodes or job, job)

    standing = _ask(context, measured, work, demands, slow)
    if standing.failing:  # Nothing fails on one measurement.
        both = _measure_again(context, each_node, plan, alone) if nodes else alone
        if not both or not (faster := _measure_again(context, whole_job, plan, work)):
            return
        work, measured = faster, replace(measured, rows=both.rows, cut_short=both.cut_short)
        standing = _ask(context, measured, work, demands, slow)
    first = next(iter(work.by_op.values()))  # The all-reduce's, unless --collectives leaves it out.
    if config.max_bytes and work.rows:
        context.report(bandwidth.reach(work, plan.sizes[-1], context.node.backend))
    swept = {
        op: [row.model_copy(update={"floor_GBps": standing.floors[op].get(row.bytes)}) for row in rows]
        for op, rows in work.by_op.items()
    }
    collectives = [OpSweep(op=op, sweep=rows) for op, rows in swept.items()]
    context.measure(Measurements(sweep=swept.get("all_reduce", []), collectives=collectives))
    # The sweep had no time for its last size, and the pairs take several rounds.
    size = min(first[-1].bytes // 4 if work.cut_short else first[-1].bytes, floors.SMALLEST_JUDGED)
    pairs, blame = find_slow(context, size) if standing.test_pairs else ("", slow)
    review = partial(bandwidth.Review, job=work, demands=demands)
    context.compare("bandwidth", measured, bandwidth.Measured, lambda posts: review(posts).findings(pairs, blame))


def _ask(
    context: Context, measured: bandwidth.Measured, job: Sweep, demands: bandwidth.Demands, slow: Blame
) -> _Standing:
    def look(posts: Gathered[bandwidth.Measured]) -> Decision[_Standing]:
        review = bandwidth.Review(posts, job, demands)
        failures = {
            found.check
            for found in review.findings()
            if found.fails(context.config.strict) and context.config.wants(found.check)
        }
        unexplained = bandwidth.BANDWIDTH.id in failures and not slow.ranks
        test_pairs = unexplained and (bool(demands.min_busbw) or context.node.job.nodes > 1)
        held_to = {op: review.floors(op) for op in job.by_op}
        return Decision(replies=[_Standing(held_to, bool(failures), test_pairs)] * len(posts))

    return context.gather("standing", measured, bandwidth.Measured, look, _Standing)


def _measure_again(context: Context, layout: Layout, plan: SweepPlan, first: Sweep) -> Sweep | None:
    """The best of both sweeps. None if the second broke, which is then what the stage reports."""
    reached = max((rows[-1].bytes for rows in first.by_op.values()), default=plan.sizes[-1])
    largest = next((size for size in plan.sizes if size >= reached), plan.sizes[-1])
    # A pause may have cut the first one below the sizes that count, so the second gets the chance to go on.
    go_on = first.cut_short and (plan.reach_all or largest < floors.SMALLEST_JUDGED)
    smallest, limit = min(floors.SMALLEST_JUDGED, largest), plan.sizes[-1] if go_on else largest
    sizes = tuple(size for size in plan.sizes if smallest <= size <= limit) or (largest,)
    again = (
        replace(plan, sizes=sizes) if go_on else SweepPlan(sizes, plan.budget_s, plan.iterations, True, ops=plan.ops)
    )
    trial = attempt(context, layout, again)
    if not trial.ok:
        diagnose(context, layout, again, trial)
        return None
    second = trial.work.others
    others = {op: bandwidth.best(Sweep(rows), Sweep(second.get(op, ()))).rows for op, rows in first.others.items()}
    return replace(bandwidth.best(first, trial.work), others=others)


def _with_links(context: Context, measured: bandwidth.Measured, nodes: Trial, job: Trial) -> bandwidth.Measured:
    node_log = nccl_log.of_group(nodes.logs.values(), context.node.task.node_ranks)
    return replace(
        measured,
        gpus=tuple(map(context.node.links, context.node.devices.values())),
        kinds=tuple(sorted({hop.kind for hop in node_log.hops})),
        platform=context.node.platform,
        network=fabric.network_used(context.node, job.logs),
        slowing_settings=bandwidth.slowing_settings(dict(os.environ) | context.node.nccl_settings),
        cpus=tuple(os.sched_getaffinity(0)),
        cpu_quota=min((limit.free for limit in Cgroups().cores()), default=None),
    )
