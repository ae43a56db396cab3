"""Do the planned workers fit? One finding per resource for the whole job, told of the host where it is tightest."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from preflight.checks.dataloader.fit import COMFORT, Load, largest_batch, largest_settings, scarcest
from preflight.checks.dataloader.needs import need
from preflight.checks.dataloader.pools import Member, Pool, pools
from preflight.model.causes import Cause
from preflight.model.figures import Budget, Figures
from preflight.model.findings import Check, Finding
from preflight.model.job import Ruling, blaming
from preflight.model.launch import Launch
from preflight.model.resources import Resource
from preflight.model.text import counted, size_text

CORES = Check("dataloader.cores", "Is there a core for each rank and each of its workers?")
MEMORY = Check("dataloader.memory", "Do the workers and their batches fit the memory that the job may use?")
SHM = Check("dataloader.shm", "Do the batches in flight fit /dev/shm?")
FILES = Check("dataloader.files", "May a process open a file for each tensor in flight?")
PROCESSES = Check("dataloader.processes", "May the job start all its workers and their threads?")


@dataclass(frozen=True)
class _Rule:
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


_RULES: dict[Resource, _Rule] = {
    "cores": _Rule(CORES, Cause.CPU_OVERSUBSCRIBED, "cores"),
    "memory": _Rule(MEMORY, Cause.HOST_OOM, "memory", in_bytes=True),
    "shm": _Rule(SHM, Cause.SHM_TOO_SMALL, "/dev/shm", in_bytes=True),
    "files": _Rule(FILES, Cause.FD_LIMIT, "open files"),
    "processes": _Rule(PROCESSES, Cause.FD_LIMIT, "processes and threads"),
}
_CONTAINER_NOTE = " These limits are this container's own: an init container needs the training container's."

Weighed = list[tuple[Pool, Load]]


def budget(members: list[Member], launch: Launch, checked: Sequence[Resource] = tuple(_RULES)) -> Ruling[Figures]:
    """Judge the job. Each task's reply is the budget of its own tightest limits."""
    weighed = [(pool, Load.of(pool)) for pool in pools(members)]
    weighed.sort(key=lambda each: (each[1].fails, each[1].pressure, -each[1].limit.free), reverse=True)
    judge = _Judge(weighed, members, launch, checked)
    return Ruling([judge.finding(resource) for resource in _RULES], _figures(weighed, members))


def wanted_resources(wants: Any) -> list[Resource]:
    """The resources whose checks `wants` accepts: the others must not shape the advice."""
    return [resource for resource, rule in _RULES.items() if wants(rule.check.id)]


class _Judge:
    def __init__(self, weighed: Weighed, members: list[Member], launch: Launch, checked: Sequence[Resource]) -> None:
        self._weighed, self._launch = weighed, launch
        self._plans = [claim.plan for _, claim in members]
        self._loads = [load for _, load in weighed if load.limit.resource in checked] or [weighed[0][1]]
        self._planned = any(plan.workers is not None for plan in self._plans)
        self._note = _CONTAINER_NOTE if launch.kubernetes else ""

    def finding(self, resource: Resource) -> Finding:
        rule = _RULES[resource]
        weighed = [(pool, load) for pool, load in self._weighed if load.limit.resource == resource]
        if not weighed:
            return rule.check.skipped(f"found no limit on {rule.name}")
        if not self._planned:
            return self._room(weighed) if resource == "cores" else self._unplanned(weighed)
        pool, load = weighed[0]
        if rule.in_bytes and not load.fails and not any(plan.batch for plan in self._plans):
            return self._unsized(weighed)
        if short := [each for each, its in weighed if (its.fails if load.fails else not its.fits)]:
            make = rule.check.failed if load.fails else rule.check.warned
            return make(rule.cause, self._shortage(pool, load, short), fix=self._fix(pool, load), **_blame(short, load))
        message = f"{rule.amount(load.needed)} of {rule.quantity(load.limit.free).replace(' of ', ' free in ')}"
        if resource == "cores":
            message = f"{counted(max(plan.workers or 0 for plan in self._plans), 'worker')} per rank: {message}"
        return self._passed(rule.check, f"{message} ({load.limit.source})", load, headline=resource == "cores")

    def _passed(self, check: Check, message: str, load: Load, headline: bool = False, **more: Any) -> Finding:
        note = f".{self._note}" if self._note and headline else ""
        return check.passed(message + note, headline=headline, **_evidence(load), **more)

    def _room(self, cores: Weighed) -> Finding:
        """With no plan nothing can fail. A GPU with no worker to feed it is worth a warning."""
        workers, binding = scarcest(self._loads)
        starved = [(pool, load) for pool, load in cores if not load.changed(workers=int(self._plans[0].gpu)).allows]
        pool, load = starved[0] if starved else next(each for each in self._weighed if each[1] is binding)
        has = f"{_RULES[load.limit.resource].quantity(load.limit.free)} for {counted(pool.ranks, 'rank')}"
        message = f"room for {counted(workers, 'worker')} per rank: {has} ({load.limit.source})"
        if not starved:
            return self._passed(CORES, message, load, headline=True, workers_that_fit=workers)
        fix = f"For 2 workers per rank, {self._more(pool, load.changed(workers=2))}"
        blame = _blame([each for each, _ in starved], load)
        return CORES.warned(Cause.CPU_OVERSUBSCRIBED, f"{message}.{self._note}", fix=fix, workers_that_fit=0, **blame)

    def _unplanned(self, weighed: Weighed) -> Finding:
        pool, load = weighed[0]
        rule = _RULES[load.limit.resource]
        whom = "each process" if load.limit.key is None else counted(pool.ranks, "rank")
        has = f"{rule.quantity(load.limit.free)} for {whom} ({load.limit.source})"
        return rule.check.skipped(f"needs --num-workers or --dataloader; there is room for {has}", **_evidence(load))

    def _unsized(self, weighed: Weighed) -> Finding:
        """Both checks state the same size: a batch must fit /dev/shm and the memory at once."""
        size, binding = largest_batch([load for _, load in self._weighed if _RULES[load.limit.resource].in_bytes])
        load = weighed[0][1]
        message = f"needs --batch-bytes or --dataloader; batches of up to {size_text(size)} would fit"
        return _RULES[load.limit.resource].check.skipped(
            f"{message} ({binding.limit.source})", largest_batch_bytes=size, **_evidence(load)
        )

    def _shortage(self, pool: Pool, load: Load, short: list[Pool]) -> str:
        resource, rule = load.limit.resource, _RULES[load.limit.resource]
        sums = [need(resource, plan, room) for plan, room, _ in load.plans]
        terms = " + ".join(term.text for term in max(sums, key=lambda terms: sum(term.amount for term in terms)))
        alone = load.limit.key is None or pool.ranks == 1
        who = "A process" if load.limit.key is None else counted(pool.ranks, "rank")
        verb = ("needs" if alone else "need") if load.needed == load.surely_needed else "may need"
        hosts = {seat.host for each in short for seat, _ in each.members}
        where = f" on {pool.members[0][0].host}, the tightest host" if len(hosts) > 1 else ""
        has = f"{'and' if load.needed <= load.limit.free else 'but'} the job has only {rule.amount(load.limit.free)}"
        return (
            f"{who} {verb} {rule.quantity(load.needed)}, {has}{where} ({load.limit.source}).\n"
            f"{'That is' if alone else 'Per rank'}: {terms}.{self._note}"
        )

    def _fix(self, pool: Pool, load: Load) -> str:
        planned = max(plan.workers or 0 for plan in self._plans), max(plan.prefetch for plan in self._plans)
        more = self._more(pool, load)
        if load.limit.resource == "cores" and load.allows:
            return "export OMP_NUM_THREADS=1"
        workers, prefetch = largest_settings(self._loads, *planned)
        if workers:
            return f"Use num_workers={workers}, prefetch_factor={prefetch}; or {more}"
        if planned[0] and not load.changed(workers=0).fails:
            return f"Use num_workers=0; or {more}"
        return more[0].upper() + more[1:]

    def _more(self, pool: Pool, load: Load) -> str:
        """How to raise this limit far enough."""
        limit, launch = load.limit, self._launch
        extra = math.ceil(load.needed / COMFORT - limit.free)
        if limit.resource == "cores":
            cores = math.ceil(load.needed)
            if launch.kubernetes:
                return f"ask for more cores: resources.limits.cpu: {math.ceil(cores / len(pool.members))}"
            if launch.slurm:
                nodes = {seat.node: seat.node_tasks for seat, _ in pool.members}
                # An inner launcher's tasks are all inside one Slurm task.
                tasks = len(pool.members) if launch.launcher == "slurm" else len(nodes)
                return f"ask for more cores: srun --cpus-per-task={math.ceil(cores / tasks)}"
            return f"give these ranks {cores} cores" + (
                f": docker run --cpus={cores}" if limit.kind == "cgroup" else ""
            )
        if limit.resource == "shm":
            size = _whole_size(load.needed / COMFORT * 1.5)
            if launch.kubernetes:
                return f"mount at /dev/shm an emptyDir with medium: Memory and sizeLimit: {size}i"
            return f"enlarge /dev/shm: docker run --shm-size={size.lower()}, or mount -o remount,size={size} /dev/shm"
        if limit.resource == "memory":
            option = "resources.limits.memory" if launch.kubernetes else "--mem" if launch.slurm else "the memory limit"
            size = size_text(extra)
            return f"raise {option} by {size}" if limit.kind == "cgroup" else f"use hosts with {size} more free memory"
        if limit.resource == "files":
            return f"raise the limit: ulimit -n {2 ** math.ceil(math.log2(load.needed / COMFORT))}"
        option = (
            "ulimit -u" if limit.kind == "ulimit" else "pids.max (docker's --pids-limit, the kubelet's podPidsLimit)"
        )
        return f"raise {option} by {extra}"


def _whole_size(size: float) -> str:
    return f"{math.ceil(size / 2**30)}G" if size > 2**29 else f"{math.ceil(size / 2**26) * 64}M"


def _evidence(load: Load) -> dict[str, Any]:
    return {"needed": round(load.needed, 2), "available": round(load.limit.free, 2), "limit": load.limit.source}


def _blame(short: list[Pool], load: Load) -> dict[str, Any]:
    return blaming([seat for pool in short for seat, _ in pool.members]) | _evidence(load)


def _figures(weighed: Weighed, members: list[Member]) -> list[Figures]:
    tightest: dict[int, dict[Resource, Load]] = {seat.task: {} for seat, _ in members}
    for pool, load in weighed:
        for seat, _ in pool.members:
            tightest[seat.task].setdefault(load.limit.resource, load)
    return [
        Figures(budgets=[_figure(loads[resource], *member) for resource in _RULES if resource in loads])
        for member, loads in zip(members, tightest.values(), strict=True)
    ]


def _figure(load: Load, seat: Any, claim: Any) -> Budget:
    rule = _RULES[load.limit.resource]
    known = claim.plan.workers is not None and (claim.plan.batch or not rule.in_bytes)
    return Budget(
        hosts=[seat.host],
        resource=rule.name,
        unit="bytes" if rule.in_bytes else "count",
        needed=_rounded(load.needed) if known else None,
        available=_rounded(load.limit.free),
        source=load.limit.source,
    )


def _rounded(number: float) -> float:
    """Large amounts to within 1%, so that hosts which are alike share a row of the report."""
    step = 2 ** max(int(number).bit_length() - 7, 0)
    return round(number / step) * step if number > 2**20 else round(number, 2)
