"""Drains this node through scontrol."""

import os
import shutil
import socket
import subprocess

from preflight.model.findings import Finding
from preflight.model.text import clipped, printable

_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


def drain_node(fault: Finding, seconds: float) -> str:
    """Returns what came of it. Slurm keeps the reason, where it would otherwise say only "Prolog error"."""
    name = os.environ.get("SLURMD_NODENAME") or socket.gethostname().partition(".")[0]
    reason = clipped(" ".join(printable(f"preflight: {fault.cause}: {fault.message}").replace('"', "'").split()), 200)
    scontrol = shutil.which("scontrol", path=f"{os.environ.get('PATH') or _PATH}:{_PATH}")
    if not scontrol:
        return f"cannot drain {name}: scontrol is not on the PATH"
    command = [scontrol, "update", f"nodename={name}", "state=drain", f"reason={reason}"]
    try:
        subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=seconds, check=True)
    except subprocess.CalledProcessError as error:
        return f"cannot drain {name}: {error.stderr.strip()}"
    except subprocess.TimeoutExpired:
        return f"cannot drain {name}: scontrol gave no answer in {seconds:.0f} s"
    return f"drained {name}. After the repair: scontrol update nodename={name} state=resume"
