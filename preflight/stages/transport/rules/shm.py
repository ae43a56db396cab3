"""How much of /dev/shm one NCCL communicator takes, by NCCL's source, and whether the job has that much.

Two things take it: the buffers of each SHM connection, and a pool of proxy operations for each rank that has a proxy.
"""

import math
from collections.abc import Mapping, Sequence
from functools import reduce
from operator import add
from typing import Any

from preflight.model import Cause, Gathered, TaskInfo, blaming, cross_check, grouped
from preflight.model.findings import Result, failed, passed, skipped, warned
from preflight.model.frozen import frozen
from preflight.model.text import counted, size_text
from preflight.node.gpus import SWITCH
from preflight.node.nccl_settings import number
from preflight.node.pci import Platform
from preflight.node.topology import BUFFER_BYTES, GpuLinks, NcclSetup
from preflight.stages.transport.facts import LocalPaths, local_paths
from preflight.stages.transport.rules import settings

_HEADER_BYTES = 3 * 4096
_SMALL_BYTES = 2**20
"""For segments of a few pages, such as NVLS's."""
_MOST_CHANNELS = 64
_POOL_BYTES = (
    ((2, 28), 147_456 * 232),
    ((2, 26), 147_456 * 224),
    ((2, 25), 147_456 * 216),
    ((2, 24), 65_536 * 216),
    ((2, 23), 65_536 * 160),
    ((2, 21), 65_536 * 112),
    ((2, 20), 65_536 * 88),
    ((0,), 65_536 * 64),
)
"""From each version on: the slots of ncclProxyOpsPool x sizeof(ncclProxyOp), in include/proxy.h."""

# graph/search.cc and graph/topo.h, in GB/s.
_RING_SPEEDS = (40, 30, 20, 18, 15, 12, 10, 9, 7, 6, 5, 4, 3)
_SM90_RING_SPEEDS = (60, 50, 40, 30, 24, 20, 15, 12, 11, 6, 3)
_INTEL_SOCKET_LINKS = ((0xCF, 40), (0x8F, 22), (0x55, 10), (1, 6))
_AMD_SOCKET_LINK = 16

TaskSetup = tuple[TaskInfo, NcclSetup]


@frozen
class ShmNeed:
    """What the ranks that share one /dev/shm take of it."""

    posts: Sequence[TaskSetup]
    least: int
    """What the ring takes, which every broadcast and all-gather uses."""
    most: int
    """With the trees, and as many channels and proxies as NCCL may choose."""
    proxies: int
    connections: int

    @property
    def ranks(self) -> int:
        return sum(len(task.assignments) for task, _ in self.posts)

    def __add__(self, other: "ShmNeed") -> "ShmNeed":
        return ShmNeed(*map(add, vars(self).values(), vars(other).values()))


@cross_check("transport.shm", "Has /dev/shm room for what NCCL keeps there?", fact=local_paths)
def shared_memory(posts: Gathered[LocalPaths]) -> Result | list[Result]:
    for_nccl = [(task, local.setup) for task, local in posts if local.for_nccl]
    return [room(need) for need in needs(for_nccl)] or skipped("gloo uses only TCP")


def needs(posts: Sequence[TaskSetup]) -> list[ShmNeed]:
    """NCCL takes ranks with different mounts for different nodes, and containers may share one mount."""
    mounts = grouped(posts, lambda post: (post[0].machine or post[0].host, post[1].shm.device))
    nodes = [Gathered(mount).by_node() for mount in mounts.values()]
    node_count = sum(map(len, nodes))
    return [reduce(add, (_node_need(node, node_count) for node in sharing)) for sharing in nodes]


def room(need: ShmNeed) -> Result:
    free = min(math.inf if setup.shm.free is None else setup.shm.free for _, setup in need.posts)
    ranks = counted(need.ranks, "rank")
    evidence: dict[str, Any] = {"least_bytes": need.least, "advised_bytes": need.most}
    if free >= need.most:
        return passed(f"/dev/shm has room for {ranks}", evidence=evidence)
    fails, setup = free < need.least, need.posts[0][1]
    amount = f"needs at least {size_text(need.least)}" if fails else f"may need up to {size_text(need.most)}"
    if fails and need.most > need.least + 2 * _SMALL_BYTES:
        amount += f", and up to {size_text(need.most)}"
    terms = (
        (need.proxies, f"{size_text(_pool_bytes(setup))} for each of {counted(need.proxies, 'proxy thread')}"),
        (need.connections, f"{size_text(_buffer_bytes(setup))} for each of {counted(need.connections, 'connection')}"),
    )
    why = " and ".join(text for count, text in terms if count) or "small segments"
    return (failed if fails else warned)(
        Cause.SHM_TOO_SMALL,
        f"/dev/shm has {size_text(free)} free. For {ranks} NCCL {amount}: {why}.",
        blame=blaming([task for task, _ in need.posts]),
        evidence={"free_bytes": free, **evidence},
    )


def _node_need(node: Sequence[TaskSetup], node_count: int) -> ShmNeed:
    setup, ranks = node[0][1], sum(len(task.assignments) for task, _ in node)
    if ranks * node_count < 2:
        return ShmNeed(node, 0, 0, 0, 0)
    gpus = list({gpu.bus_id: gpu for _, each in node for gpu in each.gpus}.values())
    level = settings.p2p_level(setup.settings, setup.nccl, setup.platform, ranks)
    # A path that is hidden may be P2P or not, and so may that of a rank whose GPU is unknown.
    fewest = _islands(gpus, level, hidden_is_p2p=True)
    most = _islands(gpus, level, hidden_is_p2p=False) + [1] * (ranks - len(gpus))
    if settings.shm_off(setup.settings):  # Each island is then a node of its own.
        connections = (0, 0)
        proxies = _proxies(setup, fewest, node_count * len(fewest))[0], _proxies(setup, most, node_count * len(most))[1]
    else:
        connections = _connections(setup, gpus, (len(fewest), len(most)), node_count, level)
        proxies = _proxies(setup, [ranks], node_count)
    pool, buffer = _pool_bytes(setup), _buffer_bytes(setup)
    return ShmNeed(
        node,
        least=proxies[0] * pool + connections[0] * buffer if gpus else 0,
        most=proxies[1] * pool + connections[1] * buffer + _SMALL_BYTES,
        proxies=proxies[1],
        connections=connections[1],
    )


def _pool_bytes(setup: NcclSetup) -> int:
    return next(size for since, size in _POOL_BYTES if not setup.nccl or setup.nccl >= since)


def _buffer_bytes(setup: NcclSetup) -> int:
    return _HEADER_BYTES + sum(_positive(setup.settings, name) or usual for name, usual in BUFFER_BYTES.items())


def _positive(chosen: Mapping[str, str], *names: str) -> int | None:
    return next((value for name in names if (value := number(chosen, name) or 0) > 0), None)


def _connects_at_once(setup: NcclSetup) -> bool:
    """Whether NCCL connects the trees and starts every rank's proxy, used or not. From 2.22 cuMem lets it wait."""
    waits = setup.nccl >= (2, 22) and number(setup.settings, "NCCL_RUNTIME_CONNECT") != 0
    return not (waits and settings.uses_cumem(setup))


def _proxies(setup: NcclSetup, sizes: Sequence[int], node_count: int) -> tuple[int, int]:
    """The fewest and most ranks with a proxy, on nodes of these sizes."""
    if _connects_at_once(setup):
        return sum(sizes), sum(sizes)
    if node_count < 2:
        return 0, 0
    # A ring enters a node at one GPU and leaves at another. Between more than two nodes a tree adds a third.
    most = sum(min(size, (2 if node_count == 2 else 3) * max(setup.nics, 1)) for size in sizes)
    if setup.platform.arm and any(SWITCH in gpu.nvlinks for gpu in setup.gpus):  # NVLink may join the nodes.
        return 0, most
    relays = setup.rdma and any(gpu.nvlinks for gpu in setup.gpus)  # With PXN one GPU sends for the others.
    return sum(min(size, 1 if relays or _only(setup, "tree") else 2) for size in sizes), most


def _only(setup: NcclSetup, algorithm: str) -> bool:
    return setup.settings.get("NCCL_ALGO", "").lower() == algorithm


def _connections(
    setup: NcclSetup, gpus: Sequence[GpuLinks], islands: tuple[int, int], node_count: int, level: str
) -> tuple[int, int]:
    """The fewest and most SHM connections with buffers in /dev/shm, for the fewest and most islands."""
    # Our test of cuMem's host memory is made without a CUDA context, unlike NCCL's, so its failure is not certain.
    surely = settings.buffers_in_shm(setup)
    if setup.cumem_host and not surely:
        return 0, 0
    # On one node the ring is closed. A tree is a chain through the islands, in both directions.
    closing = node_count == 1
    sure_hops, ring_hops = (count - 1 + (closing and count > 1) for count in islands)
    tree_hops = 2 * (islands[1] - 1)
    if _only(setup, "ring") and not _connects_at_once(setup):
        hops = ring_hops
    elif closing and not _connects_at_once(setup):
        hops = ring_hops + tree_hops // 2  # The chain follows the ring, whose connections it shares.
    else:
        hops = ring_hops + tree_hops
    hops = min(hops, islands[1] * (islands[1] - 1)) if islands[1] == len(gpus) else hops
    hops += _dead_ends(gpus) if level == "NVL" else 0
    rings = _local_rings(gpus, setup.platform) if closing or setup.rdma else 1
    rings = max(rings, 1 if closing else setup.nics)
    if islands[1] < len(gpus) and any(gpu.nvlinks for gpu in gpus):  # Two NVLink domains get two rings.
        rings = max(rings, 2)
    return sure_hops * _channels(setup.settings, 1) * surely, hops * _channels(setup.settings, rings)


def _dead_ends(gpus: Sequence[GpuLinks]) -> int:
    """The hops by which a ring must leave GPUs with one NVLink neighbour, if no GPU may relay. Bridged pairs aside."""
    peers = {gpu.bus_id: [other.bus_id for other in gpus if other is not gpu and gpu.nvlinks_to(other)] for gpu in gpus}
    return math.ceil(sum(len(each) == 1 and len(peers[each[0]]) > 1 for each in peers.values()) / 2)


def _channels(chosen: Mapping[str, str], rings: int) -> int:
    """graph/connect.cc: two for each ring, cut to the maximum, then raised to the minimum."""
    ceilings = (_positive(chosen, "NCCL_MAX_NCHANNELS", "NCCL_MAX_NRINGS"), _positive(chosen, "NCCL_MAX_CTAS"))
    floors = (_positive(chosen, "NCCL_MIN_NCHANNELS", "NCCL_MIN_NRINGS"), _positive(chosen, "NCCL_MIN_CTAS"))
    return min(max([min([2 * rings, *filter(None, ceilings)]), *filter(None, floors)]), _MOST_CHANNELS)


def _local_rings(gpus: Sequence[GpuLinks], platform: Platform) -> int:
    """The most rings that NCCL's search lays through host memory."""
    links = [gpu.pcie for gpu in gpus if gpu.pcie]
    if not links:
        return 2
    pcie = min(12 * 2.0 ** (link.generation - 3) * link.width / 16 for link in links)
    pcie /= 1.2 if platform.intel_model else 1
    speeds = _SM90_RING_SPEEDS if min(gpu.capability for gpu in gpus) >= (9, 0) else _RING_SPEEDS
    sockets = {frozenset(other.bus_id for other in gpus if gpu.route_to(other).distance != "SYS") for gpu in gpus}
    intel = (link for since, link in _INTEL_SOCKET_LINKS if platform.intel_model >= since)
    between = min(pcie, _AMD_SOCKET_LINK if platform.amd else next(intel, pcie))
    # Among more than two sockets, rings can take different links.
    limits = [pcie] if len(sockets) == 1 else [between] if len(sockets) == 2 else [pcie, between]
    return max(_rings_within(limit, speeds) for limit in limits)


def _rings_within(limit: float, speeds: Sequence[int]) -> int:
    """NCCL takes slower rings, down to half the speed, if together they carry more. It doubles those of 25 GB/s."""
    count = best = 0
    for speed in speeds:
        if speed >= best / 2 and limit // speed * speed > count * best:
            count, best = int(limit // speed), speed
    return max(count, 1) * (2 if best >= 25 else 1)


def _islands(gpus: Sequence[GpuLinks], level: str, hidden_is_p2p: bool) -> list[int]:
    """The sizes of the groups that P2P holds together. A ring leaves each of them once."""
    islands: list[list[GpuLinks]] = []
    accepted = (True, None) if hidden_is_p2p else (True,)
    for gpu in gpus:
        joined = [each for each in islands if any(settings.uses_p2p(gpu, other, level) in accepted for other in each)]
        islands = [each for each in islands if each not in joined]
        islands.append([gpu, *(other for each in joined for other in each)])
    return [len(island) for island in islands]
