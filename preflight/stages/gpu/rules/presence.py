"""Are the GPUs that should be here present, and does each rank have its own?"""

from collections import Counter
from collections.abc import Iterable, Sequence

from preflight.model import Cause, Gathered, TaskInfo, blaming, cross_check, grouped, local_check
from preflight.model.findings import Blame, Finding, Result, failed, named, passed, skipped, warned
from preflight.model.frozen import frozen
from preflight.model.text import counted, ranks_text
from preflight.node.facts import Node
from preflight.node.gpus import Device, Expectation, GpuView, reason_to_expect, selected
from preflight.node.nccl_settings import number
from preflight.node.software import version_of
from preflight.stages.gpu.rules import links

_SYSTEM_NOT_READY = 802
_NO_GPU = "no GPU is in use"


@frozen
class GpuUse:
    """A rank's hold on a GPU."""

    rank: int
    identity: str
    """What this NCCL tells GPUs apart by."""
    label: str
    model: str


@frozen
class TaskGpus:
    """The GPUs of one task."""

    visible: tuple[str, ...] = ()
    """UUIDs. Empty if the task can use none, which it has reported itself."""
    claims: tuple[GpuUse, ...] = ()
    allocated: int | None = None
    asked: int | None = None
    tasks_on_node: int = 1
    host_id: str | None = None
    """NCCL_HOSTID."""
    may_share: bool = False
    """NCCL_MULTI_RANK_GPU_ENABLE."""
    before_selection: int = 0
    """How many working GPUs NVML shows, if CUDA_VISIBLE_DEVICES chooses among them."""


def task_gpus(node: Node) -> TaskGpus:
    # Before 2.30 NCCL takes two MIG instances of one GPU for the same device.
    by_uuid, view = version_of(node.versions.get("nccl")) >= (2, 30), node.gpus

    def identity(device: Device) -> str:
        gpu = view.gpu_of(device)
        return gpu.uuid.removeprefix("GPU-") if gpu and gpu.mig and not by_uuid else device.uuid

    return TaskGpus(
        visible=tuple(device.uuid for device in node.usable),
        claims=tuple(GpuUse(rank, identity(each), view.label(each), each.name) for rank, each in node.devices.items()),
        allocated=view.expectation.allocated,
        asked=view.expectation.asked,
        tasks_on_node=max(node.task.node_tasks, node.launch.local_world or 1),
        host_id=node.nccl_settings.get("NCCL_HOSTID"),
        may_share=by_uuid and bool(number(node.nccl_settings, "NCCL_MULTI_RANK_GPU_ENABLE")),
        before_selection=0 if view.expectation.visible is None else view.inventory.working,
    )


_OF_ALL_TASKS = {"fact": task_gpus, "otherwise": _NO_GPU}
"""Tasks may each see a part of their node, so GPUs are counted and compared across them."""


@cross_check("gpu.present", "Can a machine that should have GPUs use them?", vital=True, **_OF_ALL_TASKS)
def present(posts: Gathered[TaskGpus]) -> list[Result]:
    return [_models(sharers[0][2].model for sharers in holders)] if (holders := _holders(posts)) else []


@cross_check("gpu.count", "Does each node have as many GPUs as were allocated or expected?", **_OF_ALL_TASKS)
def count(posts: Gathered[TaskGpus]) -> list[Result]:
    return [_node_count(node) for node in posts.by_node()] if _holders(posts) else []


@local_check("gpu.ordinal", "Does each rank's device exist?")
def ordinal(node: Node) -> Result | list[Result]:
    if not (visible := len(node.usable)):
        return skipped(_NO_GPU)
    results, fix = [], f"Start at most {counted(visible, 'rank')} on this node, or give the job more GPUs."
    for each in node.task.assignments:
        if each.device not in range(visible):
            message = f"Rank {each.rank} would use cuda:{each.device}, but its task sees {counted(visible, 'GPU')}."
            results.append(failed(Cause.GPU_ORDINAL, message, fix=fix, blame=Blame([each.rank])))
    if not results and node.launch.device is None and 1 < visible <= (node.launch.local_rank or 0):
        message = f"The task sees {visible} of its node's GPUs, so its local rank is not the number of its device."
        fix = "In the training, use the local rank modulo torch.cuda.device_count(); or start with --gpu-bind=none."
        return warned(Cause.GPU_ORDINAL, message, fix=fix)
    return results or passed("each rank's device exists")


@cross_check("gpu.distinct", "Does each rank have a GPU to itself?", **_OF_ALL_TASKS)
def distinct(posts: Gathered[TaskGpus]) -> list[Result]:
    holders = _holders(posts)
    shared = [_shared(sharers) for sharers in holders if len(sharers) > 1]
    return shared or [passed("each rank has a GPU to itself")][: len(holders)]


def on_this_task(node: Node) -> list[Finding]:
    """What one task can tell of `gpu.present` alone. Without torch, NVML decides that and `gpu.count`."""
    view, inventory, software = node.gpus, node.gpus.inventory, node.software
    if node.usable:
        return cut_short(view.expectation.visible, len(node.usable))
    # `host.driver` or `host.software` names these.
    wrong_torch = software and (software.too_new_for(view.cuda.version) or (inventory.gpus and not software.for_gpus))
    if wrong_torch or view.driver_silence or view.cuda_ending or view.libraries_differ or view.cuda.wrong_library:
        return [present.skipped("needs a working driver and torch")]
    if software or not (inventory.gpus or view.nvml_ending):
        return [_unusable(view)]
    if not inventory.gpus:
        return [present.skipped("NVML could not be read")]
    gpus, unknown = selected(inventory, view.expectation.visible)
    listed = counted(len(inventory.gpus), "GPU")
    message = f"CUDA_VISIBLE_DEVICES names {unknown!r}, which is not among the {listed} that the driver lists."
    shown = failed(Cause.GPU_MISSING, message) if unknown else _models(gpu.name for gpu in gpus if not gpu.lost)
    return [named(present.id, shown), named(count.id, _count(inventory.working, view.expectation))]


def cut_short(visible: str | None, shown: int) -> list[Finding]:
    """CUDA drops, without a word, the first entry that names no GPU and all that follow it."""
    entries = [entry.strip() for entry in (visible or "").strip(", ").split(",")]
    if len(entries) <= shown or entries[shown] == "-1":
        return []
    message = f"CUDA_VISIBLE_DEVICES is {visible!r}, but CUDA stops at {entries[shown]!r}, and shows only {shown}."
    return [present.warned(Cause.GPU_MISSING, message)]


def _models(names: Iterable[str]) -> Result:
    text = ", ".join(f"{number} x {name}" for name, number in Counter(names).items())
    return passed(text) if text else skipped("no GPU is selected")


def _count(found: int, expectation: Expectation, tasks: Sequence[TaskInfo] = ()) -> Result:
    needed = max(expectation.asked or 0, expectation.allocated or 0)
    if not needed:
        return skipped("neither the launcher nor --expect-gpus gives a number")
    if found >= needed:
        return passed(f"at least {counted(needed, 'GPU')} on each node")
    source = "--expect-gpus asks for" if needed == expectation.asked else "the job was given"
    message = f"This node shows {counted(found, 'GPU')}, and {source} {needed}."
    return failed(Cause.GPU_MISSING, message, blame=blaming(tasks))


def _node_count(posts: Gathered[TaskGpus]) -> Result:
    tasks, first = [task for task, _ in posts], posts[0][1]
    if len(tasks) < first.tasks_on_node or not all(gpus.visible for _, gpus in posts):
        return skipped("not every task of the node could list its GPUs")
    found = len({uuid for _, gpus in posts for uuid in gpus.visible})
    if (first.asked or 0) <= found < (first.allocated or 0) <= first.before_selection:
        message = f"CUDA_VISIBLE_DEVICES selects {found} of the {first.allocated} GPUs that the job was given here."
        return warned(Cause.GPU_MISSING, message, fix="unset CUDA_VISIBLE_DEVICES  # to use all", blame=blaming(tasks))
    return _count(found, Expectation(allocated=first.allocated, asked=first.asked), tasks)


def _holders(posts: Gathered[TaskGpus]) -> list[list[tuple[TaskInfo, TaskGpus, GpuUse]]]:
    """For each GPU in use, the ranks that use it."""
    claims = ((task, gpus, claim) for task, gpus in posts for claim in gpus.claims)
    return list(grouped(claims, lambda each: (each[0].machine, each[2].identity)).values())


def _unusable(view: GpuView) -> Finding:
    """Why a task that should have GPUs has none."""
    nvml, cuda, visible = view.inventory.error, view.cuda.error, view.expectation.visible
    if cuda and cuda.code == _SYSTEM_NOT_READY:
        message = f"CUDA cannot start until the fabric manager has set up the NVSwitches: {cuda.text}."
        return links.fabric.failed(Cause.FABRIC_MANAGER, message, fix=links.RESTART_FABRIC_MANAGER)
    fix = "Check that nvidia-smi works in this job, and that the job asks for GPUs (--gpus-per-node, docker --gpus)."
    if visible is not None and view.inventory.gpus and not selected(view.inventory, visible)[0]:
        why, fix = f"CUDA_VISIBLE_DEVICES={visible!r} selects none", "unset CUDA_VISIBLE_DEVICES"
    elif cuda or nvml:
        why = "; ".join(error.text for error in (nvml, cuda) if error)
    else:
        why = "the driver shows this process none"
    expected = reason_to_expect(view.expectation, view.inventory) or "GPUs were expected"
    message = f"No GPU can be used, although {expected}: {why}."
    return present.failed(Cause.GPU_MISSING, message, fix=f"{fix}  # For a job on CPUs, pass --backend gloo.")


def _shared(sharers: list[tuple[TaskInfo, TaskGpus, GpuUse]]) -> Result:
    """NCCL refuses two ranks on one GPU only if it takes them to be on one host."""
    hosts = [task.host if gpus.host_id is None else gpus.host_id for task, gpus, _ in sharers]
    refused = len(set(hosts)) < len(hosts) and not all(gpus.may_share for _, gpus, _ in sharers)
    ranks = [claim.rank for _, _, claim in sharers]
    return (failed if refused else warned)(
        Cause.DUPLICATE_GPU,
        f"{sharers[0][2].label} is used by {ranks_text(ranks)}, "
        + ("which NCCL refuses." if refused else "which must take turns on it."),
        fix="Start one rank per GPU, and let each task see all the node's GPUs or a different one.",
        blame=Blame(ranks=ranks, hosts=[task.host for task, _, _ in sharers]),
    )
