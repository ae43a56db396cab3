"""Which transports did NCCL really use, by its own log, and are they the best that the hardware allows?"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import field, replace

from preflight.model import Cause, Check, Finding, TaskInfo, as_warning, blaming, merged
from preflight.model.frozen import frozen
from preflight.node.fabrics import FABRICS, FabricKind
from preflight.node.nccl_log import NcclLog
from preflight.node.nccl_settings import number
from preflight.node.rdma import active, ports_text, rails
from preflight.node.topology import GpuLinks
from preflight.stages.collectives.rules import gpudirect, rail_use
from preflight.stages.collectives.rules.group import GROUP
from preflight.stages.collectives.rules.wiring import Wiring
from preflight.stages.transport.rules import infiniband, settings

USED = Check(
    "transport.used",
    "Did NCCL take the fastest path that the hardware allows?",
    needs=(GROUP,),
    otherwise="gloo uses only TCP",
)

_MOST_HOPS = 64
"""Of send and recv, whose connections grow with the job."""
_SEE_WHY = "Run with NCCL_DEBUG=INFO NCCL_DEBUG_SUBSYS=INIT,NET,GRAPH to see why."


@frozen
class Used:
    """What one task tells the leader: the connections that its ranks made, beside what they could have."""

    log: NcclLog = field(default_factory=NcclLog)
    gpus: dict[int, GpuLinks] = field(default_factory=dict)
    """By rank."""
    warned: bool = False
    """A setting turns a local transport off, which has had its own warning."""
    fabrics: frozenset[FabricKind] = frozenset()
    """Those with an active port."""
    fall_back: Finding | None = None
    """What to say, if its ranks did leave the node over NCCL's network."""
    nvlink_fix: str = ""
    direct: tuple[gpudirect.Verdict, ...] = ()
    rails: rail_use.RailUse | None = None


def used(log: NcclLog, wiring: Wiring) -> Used:
    own = [hop for hop in log.hops if hop.rank in wiring.ranks]
    log = replace(log, hops=tuple([hop for hop in own if not hop.send_recv] or own[:_MOST_HOPS]))
    chosen, fall_back = wiring.settings, _fall_back(log, wiring)
    off = [name for name in ("NCCL_MNNVL_ENABLE", "NCCL_CUMEM_ENABLE") if number(chosen, name) == 0]
    off += filter(None, [settings.p2p_off(chosen)])
    imex = "Start nvidia-imex on every node, and give the job a channel of /dev/nvidia-caps-imex-channels."
    return Used(
        replace(
            log,
            hops=tuple(dict.fromkeys(replace(hop, nic=None, cards=()) for hop in log.hops)),
            clique=log.clique if wiring.platform.arm else "",  # Only Grace's racks have NVLink between nodes.
        ),
        wiring.gpus,
        warned=bool(settings.p2p_off(chosen)) or settings.shm_off(chosen),
        fabrics=frozenset(port.kind for port in active(wiring.ports)),
        fall_back=fall_back,
        nvlink_fix=f"unset {' '.join(off)}" if off else imex,
        direct=tuple(gpudirect.judge(log, wiring)),
        rails=None if fall_back else rail_use.rail_use(log, wiring),
    )


def _fall_back(log: NcclLog, wiring: Wiring) -> Finding | None:
    """A fabric that is there only for training comes before an Ethernet card that merely could do RoCE."""
    if not (ports := rails(port for port in wiring.ports if port.fabric.dedicated) or rails(wiring.ports)):
        return None
    fabric = ports[0].fabric
    other = any(map(log.uses, FABRICS.values())) and not any(log.uses(port.fabric) for port in rails(wiring.ports))
    if not (log.sockets or other):
        return None
    hindrance = infiniband.hindrance(ports, wiring.settings)
    said = f' NCCL said: "{log.plugin_error}"' if log.plugin_error and not (hindrance or fabric.verbs) else ""
    why, fix, asked = hindrance or (f"it needs {fabric.software}", fabric.install, False)
    way = "TCP sockets" if log.sockets else f"NET/{log.network}"
    message = f"NCCL joins the nodes by {way}, and not by this node's {ports_text(ports)}: {why}.{said}"
    judge = USED.failed if log.sockets and fabric.dedicated and not asked else USED.warned
    return judge(Cause.SLOW_TRANSPORT, message, fix=fix)


def transports(posts: Sequence[tuple[TaskInfo, Used]]) -> list[Finding]:
    """The findings of `transport.used`, `transport.gpudirect` and `transport.rails`."""
    by_rank = {rank: (task, used) for task, used in posts for rank in task.ranks}
    pairs = {(hop.source, hop.target): hop for _, used in posts for hop in used.log.hops}
    if not pairs:
        return [check.skipped("NCCL's log names no transport") for check in (USED, gpudirect.ON, rail_use.ALL)]
    counts = Counter(f"NET/{hop.network}" if hop.network else hop.kind for hop in pairs.values())
    text = ", ".join(f"{count} over {name}" for name, count in sorted(counts.items()))
    # Where some node lacks the fabric, sockets are the only way.
    shared = frozenset.intersection(*(used.fabrics for _, used in posts))
    could = any(FABRICS[kind].dedicated for kind in shared)
    faults = [
        (finding if could else as_warning(finding)).model_copy(update={"ranks": task.ranks, "hosts": [task.host]})
        for task, used in posts
        for finding in _worse_than_possible(task, used, by_rank)
    ]
    return [
        *(merged(faults) or [USED.passed(f"NCCL's connections: {text}", evidence={"connections": dict(counts)})]),
        *gpudirect.of_job([(task, verdict) for task, used in posts for verdict in used.direct]),
        *rail_use.judge([(task, used.rails) for task, used in posts if used.rails]),
    ]


def one_network(posts: Sequence[tuple[TaskInfo, Used]]) -> list[Finding]:
    """After a group has failed. Each process falls back by itself, and cannot then connect to those that did not."""
    if not (others := next((used.log for _, used in posts if used.log.network and not used.log.sockets), None)):
        return []
    split = f"Its peers use NET/{others.network}, and the two cannot connect."
    return merged(
        USED.failed(
            Cause.IB_ERROR,
            f"{used.fall_back.message if used.fall_back else 'NCCL finds only TCP sockets on this node.'} {split}",
            fix=used.fall_back.fix if used.fall_back else "Exclude the host, and have its cards and cables checked.",
            blame=blaming([task]),
        )
        for task, used in posts
        if used.log.sockets
    )


def _worse_than_possible(task: TaskInfo, used: Used, by_rank: Mapping[int, tuple[TaskInfo, Used]]) -> Iterator[Finding]:
    def warned(message: str, fix: str) -> Finding:
        return USED.warned(Cause.SLOW_TRANSPORT, message, fix=fix)

    for hop in used.log.hops:
        peer = hop.source if hop.received else hop.target
        peer_task, peer_used = by_rank.get(peer, (None, Used()))
        one, other = used.gpus.get(hop.rank), peer_used.gpus.get(peer)
        if not peer_task or peer_task.node != task.node:
            if hop.kind == "NET" and used.fall_back:
                yield used.fall_back
            if hop.kind == "NET" and used.log.clique and used.log.clique == peer_used.log.clique:
                yield warned("NCCL uses the network between nodes that NVLink joins.", used.nvlink_fix)
        elif hop.network == "Socket" and not used.warned:
            fix = "Give the ranks of a node one /dev/shm, and no NCCL_HOSTID of their own."
            yield warned("NCCL joins ranks of this node by sockets, and not by P2P or shared memory.", fix)
        elif hop.kind == "SHM" and not used.warned and one and other and one.nvlinks_to(other):
            fix = f"Let every task see all the node's GPUs (Slurm: --gpus-per-node, not --gpus-per-task). {_SEE_WHY}"
            yield warned("NCCL goes through host memory between GPUs that NVLink joins.", fix)
