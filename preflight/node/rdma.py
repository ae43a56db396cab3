"""A node's fabric ports, and which of them NCCL's settings leave to it."""

import ipaddress
from collections.abc import Iterable, Mapping, Sequence

from preflight.model.frozen import frozen
from preflight.model.grouping import grouped
from preflight.model.network import Network
from preflight.node.fabrics import FABRICS, Fabric, FabricKind
from preflight.node.nccl_settings import number
from preflight.node.pci import PciPath


@frozen
class Gid:
    """One address in a RoCE port's table."""

    index: int
    address: str
    version: int = 2

    @property
    def ipv4(self) -> bool:
        return ipaddress.IPv6Address(self.address).ipv4_mapped is not None

    @property
    def routable(self) -> bool:
        return self.version == 2 and not self.address.startswith("fe80:")


@frozen
class Port:
    device: str
    number: int
    state: str
    """ACTIVE, INIT, DOWN..."""
    gbit_per_s: float
    """0 if unknown."""
    kind: FabricKind = "ib"
    lacks: str | None = None
    """The device file or library that this process would need in order to use it."""
    pci: PciPath | None = None
    folder: str = ""
    """In sysfs."""
    interface: str = ""
    mtu: int = 0
    gids: tuple[Gid, ...] = ()

    @property
    def fabric(self) -> Fabric:
        return FABRICS[self.kind]

    def __str__(self) -> str:
        return f"{self.device}:{self.number}" if self.fabric.verbs else self.device


@frozen
class Rdma:
    ports: tuple[Port, ...] = ()
    trouble: str | None = None
    """How the reading ended, if it hung or crashed."""


def active(ports: Iterable[Port]) -> list[Port]:
    return [port for port in ports if port.state == "ACTIVE"]


def rails(ports: Iterable[Port]) -> list[Port]:
    """The active ports of the fabric that carries most. Slower ones serve storage or management, or are degraded."""
    alike = grouped(ports := active(ports), lambda port: (port.kind, port.gbit_per_s))
    if not alike:
        return []
    kind, rate = max(alike, key=lambda key: (len(alike[key]) * (key[1] or 100), FABRICS[key[0]].dedicated, key[1]))
    return [port for port in ports if port.kind == kind and port.gbit_per_s >= rate]


def network_of(ports: Iterable[Port]) -> Network | None:
    if not (fastest := rails(ports)):
        return None
    return Network(fastest[0].fabric.network, len(fastest), min(port.gbit_per_s for port in fastest) or None)


def ports_text(ports: Iterable[Port]) -> str:
    """8 x 400 Gb/s InfiniBand, 1 x 200 Gb/s RoCE."""
    alike = grouped(ports, lambda port: f"{port.gbit_per_s:g} Gb/s " * bool(port.gbit_per_s) + port.fabric.name)
    return ", ".join(f"{len(some)} x {text}" for text, some in alike.items())


def usable_ports(rdma: Rdma, settings: Mapping[str, str]) -> list[Port]:
    chosen = active(chosen_ports(rdma.ports, settings))
    return [port for port in chosen if not port.lacks and not turned_off_by(settings, port.fabric)]


def turned_off_by(settings: Mapping[str, str], fabric: Fabric) -> str | None:
    if settings.get("NCCL_NET", "").lower() == "socket":
        return "NCCL_NET"
    if fabric.verbs:
        return "NCCL_IB_DISABLE" if number(settings, "NCCL_IB_DISABLE") else None
    return "NCCL_NET_PLUGIN" if settings.get("NCCL_NET_PLUGIN", "").lower() == "none" else None


def chosen_ports(all_ports: Sequence[Port], settings: Mapping[str, str]) -> list[Port]:
    """NCCL_IB_HCA: an optional ^ (exclude), an optional = (exact), then a list of name[:port]. Plugins ignore it."""
    text = settings.get("NCCL_IB_HCA", "")
    exclude, exact = text.startswith("^"), text.removeprefix("^").startswith("=")
    entries = [entry.split(":") for entry in text.removeprefix("^").removeprefix("=").split(",") if entry]

    def listed(port: Port) -> bool:
        return not entries or any(
            (port.device == name if exact else port.device.startswith(name))
            and rest[:1] in ([], [""], [str(port.number)])
            for name, *rest in entries
        )

    return [port for port in all_ports if not port.fabric.verbs or listed(port) != exclude]
