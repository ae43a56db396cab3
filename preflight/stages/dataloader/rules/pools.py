"""Works out which ranks share each limit."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from preflight.model import TaskInfo, grouped
from preflight.model.frozen import frozen
from preflight.model.text import clipped, number_ranges
from preflight.node.limits import Limit
from preflight.stages.dataloader.facts import Demand

TaskDemand = tuple[TaskInfo, Demand]


@frozen
class Pool:
    """One limit, and all the tasks that draw on it."""

    limit: Limit
    members: tuple[TaskDemand, ...]

    @property
    def ranks(self) -> int:
        return sum(len(task.assignments) for task, _ in self.members)


def pools(members: Sequence[TaskDemand]) -> list[Pool]:
    machines = grouped(members, lambda member: member[0].machine or member[0].host)
    return [pool for tasks in machines.values() for pool in (*_mask_pools(tasks), *_keyed_pools(tasks))]


def _keyed_pools(tasks: list[TaskDemand]) -> Iterator[Pool]:
    limits = ((limit, member) for member in tasks for limit in member[1].resources.limits)
    sharing = grouped(
        limits, lambda each: (each[0].resource, each[0].kind, each[0].key is None and each[1][0].index, each[0].key)
    )
    for readings in sharing.values():
        limit = min((limit for limit, _ in readings), key=lambda limit: limit.free)
        members = tuple(member for _, member in readings)
        if limit.resource == "memory":  # preflight's own processes will have gone.
            limit = replace(limit, free=limit.free + sum(demand.resources.own_bytes for _, demand in members))
        yield Pool(limit, members)


def _mask_pools(tasks: list[TaskDemand]) -> Iterator[Pool]:
    """A set of CPUs must serve every task that cannot leave it. The sets: each mask, and masks joined by overlaps."""
    by_mask = grouped(tasks, lambda member: int(member[1].resources.cpus, 16))
    joined: list[int] = []
    for mask in by_mask:
        touched = sum(other for other in joined if other & mask)
        joined = [other for other in joined if not other & mask] + [mask | touched]
    for cpus in dict.fromkeys([*by_mask, *joined]):
        names = clipped(number_ranges(cpu for cpu in range(cpus.bit_length()) if cpus >> cpu & 1), 40)
        inside = tuple(member for mask, members in by_mask.items() if mask | cpus == cpus for member in members)
        yield Pool(Limit("cores", cpus.bit_count(), "affinity", f"CPU affinity {names}", ""), inside)
