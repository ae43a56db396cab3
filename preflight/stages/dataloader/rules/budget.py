"""Do the planned workers fit? One finding per resource for the whole job, told of the host where it is tightest."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

from preflight.model import Blame, Cause, Check, Decision, Finding, TaskInfo, blaming, named, skipped
from preflight.model.frozen import frozen
from preflight.model.launch import Launch
from preflight.model.measurements import Budget, Measurements
from preflight.model.text import counted, size_text
from preflight.node.limits import Resource
from preflight.stages.dataloader.facts import Demand
from preflight.stages.dataloader.rules import advice
from preflight.stages.dataloader.rules.fit import Usage, largest_batch, largest_settings, scarcest
from preflight.stages.dataloader.rules.needs import need
from preflight.stages.dataloader.rules.pools import Pool, TaskDemand, pools
from preflight.stages.dataloader.rules.speed import SPEED, KeepingUp
from preflight.stages.transport.rules import shm

CORES = Check("dataloader.cores", "Is there a core for each rank and each of its workers?")
MEMORY = Check("dataloader.memory", "Do the workers and their batches fit the memory that the job may use?")
SHM = Check("dataloader.shm", "Do the batches in flight fit /dev/shm?")
FILES = Check("dataloader.files", "May a process open a file for each tensor in flight?")
PROCESSES = Check("dataloader.processes", "May the job start all its workers and their threads?")


@frozen
class _ResourceCheck:
    check: Check
    cause: Cause
    name: str
    in_bytes: bool = False

    def amount(self, number: float) -> str:
        return size_text(number) if self.in_bytes else f"{round(number, 1):.10g}"

    def quantity(self, number: float) -> str:
        if self.in_bytes:
            return f"{self.amount(number)} of {self.name}"
        return "1 core" if (self.name, number) == ("cores", 1) else f"{self.amount(number)} {self.name}"


_BY_RESOURCE: dict[Resource, _ResourceCheck] = {
    "cores": _ResourceCheck(CORES, Cause.CPU_OVERSUBSCRIBED, "cores"),
    "memory": _ResourceCheck(MEMORY, Cause.HOST_OOM, "memory", in_bytes=True),
    "shm": _ResourceCheck(SHM, Cause.SHM_TOO_SMALL, "/dev/shm", in_bytes=True),
    "files": _ResourceCheck(FILES, Cause.FD_LIMIT, "open files"),
    "processes": _ResourceCheck(PROCESSES, Cause.FD_LIMIT, "processes and threads"),
}
_CONTAINER_NOTE = " These limits are this container's own: an init container needs the training container's."

Weighed = list[tuple[Pool, Usage]]


def budget(
    members: list[TaskDemand], launch: Launch, wants: Callable[[str], bool], step_s: float | None = None
) -> Decision[Measurements]:
    """Judge the job. Each task's reply is the budget of its own tightest limits. `wants` picks the checks."""
    members = _with_nccl(members)
    weighed = [(pool, Usage.of(pool)) for pool in pools(members)]
    weighed.sort(key=lambda each: (each[1].fails, each[1].pressure, -each[1].limit.free), reverse=True)
    judge = _Judge(weighed, members, launch, wants, step_s)
    findings = [judge.finding(resource) for resource in _BY_RESOURCE]
    if len(members) < launch.world and launch.local_world != 1:
        absent = "needs every task, to know how many ranks share the node"
        findings = [named(each.check, skipped(absent)) if each.status == "pass" else each for each in findings]
    if any(demand.speeds for _, demand in members):
        findings.append(judge.speed())
    return Decision(findings, _measurements(weighed, members))


def _with_nccl(members: list[TaskDemand]) -> list[TaskDemand]:
    shares = {
        task.index: (each.least / each.ranks, each.most / each.ranks)
        for each in shm.needs([(task, demand.nccl) for task, demand in members if demand.nccl])
        for task, _ in each.posts
    }
    return [
        (task, replace(demand, plan=replace(demand.plan, nccl_shm_bytes=shares.get(task.index, (0, 0)))))
        for task, demand in members
    ]


class _Judge:
    """`weighed` has the tightest limit first."""

    def __init__(
        self,
        weighed: Weighed,
        members: list[TaskDemand],
        launch: Launch,
        wants: Callable[[str], bool],
        step_s: float | None,
    ) -> None:
        plans = [demand.plan for _, demand in members]
        self._weighed, self._plans, self._launch = weighed, plans, launch
        # A limit whose check the user left out must not shape the advice.
        usages = [usage for _, usage in weighed]
        self._usages = [usage for usage in usages if wants(_BY_RESOURCE[usage.limit.resource].check.id)] or usages
        self._workers = max((plan.workers for plan in plans if plan.workers is not None), default=None)
        self._note = _CONTAINER_NOTE if launch.kubernetes else ""
        rated = sum(bool(speed.rates) for _, demand in members for speed in demand.speeds.values())
        timed = rated == sum(len(task.assignments) for task, _ in members)
        self._pace = KeepingUp(members, self._usages, step_s) if step_s and timed else None
        self._untimed = "needs enough batches from every rank to time" if step_s else "needs --step-time"

    @cached_property
    def _settings(self) -> tuple[int, int]:
        """One advice for all findings."""
        if self._pace and self._pace.settings[0]:
            return self._pace.settings
        return largest_settings(self._usages, self._workers or 0, max(plan.prefetch for plan in self._plans))

    def speed(self) -> Finding:
        if not self._pace:
            return SPEED.skipped(self._untimed)
        short = self._pace.binding
        pools = (pool for pool, usage in self._weighed if short and usage.limit is short.limit)
        return self._pace.finding(advice.more(next(pools), short, self._launch) if short else "")

    def finding(self, resource: Resource) -> Finding:
        rule = _BY_RESOURCE[resource]
        weighed = [(pool, usage) for pool, usage in self._weighed if usage.limit.resource == resource]
        if not weighed:
            return rule.check.skipped(f"found no limit on {rule.name}")
        if self._workers is None:
            return self._resources(weighed) if resource == "cores" else self._unplanned(weighed)
        pool, usage = weighed[0]
        if rule.in_bytes and not usage.fails and not any(plan.batch for plan in self._plans):
            return self._unsized(weighed)
        if short := [each for each, its in weighed if (its.fails if usage.fails else not its.fits)]:
            make = rule.check.failed if usage.fails else rule.check.warned
            fix = advice.fix(pool, usage, self._settings, self._launch)
            workers, prefetch = self._settings
            details = _evidence(usage) | {"workers_that_fit": workers, "prefetch_that_fits": prefetch}
            return make(rule.cause, self._shortage(pool, usage, short), fix=fix, blame=_blame(short), evidence=details)
        message = f"{rule.amount(usage.surely_needed)} of {rule.quantity(usage.limit.free)}"
        if resource == "cores":
            message = f"{counted(self._workers, 'worker')} per rank: {message}"
        return self._passed(rule.check, f"{message} ({usage.limit.source})", usage)

    def _passed(self, check: Check, message: str, usage: Usage, **more: Any) -> Finding:
        note = f".{self._note}" if self._note and check is CORES else ""
        return check.passed(message + note, evidence={**_evidence(usage), **more})

    def _resources(self, cores: Weighed) -> Finding:
        """With no plan nothing can fail. A GPU with no worker to feed it is worth a warning."""
        workers, binding = scarcest(self._usages)
        starved = [(pool, usage) for pool, usage in cores if not usage.changed(workers=int(self._plans[0].gpu)).allows]
        pool, usage = starved[0] if starved else next(each for each in self._weighed if each[1] is binding)
        has = f"{_BY_RESOURCE[usage.limit.resource].quantity(usage.limit.free)} for {counted(pool.ranks, 'rank')}"
        message = f"room for {counted(workers, 'worker')} per rank: {has} ({usage.limit.source})"
        if not starved:
            return self._passed(CORES, message, usage, workers_that_fit=workers)
        fix = f"For 2 workers per rank, {advice.more(pool, usage.changed(workers=2), self._launch)}"
        blame, seen = _blame([each for each, _ in starved]), _evidence(usage) | {"workers_that_fit": 0}
        return CORES.warned(Cause.CPU_OVERSUBSCRIBED, f"{message}.{self._note}", fix=fix, blame=blame, evidence=seen)

    def _unplanned(self, weighed: Weighed) -> Finding:
        pool, usage = weighed[0]
        rule = _BY_RESOURCE[usage.limit.resource]
        whom = "each process" if usage.limit.key is None else counted(pool.ranks, "rank")
        has = f"{rule.quantity(usage.limit.free)} for {whom} ({usage.limit.source})"
        return rule.check.skipped(
            f"needs --num-workers, or a --dataloader that runs; there is room for {has}", evidence=_evidence(usage)
        )

    def _unsized(self, weighed: Weighed) -> Finding:
        """Both checks state the same size: a batch must fit /dev/shm and the memory at once."""
        size, binding = largest_batch(
            [usage for _, usage in self._weighed if _BY_RESOURCE[usage.limit.resource].in_bytes]
        )
        usage = weighed[0][1]
        message = f"needs --batch-bytes or --dataloader; batches of up to {size_text(size)} would fit"
        return _BY_RESOURCE[usage.limit.resource].check.skipped(
            f"{message} ({binding.limit.source})", evidence={"largest_batch_bytes": size, **_evidence(usage)}
        )

    def _shortage(self, pool: Pool, usage: Usage, short: list[Pool]) -> str:
        resource, rule = usage.limit.resource, _BY_RESOURCE[usage.limit.resource]
        sums = [need(resource, plan, resources) for plan, resources, _ in usage.plans]
        terms = " + ".join(term.text for term in max(sums, key=lambda terms: sum(term.amount for term in terms)))
        alone = usage.limit.key is None or pool.ranks == 1
        who = "A process" if usage.limit.key is None else counted(pool.ranks, "rank")
        needs = f"{'needs' if alone else 'need'} {rule.quantity(usage.surely_needed)}"
        if usage.needed > usage.surely_needed:
            needs += f" (perhaps {rule.amount(usage.needed)})"
        hosts = {task.host for each in short for task, _ in each.members}
        where = f" on {pool.members[0][0].host}, the tightest host" if len(hosts) > 1 else ""
        has = f"{'and' if usage.needed <= usage.limit.free else 'but'} the job has only {rule.amount(usage.limit.free)}"
        return (
            f"{who} {needs}, {has}{where} ({usage.limit.source}).\n"
            f"{'That is' if alone else 'Per rank'}: {terms}.{self._note}"
        )


def _evidence(usage: Usage) -> dict[str, Any]:
    amounts = {"needed": usage.surely_needed, "needed_at_most": usage.needed, "available": usage.limit.free}
    return {name: round(amount, 2) for name, amount in amounts.items()} | {"limit": usage.limit.source}


def _blame(short: list[Pool]) -> Blame:
    return blaming([task for pool in short for task, _ in pool.members])


def _measurements(weighed: Weighed, members: list[TaskDemand]) -> list[Measurements]:
    tightest: dict[int, dict[Resource, Usage]] = {task.index: {} for task, _ in members}
    for pool, usage in weighed:
        for task, _ in pool.members:
            tightest[task.index].setdefault(usage.limit.resource, usage)
    return [
        Measurements(budgets=[_budget(usages[resource], *member) for resource in _BY_RESOURCE if resource in usages])
        for member, usages in zip(members, tightest.values(), strict=True)
    ]


def _budget(usage: Usage, task: TaskInfo, demand: Demand) -> Budget:
    rule = _BY_RESOURCE[usage.limit.resource]
    known = demand.plan.workers is not None and (demand.plan.batch or not rule.in_bytes)
    return Budget(
        hosts=[task.host],
        resource=rule.name,
        unit="bytes" if rule.in_bytes else "count",
        needed=_rounded(usage.surely_needed) if known else None,
        available=_rounded(usage.limit.free),
        source=usage.limit.source,
    )


def _rounded(number: float) -> float:
    """Large amounts to within 1%, so that hosts which are alike share a row of the report."""
    step = 2 ** max(int(number).bit_length() - 7, 0)
    return round(number / step) * step if number > 2**20 else round(number, 2)
