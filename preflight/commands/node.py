"""`preflight node`: this node alone, for a Slurm prolog or health check.

Slurm drains a node whose prolog fails, and a false failure would strike every node at once. So only the node's own
hardware or driver may fail it.
"""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
import traceback
from collections.abc import Mapping, MutableMapping
from dataclasses import replace

from preflight.checks.host import silent_driver
from preflight.commands.check import configure
from preflight.commands.output import Output
from preflight.config import Config
from preflight.launch import detect
from preflight.launch.slurm import NODE_HOOKS
from preflight.model.causes import Cause
from preflight.model.errors import BadInput, Exit
from preflight.model.findings import Finding, as_warning
from preflight.model.launch import Launch
from preflight.model.outcome import Ending
from preflight.model.report import Blame, Summary
from preflight.model.text import clipped, printable
from preflight.render import terminal
from preflight.runtime.supervisor import Result, supervise
from preflight.runtime.uplink import Step
from preflight.stages import node_program

NODE_FAULTS = (Cause.GPU_MISSING, Cause.GPU_HARDWARE, Cause.DRIVER_MISMATCH, Cause.FABRIC_MANAGER, Cause.WRONG_RESULT)
DEFAULT_TIMEOUT_S = 20.0

# Shares of the timeout. What the checks leave is for ending their processes, and for scontrol.
_CHECKS_SHARE = 0.75
_ONE_STEP_SHARE = 0.6
_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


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
                _drain(faults[0], max(started + timeout - time.monotonic(), 2))
        _show(config, launch, result)
    except BadInput as error:
        _log(f"{error}\nThe node was not checked.")
    except Exception:
        _log(f"{traceback.format_exc()}This is a bug in preflight itself, not a fault of the node.")
    return code


def select_gpus(environ: MutableMapping[str, str]) -> bool:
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

    has_gpus = select_gpus(os.environ)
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


def is_node_fault(finding: Finding, summary: Summary) -> bool:
    """A torch that is too new for the driver is the fault of this install, which no job uses."""
    torch = summary.versions.get("torch")
    about_torch = finding.cause == Cause.DRIVER_MISMATCH and f"torch {torch} " in finding.message
    return finding.cause in NODE_FAULTS and finding.fails(summary.strict) and not about_torch


def judged(result: Result, *more: Finding) -> Result:
    """The same reports, in which the node's own faults fail and nothing else does."""
    summary = result.summary

    def weighed(findings: list[Finding]) -> list[Finding]:
        return [
            finding.model_copy(update={"status": "fail"}) if is_node_fault(finding, summary) else as_warning(finding)
            for finding in (*findings, *more)
        ]

    findings = weighed(summary.findings)
    blame = Blame(findings, strict=False)
    reports = [
        report.model_copy(
            update={
                "strict": False,
                "findings": weighed(report.findings),
                "verdict": blame.verdict(report.rank, report.host),
            }
        )
        for report in result.reports
    ]
    roll = [line.model_copy(update={"verdict": blame.verdict(line.rank, line.host)}) for line in summary.ranks]
    changes = {"strict": False, "findings": findings, "verdict": "fail" if blame.failed else "pass", "ranks": roll}
    return replace(result, reports=reports, summary=summary.model_copy(update=changes))


def _drain(fault: Finding, seconds: float) -> None:
    """Slurm keeps this reason, where it would otherwise say only "Prolog error"."""
    name = os.environ.get("SLURMD_NODENAME") or socket.gethostname().partition(".")[0]
    reason = clipped(" ".join(printable(f"preflight: {fault.cause}: {fault.message}").replace('"', "'").split()), 200)
    scontrol = shutil.which("scontrol", path=f"{os.environ.get('PATH') or _PATH}:{_PATH}")
    if not scontrol:
        return _log(f"cannot drain {name}: scontrol is not on the PATH")
    command = [scontrol, "update", f"nodename={name}", "state=drain", f"reason={reason}"]
    try:
        subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=seconds, check=True)
    except subprocess.CalledProcessError as error:
        return _log(f"cannot drain {name}: {error.stderr.strip()}")
    except subprocess.TimeoutExpired:
        return _log(f"cannot drain {name}: scontrol gave no answer in {seconds:.0f} s")
    return _log(f"drained {name}. After the repair: scontrol update nodename={name} state=resume")


def _show(config: Config, launch: Launch, result: Result) -> None:
    if config.report_dir:
        Output(config, launch, config.report_dir).publish(result)
    elif config.as_json:
        print(json.dumps(result.summary.model_dump(mode="json"), indent=1))
    else:
        print(terminal.screen(result.summary))


def _log(text: str) -> None:
    print(f"preflight node: {printable(text)}", file=sys.stderr)
