"""Does the loader keep up with the training, and how many workers would?"""

import math
from collections.abc import Sequence
from functools import cached_property

from preflight.model import Blame, Cause, Check, Finding
from preflight.model.frozen import frozen
from preflight.model.text import batches_text, counted
from preflight.stages.dataloader.rules.fit import MOST_WORKERS, Usage, largest_prefetch, most_workers_by_speed
from preflight.stages.dataloader.rules.pools import TaskDemand
from preflight.stages.dataloader.rules.rates import goal, rate_at
from preflight.stages.dataloader.rules.trials import RUN

SPEED = Check("dataloader.speed", "Does the loader keep up with --step-time?", needs=(RUN,))

WAIT_TO_WARN = 0.05
"""Of the GPUs' time."""


@frozen
class KeepingUp:
    """The job's loaders beside its training step. Every rank has a rate."""

    members: Sequence[TaskDemand]
    usages: Sequence[Usage]
    step_s: float

    @cached_property
    def _rates(self) -> dict[int, float]:
        """Every step waits for the slowest rank."""
        slowest: dict[int, float] = {}
        for _, demand in self.members:
            for speed in demand.speeds.values():
                slowest |= {count: min(rate, slowest.get(count, rate)) for count, rate in speed.rates.items()}
        return slowest

    @cached_property
    def _ceiling(self) -> float:
        """The batches a second that a rank's share of the cores could make."""
        cores = [usage.limit.free / usage.ranks for usage in self.usages if usage.limit.resource == "cores"]
        cpu_s = max(speed.cpu_s for _, demand in self.members for speed in demand.speeds.values())
        return min(cores, default=math.inf) / max(cpu_s, 1e-9)

    @cached_property
    def _adjustable(self) -> bool:
        return all(speed.adjustable for _, demand in self.members for speed in demand.speeds.values())

    @cached_property
    def _obstacle(self) -> tuple[int, str] | None:
        """The most workers that are known to work, and what happened with more."""
        speeds = (speed for _, demand in self.members for speed in demand.speeds.values())
        return min(((max(speed.rates), speed.obstacle) for speed in speeds if speed.obstacle), default=None)

    @cached_property
    def _limit(self) -> tuple[int, Usage | None]:
        most = self._obstacle[0] if self._obstacle else 3 * max(*self._rates, 1)
        return most_workers_by_speed(self.usages, most if self._adjustable else 0)

    @cached_property
    def settings(self) -> tuple[int, int]:
        """The fewest workers that fit and keep up, or else do as well as any, and their prefetch factor. May be 0."""
        rates = {count: self._rate(count) for count in range(1, self._limit[0] + 1)}
        if not rates:
            return 0, 0
        enough = goal(max(rates.values()), 1 / self.step_s)
        workers = min(count for count, rate in rates.items() if rate >= enough)
        return workers, largest_prefetch(self.usages, workers, max(each.plan.prefetch for _, each in self.members))

    def _rate(self, workers: int) -> float:
        return rate_at(self._rates, workers, self._ceiling)

    def _wait_s(self, rate: float, workers: int) -> float:
        """A DataLoader without workers loads only while the training waits."""
        return 1 / rate if self._adjustable and not workers else max(1 / rate - self.step_s, 0)

    def _share(self, wait_s: float) -> float:
        return wait_s / (wait_s + self.step_s)

    def _gives(self, rate: float, workers: int) -> str:
        return (
            f"{batches_text(rate)} with {counted(workers, 'worker')}{'' if workers in self._rates else ' (projected)'}"
        )

    def finding(self, more: str) -> Finding:
        """`more` says how to raise the limit that `binding` names."""
        ranks = [
            (rate_at(speed.rates, workers := demand.plan.workers or 0, self._ceiling), workers, rank, task.host)
            for task, demand in self.members
            for rank, speed in demand.speeds.items()
        ]
        rate, workers, _, _ = max(ranks, key=lambda each: (self._wait_s(*each[:2]), -each[0]))
        wait_s, (advised, prefetch) = self._wait_s(rate, workers), self.settings
        seen: dict[str, object] = {"batches_per_s": round(rate, 2), "wait_s": round(wait_s, 4)}
        seen["tried"] = {str(count): round(each, 2) for count, each in sorted(self._rates.items())}
        seen |= {"advised_workers": advised, "advised_prefetch": prefetch} if advised else {}
        step = f"a step of {self.step_s * 1000:.4g} ms"
        if self._share(wait_s) <= WAIT_TO_WARN:
            fewer = f"; {advised} would do" if 0 < advised < workers and self._keeps_up(advised) else ""
            return SPEED.passed(f"keeps up with {step}: {self._gives(rate, workers)}{fewer}", evidence=seen)
        slow = [each for each in ranks if self._share(self._wait_s(*each[:2])) > WAIT_TO_WARN]
        message = (
            f"The GPUs would wait {wait_s * 1000:.0f} ms for each batch, {self._share(wait_s):.0%} of the time.\n"
            f"The loader gives {self._gives(rate, workers)}, and {step} takes {batches_text(1 / self.step_s)}."
        )
        blame = Blame([rank for _, _, rank, _ in slow], [host for _, _, _, host in slow])
        return SPEED.warned(Cause.DATALOADER_SLOW, message, fix=self._fix(workers, more), blame=blame, evidence=seen)

    def _keeps_up(self, workers: int) -> bool:
        return self._share(self._wait_s(self._rate(workers), workers)) <= WAIT_TO_WARN

    @cached_property
    def binding(self) -> Usage | None:
        """The limit that keeps the loader from the training's rate, with as many workers as that would take."""
        workers = max(self.settings[0], 1)
        needed = math.ceil(workers / self._rate(workers) / self.step_s)
        cores = [usage for usage in self.usages if usage.limit.resource == "cores"]
        if cores and self._ceiling * self.step_s < 1:
            return min(cores, key=lambda usage: usage.limit.free / usage.ranks).changed(workers=MOST_WORKERS)
        most, usage = self._limit
        return usage.changed(workers=needed) if usage and self._rate(most + 1) > self._rate(most) else None

    def _fix(self, planned: int, more: str) -> str:
        workers, prefetch = self.settings
        use = f"Use num_workers={workers}, prefetch_factor={prefetch}: {self._gives(self._rate(workers), workers)}"
        if workers and workers != planned and self._keeps_up(workers):
            return use
        if self._obstacle:
            rest = f"More workers are not advised: {self._obstacle[1]}"
        elif not self._adjustable:
            rest = "Give the loader more workers, or faster storage"
        elif more:
            rest = f"To keep up, {more}"
        elif self._rate(top := max(self._rates)) < self._rate(top + 1):
            rest = f"More may help: no more than {counted(top, 'worker')} ran"
        else:
            rest = "More workers gave no more: move the data to faster storage, or do less for each sample"
        return f"{use}. {rest}" if workers and workers != planned else rest
