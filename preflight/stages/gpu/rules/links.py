"""Are a GPU's PCIe link, NVLinks and NVSwitch fabric all that they should be?"""

from statistics import median_high

from preflight.model import Cause, Gathered, TaskInfo, blaming, cross_check, grouped, local_check
from preflight.model.findings import Result, failed, passed, skipped, warned
from preflight.model.frozen import frozen
from preflight.model.text import counted, number_ranges
from preflight.node import gpu_models
from preflight.node.facts import Node
from preflight.node.gpus import SWITCH, Gpu, Pcie
from preflight.node.nccl_settings import number
from preflight.stages.gpu.rules.snapshot import GpuSnapshot, each_gpu, examined, of_gpu, reset

RESTART_FABRIC_MANAGER = "sudo systemctl restart nvidia-fabricmanager  # its version must equal the driver's"
_WHOLE_BOARD = 8
_FEWEST_LANES = 4
"""That any card for training is built with."""


@local_check("gpu.pcie", "Does its PCIe link reach full width and speed under load?")
@each_gpu
def pcie(snapshot: GpuSnapshot) -> Result:
    """NVML's maximum is no reference: cards, slots and clouds that have 8 lanes or 4 by design all report 16."""
    gpu, best, link = snapshot.gpu, snapshot.gpu.best_pcie, _best_seen(snapshot.gpu)
    if gpu.coherent:
        return skipped("its data goes over NVLink-C2C, not PCIe")
    if not best or not link:
        return skipped("the PCIe link is not reported")
    if link.reaches(best):
        return passed(str(best))
    if not any(sample.pcie for sample in gpu.loaded):
        return skipped("an idle GPU slows its link, so it is judged only under load")
    full_size = gpu_models.has_16_lanes(gpu.name)
    lanes = min(best.width, 16 if full_size else _FEWEST_LANES) if gpu.slot_known else 0
    if not gpu.virtual and not link.reaches(Pcie(best.generation, lanes)):
        return _slow_link(gpu, link, f"its slot allows {best}")
    if full_size or gpu.slot_known or not (gpu.virtual or gpu_models.is_for_desktops(gpu.name)):
        for other in snapshot.peers:
            if other.best_pcie == best and (theirs := _best_seen(other)) and not link.reaches(theirs):
                return _slow_link(gpu, link, f"{other} at {theirs}")
    return skipped(f"{link}, which {'a virtual machine' if gpu.virtual else 'this card or slot'} may have by design")


def _best_seen(gpu: Gpu) -> Pcie | None:
    links = (sample.pcie for sample in (*gpu.loaded, gpu.sensors) if sample.pcie)
    return max(links, key=lambda link: link.GBps, default=None)


def _slow_link(gpu: Gpu, link: Pcie, reference: str) -> Result:
    fix = "Have the node's operator reseat the GPU and its riser."
    return warned(Cause.GPU_SLOW, f"{gpu} runs at {link} under load, and {reference}.", fix=fix)


@local_check("gpu.nvlink", "Are its NVLinks up?")
@each_gpu
def nvlink(snapshot: GpuSnapshot) -> Result:
    """Its peers are not enough to go by: a lost NVSwitch takes the same links from all, and a cgroup hides them."""
    gpu, up, by_design = snapshot.gpu, snapshot.gpu.nvlinks_up, gpu_models.nvlinks(snapshot.gpu.name)
    peers = [other for other in snapshot.peers if other.mig is None and other.nvlinks]
    most = max(each.nvlinks_up for each in (gpu, *peers))
    switched = any(SWITCH in each.nvlinks for each in (gpu, *peers))
    whole_board = len(peers) + 1 >= _WHOLE_BOARD
    part_of_board = gpu.virtual and not whole_board
    # A card without a bridge has no link up, and nor has a lone GPU that was cut off from its board.
    if not gpu.nvlinks or gpu.mig is not None or not (up or switched or (by_design and peers)):
        return skipped("no NVLink is connected")
    expected = by_design or (most if peers else len(gpu.nvlinks))
    if up >= expected:
        return passed(f"{counted(up, 'NVLink')} up")
    if not (by_design or peers):
        return skipped(f"{counted(up, 'NVLink')} up, and no count to hold that against")
    if part_of_board and not switched:
        return skipped("in a virtual machine, the links to GPUs that it was not given are down")
    down = number_ranges(link for link, end in enumerate(gpu.nvlinks) if end is None)
    message = f"{gpu} has {up} of {expected} NVLinks up{f' (down: {down})' if down else ''}."
    if (switched and not part_of_board) or (up < most and (switched or (by_design and whole_board))):
        return failed(Cause.GPU_HARDWARE, message, fix=reset(gpu))
    return warned(
        Cause.GPU_HARDWARE,
        f"{message} That is a fault unless they lead to GPUs or switches that this machine lacks.",
        fix=f"Compare `nvidia-smi nvlink -s -i {gpu.address}` with a healthy node's.",
    )


@frozen
class GpuFabric:
    """A rank's GPU that is behind NVSwitches."""

    label: str
    identity: dict[str, str]
    model: str
    nvlinks: int
    domain: str
    """Empty also where NCCL is told not to use NVLink between machines."""
    imex_channel: bool


def gpu_fabrics(node: Node) -> list[GpuFabric]:
    settings, channel = node.nccl_settings, node.gpus.inventory.imex_channel
    off = any(number(settings, name) == 0 for name in ("NCCL_MNNVL_ENABLE", "NCCL_CUMEM_ENABLE"))
    off |= bool(number(settings, "NCCL_P2P_DISABLE"))
    return [
        GpuFabric(str(gpu), gpu.identity, gpu.name, gpu.nvlinks_up, "" if off else gpu.domain, channel)
        for rank, gpu in examined(node)
        if rank is not None and gpu and gpu.mig is None and SWITCH in gpu.nvlinks
    ]


@cross_check("gpu.nvlink-peers", "Has it as many NVLinks up as the job's others of its model?", fact=gpu_fabrics)
def nvlink_peers(posts: Gathered[list[GpuFabric]]) -> Result | list[Result]:
    """For the models of which `gpu.nvlink` knows no count."""
    uses = [(task, gpu) for task, gpus in posts for gpu in gpus if not gpu_models.nvlinks(gpu.model)]
    kinds = grouped(uses, lambda use: use[1].model).values()
    results = [result for peers in kinds for result in _fewer_links(peers)]
    return results or skipped("gpu.nvlink has all that there is to compare")


def _fewer_links(peers: list[tuple[TaskInfo, GpuFabric]]) -> list[Result]:
    """Each task's best GPU stands for it, since `gpu.nvlink` has compared that with the task's others."""
    tasks = grouped(peers, lambda use: use[0].index).values()
    bests = [max(own, key=lambda use: use[1].nvlinks) for own in tasks]
    usual, results = median_high(gpu.nvlinks for _, gpu in bests), []
    for task, gpu in bests:
        if gpu.nvlinks < usual:
            message = f"{gpu.label} has {counted(gpu.nvlinks, 'NVLink')} up, and most of the job's GPUs have {usual}."
            results.append(of_gpu(warned(Cause.GPU_HARDWARE, message, blame=blaming([task])), gpu.identity))
    return results or [passed(f"{counted(usual, 'NVLink')} up on every task")] * (len(bests) > 1)


@local_check("gpu.fabric", "Is the NVSwitch fabric ready and healthy?", vital=True)
@each_gpu
def fabric(snapshot: GpuSnapshot) -> Result:
    gpu, state = snapshot.gpu, snapshot.gpu.fabric
    if (
        state
        and gpu.virtual
        and not gpu.nvlinks_up
        and len(snapshot.neighbours) < 2
        and (gpu.loaded or state.completed)
    ):
        return skipped("a virtual machine with one GPU is cut off from the fabric")
    if state and (not state.completed or state.status):
        why = f"failed with error {state.status}" if state.completed else "has not completed"
        message = f"The fabric manager's registration of {gpu} {why}."
        return (warned if gpu.loaded else failed)(Cause.FABRIC_MANAGER, message, fix=RESTART_FABRIC_MANAGER)
    if state and (state.unhealthy or state.troubles):
        reasons = f": {', '.join(state.troubles)}" if state.troubles else ""
        message = f"The driver calls the fabric of {gpu} {'unhealthy' if state.unhealthy else 'degraded'}{reasons}."
        fix = f"Exclude the node. Its operator should read Fabric in `nvidia-smi -q -i {gpu.address}`."
        return (failed if state.unhealthy else warned)(Cause.FABRIC_MANAGER, message, fix=fix)
    if state or (SWITCH in gpu.nvlinks and gpu.loaded):
        return passed("the NVSwitch fabric is ready")
    return skipped("before Hopper, only running CUDA shows it" if SWITCH in gpu.nvlinks else "no NVSwitch")


@cross_check("gpu.imex", "Where NVLink joins machines, has each task an IMEX channel?", fact=gpu_fabrics)
def imex(posts: Gathered[list[GpuFabric]]) -> Result:
    """NCCL does not fall back to the network without one: it refuses to form the group."""
    uses = ((task, gpu) for task, gpus in posts for gpu in gpus if gpu.domain)
    domains = grouped(uses, lambda use: use[1].domain).values()
    joined = [use for domain in domains if len({task.machine for task, _ in domain}) > 1 for use in domain]
    if not joined:
        return skipped("NVLink does not join the job's machines")
    if without := [task for task, gpu in joined if not gpu.imex_channel]:
        return failed(
            Cause.FABRIC_MANAGER,
            "NVLink joins this machine to others of the job, but /dev/nvidia-caps-imex-channels has no channel for it.",
            fix="Start nvidia-imex and give the job a channel (Slurm: SwitchType=switch/nvidia_imex; Kubernetes: a "
            "ComputeDomain). NCCL_MNNVL_ENABLE=0 works around it, slowly.",
            blame=blaming(without),
        )
    return passed("each task has an IMEX channel")
