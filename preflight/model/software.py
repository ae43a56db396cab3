"""The software that a task runs, and the limits that it runs under."""

import re
from dataclasses import dataclass


def version_of(text: str | None) -> tuple[int, ...]:
    """ "2.27.5+cuda12.9" -> (2, 27, 5). An unknown version is empty."""
    found = re.match(r"[0-9]+(?:\.[0-9]+)*", text or "")
    return tuple(map(int, found[0].split("."))) if found else ()


@dataclass(frozen=True)
class Software:
    torch: str
    folder: str
    """The folder that holds the torch package."""
    cuda: str | None = None
    """The CUDA that torch was built with."""
    nccl_built: str | None = None
    nccl: str | None = None
    """The NCCL that is loaded; beside a torch without NCCL, the one that is installed."""
    nccl_path: str | None = None
    environment: str | None = None
    """The active virtual or conda environment."""
    environment_torch: str | None = None
    """The folder in it that holds a torch."""
    from_user_site: bool = False


@dataclass(frozen=True)
class Limits:
    """Soft limits. None is unlimited."""

    memlock: int | None
    open_files: int | None
    stack: int | None
