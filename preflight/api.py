"""The calling side of `preflight.check`."""

import contextlib
import json
import subprocess
import sys
from collections.abc import Mapping

from preflight.model.errors import BadInput, Exit
from preflight.model.report import RankReport
from preflight.probes.scratch import scratch_file

# The script's own sys.path, so that the torch under test is the one that it will import.
_CHILD = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]);"
    "from preflight.commands.check import answer_script; answer_script(json.loads(sys.argv[2]), int(sys.argv[3]))"
)


def check_in_subprocess(options: Mapping[str, object]) -> RankReport:
    arguments = [json.dumps(value, default=str) for value in (sys.path, options)]
    with contextlib.suppress(AttributeError, OSError, ValueError):  # A script may have closed or replaced it.
        sys.stdout.flush()  # What the script has printed so far belongs before the verdict.
    with scratch_file() as answer:
        command = [sys.executable, "-c", _CHILD, *arguments, str(answer.fileno())]
        code = subprocess.call(command, stdin=subprocess.DEVNULL, pass_fds=[answer.fileno()])
        answer.seek(0)
        text = answer.read().decode()
    if code == Exit.BAD_INPUT:
        raise BadInput(text)
    if not text:
        raise RuntimeError(f"preflight ended with code {code}, and without a report")
    return RankReport.model_validate_json(text)
