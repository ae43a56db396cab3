"""Facts about how tasks find each other."""

from typing import Literal

from preflight.model import Finding, Job, TaskInfo
from preflight.model.frozen import frozen
from preflight.system.sockets import Refusal


@frozen
class ConnectAttempt:
    """How far the last try to reach a TCP store got."""

    result: Refusal | Literal["resolving", "unresolved", "silent", "foreign"]
    """`silent`: it accepts connections and says nothing. `foreign`: a store, but not this run's."""
    port: int
    address: str = ""
    detail: str = ""


@frozen
class JoinRequest:
    """What a task says at the roll call."""

    task: int
    world: int
    host: str
    machine: str = ""
    network: str = ""
    """Equal for tasks that share one network stack."""
    gpus: int = 0
    gpu_set: int = 0
    """Equal for tasks that see the same GPUs."""
    nproc: int | None = None
    one_rank: bool = False
    local_rank: int | None = None
    device: int | None = None
    patience_s: float = 0
    """What is left of its join timeout."""
    liveness_socket: str = ""
    """Its end of an idle connection to the store, which closes when the task dies but not when it freezes."""
    clock: float = 0
    """Its wall clock. On reading it the leader takes away its own monotonic one, which cannot jump."""


@frozen
class SideRequest:
    """What a task that cannot join leaves at the leader's side channel."""

    run_id: str
    task: int
    host: str
    filtered: bool = False
    failures: tuple[Finding, ...] = ()
    """Why it will never join."""
    starting: bool = False
    """It is still importing torch or opening its GPUs."""


@frozen
class SideReply:
    """The side channel's answer: what the leader makes of it so far."""

    failures: tuple[Finding, ...] = ()
    final: bool = False
    starting: bool = False


@frozen
class JoinReply:
    """The leader's answer to one arrival."""

    task: TaskInfo
    leader: TaskInfo
    job: Job
    run_id: str
    task_hosts: tuple[str, ...] = ()
    """By the launcher's numbers, with "" for one that is unknown. Only under --use-nodes."""


@frozen
class Roll:
    """The roll call's result."""

    findings: list[Finding]
    tasks: list[TaskInfo]
    """In the order of the arrivals."""
    world_size: int
    complete: bool
    absent: list[tuple[int, str | None]]
