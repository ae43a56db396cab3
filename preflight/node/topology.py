"""The paths that data can take between GPUs, and the ones that NCCL took."""

from dataclasses import field
from typing import Literal

from preflight.model.frozen import frozen
from preflight.node.gpus import SWITCH, Capability, Gpu, Inventory, Pcie, Route
from preflight.node.pci import Platform
from preflight.node.resources import SharedMemory

TransportKind = Literal["P2P", "SHM", "NET"]

BUFFER_BYTES = {"NCCL_BUFFSIZE": 4_194_304, "NCCL_LL128_BUFFSIZE": 4_915_200, "NCCL_LL_BUFFSIZE": 524_288}
"""The usual buffer of each of NCCL's protocols, by the setting that changes it."""
CONNECTION_BYTES = sum(BUFFER_BYTES.values())
"""The buffers of one NCCL connection, which is one direction of one channel."""


@frozen
class GpuLinks:
    """How one GPU is joined to the others of its machine, which are known by their bus ids."""

    bus_id: str
    capability: Capability = (0, 0)
    pcie: Pcie | None = None
    nvlinks: dict[str, int] = field(default_factory=dict)
    """How many links are up, by their far end."""
    routes: dict[str, Route] = field(default_factory=dict)

    @classmethod
    def of(cls, gpu: Gpu, inventory: Inventory, capability: Capability = (0, 0)) -> "GpuLinks":
        routes = {other.bus_id: inventory.route(gpu, other) for other in inventory.gpus if other is not gpu}
        return cls(
            gpu.bus_id, capability, gpu.pcie, {end: gpu.nvlinks.count(end) for end in gpu.nvlinks if end}, routes
        )

    def nvlinks_to(self, other: "GpuLinks") -> int:
        through_switches = min(self.nvlinks.get(SWITCH, 0), other.nvlinks.get(SWITCH, 0))
        return through_switches or self.nvlinks.get(other.bus_id, 0)

    def route_to(self, other: "GpuLinks") -> Route:
        return self.routes.get(other.bus_id, Route())

    def link_to(self, other: "GpuLinks") -> str:
        """As `nvidia-smi topo -m` has it, or "?"."""
        if other.bus_id == self.bus_id:
            return "X"
        links = self.nvlinks_to(other)
        return f"NV{links}" if links else self.route_to(other).distance or "?"


@frozen
class NcclSetup:
    """All that decides how much of /dev/shm NCCL takes for one task's ranks."""

    shm: SharedMemory
    gpus: tuple[GpuLinks, ...] = ()
    """Those of its ranks. Empty on gloo."""
    settings: dict[str, str] = field(default_factory=dict)
    nccl: tuple[int, ...] = ()
    driver: tuple[int, ...] = ()
    runtime: tuple[int, ...] = ()
    """The versions of NCCL, and of CUDA in the driver and in torch."""
    cumem: bool = True
    cumem_host: bool = True
    """The driver has cuMem, and gave host memory through it."""
    platform: Platform = field(default_factory=Platform)
    nics: int = 1
    rdma: bool = False
    """Its `nics` are RDMA ports, and not the interfaces of sockets."""


@frozen
class PeerCopy:
    """One direction between two devices, by their ordinals."""

    source: int
    target: int
    intact: bool
    GBps: float
