"""InfiniBand and RoCE ports. Reading them asks the card's firmware, which can hang, so it belongs in a worker."""

import ctypes
import re
from pathlib import Path

from preflight.model.transport import Port, Rdma
from preflight.probes import progress
from preflight.probes.sysfs import read

DEVICES = Path("/sys/class/infiniband")


def present() -> bool:
    return any(DEVICES.glob("*"))


def rdma(devices: Path = DEVICES, verbs: Path = Path("/dev/infiniband")) -> Rdma:
    ports = []
    for folder in sorted(devices.glob("*/ports/[0-9]*")):
        device = folder.parents[1].name
        progress.mark(f"read the state of {device}")
        layer = read(folder / "link_layer")
        # Others, such as AWS's EFA, belong to a plugin.
        if layer in ("InfiniBand", "Ethernet"):
            rate = re.match(r"\d+(\.\d+)?", read(folder / "rate"))
            state = read(folder / "state").rpartition(" ")[2] or "unreadable"
            ports.append(Port(device, int(folder.name), state, float(rate[0]) if rate else 0, layer == "Ethernet"))
    return Rdma(tuple(ports), _lacks(verbs))


def _lacks(verbs: Path) -> str | None:
    if not any(verbs.glob("uverbs*")):
        return "/dev/infiniband/uverbs*"
    try:
        ctypes.CDLL("libibverbs.so.1")
    except OSError:
        return "libibverbs.so.1"
    return None
