"""Did the network cards read and write GPU memory directly, wherever they should?"""

import re
from collections.abc import Iterator, Sequence
from typing import Literal

from preflight.model import Blame, Cause, Check, Finding, TaskInfo, grouped, merged
from preflight.model.frozen import frozen
from preflight.node.fabrics import FABRICS, Fabric
from preflight.node.nccl_log import Hop, NcclLog
from preflight.node.nccl_settings import number
from preflight.node.rdma import Port, rails
from preflight.stages.collectives.rules.group import GROUP
from preflight.stages.collectives.rules.wiring import Wiring

ON = Check(
    "transport.gpudirect",
    "Did the network cards reach GPU memory directly?",
    needs=(GROUP,),
    otherwise="no rank used a fabric",
)

Distance = Literal["switch", "cpu", "far", "unknown"]

_WITHOUT_IT = re.compile(r"GeForce|TITAN|GB10")
_FOR_CLUSTERS = {(6, 0), (7, 0), (8, 0), (9, 0), (10, 0), (10, 3)}
"""P100 to B300: the GPUs whose servers are built around it. Others get it only from a card on their own switch."""
_READS_FROM = (8, 0)
"""With older GPUs NCCL itself decides to send through host memory."""
_LEAST_GBIT = 100
"""Host memory keeps up with a slower port."""


@frozen
class Verdict:
    finding: Finding
    unless_off_everywhere: Finding | None = None
    """What to say if another rank has it, which shows that this hardware can."""


def judge(log: NcclLog, wiring: Wiring) -> Iterator[Verdict]:
    """One for each of the task's ranks that used a fabric."""
    ports = rails(port for port in wiring.ports if log.uses(port.fabric))
    fabric = ports[0].fabric if ports else next(filter(log.uses, FABRICS.values()), None)
    if not fabric:
        return
    for rank, hops in grouped((hop for hop in log.hops if hop.kind == "NET"), lambda hop: hop.rank).items():
        capability = wiring.gpus[rank].capability if rank in wiring.gpus else (0, 0)
        if not (telling := [hop for hop in hops if hop.received or hop.gpudirect or capability >= _READS_FROM]):
            continue
        if all(hop.gpudirect for hop in telling):
            yield Verdict(ON.passed("GPUDirect RDMA is on"))
            continue
        distance = _distance(rank, ports, wiring)
        why, fix = _why_off(log, telling, distance, fabric, wiring)
        message = f"NCCL copies through host memory to reach {fabric.name}, without GPUDirect RDMA: {why}."
        warning = ON.warned(Cause.SLOW_TRANSPORT, message, fix=fix, blame=Blame([rank]))
        if reason := _rightly_off(rank, capability, distance, fabric, ports, wiring):
            yield Verdict(ON.skipped(f"it is off, as expected: {reason}"), warning if distance == "unknown" else None)
        else:
            yield Verdict(warning)


def of_job(verdicts: Sequence[tuple[TaskInfo, Verdict]]) -> list[Finding]:
    possible = any(verdict.finding.status == "pass" for _, verdict in verdicts)
    chosen = [(task, (possible and each.unless_off_everywhere) or each.finding) for task, each in verdicts]
    blamed = (each.model_copy(update={"hosts": [task.host] if each.cause else []}) for task, each in chosen)
    by_status = grouped(merged(blamed), lambda finding: finding.status)
    if "pass" in by_status and "skip" in by_status and "warn" not in by_status:
        return [ON.passed("GPUDirect RDMA is on wherever the hardware allows it")]
    return (
        by_status.get("warn") or by_status.get("pass") or by_status.get("skip") or [ON.skipped("no rank used a fabric")]
    )


def _distance(rank: int, ports: Sequence[Port], wiring: Wiring) -> Distance:
    """To the nearest card. A virtual machine's PCI tree may hide a switch."""
    gpu, cards = wiring.gpu_paths.get(rank), [port.pci for port in ports if port.pci]
    if gpu and any(map(gpu.shares_switch, cards)):
        return "switch"
    if not gpu or not gpu.root_port or not cards or wiring.platform.virtual:
        return "unknown"
    return "cpu" if any(card.numa_node == gpu.numa_node for card in cards) else "far"


def _rightly_off(
    rank: int, capability: tuple[int, int], distance: Distance, fabric: Fabric, ports: Sequence[Port], wiring: Wiring
) -> str | None:
    for_clusters = capability in _FOR_CLUSTERS
    if _WITHOUT_IT.search(wiring.gpu_names.get(rank, "")):
        return "this GPU does not have it"
    if fabric.gpudirect_from and not (for_clusters and capability >= fabric.gpudirect_from):
        return f"{fabric.name} does not have it with this GPU"
    if any(0 < port.gbit_per_s < _LEAST_GBIT for port in ports):
        return f"the ports are slower than {_LEAST_GBIT} Gb/s"
    # Intel's CPUs pass peer traffic on slowly, and so does any link between sockets.
    near = distance == "unknown" or (distance == "cpu" and not wiring.platform.intel_model)
    return None if distance == "switch" or (for_clusters and near) else "no card shows on the GPU's PCI switch"


def _why_off(log: NcclLog, hops: Sequence[Hop], distance: Distance, fabric: Fabric, wiring: Wiring) -> tuple[str, str]:
    level = wiring.settings.get("NCCL_NET_GDR_LEVEL")
    if level in ("0", "LOC"):
        return f"NCCL_NET_GDR_LEVEL={level} turns it off", "unset NCCL_NET_GDR_LEVEL"
    if number(wiring.settings, "NCCL_NET_GDR_READ") == 0 and all(hop.gpudirect for hop in hops if hop.received):
        return "NCCL_NET_GDR_READ=0 turns it off for sending", "unset NCCL_NET_GDR_READ"
    if log.no_gpu_memory:
        return "the card's driver cannot reach GPU memory", fabric.gpudirect
    if distance == "switch":
        fix = "unset NCCL_IB_HCA NCCL_NET_GDR_LEVEL NCCL_TOPO_FILE  # nvidia-smi topo -m shows each GPU's own card"
        return "it takes the card for a distant one, although one is on the GPU's PCI switch", fix
    topology = "; in a virtual machine, set NCCL_TOPO_FILE to its vendor's file" * wiring.platform.virtual
    return "it finds the card too far from the GPU", f"export NCCL_NET_GDR_LEVEL=PHB  # or SYS, if faster{topology}"
