"""Weighs what the ranks of a pool need against what it has, and finds the largest settings that fit."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from preflight.model.frozen import frozen
from preflight.node.limits import Limit
from preflight.node.resources import Resources
from preflight.stages.dataloader.facts import Batch, LoaderPlan
from preflight.stages.dataloader.rules.needs import need
from preflight.stages.dataloader.rules.pools import Pool

CORES_TO_FAIL = 2
"""Times the cores. Below that, workers merely take turns."""
COMFORT = 0.9
"""Of any other resource. The rest is for what is not counted, such as the model's own host memory."""
SPARE_CORE = 0.25
"""What measured workers may take from their rank's own core, which waits for the GPU for part of each step."""
MOST_WORKERS = 4096


@frozen
class Usage:
    """A limit, and the number of ranks with each plan that draw on it."""

    limit: Limit
    plans: tuple[tuple[LoaderPlan, Resources, int], ...]

    @classmethod
    def of(cls, pool: Pool) -> "Usage":
        ranks: Counter[tuple[LoaderPlan, Resources]] = Counter()
        for task, demand in pool.members:
            ranks[demand.plan, replace(demand.resources, cpus="", limits=())] += len(task.assignments)
        return cls(pool.limit, tuple((plan, resources, count) for (plan, resources), count in ranks.items()))

    def changed(self, **settings: Any) -> "Usage":
        return Usage(
            self.limit, tuple((replace(plan, **settings), resources, count) for plan, resources, count in self.plans)
        )

    def _total(self, of_rank: Callable[[LoaderPlan, Resources], float]) -> float:
        if self.limit.key is None:
            return max(of_rank(plan, resources) for plan, resources, _ in self.plans)
        return sum(of_rank(plan, resources) * count for plan, resources, count in self.plans)

    @cached_property
    def needed(self) -> float:
        return self._total(
            lambda plan, resources: sum(term.amount for term in need(self.limit.resource, plan, resources))
        )

    @cached_property
    def surely_needed(self) -> float:
        return self._total(lambda *rank: sum(term.amount for term in need(self.limit.resource, *rank) if term.sure))

    @property
    def ranks(self) -> int:
        return sum(count for _, _, count in self.plans)

    @cached_property
    def _spare_cores(self) -> float:
        measured = self._total(lambda plan, _: SPARE_CORE if plan.busy is not None else 0)
        return min(measured, self.surely_needed - self.ranks)

    @property
    def pressure(self) -> float:
        return self.needed / max(self.limit.free, 1e-3)

    @property
    def fails(self) -> bool:
        if self.limit.resource == "cores":
            return self.surely_needed - self._spare_cores >= CORES_TO_FAIL * self.limit.free
        return self.surely_needed > self.limit.free

    @property
    def _moment(self) -> float:
        """For a moment a rank can hold both its last batch and its next, while a worker already makes another."""
        if self.limit.resource != "shm":
            return 0
        return self._total(lambda plan, _: plan.batch.tensor_bytes if plan.batch and plan.workers else 0)

    @property
    def fits(self) -> bool:
        if self.limit.resource == "cores":
            return self.needed - self._spare_cores <= self.limit.free + 1e-9
        return self.needed <= min(self.limit.free * COMFORT, self.limit.free - self._moment)

    @property
    def has_the_cores(self) -> bool:
        """Threads that may never run aside."""
        return self.surely_needed - self._spare_cores <= self.limit.free + 1e-9

    @property
    def allows(self) -> bool:
        """Whether to recommend these settings. What fewer workers would not cure is no reason to give them up."""
        if self.limit.resource == "cores":
            # A rank that loads for itself uses as much CPU as one worker would, and its GPU waits meanwhile.
            lone = all(plan.workers == 1 and plan.busy is not None for plan, _, _ in self.plans)
            return lone or self.has_the_cores
        return self.fits or (self.limit.resource == "shm" and not self._moment)


def _largest(most: int, works: Callable[[int], bool]) -> int:
    """The largest of 1 to `most` that works, or 0."""
    return bisect_left(range(1, most + 1), True, key=lambda number: not works(number))


def _allowed(usages: Iterable[Usage], **settings: Any) -> bool:
    return all(usage.changed(**settings).allows for usage in usages)


def scarcest(usages: Sequence[Usage], most: int = MOST_WORKERS, **settings: Any) -> tuple[int, Usage]:
    """The most workers per rank that every load allows, and the load that allows no more."""
    binding = usages[0]
    for usage in usages:
        if most and not usage.changed(workers=most, **settings).allows:
            most, binding = _largest(most, lambda count: _allowed([usage], workers=count, **settings)), usage  # noqa: B023
    return most, binding


def largest_settings(usages: Sequence[Usage], workers: int, prefetch: int) -> tuple[int, int]:
    """The workers and prefetch factor, at most those planned, that fit everywhere. Prefetch gives way first."""
    for least_prefetch in (min(prefetch, 2), 1):
        if fitting := scarcest(usages, workers, prefetch=least_prefetch)[0]:
            return fitting, largest_prefetch(usages, fitting, prefetch)
    return 0, 0


def largest_prefetch(usages: Sequence[Usage], workers: int, most: int) -> int:
    others = [usage for usage in usages if usage.limit.resource != "cores"]
    return _largest(most, lambda factor: _allowed(others, workers=workers, prefetch=factor))


def most_workers_by_speed(usages: Sequence[Usage], most: int) -> tuple[int, Usage | None]:
    """Like `scarcest`, where the rates were measured. Those show what sharing cores costs, so only a failure counts."""

    def refusing(workers: int) -> Usage | None:
        for usage in usages:
            tried = usage.changed(workers=workers, prefetch=1)
            if not tried.allows and (tried.fails or usage.limit.resource != "cores"):
                return usage
        return None

    fitting = _largest(most, lambda workers: not refusing(workers))
    return fitting, refusing(fitting + 1)


def largest_batch(usages: Sequence[Usage]) -> tuple[int, Usage]:
    """The largest batch that every load allows, to the KiB, and the load that allows no more."""
    most, binding = 2**34, usages[0]
    for usage in usages:
        if most and not _allowed([usage], batch=Batch(most * 1024)):
            most, binding = _largest(most, lambda size: _allowed([usage], batch=Batch(size * 1024))), usage  # noqa: B023
    return most * 1024, binding
