"""What one rank's dataloader needs of each resource in its steady state, with its queue full."""

from collections.abc import Callable

from preflight.model.frozen import frozen
from preflight.model.text import counted, size_text
from preflight.node.limits import Resource
from preflight.node.resources import Resources
from preflight.stages.dataloader.facts import Batch, LoaderPlan

WORKER_BYTES = 20 * 2**20
"""The pages that a forked worker has copied once it has run for a while, if its dataset keeps nothing."""
KEPT_SAMPLES = 128
LARGEST_KEPT = 32 * 2**20
"""Over hundreds of batches, glibc's heap fragments and keeps this many freed samples. Larger ones go straight back."""
BASE_FILES = 16
FILES_PER_WORKER = 4
"""Both ends of its index queue, and two that tell of its exit. Later workers inherit those of the earlier."""
THREADS_PER_WORKER = 4
"""Itself, the threads that send its batches and its descriptors, and the rank's thread that sends it indices."""

_NO_BATCH = Batch(0)


@frozen
class Term:
    """One part of a sum. Only what is `sure` can fail a job; the rest depends on what preflight cannot see."""

    amount: float
    text: str
    sure: bool = True


def in_flight(plan: LoaderPlan) -> int:
    """The batches that the workers have ready, and the one that the training holds."""
    batches = (plan.workers or 0) * plan.prefetch + 1
    return min(batches, plan.epoch_batches or batches)


def _batches(plan: LoaderPlan, size: int) -> str:
    whole = f"({counted(plan.workers or 0, 'worker')} x {plan.prefetch} prefetched + 1)"
    short = in_flight(plan) == plan.epoch_batches
    return f"{f'an epoch of {plan.epoch_batches}' if short else whole} batches x {size_text(size)}"


def _cores(plan: LoaderPlan, resources: Resources) -> list[Term]:
    workers = plan.workers or 0
    working = min(workers * (1 if plan.busy is None else plan.busy), plan.paced_cores or workers)
    busy = f" busy {working / workers:.0%} of the time" if working < workers else ""
    # torch runs one thread in a worker, but NumPy and other OpenMP libraries obey the variable.
    threads = (workers + 1) * (resources.threads - 1)
    return [
        Term(1, "1 main process"),
        Term(working, counted(workers, "worker") + busy),
        Term(threads, f"{threads} more threads if all use OMP_NUM_THREADS={resources.threads}", sure=False),
    ]


def _shared_batches(plan: LoaderPlan) -> list[Term]:
    if not plan.workers:
        return []
    size = (plan.batch or _NO_BATCH).tensor_bytes
    viewed = Term(plan.workers * plan.viewed_bytes, f"{plan.workers} x {size_text(plan.viewed_bytes)} viewed", False)
    if not (plan.pinned and plan.gpu):
        return [Term(in_flight(plan) * size, _batches(plan, size)), viewed]
    # The pinning thread empties /dev/shm as fast as it can copy.
    passing = min(plan.workers, in_flight(plan))
    queued = in_flight(plan) - passing
    return [
        Term(passing * size, f"{passing} x {size_text(size)} on their way to be pinned"),
        Term(queued * size, f"{queued} more if pinning falls behind", sure=False),
        viewed,
    ]


def _shm(plan: LoaderPlan, resources: Resources) -> list[Term]:
    least, most = plan.nccl_shm_bytes
    return [
        *_shared_batches(plan),
        Term(least, f"{size_text(least)} for NCCL"),
        Term(most - least, f"up to {size_text(most - least)}{' more' if least else ''} for NCCL", sure=False),
    ]


def _memory(plan: LoaderPlan, resources: Resources) -> list[Term]:
    workers, batch = plan.workers or 0, plan.batch or _NO_BATCH
    main = resources.own_bytes + plan.dataset_bytes
    # A worker holds a batch's samples while it collates them, and its heap soon keeps as much again.
    worker = max(plan.worker_bytes or WORKER_BYTES + 2 * batch.size, WORKER_BYTES)
    sample = batch.tensor_bytes / plan.samples
    growth = max(WORKER_BYTES + batch.size + KEPT_SAMPLES * sample - worker, 0) if sample < LARGEST_KEPT else 0
    # With no workers, the rank holds the last batch, the next one's samples, and the next one.
    private = in_flight(plan) * batch.other_bytes if workers else 3 * batch.size
    pinned = in_flight(plan) * batch.tensor_bytes * plan.pinned
    return [
        Term(main, f"{size_text(main)} main process"),
        Term(workers * worker, f"{counted(workers, 'worker')} x {size_text(worker)}"),
        Term(workers * growth, f"up to {workers} x {size_text(growth)} as their heaps grow", sure=False),
        *_shared_batches(plan),
        Term(private, f"{size_text(private)} of batches outside /dev/shm"),
        Term(pinned, f"{size_text(pinned)} of pinned copies"),
    ]


def _files(plan: LoaderPlan, resources: Resources) -> list[Term]:
    workers = plan.workers or 0
    each = (plan.batch or _NO_BATCH).descriptors if workers else 0
    # A worker keeps a descriptor for each tensor in its queue, and a second for those of the batch being sent.
    queued = min(plan.prefetch, in_flight(plan)) + 1
    # While the rank waits for one worker, it takes in whatever the others have ready.
    early = max(in_flight(plan) + 1 - plan.prefetch - queued, 0)
    return [
        Term(BASE_FILES, f"{BASE_FILES} of its own"),
        Term(workers * FILES_PER_WORKER, f"{counted(workers, 'worker')} x {FILES_PER_WORKER}"),
        Term(queued * each, f"{queued} batches x {counted(each, 'tensor')}"),
        Term(early * each, f"{early * each} more if one worker falls behind", sure=False),
    ]


def _processes(plan: LoaderPlan, resources: Resources) -> list[Term]:
    workers = plan.workers or 0
    return [
        Term(1, "1 main process"),
        Term(workers * THREADS_PER_WORKER, f"{counted(workers, 'worker')} x {THREADS_PER_WORKER} threads"),
        *_cores(plan, resources)[2:],
    ]


_NEEDS: dict[Resource, Callable[[LoaderPlan, Resources], list[Term]]] = {
    "cores": _cores,
    "memory": _memory,
    "shm": _shm,
    "files": _files,
    "processes": _processes,
}


def need(resource: Resource, plan: LoaderPlan, resources: Resources) -> list[Term]:
    return [term for term in _NEEDS[resource](plan, resources) if term.amount]
