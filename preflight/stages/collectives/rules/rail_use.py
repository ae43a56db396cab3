"""Did the ranks of each node spread their traffic over the ports that are theirs?"""

from collections.abc import Sequence

from preflight.model import Cause, Check, Finding, TaskInfo, blaming, grouped, merged
from preflight.model.frozen import frozen
from preflight.model.text import counted
from preflight.node.gpus import SWITCH
from preflight.node.nccl_log import NcclLog
from preflight.node.rdma import Port, chosen_ports, ports_text, rails
from preflight.stages.collectives.rules.group import GROUP
from preflight.stages.collectives.rules.wiring import Wiring

ALL = Check(
    "transport.rails", "Did NCCL use all of each node's rails?", needs=(GROUP,), otherwise="no rank used a fabric"
)

_LIMITS = ("NCCL_MAX_NCHANNELS", "NCCL_MAX_NRINGS", "NCCL_MAX_CTAS")


@frozen
class RailUse:
    """One task's part."""

    used: frozenset[str]
    """By name, or else by NCCL's number. A plugin may make one device of several cards."""
    per_gpu: float
    """The machine's cards for each of its GPUs."""
    placed: bool
    """Each of those cards is on a GPU's PCI switch, so none is there for storage."""
    nvlink: bool
    """Without it PCIe limits the ring, and NCCL rightly uses few cards."""
    ports: str
    fix: str


def rail_use(log: NcclLog, wiring: Wiring) -> RailUse | None:
    """None where NVLink joins nodes: only some of them then use the fabric."""
    ports = rails(wiring.ports)
    if log.mnnvl or not ports or not log.uses(ports[0].fabric) or not wiring.machine_gpus:
        return None
    beside = [port for port in ports if port.pci and any(map(port.pci.shares_switch, wiring.machine_gpus))]
    # The ports of one card share its PCIe link.
    cards = {port.pci.bus_id.partition(".")[0] if port.pci else port.device for port in beside or ports}
    hops = [hop for hop in log.hops if hop.kind == "NET" and hop.source != hop.target]
    if ports[0].fabric.verbs and all(hop.cards for hop in hops):
        used = {card for hop in hops for card in hop.cards} & {port.device for port in ports}
    else:
        used = {"+".join(hop.cards) or str(hop.nic) for hop in hops}
    return RailUse(
        frozenset(used),
        per_gpu=len(cards) / len(wiring.machine_gpus),
        placed=bool(beside),
        nvlink=all(SWITCH in gpu.nvlinks or len(gpu.nvlinks) > 1 for gpu in wiring.gpus.values()),
        ports=ports_text(ports),
        fix=_fix(beside or ports, wiring),
    )


def _fix(ports: Sequence[Port], wiring: Wiring) -> str:
    fabric = ports[0].fabric
    if len(chosen_ports(ports, wiring.settings)) < len(ports):
        return f"export NCCL_IB_HCA=={','.join(dict.fromkeys(port.device for port in ports))}"
    if any(port.lacks for port in ports):
        return f"Give the container all of {fabric.devices}."
    if limits := [name for name in _LIMITS if name in wiring.settings]:
        return f"unset {' '.join(limits)}"
    return "NCCL_DEBUG=INFO NCCL_DEBUG_SUBSYS=GRAPH shows the topology that it saw. A VM needs its NCCL_TOPO_FILE."


def judge(posts: Sequence[tuple[TaskInfo, RailUse]]) -> list[Finding]:
    findings, judged = [], []
    for node in grouped(posts, lambda post: post[0].node).values():
        tasks, first = [task for task, _ in node], node[0][1]
        used = frozenset.union(*(use.used for _, use in node))
        ranks = sum(len(task.ranks) for task in tasks)
        wanted = int(ranks * min(first.per_gpu, 1))
        if wanted < 2 or not all(use.nvlink for _, use in node):
            continue
        judged.append(len(used))
        if len(used) < wanted if first.placed else len(used) <= wanted / 2:
            message = (
                f"NCCL uses {counted(len(used), 'rail')} where {ranks} ranks could use {wanted}, of {first.ports}."
            )
            evidence = {"used": sorted(used)}
            findings.append(
                ALL.warned(Cause.SLOW_TRANSPORT, message, fix=first.fix, blame=blaming(tasks), evidence=evidence)
            )
    if not judged:
        return [ALL.skipped("no node has several rails for GPUs that NVLink joins")]
    return merged(findings) or [ALL.passed(f"NCCL uses at least {counted(min(judged), 'rail')} on each node")]
