"""A task's place in its job, as its launcher tells it."""

import zlib
from typing import Literal

from preflight.model.findings import Finding
from preflight.model.frozen import frozen

Launcher = Literal["local", "env", "slurm", "torchrun", "paddle", "mpi", "kubernetes"]
"""Reports hold it, so a new value needs a new schema version. `launch.detected` names the launcher more exactly."""


class GroupVariable:
    """How `preflight.check` tells the interpreter that it starts of the script's process group."""

    RANK = "_PREFLIGHT_GROUP_RANK"
    SIZE = "_PREFLIGHT_GROUP_SIZE"
    STORE = "_PREFLIGHT_GROUP_STORE"
    FILE = "_PREFLIGHT_GROUP_FILE"
    DEVICE = "_PREFLIGHT_GROUP_DEVICE"


@frozen
class TcpAddress:
    """Where a TCP store is. Task 0 hosts it, unless the launcher's agent or the training already does."""

    host: str
    port: int | None = None
    """None if nobody gave one: the tasks then agree on one of `derived_ports(run_id)`."""
    agent: bool = False


@frozen
class FileAddress:
    """The path of a `file://` rendezvous."""

    path: str


@frozen
class Launch:
    """`rank` and `world` count tasks: the processes that the launcher started. None means that it did not say."""

    launcher: Launcher
    run_id: str
    """The same on every task, safe as a file name, and with the restart count in it."""
    rank: int = 0
    world: int = 1
    address: TcpAddress | FileAddress | None = None
    """None for a lone task that was given no address: it uses a free port on loopback."""
    local_rank: int | None = None
    local_world: int | None = None
    nodes: int | None = None
    one_rank: bool = False
    """The launcher starts a task per rank, so even a task that is alone on its node runs only one."""
    device: int | None = None
    """The visible GPU that the launcher chose for this task."""
    gpus_on_node: int | None = None
    """GPUs that the scheduler gave this step on this node, over all its tasks."""
    cpus_on_node: int | None = None
    """Cores that the scheduler gave this step on this node, over all its tasks."""
    task_hosts: tuple[str, ...] = ()
    """The host of each task, where that is certain: names the host of a task that never arrives."""
    job: str | None = None
    """The scheduler's job, whichever launcher is innermost. Two copies within one job are `launched-twice`."""
    slurm: bool = False
    """Inside a Slurm allocation, whichever launcher is innermost."""
    kubernetes: bool = False
    """Inside a pod, where names appear late and a task may be retried alone."""
    kubernetes_node: str | None = None
    name: str | None = None
    """A better name for the reports than `run_id`. Tasks may differ in it, and take the leader's."""
    shared_output: bool = False
    """Every task's output lands in one stream, so only the leader should print."""
    in_training: bool = False
    """The caller has formed its process group, and may already hold memory on its GPU."""
    command: tuple[str, ...] = ()
    """The CMD of `preflight run`, which this task will become."""
    keep_nodes: int | None = None
    """The run ends with the leader's choice of nodes, of which the job needs this many."""
    findings: tuple[Finding, ...] = ()
    """What the `launch` stage says of it. A failure here ends the task at once."""

    @property
    def report_id(self) -> str:
        return self.name or self.run_id


def derived_ports(name: str, count: int = 4) -> tuple[int, ...]:
    """Ports that every task can work out for itself, below the ephemeral range and clear of torch's 29400 and 29500."""
    return tuple(20000 + zlib.crc32(f"{index}/{name}".encode()) % 8000 for index in range(count))
