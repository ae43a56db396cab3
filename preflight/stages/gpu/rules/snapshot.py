"""Applies a rule to each GPU, and says whose it is."""

from collections.abc import Callable, Sequence
from dataclasses import field
from functools import wraps

from preflight.config import Config
from preflight.model import Result, skipped
from preflight.model.causes import EXCLUDES, Cause
from preflight.model.frozen import frozen
from preflight.node.facts import Node
from preflight.node.gpus import Gpu, selected
from preflight.node.xids import Xid

SAVE_EVIDENCE = "sudo nvidia-bug-report.sh"


@frozen
class GpuSnapshot:
    """All that is known of one GPU."""

    gpu: Gpu
    neighbours: Sequence[Gpu] = ()
    """Every GPU of the machine, this one included."""
    xids: Sequence[Xid] | None = None
    in_training: bool = False
    """The script that asked for the check may be using it."""
    config: Config = field(default_factory=Config)

    @property
    def peers(self) -> list[Gpu]:
        """The machine's other GPUs of its model."""
        return [other for other in self.neighbours if other.name == self.gpu.name and other.index != self.gpu.index]


def each_gpu(
    rule: Callable[[GpuSnapshot], Result], even_lost: bool = False, for_repair: bool = True
) -> Callable[[Node], list[Result]]:
    """Apply a rule to the GPU of each rank or, where CUDA shows none, to each that CUDA_VISIBLE_DEVICES selects."""

    @wraps(rule)
    def apply(node: Node) -> list[Result]:
        inventory, results = node.gpus.inventory, []
        for rank, gpu in examined(node):
            if not gpu:
                why = f"NVML: {inventory.error.text}" if inventory.error else "NVML does not show this GPU"
                results.append(skipped(why))
            elif not gpu.lost or (even_lost and gpu.bus_id):
                result = rule(GpuSnapshot(gpu, inventory.gpus, node.xids, node.launch.in_training, node.config))
                results.append(of_gpu(result, gpu.identity if for_repair else {}, rank))
        return results or [skipped("no GPU answers")]

    return apply


def examined(node: Node) -> list[tuple[int | None, Gpu | None]]:
    if node.usable:
        return [(rank, node.gpus.gpu_of(device)) for rank, device in node.devices.items()]
    return [(None, gpu) for gpu in selected(node.gpus.inventory, node.gpus.expectation.visible)[0]]


def of_gpu(result: Result, identity: dict[str, str], rank: int | None = None) -> Result:
    """Blame the rank, and add what a repair ticket needs.

    That goes into the message too, because equal messages of several hosts merge and keep only the first's evidence.
    A result that has a bus id already is about another part.
    """
    if not result.cause:
        return result
    update: dict[str, object] = {} if rank is None else {"ranks": [rank]}
    if EXCLUDES in result.cause.policy and result.cause is not Cause.GPU_BUSY and "bus_id" not in result.evidence:
        update["evidence"] = result.evidence | identity
        if "uuid" in identity:
            serial = f", serial {identity['serial']}" if "serial" in identity else ""
            update["message"] = f"{result.message} It is {identity['uuid']}{serial}."
    return result.model_copy(update=update)


def reset(gpu: Gpu) -> str:
    """A reset zeroes the GPU's error counters, which a claim for a replacement needs."""
    return f"Exclude the node until its operator has run: {SAVE_EVIDENCE} && sudo nvidia-smi -r -i {gpu.address}"
