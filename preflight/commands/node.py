"""`preflight node`: this node alone, for a Slurm prolog or health check."""

import json
import os
import socket
import sys
import time
import traceback
from collections.abc import Mapping, MutableMapping

from preflight.checks.host import silent_driver
from preflight.commands.check import configure
from preflight.commands.node_drain import drain_node
from preflight.commands.node_verdict import judged
from preflight.commands.output import Output
from preflight.config import Config
from preflight.launch import detect
from preflight.launch.slurm import NODE_HOOKS
from preflight.model.causes import Cause
from preflight.model.errors import BadInput, Exit
from preflight.model.launch import Launch
from preflight.model.outcome import Ending
from preflight.model.text import printable
from preflight.render import terminal
from preflight.runtime.supervisor import Result, supervise
from preflight.runtime.uplink import Step
from preflight.stages import node_program

DEFAULT_TIMEOUT_S = 20.0

# Shares of the timeout. What the checks leave is for ending their processes, and for scontrol.
_CHECKS_SHARE = 0.75
_ONE_STEP_SHARE = 0.6


def node(flags: Mapping[str, object], active: bool, drain: bool) -> int:
    started, code = time.monotonic(), Exit.PASSED
    try:
        config = configure(flags).model_copy(update={"init_method": None, "expect_nodes": None})
        launch = detect({}, config, socket.gethostname())
        timeout = config.timeout or DEFAULT_TIMEOUT_S
        result = _examine(config, launch, active, started, timeout)
        faults = [finding for finding in result.summary.findings if finding.fails()]
        if faults and not config.report_only:
            code = Exit.FAILED
            if drain:
                _log(drain_node(faults[0], max(started + timeout - time.monotonic(), 2)))
        _show(config, launch, result)
    except BadInput as error:
        _log(f"{error}\nThe node was not checked.")
    except Exception:
        _log(f"{traceback.format_exc()}This is a bug in preflight itself, not a fault of the node.")
    return code


def _select_gpus(environ: MutableMapping[str, str]) -> bool:
    """Leave other jobs' GPUs alone, and return whether any may be left. A prolog can reach them all."""
    if environ.get("SLURM_SCRIPT_CONTEXT") in NODE_HOOKS:
        environ.setdefault("CUDA_VISIBLE_DEVICES", environ.get("SLURM_JOB_GPUS", ""))
    environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")  # as Slurm and NVML count
    return environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1", "NoDevFiles")


def _examine(config: Config, launch: Launch, active: bool, started: float, timeout: float) -> Result:
    """The passive checks come first even with --active, so that CUDA never meets a driver that is known to be bad."""

    def with_time_left() -> Config:
        left = max(started + _CHECKS_SHARE * timeout - time.monotonic(), 0.001)
        return config.model_copy(update={"timeout": left, "op_timeout": config.op_timeout or _ONE_STEP_SHARE * timeout})

    has_gpus = _select_gpus(os.environ)
    result = _passive(with_time_left(), launch)
    if active and has_gpus and result.summary.verdict == "pass" and not result.signalled:
        log = Output(config, launch, config.report_dir).log if config.report_dir else None
        return judged(supervise(with_time_left(), launch, node_program(True), log=log))
    return result


def _passive(config: Config, launch: Launch) -> Result:
    """A query that cannot even be killed runs into a deadline, which alone would only warn."""
    last: Step | None = None
    since = time.time()

    def note(step: Step) -> None:
        nonlocal last, since
        if step != last:
            last, since = step, time.time()

    result = supervise(config, launch, node_program(False), progress=note)
    silent_s = result.summary.started_at + result.summary.duration_s - since
    cut_short = any(found.cause in (Cause.TIME_LIMIT, Cause.RANK_STALLED) for found in result.summary.findings)
    if cut_short and last and last.in_worker and silent_s > config.op_seconds(1):
        return judged(result, silent_driver(Ending("timed-out", last.name, idle_s=silent_s)))
    return judged(result)


def _show(config: Config, launch: Launch, result: Result) -> None:
    if config.report_dir:
        Output(config, launch, config.report_dir).publish(result)
    elif config.as_json:
        print(json.dumps(result.summary.model_dump(mode="json"), indent=1))
    else:
        print(terminal.screen(result.summary))


def _log(text: str) -> None:
    print(f"preflight node: {printable(text)}", file=sys.stderr)
