"""What one task's ranks could have used, for the rules that read NCCL's log."""

from dataclasses import field

from preflight.model.frozen import frozen
from preflight.node.pci import PciPath, Platform
from preflight.node.rdma import Port
from preflight.node.topology import GpuLinks


@frozen
class Wiring:
    ranks: tuple[int, ...]
    gpus: dict[int, GpuLinks] = field(default_factory=dict)
    """By rank, as are the next two."""
    gpu_names: dict[int, str] = field(default_factory=dict)
    gpu_paths: dict[int, PciPath] = field(default_factory=dict)
    ports: tuple[Port, ...] = ()
    """All the node's, whether or not NCCL may use them."""
    settings: dict[str, str] = field(default_factory=dict)
    platform: Platform = field(default_factory=Platform)
    machine_gpus: tuple[PciPath, ...] = ()
    """With those of other jobs."""
