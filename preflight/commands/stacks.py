"""`preflight stacks`: beside a job that hangs, name the rank that is not where the others are."""

import os
import socket
from collections.abc import Mapping, Sequence
from dataclasses import replace

from preflight.commands.check import exit_code
from preflight.commands.output import Output, report_dir
from preflight.commands.settings import job_settings
from preflight.launch import detect
from preflight.launch.detection import DETECTED
from preflight.model.launch import Launch, TcpAddress
from preflight.runtime.plan import Program
from preflight.runtime.process.supervisor import Hooks, supervise
from preflight.stages.rendezvous import MEETING
from preflight.stages.stacks import stage
from preflight.system import clock


def stacks(flags: Mapping[str, object], pids: Sequence[int]) -> int:
    clock.keep()
    started = clock.now()
    # The job's own settings may be in the environment, and they describe the check that ran before it.
    config = job_settings(flags)[0].model_copy(
        update={"only": (), "skip": (), "nproc_per_node": None, "expect_nodes": None}
    )
    launch = _beside(detect(os.environ, config, socket.gethostname()), keep_port=bool(config.init_method))
    output = Output(config, launch, report_dir(config, launch))
    program = Program((MEETING, stage(pids)))  # Its tasks need only meet: the job has long since started.
    result = supervise(config, launch, program, Hooks(output.log, output.progress, output.publish), started)
    return exit_code(result, config.report_only)


def _beside(launch: Launch, keep_port: bool) -> Launch:
    """The training holds MASTER_PORT, and may have a report under the same run id."""
    address = launch.address
    if isinstance(address, TcpAddress) and not address.agent and not keep_port:
        address = replace(address, port=None)
    findings = tuple(finding for finding in launch.findings if finding.check == DETECTED.id)
    name = f"{launch.report_id}-stacks"
    return replace(launch, run_id=f"{launch.run_id}-stacks", name=name, address=address, findings=findings)
