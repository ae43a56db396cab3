"""Judges the sweeps of the `collectives` stage, and the transports that they used."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from preflight.checks import bandwidth, floors
from preflight.checks.transport import nccl_log, settings
from preflight.checks.transport.infiniband import usable_ports
from preflight.model.collectives import Plan
from preflight.model.figures import Figures, SweepRow
from preflight.model.job import Ruling, Seat
from preflight.model.transport import NcclLog
from preflight.probes import pci, sysfs
from preflight.probes.baseline import load_baseline
from preflight.probes.cgroups import Cgroups
from preflight.runtime.task import Task
from preflight.stages.collectives.diagnosis import diagnose
from preflight.stages.collectives.pairs import find_slow
from preflight.stages.collectives.trial import Trial, attempt, each_node, whole_job
from preflight.stages.host import rdma, settings_of
from preflight.stages.transport import wirings

Posts = list[tuple[Seat, bandwidth.Measured]]


@dataclass(frozen=True)
class _Standing:
    """The leader's word on the sweeps so far, so that every task takes the same next step."""

    floors: dict[int, float]
    failing: bool
    below_user_floor: bool


def judge(task: Task, plan: Plan, nodes: Trial | None, job: Trial) -> None:
    """`nodes` is the sweep of each node alone: None where that is the job itself, or no node has two ranks."""
    if not job.rows:
        task.note(bandwidth.BANDWIDTH.skipped("one rank moves no data"))
        return
    config, rows = task.config, job.rows
    if config.max_bytes:
        task.note(bandwidth.reach(rows[-1].bytes, plan.sizes[-1], task.kit.backend))
    baseline = load_baseline(config.baseline) if config.baseline else None
    demands = bandwidth.Demands(task.kit.backend, config.min_busbw, baseline)
    measured = bandwidth.Measured(nodes.rows if nodes else ())
    if task.kit.backend == "nccl":
        log = _log_of(job)
        task.compare(_used(task, log), nccl_log.transports)
        measured = _with_links(task, measured, _log_of(nodes) if nodes else log, log)

    standing = _ask(task, measured, rows, demands)
    if standing.failing:  # Nothing fails on one measurement.
        sizes = [row.bytes for row in rows if row.bytes >= min(floors.SMALLEST_JUDGED, rows[-1].bytes)]
        again = _measure_again(task, replace(plan, sizes=tuple(sizes), reach_all=True), nodes is not None)
        if not again:
            return
        rows, measured = (
            bandwidth.best(rows, again[-1].rows),
            replace(measured, rows=bandwidth.best(measured.rows, again[0].rows)),
        )
        standing = _ask(task, measured, rows, demands)
    task.show(Figures(sweep=[row.model_copy(update={"floor_GBps": standing.floors.get(row.bytes)}) for row in rows]))
    pairs, blame = (
        find_slow(task, min(rows[-1].bytes, floors.SMALLEST_JUDGED)) if standing.below_user_floor else ("", {})
    )
    task.compare(measured, lambda posts: bandwidth.Review(posts, rows, demands).findings(pairs, blame))


def _ask(task: Task, measured: bandwidth.Measured, rows: Sequence[SweepRow], demands: bandwidth.Demands) -> _Standing:
    def look(posts: Posts) -> Ruling[_Standing]:
        review = bandwidth.Review(posts, rows, demands)
        failures = {
            found.check
            for found in review.findings()
            if found.fails(task.config.strict) and task.config.wants(found.check)
        }
        below = bool(demands.min_busbw) and bandwidth.BANDWIDTH.id in failures
        return Ruling(replies=[_Standing(review.floors(), bool(failures), below)] * len(posts))

    return task.ask(measured, look, _Standing)


def _measure_again(task: Task, plan: Plan, each_node_too: bool) -> list[Trial] | None:
    """The nodes' trial, if any, and then the job's. None if one broke, which is then what the stage reports."""
    trials = []
    for layout in (each_node, whole_job) if each_node_too else (whole_job,):
        trials.append(attempt(task, layout, plan))
        if not trials[-1].ok:
            diagnose(task, layout, plan, trials[-1])
            return None
    return trials


def _log_of(trial: Trial) -> NcclLog:
    return nccl_log.read("\n".join(trial.logs.values()))


def _rdma_rates(task: Task) -> list[float]:
    return [port.gbit_per_s for port in usable_ports(rdma(task), settings_of(task))] if task.nodes > 1 else []


def _used(task: Task, log: NcclLog) -> nccl_log.Used:
    chosen = settings_of(task)
    return nccl_log.Used(
        hops=tuple(dict.fromkeys(replace(hop, nic=None) for hop in log.hops if hop.source in task.seat.ranks)),
        gpus=wirings(task),
        rdma=bool(_rdma_rates(task)),
        warned=bool(settings.p2p_off(chosen)) or settings.shm_off(chosen),
    )


def _with_links(task: Task, measured: bandwidth.Measured, node_log: NcclLog, job_log: NcclLog) -> bandwidth.Measured:
    speeds = [sysfs.read(Path("/sys/class/net", name, "speed")) for name in job_log.interfaces]
    return replace(
        measured,
        gpus=tuple(wirings(task).values()),
        kinds=tuple(sorted({hop.kind for hop in node_log.hops})),
        platform=pci.platform(),
        cards=tuple({hop.nic for hop in job_log.hops if hop.nic is not None and hop.network != "Socket"}),
        rdma_gbit=tuple(rate for rate in _rdma_rates(task) if rate),
        tcp_gbit=min((int(speed) / 1000 for speed in speeds if speed.isdecimal()), default=None),
        brakes=bandwidth.brakes(dict(os.environ) | settings_of(task)),
        cpus=tuple(os.sched_getaffinity(0)),
        cpu_quota=min((limit.free for limit in Cgroups().cores()), default=None),
    )
