"""Makes a CPU torch act as a CUDA build: "cuda:N" is the CPU, and "nccl" is gloo with an NCCL-like log.

It shows that the GPU branches run and reach the right verdict. It shows nothing about CUDA or NCCL themselves.
$STANDIN_TORCH is JSON that overrides DEFAULTS. A device is named by its ordinal.
"""

import json
import os
import signal
import socket

import torch
import torch.distributed as dist
from torch.cuda import nccl
from torch.overrides import TorchFunctionMode

DEFAULTS = {
    "cuda": "12.6",
    "nccl": [2, 21, 5],
    "architectures": ["sm_70", "sm_80", "sm_90"],
    "free_bytes": 2**19,
    "via": "P2P/IPC",
    "slow": [],  # Devices that take three times as long.
    "wrong_product": [],
    "raises": {},  # The error that a device's first kernel gives.
    "corrupt_copy": [],  # Pairs of devices.
    "hung_copy": [],
}
SETTINGS = DEFAULTS | json.loads(os.environ.get("STANDIN_TORCH", "{}"))
current = None


def _ordinal(device):
    if isinstance(device, str | torch.device) and str(device).startswith("cuda"):
        index = torch.device(device).index
        return current if index is None else index
    return None


class OnTheCpu(TorchFunctionMode):
    def __torch_function__(self, function, _types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if function is torch.device:
            return function(*args, **kwargs)
        named = [ordinal for value in (*args, kwargs.get("device")) if (ordinal := _ordinal(value)) is not None]
        if _ordinal(kwargs.get("device")) is not None:
            kwargs["device"] = "cpu"
        work = _product if function is torch.mm else function
        result = work(*("cpu" if _ordinal(value) is not None else value for value in args), **kwargs)
        homes = [value.home for value in args if isinstance(value, torch.Tensor) and hasattr(value, "home")]
        if isinstance(result, torch.Tensor) and (named or homes):
            result.home = (named or homes)[0]
        _misbehave(function, homes, result)
        return result


def _product(left, right, out=None):
    """torch 2.1 has none in half precision on the CPU."""
    product = torch.mm(left.float(), right.float()).to(left.dtype)
    return product if out is None else out.copy_(product)


def _misbehave(function, homes, result):
    if function is torch.mm and str(current) in SETTINGS["raises"]:
        raise RuntimeError(SETTINGS["raises"][str(current)])
    if function is torch.mm and current in SETTINGS["wrong_product"]:
        result[3, 5] += 1
    if function is torch.Tensor.copy_ and homes[::-1] in SETTINGS["corrupt_copy"]:
        result[7] = 0
    if function is torch.Tensor.copy_ and homes[::-1] in SETTINGS["hung_copy"]:
        signal.pause()


class Event:
    def __init__(self, enable_timing=False):
        self.timed, self.device = enable_timing, None

    def record(self):
        self.device = current

    def elapsed_time(self, end):
        assert self.timed and end.timed and self.device == end.device is not None
        return 0.003 if self.device in SETTINGS["slow"] else 0.001


def set_device(device):
    global current
    if current is None:
        os.environ["STANDIN_LOADED"] = "1"
        OnTheCpu().__enter__()
    current = device if isinstance(device, int) else _ordinal(device)


def _on_gloo(init_process_group):
    def init(backend, *, rank, world_size, **options):
        options.pop("device_id", None)
        init_process_group("gloo", rank=rank, world_size=world_size, **options)
        if backend == "nccl" and world_size > 1:
            line = f"{socket.gethostname()}:1:1 [0] NCCL INFO Channel 00/0 : {rank}[0] -> {(rank + 1) % world_size}[1]"
            with open(os.environ.get("NCCL_DEBUG_FILE", "/dev/stdout"), "a") as log:
                print(f"{line} via {SETTINGS['via']}", file=log)

    return init


def install():
    torch.version.cuda = SETTINGS["cuda"]
    if not dist.is_nccl_available():  # A CUDA build has loaded its own NCCL, which any other version would contradict.
        nccl.version = lambda: tuple(SETTINGS["nccl"])
    dist.is_nccl_available = lambda: True
    dist.init_process_group = _on_gloo(dist.init_process_group)
    cuda = torch.cuda
    cuda.get_arch_list = lambda: SETTINGS["architectures"]
    cuda.mem_get_info = lambda device=None: (SETTINGS["free_bytes"], 2**34)
    cuda.can_device_access_peer = lambda device, peer: device != peer
    cuda.synchronize = lambda device=None: None
    cuda.set_device, cuda.Event = set_device, Event
