"""The main job, and `preflight run`."""

import os
import shutil
import signal
import socket
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NoReturn

from preflight.checks.process import is_internal
from preflight.commands.output import Output
from preflight.config import Config, load_config
from preflight.config.options import ALWAYS_RUN
from preflight.config.sources import suggestion
from preflight.launch import detect
from preflight.model.errors import BadInput, Exit
from preflight.model.findings import CHECKS, STAGE_NAMES
from preflight.probes.baseline import load_baseline
from preflight.runtime.supervisor import Result, supervise
from preflight.stages import JOB


def configure(flags: Mapping[str, object]) -> Config:
    """The settings, with everything that they name checked before a job starts."""
    config = load_config(flags, os.environ)
    known = [*STAGE_NAMES, *CHECKS]
    for flag, names in (("--only", config.only), ("--skip", config.skip)):
        for name in names:
            if name not in known:
                raise BadInput(f"{flag}: there is no stage or check {name!r}.{suggestion(name, known)}")
            if flag == "--skip" and name.partition(".")[0] in ALWAYS_RUN:
                raise BadInput(f"--skip: {name!r} cannot be left out, because {' and '.join(ALWAYS_RUN)} always run")
    if config.baseline:
        load_baseline(config.baseline)
    return config


def check(flags: Mapping[str, object], command: Sequence[str] = ()) -> int:
    """Check this job. If it passes and there is a command, become it."""
    config = configure(flags)
    if command and not shutil.which(command[0]):
        usage = "Give a program and its arguments: preflight run -- python train.py"
        raise BadInput(f"cannot run {command[0]!r}: there is no such executable. {usage}")
    result = _check_job(config)
    code = _exit_code(result, config.report_only)
    if command and code == Exit.PASSED and not result.signalled:
        _become(command)
    return Exit.FAILED if command and code == Exit.PASSED else code


def answer_script(options: Mapping[str, object], descriptor: int) -> NoReturn:
    """The interpreter that `preflight.check` starts."""
    try:
        answer, code = _check_job(configure(options)).reports[0].model_dump_json(), Exit.PASSED
    except BadInput as error:
        answer, code = str(error), Exit.BAD_INPUT
    with open(descriptor, "wb") as stream:
        stream.write(answer.encode(errors="replace"))
    os._exit(code)


def _check_job(config: Config) -> Result:
    launch = detect(os.environ, config, socket.gethostname())
    output = Output(config, launch, config.report_dir or Path("preflight-reports", launch.run_id))
    return supervise(config, launch, JOB, log=output.log, progress=output.progress, publish=output.publish)


def _exit_code(result: Result, report_only: bool) -> Exit:
    if result.summary.verdict == "pass" or (report_only and not result.signalled):
        return Exit.PASSED
    return Exit.BROKEN if any(is_internal(finding) for finding in result.summary.findings) else Exit.FAILED


def _become(command: Sequence[str]) -> None:
    # Python ignores these two from its start, and an ignored signal stays ignored across exec.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], list(command), _first_environment())
    except OSError as error:
        raise BadInput(f"cannot run {command[0]!r}: {error.strerror}") from None


def _first_environment() -> dict[bytes, bytes]:
    """The environment as it was given: under the C locale, Python adds LC_CTYPE to its own."""
    environment = dict(os.environb)
    try:
        if b"\0LC_CTYPE=" not in b"\0" + Path("/proc/self/environ").read_bytes():
            environment.pop(b"LC_CTYPE", None)
    except OSError:
        pass
    return environment
