"""The bus bandwidth that a collective should reach, from the links that it uses.

Rates are in GB/s and one direction. Those of PCIe are the ones that NCCL plans with (src/graph/topo.h), and the others
are in node/published.toml.
"""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import field, replace
from itertools import combinations, pairwise

from preflight.model.collectives import Op, bus_factor
from preflight.model.frozen import frozen
from preflight.model.network import Network
from preflight.model.text import counted, size_text
from preflight.node.gpus import SWITCH, Pcie
from preflight.node.pci import Platform
from preflight.node.published import Generation, published
from preflight.node.topology import GpuLinks, TransportKind

SMALLEST_JUDGED = 16 * 2**20
"""Below it latency and NCCL's tuning count for too much, so only a sweep that ran out of time is judged there."""
CRAWL_GBPS = 0.025
"""A fifth of gigabit Ethernet. No GPUs are meant to be joined so slowly, whatever is unknown about their links."""

TIGHT, FAIR, LOOSE = 0.6, 0.5, 0.4
"""A floor's share of the model, by how widely healthy machines of that kind differ."""
_CONTENDED, _UNSURE = 0.3, 0.2

_VOLTA, _AMPERE, _HOPPER = (7, 0), (8, 0), (9, 0)
_OTHER_GENERATION = Generation(capabilities=[], nvlink_GBps=20)
_PCIE_3_X16 = 12
_THROUGH_THE_CPU, _QPI = 10, 6
_AMD_HOST_MEMORY = 5
"""Six GPUs on an EPYC reach half of this, which NCCL's maintainer calls common (NVIDIA/nccl, issue 814)."""
_EFA_WITHOUT_GPUDIRECT = 4
_TCP_UNTUNED, _LEAST_TCP_GBIT = 2, 1
_TWO_NODE_GAIN = 1.5
"""Between two nodes a tree sends half of what a ring does. NCCL may take either, and one floor has to fit both.
From Hopper on the tree is usual, and raises the model. Before, the ring is, and only its share is raised."""
_NODE_LATENCY_US, _SEND_LATENCY_US = 50, 500
_RING_STEPS_PER_LATENCY = 15
_BOARD, _RACK = 8, 72
_MOST_EXCHANGING_NODES = 16
_POINT_TO_POINT = ("all_to_all", "send_recv")


@frozen
class NodeLinks:
    """The GPUs of one node's ranks, and their ways to each other and out."""

    gpus: Sequence[GpuLinks]
    kinds: Collection[TransportKind] = ()
    """The transports that NCCL's log shows between them."""
    platform: Platform = field(default_factory=Platform)
    network: Network | None = None


@frozen
class Link:
    """The slowest link of a group, for one collective."""

    GBps: float
    """0 where there is no model, and `arithmetic` then says why."""
    arithmetic: str
    share: float = LOOSE
    fails_below: float = 0
    """A share too, for a link that is known well enough to fail a node on."""
    latency_us: float = _NODE_LATENCY_US
    nodes: int = 1
    op: Op = "all_reduce"
    ring_latency_us: float = 0
    """A ring takes a step for each rank."""

    def model(self, size: int, ranks: int) -> float:
        moved = size * bus_factor(self.op, ranks)
        return moved / (self.latency_us * 1e3 + moved / self.GBps) if self.GBps else 0

    def share_at(self, size: int, ranks: int) -> float:
        """The more of the time is latency, the more NCCL's tuning decides, and the less the link does."""
        if (reached := self.model(size, ranks)) < self.GBps / 2:
            return min(self.share, FAIR)
        # A large job keeps to a tree, which has about half the rate, until a ring's latency is paid for.
        if self.ring_latency_us > max(2 * self.latency_us, size * bus_factor(self.op, ranks) / (self.GBps or 1) / 1e3):
            return min(self.share, LOOSE)
        return self.share if reached >= 0.95 * self.GBps else min(self.share, TIGHT)

    def floor(self, size: int, ranks: int) -> float:
        return self.share_at(size, ranks) * self.model(size, ranks)

    def explain(self, size: int, ranks: int) -> str:
        return (
            f"{self.arithmetic} = {self.GBps:.3g} GB/s; with {self.latency_us:.0f} us of latency, "
            f"{self.model(size, ranks):.3g} at {size_text(size)}; "
            f"{self.share_at(size, ranks):.0%} of that is {self.floor(size, ranks):.3g}"
        )

    def times(self, factor: float, why: str) -> "Link":
        if factor == 1 or not self.GBps:
            return self
        return replace(self, GBps=self.GBps * factor, arithmetic=f"{self.arithmetic} x {factor:.3g} {why}")


def slowest_link(kinds_of_node: Sequence[NodeLinks], nodes: int, ranks: int, op: Op = "all_reduce") -> Link:
    return within_node(kinds_of_node[0], op) if nodes == 1 else _across_nodes(kinds_of_node, nodes, ranks, op)


def within_node(node: NodeLinks, op: Op = "all_reduce") -> Link:
    link = _inside(node, op, len(node.gpus))
    return replace(link, op=op, fails_below=link.fails_below if op == "all_reduce" else 0)


def _across_nodes(kinds_of_node: Sequence[NodeLinks], nodes: int, ranks: int, op: Op) -> Link:
    """Switches and their load are unknown, so this is never firm."""
    links, step_us = [], 0.0
    for node in kinds_of_node:
        network = node.network
        if not network:
            return Link(0, "the network between the nodes is not known", nodes=nodes, op=op)
        if network.kind == "nvlink":
            # Past a rack the ring leaves NVLink, and the switches reduce only a part. Many racks feel their network.
            link = _over_switches(node.gpus, op, ranks if ranks <= _RACK else 0)
            links.append(link if ranks <= 2 * _RACK else replace(link, share=min(link.share, FAIR)))
            if ranks > _RACK and op in _POINT_TO_POINT:
                links.append(Link(0, "between racks it is bound by a network that is not known"))
        else:
            link = _over_tcp(network) if network.kind == "tcp" else _over_fabric(node, network, nodes, op)
            links.append(_for_one_gpu(link, network, nodes, len(node.gpus), op) if op in _POINT_TO_POINT else link)
            if len(node.gpus) > 1:
                links.append(_inside(node, op, len(node.gpus) if nodes == 2 else 0))
        step_us = max(step_us, published().fabrics[network.kind].latency_us)
    tree_us, ring_us = step_us * (1 + math.ceil(math.log2(nodes))), step_us * (1 + ranks / _RING_STEPS_PER_LATENCY)
    link = replace(_weakest(links), fails_below=0, nodes=nodes, op=op)
    if op == "all_reduce":
        return replace(link, latency_us=tree_us, ring_latency_us=ring_us)
    return replace(link, latency_us=max(tree_us, _SEND_LATENCY_US) if op == "send_recv" else ring_us)


def pcie_GBps(pcie: Pcie) -> float:
    return _PCIE_3_X16 * 2.0 ** (pcie.generation - 3) * pcie.width / 16


def _weakest(links: Collection[Link]) -> Link:
    """The slowest link, with a floor that is no higher than any other's."""
    slowest = min(links, key=lambda link: link.GBps)
    if not slowest.GBps:
        return slowest
    return replace(slowest, share=min(link.share * (link.GBps / slowest.GBps) for link in links))


def _generation(gpus: Sequence[GpuLinks]) -> Generation:
    return published().generation(min(gpu.capability for gpu in gpus)) or _OTHER_GENERATION


def _inside(node: NodeLinks, op: Op, reduced_together: int) -> Link:
    gpus, kinds = node.gpus, node.kinds
    if len(gpus) < 2:
        return Link(0, "the links between the GPUs are not known")
    if "NET" in kinds:
        return Link(0, "NCCL joins the GPUs of one node through the network")
    # Blackwell has published figures only from several nodes.
    firm = bool(kinds) and len({gpu.bus_id for gpu in gpus}) == len(gpus)
    firm = firm and all(gpu.capability in (_VOLTA, _AMPERE, _HOPPER) for gpu in gpus)
    if "SHM" in kinds or not (rings := nvlink_rings(gpus)):
        return _over_pcie(node, op, firm)
    if all(SWITCH in gpu.nvlinks for gpu in gpus):
        link = _over_switches(gpus, op, reduced_together)
    else:
        link = _between_peers(gpus, rings, op)
    return replace(link, fails_below=FAIR if firm and link.share == TIGHT else 0)


def _nvlinks(count: int, gpus: Sequence[GpuLinks], op: Op) -> Link:
    generation = _generation(gpus)
    link = Link(count * generation.nvlink_GBps, f"{counted(count, 'NVLink')} x {generation.nvlink_GBps:g}")
    if op == "send_recv":  # It depends on the channels that NCCL gives a pair, and has figures only from Hopper.
        return replace(link, share=FAIR if gpus[0].capability == _HOPPER else _UNSURE, latency_us=_SEND_LATENCY_US)
    return replace(link, share=FAIR if op == "all_to_all" else TIGHT) if generation.borne_out else link


def _over_switches(gpus: Sequence[GpuLinks], op: Op, reduced_together: int) -> Link:
    if not (count := min((gpu.nvlinks.get(SWITCH, 0) for gpu in gpus), default=0)):
        return Link(0, "the GPUs show no NVLink to a switch")
    in_switch = op == "all_reduce" and reduced_together >= _BOARD
    return _nvlinks(count, gpus, op).times(_generation(gpus).in_switch_gain if in_switch else 1, "for NVLS")


def _between_peers(gpus: Sequence[GpuLinks], rings: int, op: Op) -> Link:
    if op in _POINT_TO_POINT:
        if not (pair := min(one.nvlinks_to(other) for one, other in combinations(gpus, 2))):
            return Link(0, "some pairs of these GPUs have no NVLink, and their data takes detours")
        rings = pair * (len(gpus) - 1 if op == "all_to_all" else 1)
    link = _nvlinks(rings, gpus, op)
    # Bridged H100 cards give from under half of the model (NVIDIA/nccl-tests, issue 194) to all of it.
    bridged = all(len(gpu.nvlinks) == 1 and gpu.capability >= _HOPPER for gpu in gpus)
    return replace(link, share=min(link.share, LOOSE)) if bridged else link


def _over_pcie(node: NodeLinks, op: Op, firm: bool) -> Link:
    gpus, count = node.gpus, len(node.gpus)
    distances = {one.route_to(other).distance for one, other in combinations(gpus, 2)}
    # A virtual machine's PCI tree is made up, and Grace reports a link of one lane that carries no data.
    seen = None not in distances and all(gpu.pcie for gpu in gpus) and not (node.platform.virtual or node.platform.arm)
    # Host memory has been measured only under V100s, on Intel.
    measured = "SHM" not in node.kinds or (not node.platform.amd and all(gpu.capability == _VOLTA for gpu in gpus))
    link = replace(_weakest(list(_pcie_limits(node, distances))), fails_below=LOOSE * (firm and seen and measured))
    link = replace(link, share=_UNSURE) if op in _POINT_TO_POINT else link
    # Each half of the GPUs sends half of its data to the other half, all over one link.
    return link.times(4 * (count - 1) / count**2 if op == "all_to_all" else 1, "as all pairs share it")


def _pcie_limits(node: NodeLinks, distances: Collection[str | None]) -> Iterator[Link]:
    for gpu in node.gpus:
        pcie = (not node.platform.arm and gpu.pcie) or Pcie(3, 16)
        # Without P2P, every GPU behind a switch sends all its data through that switch's one uplink.
        behind = sum(gpu.route_to(other).distance in ("PIX", "PXB") for other in node.gpus)
        sharing = 1 if "P2P" in node.kinds else 1 + behind
        yield Link(pcie_GBps(pcie) / sharing, f"{pcie}" + (f" shared by {sharing} GPUs" if sharing > 1 else ""))
    if "SYS" in distances:
        yield Link(_QPI if node.platform.qpi else _THROUGH_THE_CPU, "the link between the sockets")
    if "SHM" in node.kinds and node.platform.amd:
        yield Link(_AMD_HOST_MEMORY, "host memory on an AMD CPU")
    if "SHM" in node.kinds or any(distance not in ("PIX", "PXB") for distance in distances):
        yield Link(_THROUGH_THE_CPU, "the path through the CPU")


def _over_tcp(network: Network) -> Link:
    """NCCL's sockets are bound by the CPU, so more interfaces add little. One below 1 Gb/s is itself a fault."""
    if not (gbit := network.gbit):
        return Link(0, "NCCL uses TCP on an interface that gives no speed")
    if gbit < _LEAST_TCP_GBIT:
        return Link(_LEAST_TCP_GBIT / 8, f"TCP on {_LEAST_TCP_GBIT} Gb/s (the interface came up at only {gbit:g})")
    if gbit / 8 > _TCP_UNTUNED:  # A cloud may hold each flow far below the interface's speed.
        return Link(_TCP_UNTUNED, f"untuned TCP on {gbit:g} Gb/s", _UNSURE)
    return Link(gbit / 8, f"TCP on {gbit:g} Gb/s")


def _over_fabric(node: NodeLinks, network: Network, nodes: int, op: Op) -> Link:
    fabric, gpus, count = published().fabrics[network.kind], node.gpus, len(node.gpus)
    if not (network.ports and network.gbit and gpus):
        return Link(0, f"the number or the speed of the {fabric.name} ports is not known")
    # The makers of NVLink boards put a port beside each GPU. Elsewhere the data may well cross the CPU.
    board = count > 1 and all(SWITCH in gpu.nvlinks or len(gpu.nvlinks) > 1 for gpu in gpus)
    # A GPU uses only the ports beside it, and the ranks may have only a part of their board.
    ports = min(network.ports, count * max(network.ports // _BOARD, 1))
    if board:
        whole = _BOARD if SWITCH in gpus[0].nvlinks and not node.platform.arm else _BOARD // 2
        ports = min(ports, math.ceil(network.ports * count / whole))
    arithmetic = f"{counted(ports, f'{fabric.name} port')} x {network.gbit:g} Gb/s x {fabric.GBps_per_gbit}"
    limits = [Link(ports * network.gbit * fabric.GBps_per_gbit, arithmetic, TIGHT if board else FAIR)]
    if not node.platform.arm and (slots := [gpu.pcie for gpu in gpus if gpu.pcie]):
        slot = min(slots, key=pcie_GBps)
        limits.append(Link(count * pcie_GBps(slot), f"{counted(count, 'GPU')} on {slot}", limits[0].share))
    if network.kind == "efa" and not (gpus[0].capability == _AMPERE or gpus[0].capability >= _HOPPER):
        limits.append(Link(count * _EFA_WITHOUT_GPUDIRECT, f"{counted(count, 'GPU')} on EFA without GPUDirect", FAIR))
    link = _weakest(limits)
    if not (op == "all_reduce" and nodes == 2 and board):
        return link
    if count >= 4 and gpus[0].capability >= _HOPPER:
        return link.times(_TWO_NODE_GAIN, "for a tree of two nodes")
    return replace(link, share=fabric.two_node_share) if link.share == TIGHT else link


def _for_one_gpu(link: Link, network: Network, nodes: int, gpus: int, op: Op) -> Link:
    """In a ring the data leaves a node once. Point to point, each of its GPUs sends its own."""
    if not gpus:
        return Link(0, "the node's GPUs are not known")
    if op == "send_recv":
        return replace(link, share=_UNSURE).times(1 / gpus, "for one GPU")
    if nodes > _MOST_EXCHANGING_NODES:
        return Link(0, f"past {_MOST_EXCHANGING_NODES} nodes an all-to-all is bound by the switches")
    link = replace(link, share=min(link.share, FAIR if network.kind == "ib" else _CONTENDED))
    return link.times((nodes * gpus - 1) / ((nodes - 1) * gpus**2), "for one GPU and the part that leaves")


def nvlink_rings(gpus: Sequence[GpuLinks]) -> int:
    """How many rings through all these GPUs fit on their NVLinks. It may find too few, which only lowers a floor."""
    if len(gpus) < 2:
        return 0
    if through_switches := min(gpu.nvlinks.get(SWITCH, 0) for gpu in gpus):
        return through_switches
    if len(gpus) > _BOARD:
        return 0
    spare = [[min(one.nvlinks_to(other), other.nvlinks_to(one)) for other in gpus] for one in gpus]
    rings = 0
    while ring := _ring([0], spare):
        # A link carries a ring each way. Taking both keeps what is left symmetric, and so usable.
        rings += 2 if len(ring) > 2 else 1
        for one, other in pairwise([*ring, 0] if len(ring) > 2 else ring):
            spare[one][other] -= 1
            spare[other][one] -= 1
    return rings


def _ring(path: list[int], spare: list[list[int]]) -> list[int] | None:
    """Extend a path to a ring, by the widest links first."""
    here = spare[path[-1]]
    if len(path) == len(spare):
        return path if here[0] else None
    onward = sorted((gpu for gpu, links in enumerate(here) if links and gpu not in path), key=lambda gpu: -here[gpu])
    return next((ring for gpu in onward if (ring := _ring([*path, gpu], spare))), None)
