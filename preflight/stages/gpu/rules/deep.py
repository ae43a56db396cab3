"""What `--deep` shows: do the GPUs stay right and cool under a long load, in all their memory?"""

from collections.abc import Callable
from functools import wraps
from statistics import median_high, median_low

from preflight.model import Cause, Gathered, TaskInfo, cross_check, grouped, local_check
from preflight.model.findings import Blame, Result, failed, passed, skipped, warned
from preflight.model.frozen import frozen
from preflight.model.text import counted, size_text
from preflight.node.facts import Node
from preflight.node.gpus import DeepResult, Slowdown
from preflight.stages.gpu.rules import health, work
from preflight.stages.gpu.rules.snapshot import of_gpu

_WARM_UP_S = 60
_HALVES_THE_CLOCKS = Slowdown.POWER_BRAKE | Slowdown.HARDWARE_THERMAL
_LEAST_LINK_SHARE = 1 / 8
"""Up to four GPUs share one link to the CPU, and all copy at once."""


def _why_not(node: Node) -> str:
    if not node.config.deep:
        return "needs --deep"
    return "--deep gave no result on this GPU" if node.has_torch else "needs torch"


def each_result(rule: Callable[[str, DeepResult], Result]) -> Callable[[Node], Result | list[Result]]:
    @wraps(rule)
    def apply(node: Node) -> Result | list[Result]:
        done = ((rank, node.devices[rank], load.deep_result) for rank, load in node.right_loads.items())
        return [
            of_gpu(rule(node.gpus.label(device), result), node.gpus.identity(device), rank)
            for rank, device, result in done
            if result
        ] or skipped(_why_not(node))

    return apply


@local_check(
    "gpu.sustained", "With --deep: does it give the same product throughout a long load?", needs=(work.kernel,)
)
def sustained(node: Node) -> Result | list[Result]:
    results = []
    for rank, load in node.right_loads.items() if node.config.deep else ():
        label, result = node.gpus.label(node.devices[rank]), load.deep_result
        if load.deep and load.deep.ending:
            found = work.unfinished(label, load.deep.ending)
        elif not result:
            found = skipped(f"--deep leaves {label} alone, because its memory is in use")
        elif result.wrong_products:
            counts = f"{result.wrong_products} of {counted(result.products, 'product')}"
            found = failed(Cause.WRONG_RESULT, f"On {label}, {counts} of the same matrices differed from the first.")
        else:
            found = passed(f"each GPU gave one product throughout {node.config.deep:g} s of load")
        results.append(of_gpu(found, node.gpus.identity(node.devices[rank]), rank))
    return results or skipped(_why_not(node))


@local_check("gpu.cooling", "With --deep: does it keep its clocks once it is warm?", needs=(work.kernel,))
@each_result
def cooling(label: str, result: DeepResult) -> Result:
    """A GPU at its limit slows down and recovers in turn, so the share of the samples counts."""
    warm = [sample for sample in result.warm if sample.clock_reasons is not None]
    if not warm:
        return skipped("clock reasons are not reported")
    celsius = max(sample.celsius or 0 for sample in result.sensors)
    MHz = median_low(sample.sm_MHz or 0 for sample in warm)
    evidence = {"celsius": celsius or None, "sm_MHz": MHz or None, "tflops": round(result.tflops, 1)}
    figures = "".join(f", {figure} {unit}" for figure, unit in ((MHz, "MHz"), (celsius, "C at most")) if figure)
    for bit, reason in health.SLOWDOWNS.items():
        share = sum(bool((sample.clock_reasons or 0) & bit) for sample in warm) / len(warm)
        if share >= (0.1 if bit & _HALVES_THE_CLOCKS else 0.5):
            message = f"Once warm, {label} was held back by {reason} in {share:.0%} of the samples{figures}."
            judge = failed if bit & _HALVES_THE_CLOCKS and share >= 0.5 and len(warm) > 1 else warned
            return judge(Cause.GPU_SLOW, message, fix=health.slowdown_fix(bit), evidence=evidence)
    if result.seconds < _WARM_UP_S:
        return skipped(f"no slowdown, but a GPU takes {_WARM_UP_S} s of load to warm up", evidence=evidence)
    return passed(f"{label} kept its clocks for {result.seconds:g} s{figures}", evidence=evidence)


@local_check("gpu.memory", "With --deep: does all its free memory keep a pattern?", needs=(work.kernel,))
@each_result
def memory(label: str, result: DeepResult) -> Result:
    tested = size_text(result.tested_bytes)
    if result.wrong_blocks:
        blocks = counted(result.wrong_blocks, "block")
        return failed(
            Cause.WRONG_RESULT, f"{label} lost what was written to {blocks} of the {tested} that were tested."
        )
    return passed(f"{tested} kept a pattern and its inverse") if result.tested_bytes else skipped("no memory is free")


@frozen
class DeepFacts:
    rank: int
    label: str
    identity: dict[str, str]
    kind: str
    digest: str | None
    """None if it did not even agree with itself."""
    transfers_right: bool
    to_gpu_GBps: float
    from_gpu_GBps: float
    link_GBps: float | None


def deep_facts(node: Node) -> list[DeepFacts]:
    found = []
    for rank, load in node.right_loads.items():
        device = node.devices[rank]
        if result := load.deep_result:
            gpu, digest = node.gpus.gpu_of(device), None if result.wrong_products else result.digest
            transfers = (result.transfers_right, result.to_gpu_GBps, result.from_gpu_GBps)
            who = (rank, node.gpus.label(device), node.gpus.identity(device))
            found.append(DeepFacts(*who, result.kind, digest, *transfers, gpu.pcie.GBps if gpu and gpu.pcie else None))
    return found


_OF_ALL_GPUS = {"fact": deep_facts, "needs": (work.kernel,)}
_NO_RESULT = "needs a result of --deep"


def _blaming(task: TaskInfo, gpu: DeepFacts, result: Result) -> Result:
    return of_gpu(result.model_copy(update={"hosts": [task.host]}), gpu.identity, gpu.rank)


@cross_check("gpu.agreement", "With --deep: do GPUs of one model give the same product, bit for bit?", **_OF_ALL_GPUS)
def agreement(posts: Gathered[list[DeepFacts]]) -> Result | list[Result]:
    uses = [(task, gpu) for task, gpus in posts for gpu in gpus if gpu.digest]
    kinds = [peers for peers in grouped(uses, lambda use: use[1].kind).values() if len(peers) > 1]
    results = [result for peers in kinds for result in _outvoted(peers)]
    return results or skipped("no two GPUs of one model, under one torch, to compare" if uses else _NO_RESULT)


def _outvoted(peers: list[tuple[TaskInfo, DeepFacts]]) -> list[Result]:
    usual, *others = sorted(grouped(peers, lambda use: use[1].digest).values(), key=len, reverse=True)
    if not others:
        return [passed(f"{len(peers)} GPUs gave the same product, bit for bit")]
    if len(usual) == len(others[0]):
        candidates = [f"{gpu.label} on {task.host}, {', '.join(gpu.identity.values())}" for task, gpu in peers[:8]]
        message = "GPUs of one model gave different products of the same matrices, and no product has a majority."
        fix = "Run --deep again with more GPUs of this model."
        return [failed(Cause.WRONG_RESULT, message, fix=fix, blame=Blame(candidates=candidates))]
    message = f"gave another product of the same matrices than {len(usual)} GPUs of its model."
    odd = (use for side in others for use in side)
    return [_blaming(task, gpu, failed(Cause.WRONG_RESULT, f"{gpu.label} {message}")) for task, gpu in odd]


@cross_check("gpu.host-copy", "With --deep: are copies to and from the host intact and fast?", **_OF_ALL_GPUS)
def host_copy(posts: Gathered[list[DeepFacts]]) -> Result | list[Result]:
    uses = ((task, gpu) for task, gpus in posts for gpu in gpus)
    kinds = grouped(uses, lambda use: (use[1].kind, use[1].link_GBps)).values()
    return [result for peers in kinds for result in _copies(peers)] or skipped(_NO_RESULT)


def _copies(peers: list[tuple[TaskInfo, DeepFacts]]) -> list[Result]:
    to_gpu, from_gpu = median_high(g.to_gpu_GBps for _, g in peers), median_high(g.from_gpu_GBps for _, g in peers)
    link, problems = peers[0][1].link_GBps, []
    for task, gpu in peers:
        rates = f"{gpu.label} copies {gpu.to_gpu_GBps:.1f} GB/s from the host and {gpu.from_gpu_GBps:.1f} back"
        if not gpu.transfers_right:
            problem = failed(Cause.WRONG_RESULT, f"Data came back changed from a copy to {gpu.label}.")
        elif link and min(gpu.to_gpu_GBps, gpu.from_gpu_GBps) < link * _LEAST_LINK_SHARE:
            problem = warned(Cause.GPU_SLOW, f"{rates}, over a link of {link:.0f}.")
        elif min(gpu.to_gpu_GBps / to_gpu, gpu.from_gpu_GBps / from_gpu) < 1 / 3:
            problem = warned(Cause.GPU_SLOW, f"{rates}, and its peers {to_gpu:.1f} and {from_gpu:.1f}.")
        else:
            continue
        problems.append(_blaming(task, gpu, problem))
    text = f"{to_gpu:.1f} GB/s from the host and {from_gpu:.1f} back"
    return problems or [passed(text) if link or len(peers) > 1 else skipped(f"{text}, with nothing to compare")]
