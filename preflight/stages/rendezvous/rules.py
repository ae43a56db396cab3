"""Compares the tasks with each other, and names the odd ones out."""

import statistics
from collections.abc import Sequence

from preflight import __version__
from preflight.config.sources import flag_name
from preflight.model import Cause, Result, as_warning, blaming, failed, passed, skipped
from preflight.model.checks import ALONE, Gathered, cross_check
from preflight.model.frozen import frozen
from preflight.model.secrets import recordable
from preflight.model.text import counted, host_ranges
from preflight.node.facts import Node

# NCCL compares none of these itself. With the first group, ranks that differ hang or cannot connect.
_MUST = "ALGO PROTO BUFFSIZE NET IB_DISABLE NET_PLUGIN SOCKET_FAMILY COMM_ID"
_SHOULD = """P2P_DISABLE P2P_LEVEL SHM_DISABLE CUMEM_ENABLE CUMEM_HOST_ENABLE NVLS_ENABLE COLLNET_ENABLE CROSS_NIC
MIN_NCHANNELS MAX_NCHANNELS NTHREADS SOCKET_NTHREADS NSOCKS_PERTHREAD IB_QPS_PER_CONNECTION"""
MUST_MATCH, SHOULD_MATCH = ([f"NCCL_{name}" for name in names.split()] for names in (_MUST, _SHOULD))
SHARED_OPTIONS = (
    *("only", "skip", "strict", "report_only", "min_bytes", "max_bytes", "min_busbw", "all_pairs"),
    *("collectives", "expect_nodes", "dataloader", "deep", "step_time", "use_nodes", "requeue"),
)


@frozen
class Profile:
    """What should be the same on every task."""

    backend: str
    gpus: tuple[str, ...]
    versions: dict[str, str]
    options: dict[str, str]
    nccl_settings: dict[str, str]


def profile(node: Node) -> Profile:
    options = {name: value for name in SHARED_OPTIONS if (value := getattr(node.config, name))}
    # Their paths may differ from node to node.
    folders = {"data_dir": len(node.config.data_dir), "checkpoint_dir": int(bool(node.config.checkpoint_dir))}
    options |= {name: counted(count, "folder") for name, count in folders.items() if count}
    return Profile(
        node.backend,
        tuple(device.name for device in node.usable),
        {name: version.partition("+")[0] for name, version in ({"preflight": __version__} | node.versions).items()},
        {name: ",".join(sorted(value)) if isinstance(value, tuple) else str(value) for name, value in options.items()},
        recordable({name: value for name, value in node.nccl_settings.items() if name in MUST_MATCH + SHOULD_MATCH}),
    )


def _problems(results: Sequence[Result], posts: Gathered[Profile]) -> list[Result]:
    same = passed(f"the same on {len(posts)} tasks") if len(posts) > 1 else skipped(ALONE)
    return [result for result in results if result.cause] or [same]


@cross_check("rendezvous.versions", "Do all tasks run the same preflight, torch, CUDA, NCCL and driver?", fact=profile)
def versions(posts: Gathered[Profile]) -> list[Result]:
    fatal = {"preflight", "torch", posts[0][1].backend}  # NCCL's only where it is used.
    results = []
    for name in ("preflight", "torch", "nccl", "cuda", "driver"):
        known = Gathered((task, each.versions[name]) for task, each in posts if name in each.versions)
        fix = f"Use {name} {{majority}} everywhere."
        found = known.must_agree(Cause.VERSION_MISMATCH, what=f"The {name} version", fix=fix)
        results.append(found if name in fatal else as_warning(found))
    return _problems(results, posts)


@cross_check("rendezvous.gpus", "Do all tasks have GPUs, of the same model and number?", fact=profile)
def gpus(posts: Gathered[Profile]) -> Result | list[Result]:
    if not (having := Gathered(post for post in posts if post[1].gpus)):
        return skipped("no task has a GPU")
    if fell_back := [task for task, each in posts if each.backend == "gloo"]:
        message = f"It uses no GPU, while the tasks on {host_ranges(task.host for task, _ in having)} do."
        return failed(Cause.GPU_MISSING, message, blame=blaming(fell_back))
    models = Gathered((task, ", ".join(sorted(set(each.gpus)))) for task, each in having)
    counts = Gathered((task, len(each.gpus)) for task, each in having)
    fix = "Ask the scheduler for {majority} only: every step waits for the slowest GPU."
    mixed = models.must_agree(Cause.CONFIG_MISMATCH, what="The GPU model", fix=fix)
    uneven = counts.must_agree(Cause.GPU_MISSING, what="The number of visible GPUs")
    return _problems([as_warning(mixed), as_warning(uneven)], posts)


@cross_check(
    "rendezvous.settings", "Do preflight's options and the NCCL_* settings that must match agree?", fact=profile
)
def settings(posts: Gathered[Profile]) -> list[Result]:
    results = []
    for option in (*SHARED_OPTIONS, "data_dir", "checkpoint_dir"):
        values = Gathered((task, each.options.get(option, "")) for task, each in posts)
        results.append(values.must_agree(Cause.CONFIG_MISMATCH, what=f"preflight's {flag_name(option)}"))
    for name in sorted({name for _, each in posts for name in each.nccl_settings}):
        values = Gathered((task, _meant(name, each.nccl_settings.get(name, ""))) for task, each in posts)
        fix = f"export {name}={{majority}}" if statistics.mode(value for _, value in values) else f"unset {name}"
        found = values.must_agree(Cause.CONFIG_MISMATCH, what=name, fix=f"{fix}  # and look in nccl.conf")
        results.append(found if name in MUST_MATCH else as_warning(found))
    return _problems(results, posts)


def _meant(name: str, value: str) -> str:
    """Spellings that NCCL reads alike are no difference."""
    if name.endswith("_DISABLE") and value == "0":
        return ""
    return value.title() if name == "NCCL_ALGO" else value.upper() if name == "NCCL_PROTO" else value
