"""The software that a task runs, and the limits that it runs under."""

import ctypes
import os
import re
import site
import sys
from pathlib import Path

from preflight.model.frozen import frozen
from preflight.system.sysfs import read


def version_of(text: str | None) -> tuple[int, ...]:
    """ "2.27.5+cuda12.9" -> (2, 27, 5). An unknown version is empty."""
    found = re.match(r"[0-9]+(?:\.[0-9]+)*", text or "")
    return tuple(map(int, found[0].split("."))) if found else ()


def torch_version() -> tuple[int, ...]:
    import torch

    return version_of(torch.__version__)


@frozen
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
    hip: str | None = None
    """The ROCm that torch was built with."""

    @property
    def for_gpus(self) -> bool:
        return bool(self.cuda and self.nccl_built)

    def too_new_for(self, driver_cuda: tuple[int, int] | None) -> bool:
        """Within one major version of CUDA, any driver runs any build."""
        return bool(driver_cuda and driver_cuda[:1] < version_of(self.cuda)[:1])


def software() -> Software:
    import torch
    from torch.cuda import nccl

    folder = Path(torch.__file__).parents[1]
    has_nccl = torch.distributed.is_available() and torch.distributed.is_nccl_available()
    built = ".".join(map(str, nccl.version()[:3])) if has_nccl else None  # type: ignore[no-untyped-call]
    path = _mapped_nccl()
    environment = _active_environment()
    own_torch = sorted(environment.glob("lib/python*/site-packages/torch/version.py")) if environment else []
    return Software(
        torch=str(torch.__version__),
        folder=str(folder.resolve()),
        cuda=torch.version.cuda,
        nccl_built=built,
        nccl=(path and _library_version(path)) or built or _wheel_version(folder),
        nccl_path=path,
        environment=str(environment) if environment else None,
        environment_torch=str(own_torch[-1].resolve().parents[1]) if own_torch else None,
        from_user_site=folder == Path(site.getusersitepackages()),
        hip=torch.version.hip,
    )


def _active_environment() -> Path | None:
    """The environment of this Python; if it has none, the one that the shell activated."""
    if sys.prefix != sys.base_prefix or Path(sys.prefix, "conda-meta").is_dir():
        return Path(sys.prefix)
    activated = os.environ.get("VIRTUAL_ENV") or os.environ.get("CONDA_PREFIX")
    return Path(activated) if activated else None


def _mapped_nccl() -> str | None:
    """None if NCCL is linked into torch itself, or absent."""
    found = re.search(r" (/.*/libnccl\.so[.0-9]*)$", read(Path("/proc/self/maps")), re.MULTILINE)
    return found[1] if found else None


def _library_version(path: str) -> str | None:
    """torch reports the NCCL that it was compiled against, so the library that is loaded is asked too."""
    code = ctypes.c_int()
    try:
        ctypes.CDLL(path).ncclGetVersion(ctypes.byref(code))
    except (OSError, AttributeError):
        return None
    major, rest = divmod(code.value, 10000 if code.value >= 10000 else 1000)
    return f"{major}.{rest // 100}.{rest % 100}"


def _wheel_version(torch_folder: Path) -> str | None:
    for folder in dict.fromkeys([torch_folder, *map(Path, sys.path)]):
        for metadata in folder.glob("nvidia_nccl_cu*.dist-info"):
            return metadata.stem.partition("-")[2]
    return None
