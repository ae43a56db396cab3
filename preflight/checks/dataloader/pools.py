"""Works out which ranks share each limit."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from preflight.model.job import Seat
from preflight.model.resources import Claim, Limit
from preflight.model.text import clipped, number_ranges

Member = tuple[Seat, Claim]


@dataclass(frozen=True)
class Pool:
    """One limit, and all the tasks that draw on it."""

    limit: Limit
    members: tuple[Member, ...]

    @property
    def ranks(self) -> int:
        return sum(len(seat.places) for seat, _ in self.members)


def pools(members: Sequence[Member]) -> list[Pool]:
    machines: dict[str, list[Member]] = defaultdict(list)
    for seat, claim in members:
        machines[seat.machine or seat.host].append((seat, claim))
    return [pool for tasks in machines.values() for pool in (*_mask_pools(tasks), *_keyed_pools(tasks))]


def _keyed_pools(tasks: list[Member]) -> Iterator[Pool]:
    sharing: dict[object, list[tuple[Limit, Member]]] = defaultdict(list)
    for seat, claim in tasks:
        for limit in claim.room.limits:
            sharing[limit.resource, limit.kind, seat.task if limit.key is None else limit.key].append(
                (limit, (seat, claim))
            )
    for readings in sharing.values():
        limit = min((limit for limit, _ in readings), key=lambda limit: limit.free)
        members = tuple(member for _, member in readings)
        if limit.resource == "memory":  # preflight's own processes will have gone.
            limit = replace(limit, free=limit.free + sum(claim.room.own_bytes for _, claim in members))
        yield Pool(limit, members)


def _mask_pools(tasks: list[Member]) -> Iterator[Pool]:
    """A set of CPUs must serve every task that cannot leave it. The sets: each mask, and masks joined by overlaps."""
    by_mask: dict[int, list[Member]] = defaultdict(list)
    for seat, claim in tasks:
        by_mask[int(claim.room.cpus, 16)].append((seat, claim))
    joined: list[int] = []
    for mask in by_mask:
        touched = sum(other for other in joined if other & mask)
        joined = [other for other in joined if not other & mask] + [mask | touched]
    for cpus in dict.fromkeys([*by_mask, *joined]):
        names = clipped(number_ranges(cpu for cpu in range(cpus.bit_length()) if cpus >> cpu & 1), 40)
        inside = tuple(member for mask, members in by_mask.items() if mask | cpus == cpus for member in members)
        yield Pool(Limit("cores", cpus.bit_count(), "affinity", f"CPU affinity {names}", ""), inside)
