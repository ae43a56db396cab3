"""The PCI tree, from sysfs."""

import re
from collections.abc import Sequence
from pathlib import Path

from preflight.model.frozen import frozen
from preflight.system.sysfs import read


@frozen
class PciPath:
    """What lies between a GPU or a network card and the CPU."""

    bus_id: str
    redirecting: tuple[str, ...] | None = None
    """The switch ports above it on which ACS is on. None if they cannot be read."""
    iommu: str | None = None
    """DMA, DMA-FQ, identity or off. None if unknown."""
    root_port: str | None = None
    """None unless it is behind a bridge."""
    numa_node: str | None = None

    def shares_switch(self, other: "PciPath") -> bool:
        return self.root_port is not None and self.root_port == other.root_port


@frozen
class Platform:
    virtual: bool = False
    qpi: bool = False
    """The sockets are joined by QPI: Intel up to Broadwell."""
    amd: bool = False
    arm: bool = False
    intel_model: int = 0
    """The model number of an Intel CPU, or 0."""


DEVICES = Path("/sys/bus/pci/devices")
_BUS_ID = re.compile(r"[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]")
_NVIDIA, _DISPLAY_CLASS = "0x10de", "0x03"
_EXTENDED_CAPABILITIES, _ACS = 0x100, 0x000D
_ACS_REDIRECTS = 0x4 | 0x8
_SKYLAKE = 0x55
_HYPERVISORS = re.compile(r"QEMU|KVM|VMware|Virtual Machine|Google Compute Engine|Amazon EC2 (?!.*metal)")


def sysfs_bus_id(bus_id: str) -> str:
    """00000000:1A:00.0 -> 0000:1a:00.0."""
    domain, colon, rest = bus_id.lower().partition(":")
    return f"{domain.lstrip('0'):0>4}:{rest}" if colon else ""


def nvidia_gpus(devices: Path = DEVICES) -> tuple[str, ...]:
    """The bus ids of NVIDIA's display and 3D controllers, less those that are set aside for virtual machines."""
    return tuple(
        device.name
        for device in sorted(devices.glob("*"))
        if read(device / "vendor") == _NVIDIA
        and read(device / "class").startswith(_DISPLAY_CLASS)
        and (device / "driver").resolve().name != "vfio-pci"
    )


def platform(cpuinfo: Path = Path("/proc/cpuinfo"), dmi: Path = Path("/sys/class/dmi/id")) -> Platform:
    first_cpu = read(cpuinfo).partition("\n\n")[0]
    cpu = {name.strip(): value.strip() for name, _, value in (line.partition(":") for line in first_cpu.splitlines())}
    intel = cpu.get("vendor_id") == "GenuineIntel" and cpu.get("cpu family") == "6"
    number = int(cpu["model"]) if intel and cpu.get("model", "").isdigit() else 0
    arm = "CPU implementer" in cpu  # It has no flag for a hypervisor.
    maker = f"{read(dmi / 'sys_vendor')} {read(dmi / 'product_name')}"
    return Platform(
        virtual=bool(_HYPERVISORS.search(maker)) if arm else "hypervisor" in cpu.get("flags", "").split(),
        qpi=0 < number < _SKYLAKE,
        amd=cpu.get("vendor_id") == "AuthenticAMD",
        arm=arm,
        intel_model=number,
    )


def paths(bus_ids: Sequence[str], devices: Path = DEVICES) -> tuple[PciPath, ...]:
    return tuple(path_of(devices / bus_id) for bus_id in bus_ids)


def gpu_paths(devices: Path = DEVICES) -> tuple[PciPath, ...]:
    return paths(nvidia_gpus(devices), devices)


def path_of(device: Path) -> PciPath:
    if not device.exists():
        return PciPath(device.name)
    # The outermost bridge is the CPU's root port, where ACS redirects nothing that was not going there.
    bridges = [parent for parent in device.resolve().parents if _BUS_ID.fullmatch(parent.name)]
    states = {port.name: _redirects(port / "config") for port in bridges[:-1]}
    group = device / "iommu_group"
    return PciPath(
        device.resolve().name,
        redirecting=None if None in states.values() else tuple(name for name, on in states.items() if on),
        iommu=(read(group / "type") or None) if group.exists() else "off",
        root_port=bridges[-1].name if bridges else None,
        numa_node=read(device / "numa_node") or None,
    )


def _redirects(config_file: Path) -> bool | None:
    """Whether ACS sends peer traffic up to the CPU. Only root can read far enough to tell."""
    try:
        config = config_file.read_bytes()
    except OSError:
        return None
    if len(config) <= _EXTENDED_CAPABILITIES:
        return None
    offset, seen = _EXTENDED_CAPABILITIES, set()
    while _EXTENDED_CAPABILITIES <= offset <= len(config) - 8 and offset not in seen:
        seen.add(offset)
        header = int.from_bytes(config[offset : offset + 4], "little")
        if header & 0xFFFF == _ACS:
            return bool(config[offset + 6] & _ACS_REDIRECTS)
        offset = header >> 20 & ~3
    return False
