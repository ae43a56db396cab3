"""Environments recorded from Slurm 22.05, torch 2.13, Paddle 3.3 and Open MPI 4.1, and how tests read them."""

from pathlib import Path

from preflight.config import Config
from preflight.launch import detect

DUMPS = Path(__file__).parent / "dumps"


def processes(name):
    """The host and the environment of each process in a dump."""
    common, *blocks = (DUMPS / f"{name}.env").read_text().split("# process on ")
    return [(block.split()[0], _variables(common) | _variables(block)) for block in blocks]


def _variables(block):
    return dict(line.split("=", 1) for line in block.splitlines() if "=" in line)


def launch_of(environ, host="here", **options):
    """A value of None unsets the variable."""
    environ = {name: str(value) for name, value in environ.items() if value is not None}
    return detect(environ, Config(**options), host)


def launches(name, options=None, **changes):
    found = [launch_of(environ | changes, host, **(options or {})) for host, environ in processes(name)]
    return sorted(found, key=lambda launch: launch.rank)


def problems(launch):
    return [(finding.status, finding.cause) for finding in launch.findings if finding.status in ("warn", "fail")]


def failure(launch):
    (found,) = [finding for finding in launch.findings if finding.status == "fail"]
    return found
