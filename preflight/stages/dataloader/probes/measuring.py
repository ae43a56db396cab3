"""Measures the user's loader as it is, then with other numbers of workers. Runs in the watchdog's child."""

import contextlib
import math
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from datetime import timedelta
from itertools import chain, islice, repeat
from random import SystemRandom
from typing import Any

from preflight.model.frozen import frozen
from preflight.model.outcome import Phase
from preflight.model.text import counted
from preflight.node.cgroups import Cgroups
from preflight.node.limits import Limit
from preflight.node.resources import memory_limits, shm_limits
from preflight.runtime import groups
from preflight.stages.dataloader.facts import LoaderPlan, LoaderStats, Sharding, Speed
from preflight.stages.dataloader.probes import building, process_tree
from preflight.stages.dataloader.probes.batches import typical
from preflight.stages.dataloader.probes.reading import Pass, read, scouted, timed
from preflight.stages.dataloader.probes.stacks import StackDumper
from preflight.stages.dataloader.rules.needs import THREADS_PER_WORKER
from preflight.stages.dataloader.rules.rates import MOST_TRIED, next_count
from preflight.system import clock
from preflight.system.progress import Mark

_SHARE_TO_FILL = 0.5
_SWEEP_S = 30
"""No further number of workers is tried after this long."""


@frozen
class Request:
    name: str
    """MODULE:CALLABLE."""
    command: tuple[str, ...]
    rank: int
    world_size: int
    node_ranks: int
    op_timeout: float
    startup_timeout: float
    step_time: float | None
    """None to try no other numbers of workers."""
    planned_workers: int | None
    group_address: groups.GroupAddress | None
    """None to run in a group of one."""


Tell = Callable[[Mark | LoaderStats], None]
"""Tells the watchdog of a new step, or of a result that stands whatever comes next."""


def measure(request: Request, dumper: StackDumper, tell: Tell, keep: list[Iterator[Any]]) -> LoaderStats:
    """The loader's iterator is left in `keep`: shutting it down politely takes up to 5 s for each worker."""
    tell(Mark("joining a gloo group", phase=Phase.CONNECT))
    peers = _Peers(request, tell)
    before, argv = process_tree.written_bytes(os.getpid()), building.argv_of(request.command)
    name, _, attribute = request.name.partition(":")
    tell(Mark(f"importing {name}", extra_s=request.startup_timeout - request.op_timeout, phase=Phase.IMPORT_LOADER))
    module = building.load(name, argv)
    peers.least([0])  # Or a collective in the function would time out on a peer's slow import.
    tell(Mark(f"calling {attribute}()", phase=Phase.BUILD_LOADER))
    built = building.build(module, attribute)
    dataset_bytes = max(process_tree.written_bytes(os.getpid()) - before, 0)
    loader = _Loader(built, request.node_ranks, dumper, tell, keep)
    stats = loader.measure(dataset_bytes)
    stats = replace(stats, without_arguments=bool(request.command and not argv))
    return _sweep(stats, loader, peers, request, tell) if request.step_time else stats


class _Peers:
    """The other ranks. They share cores and storage, so all must try the same number of workers at once."""

    def __init__(self, request: Request, tell: Tell) -> None:
        import torch.distributed as dist

        if request.group_address:
            groups.join(request.group_address, request.rank, request.world_size, "gloo")
        else:
            os.environ["GLOO_SOCKET_IFNAME"] = "lo"
            dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        self._group: Any = dist.new_group(timeout=timedelta(days=7))  # The default group is for the user's code.
        self._tell, self._patience_s = tell, request.startup_timeout

    def least(self, numbers: list[float]) -> list[float] | None:
        """Each one's least value over the ranks. None if a rank has gone, which its own watchdog reports."""
        import torch

        if self._group is None:
            return None
        self._tell(Mark("waiting for the other ranks", waiting=True, extra_s=self._patience_s))
        tensor = torch.tensor(numbers, dtype=torch.float64, device="cpu")
        try:
            torch.distributed.all_reduce(tensor, torch.distributed.ReduceOp.MIN, self._group)
            return tensor.tolist()
        except RuntimeError:  # Closing the connections frees the ranks that wait for this one.
            torch.distributed.destroy_process_group(self._group)
            self._group = None
            return None


class _Loader:
    """The user's loader. Only one whose DataLoader was found, `inner`, can be run with other settings."""

    def __init__(
        self, loader: Iterable[Any], node_ranks: int, dumper: StackDumper, tell: Tell, keep: list[Iterator[Any]]
    ) -> None:
        from torch.utils.data import IterableDataset

        self._loader, self._tell, self._keep = loader, tell, keep
        self._length, self._plan, self._batches_read = building.length_of(loader), LoaderPlan(), 0
        self._room = _room(node_ranks)
        self.inner = inner = building.torch_loader(loader)
        self.streams = inner is not None and isinstance(inner.dataset, IterableDataset)
        self.affordable = 1
        if inner is not None:
            # An iterable dataset may give more batches than its len() says: every worker runs through it.
            epoch = self._length if inner is loader and not self.streams else None
            plan = LoaderPlan(inner.num_workers, inner.prefetch_factor or 2, pinned=inner.pin_memory)
            self._plan = replace(plan, epoch_batches=epoch, samples=inner.batch_size or plan.samples)
            inner.worker_init_fn = StackDumper(dumper.path, inner.worker_init_fn)

    def measure(self, dataset_bytes: int) -> LoaderStats:
        import torch

        plan, scout, workers = self._plan, Pass(), self._plan.workers
        with _in_order(self.inner) as whole:
            if workers or whole:  # One worker shows how many can safely run.
                scout = self.read(workers and 1, scouted, prefetch=1)
                workers = workers and max(min(workers, self.affordable), 1)
        run = self.read(workers, timed)
        workers = len(run.pids) if workers is None else workers
        planned = plan.workers or workers
        viewed = scout.viewed if plan.workers else []
        files = torch.multiprocessing.get_sharing_strategy() == "file_descriptor"  # type: ignore[no-untyped-call]
        plan = replace(
            plan,
            workers=planned,
            batch=typical(run.weights, planned * plan.prefetch + 1, viewed, files),
            dataset_bytes=dataset_bytes,
            worker_bytes=max(scout.worker_bytes, run.worker_bytes) or None,
            viewed_bytes=sum(viewed),
            busy=run.busy,
        )
        sharding = self._sharding(scout if whole else run, whole)
        rate = run.rate(workers)
        speed = Speed({workers: rate} if rate else {}, run.cpu_s, adjustable=self.inner is not None)
        ended, first_batch_s = run.ended and workers == planned, max(scout.times[:1] + run.times[:1])
        return LoaderStats(plan, workers, len(run.times), first_batch_s, speed, self._length, ended, sharding)

    def _sharding(self, seen: Pass, whole: bool) -> Sharding:
        from torch.utils.data import DistributedSampler

        sampler = getattr(getattr(self.inner, "batch_sampler", None), "sampler", getattr(self.inner, "sampler", None))
        share = sampler.rank if isinstance(sampler, DistributedSampler) else None
        # Where the sampler is known, samples that look alike do no harm.
        if (whole or share is not None) and (first := seen.streams[0][0]):
            return Sharding(f"{first}/{len(self.inner.dataset)}/{share}", whole)
        return Sharding(seen.samples(), workers_differ=seen.workers_differ if self.streams else None)

    def read(self, workers: int | None, enough: Callable[[Pass], bool], prefetch: int = 2, aside: str = "") -> Pass:
        def step(text: str) -> None:
            self._tell(Mark(text + aside))

        step("reading batch 1")
        self._keep.clear()
        if self.inner is not None:
            # Pinning would start CUDA, and workers that end with the data could not be weighed.
            settings = {"num_workers": workers, "pin_memory": False, "persistent_workers": bool(workers)}
            prefetch = min(prefetch, self._plan.prefetch) if self.affordable else 1
            # Dropping the iterator ends the workers that it has.
            vars(self.inner).update(settings, prefetch_factor=prefetch if workers else None, _iterator=None)
        start = clock.now()
        self._keep.append(iter(self._loader))
        done = read(self._keep[0], start, enough, step)
        self._batches_read = max(self._batches_read, len(done.times) + (workers or 0) * prefetch)
        if done.pids:
            self.affordable = _affordable(self._room, done, min(self._plan.prefetch, 2))
        return done

    def go_on(self) -> None:
        """Start no later pass from the beginning, which is in the page cache by now."""
        if not self.streams:
            name = "sampler" if self.inner.batch_sampler is None else "batch_sampler"
            epochs = chain.from_iterable(repeat(getattr(self.inner, name), 10**4))
            vars(self.inner)[name] = islice(epochs, self._batches_read, None)


@contextlib.contextmanager
def _in_order(inner: Any) -> Iterator[bool]:
    """If the sampler takes the whole dataset, read it in order and from one seed. Ranks that have the same dataset
    then get the same batches, however they shuffle and augment it."""
    from torch.utils.data import BatchSampler, RandomSampler, SequentialSampler

    batches: Any = getattr(inner, "batch_sampler", None)
    sampler: Any = batches.sampler if type(batches) is BatchSampler else None
    known = type(sampler) is SequentialSampler or (type(sampler) is RandomSampler and not sampler.replacement)
    if not known or len(sampler) != len(inner.dataset):
        yield False
        return
    generator, batches.sampler, inner.generator = inner.generator, range(len(sampler)), None
    building.seed(0)
    yield True
    batches.sampler, inner.generator = sampler, generator
    building.seed(SystemRandom().getrandbits(32))


def _room(node_ranks: int) -> list[Limit]:
    """A part of this rank's share of what is free now."""
    cgroups = Cgroups()
    limits = (*memory_limits(cgroups), *shm_limits(), *cgroups.processes())
    return [replace(limit, free=limit.free * _SHARE_TO_FILL / node_ranks) for limit in limits]


def _affordable(room: list[Limit], seen: Pass, prefetch: int) -> int:
    whole = seen.shared_bytes + max(weight.other_bytes for weight in seen.weights)
    costs = {"memory": (whole, seen.worker_bytes), "shm": (seen.shared_bytes, 0), "processes": (0, THREADS_PER_WORKER)}
    fitting = []
    for limit in room:
        batch, worker = costs[limit.resource]
        fitting.append((limit.free - batch) // max(prefetch * batch + worker, 1))
    return max(int(min(fitting, default=1)), 0)


def _sweep(stats: LoaderStats, loader: _Loader, peers: _Peers, request: Request, tell: Tell) -> LoaderStats:
    """Settings that the user never chose may break the loader, so the watchdog always has the result so far."""
    assert request.step_time
    deadline, counts, tried = clock.now() + _SWEEP_S, range(1, MOST_TRIED + 1), False
    while True:
        tell(stats)
        going = stats.speed.adjustable and not stats.speed.obstacle and clock.now() < deadline
        own = [stats.speed.rates.get(count, math.inf) for count in counts]
        most, *slowest = peers.least([max(loader.affordable, 1) if going else 0, *own]) or [0, *own]
        rates = {count: rate for count, rate in zip(counts, slowest, strict=True) if rate < math.inf}
        if not (workers := next_count(rates, 1 / request.step_time, int(most), request.planned_workers)):
            return stats
        if not tried:
            loader.go_on()
        tried, aside = True, f" with {counted(workers, 'worker')}"
        trial = loader.read(workers, timed, aside=aside)
        if loader.streams and trial.workers_differ is False and stats.sharding.workers_differ is not False:
            speed = replace(stats.speed, obstacle=f"its dataset gives each of {workers} workers the same samples")
        elif rate := trial.rate(workers):
            speed = replace(stats.speed, rates=stats.speed.rates | {workers: rate})
        else:
            speed = replace(stats.speed, obstacle=f"it gave too few batches to time{aside}")
        plan = stats.plan
        if not plan.worker_bytes:  # It has no workers of its own.
            plan = replace(plan, worker_bytes=trial.worker_bytes or None, busy=trial.busy)
        stats = replace(stats, plan=plan, speed=replace(speed, cpu_s=speed.cpu_s or trial.cpu_s))
