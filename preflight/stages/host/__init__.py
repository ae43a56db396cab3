"""Do torch, CUDA, NCCL, the driver and the process's limits fit each other and these GPUs?"""

from preflight.model import as_warning, checks_in
from preflight.node.gpu_survey import first_calls
from preflight.runtime.context import Context
from preflight.runtime.plan import Stage
from preflight.runtime.task_rules import FILES, LIMITS, TORCH, unread
from preflight.stages.host.rules import limits, software


def run(context: Context) -> None:
    node = context.node
    node.survey()
    if node.software:
        context.report(TORCH.passed("torch imports"))
    if ending := node.nccl_conf_ending:
        context.report(unread(ending) if node.backend == "nccl" else as_warning(unread(ending)))
    if ending := node.baseline_ending:
        context.report(unread(ending))
    elif node.software and not node.nccl_conf_ending:
        context.report(FILES.passed("every file that was read answers"))


STAGE = Stage("host", (*checks_in(software, limits), FILES, LIMITS), run, ahead=first_calls)
