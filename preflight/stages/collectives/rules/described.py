"""A machine that is known only by its description, and its nccl-tests results."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import cast, get_args

from preflight.model import Finding
from preflight.model.collectives import OPS, Op
from preflight.model.errors import BadInput
from preflight.model.frozen import frozen
from preflight.model.measurements import SweepRow
from preflight.model.network import Network, NetworkKind
from preflight.model.text import clipped, counted, suggestion
from preflight.node.gpus import SWITCH, Pcie, Route
from preflight.node.nccl_tests import Table
from preflight.node.pci import Platform
from preflight.node.published import GpuModel, Wiring, published
from preflight.node.topology import GpuLinks
from preflight.stages.collectives.rules import floors
from preflight.stages.collectives.rules.bandwidth import BANDWIDTH, SweptGroup, below_floor, not_low
from preflight.stages.collectives.rules.floors import Link, NodeLinks

_WIRINGS: dict[Wiring, tuple[int, str]] = {
    "pcie": (72, "PCIe"),
    "bridge": (2, "an NVLink bridge"),
    "direct": (4, "the NVLinks of a board of four"),
    "mesh": (8, "the NVLink mesh of a DGX-1"),
    "switch": (72, "NVSwitches"),
}
"""The most GPUs that each joins, and its name."""
_MESH = {1: 1, 2: 1, 3: 2, 4: 2}
"""A cube mesh's links between two GPUs, by the exclusive or of their numbers."""
_BEYOND = 1.35
"""No result exceeds the model of its wiring by this much."""
_FAR_BELOW = 0.25
_SLOW_FIX = "Run preflight in a job on these nodes: it names the transport, link or node that is slow."


@frozen
class Expectation:
    link: Link
    joined_by: str = ""
    """What was assumed of the wiring."""


@frozen
class Machine:
    gpu: str
    gpus_per_node: int
    nodes: int = 1
    network: Network | None = None
    wiring: Wiring | None = None

    @property
    def ranks(self) -> int:
        return self.gpus_per_node * self.nodes

    def expectation(self, op: Op, rows: Sequence[SweepRow] = ()) -> Expectation:
        """That of the slowest wiring which this GPU is sold with, and which could have given these rows."""
        if self.ranks == 1:
            return Expectation(Link(0, "one GPU moves no data", op=op))
        if not (model := published().gpu(self.gpu)):
            return Expectation(Link(0, f"no figures are known for the GPU {clipped(self.gpu, 60)!r}", nodes=self.nodes))
        fitting = [each for each in model.wirings if self.gpus_per_node <= _WIRINGS[each][0]]
        if not (wirings := [self.wiring] if self.wiring else fitting):
            return Expectation(Link(0, f"no node with {self.gpus_per_node} such GPUs is known", nodes=self.nodes))
        networks = [self.network]
        if model.rack_nodes and self.network and self.network.kind != "tcp":
            networks = [*networks[: self.nodes <= model.rack_nodes], Network("nvlink")]
        peak = max((row.busbw_GBps for row in rows), default=0)
        options = [(wiring, network) for network in networks for wiring in wirings]
        for number, (wiring, network) in enumerate(options):
            link = self._link(model, wiring, network, op)
            most = max(link.GBps, floors.pcie_GBps(Pcie(model.pcie, 16)) * (wiring == "pcie"))
            # Where the network is the limit, a result beyond it says nothing of the wiring within a node.
            if peak <= _BEYOND * most or not link.GBps or number == len(options) - 1:
                break
        # A part of a mesh may have no ring, and a wiring that was inferred may be another.
        doubt = number > 0 or (wiring in ("mesh", "pcie") and self.gpus_per_node < 8)
        joined_by = _WIRINGS[wiring][1] if self.gpus_per_node > 1 else ""
        if joined_by and wiring == "pcie":
            joined_by += f" at its slowest; P2P may reach {floors.pcie_GBps(Pcie(model.pcie, 16)):g} GB/s"
        return Expectation(replace(link, fails_below=0) if doubt else link, joined_by)

    def _link(self, model: GpuModel, wiring: Wiring, network: Network | None, op: Op) -> Link:
        gpus = [_gpu(model, wiring, index, self.gpus_per_node) for index in range(self.gpus_per_node)]
        if wiring != "pcie":
            node = NodeLinks(gpus, ["P2P"], Platform(arm=model.grace), network)
        else:
            # The smaller cards often have no P2P, and host memory is slowest on AMD.
            small = not (generation := published().generation(model.capability)) or not generation.borne_out
            node = NodeLinks(gpus, ["SHM"], Platform(virtual=True, amd=small), network)
        link = floors.slowest_link([node], self.nodes, self.ranks, op)
        if self.nodes == 1:
            return link
        # No job is stopped by this verdict, so a fabric may fail here, where the live check would only warn.
        return replace(link, fails_below=_FAR_BELOW * (op == "all_reduce" and link.share >= floors.TIGHT))

    def misfit(self, table: Table) -> str | None:
        """Why the table cannot be of this machine."""
        possible = table.possible_ranks
        if not possible or self.ranks in possible:
            return None
        had = table.ranks or (f"{possible[0]} or more" if self.ranks < possible[0] else f"at most {possible[-1]}")
        return f"its {table.op} had {had} ranks, but --gpus-per-node times --nodes is {self.ranks}"

    def judge(self, table: Table) -> Finding:
        if table.op not in OPS:
            return BANDWIDTH.skipped(f"{table.op}: {counted(len(table.rows), 'row')} not judged, as it has no model")
        if misfit := self.misfit(table):
            return BANDWIDTH.skipped(f"a run is not judged: {misfit}")
        link, last = self.expectation(table.op, table.rows).link, table.rows[-1]
        group = SweptGroup(self.ranks, table.rows, False, link, op=table.op)
        found = below_floor(BANDWIDTH, group, twice=False) or not_low(BANDWIDTH, group)
        figures: dict[str, object] = {"op": table.op, "bytes": last.bytes, "busbw_GBps": last.busbw_GBps}
        if floor := group.floors.get(last.bytes):
            figures |= {"expected_GBps": link.model(last.bytes, self.ranks), "floor_GBps": floor}
        return found.model_copy(update={"evidence": found.evidence | figures, "fix": found.fix and _SLOW_FIX})


def described(gpu: str, gpus_per_node: int, nodes: int, network: str | None, wiring: str | None = None) -> Machine:
    """From the command line's words."""
    if wiring is not None:
        if wiring not in _WIRINGS:
            raise BadInput(f"--wiring {clipped(wiring, 40)!r} is none of {', '.join(_WIRINGS)}")
        if gpus_per_node > (most := _WIRINGS[wiring][0]):
            raise BadInput(f"--wiring {wiring} joins at most {most} GPUs, and --gpus-per-node is {gpus_per_node}")
        if wiring != "pcie" and (model := published().gpu(gpu)) and not model.nvlinks:
            raise BadInput(f"--wiring {wiring} needs NVLink, and none is known for {clipped(gpu, 60)!r}")
    return Machine(gpu, gpus_per_node, nodes, None if network is None else _network(network), wiring)


def _network(text: str) -> Network:
    kind, _, ports = text.strip().lower().partition(":")
    if kind not in (kinds := get_args(NetworkKind)):
        raise BadInput(f"--network {clipped(text, 40)!r}: KIND is one of {', '.join(kinds)}.{suggestion(kind, kinds)}")
    if not ports:
        return Network(cast(NetworkKind, kind))
    found = re.fullmatch(r"([0-9]{1,3})x([0-9]{1,4}(?:\.[0-9]{1,3})?)g?", ports)
    if not found or not int(found[1]) * float(found[2]):
        raise BadInput(f"--network {clipped(text, 40)!r}: give one node's ports and the Gb/s of each, as in ib:8x400")
    return Network(cast(NetworkKind, kind), int(found[1]), float(found[2]))


def _gpu(model: GpuModel, wiring: Wiring, index: int, count: int) -> GpuLinks:
    def to(peers: Sequence[int], links: int) -> dict[str, int]:
        return {str(index ^ peer): links for peer in peers}

    nvlinks = {
        "pcie": {},
        "bridge": to([1], model.nvlinks),
        "direct": to([1, 2, 3], model.nvlinks // 3),
        "mesh": {str(index ^ peer): links for peer, links in _MESH.items()},
        "switch": {SWITCH: model.nvlinks},
    }[wiring]
    routes = {str(other): Route("NODE") for other in range(count) if other != index}
    return GpuLinks(str(index), model.capability, Pcie(model.pcie, 16), nvlinks, routes)
