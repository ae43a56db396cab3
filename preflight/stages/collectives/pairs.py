"""Small process groups, to find the ranks behind a fault that plain sockets do not show, such as one in RDMA."""

import itertools
from collections.abc import Sequence
from functools import partial
from typing import Any

from preflight.checks import collectives
from preflight.checks.localise import matchings, usual_rate
from preflight.model.collectives import Group, Plan, Result
from preflight.model.job import Seat
from preflight.runtime.task import Task
from preflight.stages.collectives.trial import attempt

ALL_PAIRS_RANKS = 6
SLOW_PAIR = 1 / 3
"""Of the usual rate."""


def short_timeout(task: Task) -> float:
    """For the trials after a failure. The full timeout has been spent once already."""
    return min(task.op_timeout, 20 if task.kit.backend == "nccl" else 3)


def _rounds(task: Task) -> range:
    return range(len(matchings(task.world_size, task.world_size <= ALL_PAIRS_RANKS)))


def _pairs(numbers: Sequence[int], seats: Sequence[Seat]) -> list[Group]:
    """The pairs of these rounds; round -1 has each rank alone. Each node has passed alone, so pairs span nodes."""
    nodes = {rank: seat.node for seat in seats for rank in seat.ranks}
    counters = {node: itertools.count() for node in nodes.values()}
    ring = sorted(
        nodes, key=lambda rank: (next(counters[nodes[rank]]), nodes[rank])
    )  # Neighbours are on different nodes.
    rounds = matchings(len(ring), len(ring) <= ALL_PAIRS_RANKS)
    pairs = [(ring[i], ring[j]) for number in numbers if number >= 0 for i, j in rounds[number]]
    alone: list[Group] = [(rank,) for rank in ring] if -1 in numbers else []
    return alone + [pair for pair in pairs if len(counters) == 1 or nodes[pair[0]] != nodes[pair[1]]]


def try_small_groups(task: Task, plan: Plan) -> list[list[Result]]:
    """Every round's results, on the leader. A GPU serves one worker at a time; on CPUs all rounds share one timeout."""
    numbers = [-1, *_rounds(task)]
    batches = [[number] for number in numbers] if task.kit.backend == "nccl" else [numbers]
    timeout = short_timeout(task)
    return [
        attempt(task, partial(_pairs, batch), plan, timeout=timeout, independent=True).everyone for batch in batches
    ]


def find_slow(task: Task, size: int) -> tuple[str, dict[str, Any]]:
    """On the leader: a sentence on which pairs are slow at this size, and the blame for a finding."""
    plan = Plan((size,), budget_s=1, iterations=5, reach_all=True)
    rounds = [attempt(task, partial(_pairs, [number]), plan, independent=True).everyone for number in _rounds(task)]

    def rate(group: Sequence[Result]) -> float:
        return max((row.busbw_GBps for result in group if result.work for row in result.work.rows), default=0)

    groups = [group for results in rounds for group in collectives.by_group(results)]
    if not groups:
        return "", {}
    usual = usual_rate({(group[0].member.rank, group[1].member.rank): rate(group) for group in groups})
    fault = collectives.fault_among(rounds, lambda group: rate(group) < SLOW_PAIR * usual)
    return collectives.pointed_at(fault, {result.member.rank: result.host for group in groups for result in group})
