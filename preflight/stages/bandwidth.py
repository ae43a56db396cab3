"""Judges the sweeps of the `collectives` stage."""

from dataclasses import replace

from preflight.checks import bandwidth
from preflight.model.collectives import Plan
from preflight.model.figures import Figures
from preflight.runtime.task import Task
from preflight.stages.collectives.diagnosis import diagnose
from preflight.stages.collectives.pairs import find_slow
from preflight.stages.collectives.trial import Trial, attempt, whole_job


def judge(task: Task, plan: Plan, nodes: Trial | None, job: Trial) -> None:
    """`nodes` is the sweep of each node alone: None where that is the job itself, or no node has two ranks.

    `job.rows` are the same on every task, so all make the same choices here without asking the leader.
    """
    if not job.rows:
        task.note(bandwidth.BANDWIDTH.skipped("one rank moves no data"))
        return
    task.show(Figures(sweep=list(job.rows)))
    floor, largest = task.config.min_busbw, job.rows[-1]
    if floor and largest.busbw_GBps < floor:
        again = attempt(task, whole_job, replace(plan, sizes=(largest.bytes,)))
        if not again.ok:
            diagnose(task, whole_job, again)
            return
        largest = max(largest, *again.rows, key=lambda row: row.busbw_GBps)
    if floor and largest.busbw_GBps < floor:
        pairs, blame = find_slow(task, min(largest.bytes, 16 * 2**20))
        task.compare(None, lambda _: [bandwidth.below_user_floor(largest, floor, pairs, blame)])
    else:
        task.note(bandwidth.measured(largest, floor))
