"""How the ranks of one machine will talk: P2P, shared memory or, for want of both, the network."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations

from preflight.checks.transport import infiniband
from preflight.checks.transport.settings import uses_p2p
from preflight.model.causes import Cause
from preflight.model.findings import Check, Finding, merged
from preflight.model.job import Ruling, Seat, blaming
from preflight.model.text import counted, size_text
from preflight.model.transport import CONNECTION_BYTES, SharedMemory, Wiring

SHM = Check("transport.shm", "Has /dev/shm room for the ranks of each node?")
LOCALITY = Check("transport.locality", "Can the ranks of one machine see that they share it?")
TOPOLOGY = Check("transport.topology", "How are the GPUs of each node joined?")

_CHANNELS = 2
_MOST_SENDERS = 3
"""A rank receives from one peer in the ring, and from up to two more in the trees."""


@dataclass(frozen=True)
class Local:
    """One task's means of reaching the ranks beside it."""

    shm: SharedMemory
    gpus: tuple[Wiring, ...] = ()
    """Those of its ranks. Empty on gloo."""
    visible: tuple[str, ...] = ()
    """The bus ids of the GPUs that CUDA shows it."""
    p2p_level: str = "PXB"
    buffers_in_shm: bool = False
    """NCCL keeps the buffers of its SHM transport in /dev/shm, and not in cuMem's host memory."""
    buffers_resized: bool = False
    for_nccl: bool = False
    """The job runs NCCL, or is one whose placement says that it will."""
    rails: infiniband.Rails = field(default_factory=infiniband.Rails)


@dataclass(frozen=True)
class Assignment:
    """The GPUs between which a task is to copy."""

    bus_ids: tuple[str, ...] = ()
    reason: str | None = None
    """Why some of the node's pairs are copied by no task."""


Node = Sequence[tuple[Seat, Local]]


def judge(posts: list[tuple[Seat, Local]]) -> Ruling[Assignment]:
    nodes: dict[int, list[tuple[Seat, Local]]] = {}
    for seat, local in posts:
        nodes.setdefault(seat.node, []).append((seat, local))
    findings = [rule(node) for node in nodes.values() for rule in (topology, shared_memory)]
    findings += locality(posts) + infiniband.peers([(seat, local.rails) for seat, local in posts])
    assigned = {task: assignment for node in nodes.values() for task, assignment in _assign_copies(node).items()}
    return Ruling(merged(findings), [assigned.get(seat.task, Assignment()) for seat, _ in posts])


def topology(node: Node) -> Finding:
    gpus, level = _gpus(node), node[0][1].p2p_level
    if len(gpus) < 2:
        return TOPOLOGY.skipped("one GPU on each node" if gpus else "no GPU is in use")
    pairs = [_path(one, other, gpus, level) for one, other in combinations(gpus, 2)]
    if any(p2p is None for _, p2p in pairs):
        return TOPOLOGY.skipped("the node's GPUs are hidden from each other's tasks")
    ways = (("P2P", True), ("SHM", False))
    parts = [(name, sorted({link for link, p2p in pairs if p2p is direct})) for name, direct in ways]
    text = " and ".join(f"{name} ({', '.join(links)})" for name, links in parts if links)
    return TOPOLOGY.passed(f"{text} between local GPUs", headline=True)


def shared_memory(node: Node) -> Finding:
    """It fails only below what the ring's hops through /dev/shm certainly take."""
    seats, first = [seat for seat, _ in node], node[0][1]
    ranks, free = seats[0].node_ranks, min(math.inf if local.shm.free is None else local.shm.free for _, local in node)
    if ranks < 2:
        return SHM.skipped("one rank on each node needs no shared memory")
    advised = ranks * _CHANNELS * min(ranks - 1, _MOST_SENDERS) * CONNECTION_BYTES
    if free >= advised:
        return SHM.passed(f"/dev/shm has room for {ranks} ranks", headline=True, advised_bytes=advised)
    islands = _islands(_gpus(node), first.p2p_level)
    known = first.buffers_in_shm and not first.buffers_resized and islands > 1
    certain = islands * _CHANNELS * CONNECTION_BYTES if known else 0
    need = f"needs at least {size_text(certain)}, and up to" if free < certain else "may need up to"
    return (SHM.failed if free < certain else SHM.warned)(
        Cause.SHM_TOO_SMALL,
        f"/dev/shm has {size_text(free)} free. For {ranks} ranks NCCL {need} {size_text(advised)}.",
        free_bytes=free,
        advised_bytes=advised,
        **blaming(seats),
    )


def locality(posts: Node) -> list[Finding]:
    """P2P and SHM both need one host name and one /dev/shm."""
    machines: dict[str, list[tuple[Seat, Local]]] = {}
    for seat, local in posts:
        if local.for_nccl and seat.machine:
            machines.setdefault(seat.machine, []).append((seat, local))
    findings = []
    for tasks in machines.values():
        containers = {(seat.host, local.shm.device) for seat, local in tasks}
        if len(containers) > 1:
            apart = "host names" if len({host for host, _ in containers}) > 1 else "/dev/shm mounts"
            findings.append(
                LOCALITY.warned(
                    Cause.SLOW_TRANSPORT,
                    f"{counted(len(containers), 'container')} on one machine have different {apart}, "
                    "so NCCL joins their GPUs over the network and not by P2P or shared memory.",
                    fix="Run one pod or container on each machine, with all of that machine's GPUs.",
                    **blaming([seat for seat, _ in tasks]),
                )
            )
    return findings or ([LOCALITY.passed("each machine's ranks share a host name and /dev/shm")] if machines else [])


def _gpus(node: Node) -> list[Wiring]:
    return list({gpu.bus_id: gpu for _, local in node for gpu in local.gpus}.values())


def _path(one: Wiring, other: Wiring, gpus: Sequence[Wiring], level: str) -> tuple[str, bool | None]:
    """The link, and whether NCCL uses P2P on it. NVB is NCCL's name for two NVLinks with a GPU between them."""
    relayed = not one.nvlinks_to(other) and any(one.nvlinks_to(gpu) and gpu.nvlinks_to(other) for gpu in gpus)
    if relayed and level not in ("LOC", "NVL"):
        return "NVB", True
    return one.link_to(other), uses_p2p(one, other, level)


def _islands(gpus: Iterable[Wiring], level: str) -> int:
    """The groups that P2P holds together, or may. A ring leaves each of them once."""
    islands: list[list[Wiring]] = []
    for gpu in gpus:
        joined = [each for each in islands if any(uses_p2p(gpu, other, level) is not False for other in each)]
        islands = [each for each in islands if each not in joined]
        islands.append([gpu, *(other for each in joined for other in each)])
    return len(islands)


def _assign_copies(node: Node) -> dict[int, Assignment]:
    """The first task that sees a set of the job's GPUs copies between them, so that no pair is loaded twice."""
    used = {gpu.bus_id for gpu in _gpus(node)}
    assigned: dict[int, Assignment] = {}
    for seat, local in node:
        seen = used.intersection(local.visible)
        if len(seen) > 1 and not any(seen.issubset(earlier.bus_ids) for earlier in assigned.values()):
            assigned[seat.task] = Assignment(tuple(sorted(seen)))
    if not assigned:
        reason = "each task sees only its own GPU" if len(used) > 1 else "one GPU on each node"
        return {seat.task: Assignment(reason=reason) for seat, _ in node}
    hidden = not any(used.issubset(each.bus_ids) for each in assigned.values())
    reason = "GPUs that no task sees together were not tried"
    return {task: replace(each, reason=reason) if hidden else each for task, each in assigned.items()}
