"""Does each GPU compute correctly, and as fast as its peers?"""

from statistics import median_high

from preflight.model import Cause, Ending, Gathered, Outcome, TaskInfo, cross_check, grouped, local_check
from preflight.model.findings import Blame, Result, failed, passed, skipped, warned
from preflight.model.frozen import frozen
from preflight.model.text import clipped
from preflight.node.facts import Node
from preflight.node.gpus import LoadResult
from preflight.stages.gpu.rules.snapshot import of_gpu

_ERRORS = (
    ("no kernel image", Cause.GPU_ARCH_UNSUPPORTED),
    ("busy or unavailable", Cause.GPU_BUSY),
    ("out of memory", Cause.GPU_BUSY),
    ("ALLOC_FAILED", Cause.GPU_BUSY),
    ("invalid device ordinal", Cause.GPU_ORDINAL),
    ("driver on your system is too old", Cause.DRIVER_MISMATCH),
    ("driver version is insufficient", Cause.DRIVER_MISMATCH),
    ("unsupported toolchain", Cause.DRIVER_MISMATCH),
    ("not yet initialized", Cause.FABRIC_MANAGER),
    ("ECC error", Cause.GPU_HARDWARE),
    ("NVLink error", Cause.GPU_HARDWARE),
    ("launch failure", Cause.GPU_HARDWARE),
    ("illegal", Cause.GPU_HARDWARE),
    ("CUBLAS_STATUS", Cause.SOFTWARE_BROKEN),
)


@frozen
class Throughput:
    rank: int
    label: str
    identity: dict[str, str]
    uuid: str
    kind: str
    """Equal for GPUs of one model that did the same work."""
    tflops: float
    copy_GBps: float
    least_share: float
    """Of its peers' speed, as its own task is set to ask."""


@local_check("gpu.kernel", "Does each rank's GPU multiply and copy correctly?", vital=True)
def kernel(node: Node) -> Result | list[Result]:
    if not node.loads:
        why = "torch has no kernels for this GPU" if node.devices else "no GPU can be used"
        return skipped(why if node.has_torch else "needs torch")
    loads = ((rank, node.devices[rank], outcome) for rank, outcome in node.loads.items())
    return [
        of_gpu(judge_load(node.gpus.label(device), outcome), node.gpus.identity(device), rank)
        for rank, device, outcome in loads
    ]


def judge_load(label: str, outcome: Outcome[LoadResult]) -> Result:
    work = outcome.value
    if outcome.ending:
        return unfinished(label, outcome.ending)
    if work and work.product_right and work.copy_right:
        return passed("each GPU multiplies and copies correctly")
    what = "a copy in its memory" if work and work.product_right else "a matrix product"
    return failed(Cause.WRONG_RESULT, f"{label} gave wrong values for {what}.")


def unfinished(label: str, ending: Ending) -> Result:
    return failed(_cause(ending), f"The work on {label} {ending_text(ending)}.")


def ending_text(ending: Ending) -> str:
    """torch follows a CUDA error with lines of general advice."""
    return clipped(str(ending).replace(ending.error, ending.error.partition("\n")[0]), 400)


def _cause(ending: Ending) -> Cause:
    """Hardware is blamed only on evidence, because that drains a node."""
    if ending.how == "timed-out" and not ending.stopped:
        return Cause.GPU_HARDWARE
    if ending.how == "died":
        return Cause.RANK_CRASHED
    return next((cause for text, cause in _ERRORS if text in ending.error), Cause.UNKNOWN)


def throughputs(node: Node) -> list[Throughput]:
    """Of the GPUs that worked, undisturbed."""
    found, least = [], node.config.min_gpu_speed
    for rank, load in node.right_loads.items():
        device, gpu = node.devices[rank], node.gpus.gpu_of(node.devices[rank])
        if not (gpu and gpu.busy):
            deep, who = load.deep_result, (rank, node.gpus.label(device), node.gpus.identity(device), device.uuid)
            kind, tflops = (deep.kind, deep.tflops) if deep else (f"{device.name}/{load.size}", load.tflops)
            found.append(Throughput(*who, kind, tflops, load.copy_GBps, least))
    return found


@cross_check("gpu.speed", "Is each GPU as fast as the others of its model?", fact=throughputs, needs=(kernel,))
def speed(posts: Gathered[list[Throughput]]) -> Result | list[Result]:
    """Each rate is the best repeat of three rounds, so a slow GPU has been measured again."""
    users = grouped(((task, gpu) for task, gpus in posts for gpu in gpus), lambda use: (use[0].machine, use[1].uuid))
    kinds = grouped((uses[0] for uses in users.values() if len(uses) == 1), lambda use: use[1].kind)
    results = [result for peers in kinds.values() if len(peers) > 1 for result in _among(peers)]
    return results or skipped("no two idle GPUs of one model to compare")


def _among(peers: list[tuple[TaskInfo, Throughput]]) -> list[Result]:
    tflops, copy = median_high(gpu.tflops for _, gpu in peers), median_high(gpu.copy_GBps for _, gpu in peers)
    findings = []
    for task, gpu in peers:
        share, text = min(
            (gpu.tflops / tflops, f"multiplies at {gpu.tflops:.1f} TFLOPS, and its peers at {tflops:.1f}"),
            (gpu.copy_GBps / copy, f"copies at {gpu.copy_GBps:.0f} GB/s, and its peers at {copy:.0f}"),
        )
        if share < gpu.least_share:
            judge = failed if share < gpu.least_share * 2 / 3 else warned
            slow = judge(Cause.GPU_SLOW, f"{gpu.label} {text}.", blame=Blame([gpu.rank], [task.host]))
            findings.append(of_gpu(slow, gpu.identity))
    return findings or [passed(f"{tflops:.0f} TFLOPS in half precision, and {copy:.0f} GB/s in memory")]
