"""Do the workers fit the cores, the memory and /dev/shm that this job really has?"""

from dataclasses import replace
from functools import partial

from preflight.checks.dataloader.budget import budget, wanted_resources
from preflight.model.figures import Figures
from preflight.model.resources import Batch, Claim, Limit, Plan, Room
from preflight.probes.resources import read_room
from preflight.runtime.task import Task


def run(task: Task) -> None:
    config = task.config
    batch = Batch(config.batch_bytes) if config.batch_bytes else None
    plan = Plan(config.num_workers, config.prefetch_factor, batch, config.pin_memory, task.kit.backend == "nccl")
    judge = partial(budget, launch=task.launch, checked=wanted_resources(config.wants))
    task.show(task.ask(Claim(_room(task), plan), judge, Figures))


def _room(task: Task) -> Room:
    room = read_room()
    if not task.launch.cpus_on_node:
        return room
    allocation = Limit("cores", task.launch.cpus_on_node, "slurm", "SLURM_CPUS_ON_NODE", str(task.seat.node))
    return replace(room, limits=(*room.limits, allocation))
