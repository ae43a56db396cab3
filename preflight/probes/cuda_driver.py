"""Lists CUDA's devices through the driver's own library.

torch gives no UUID before 2.5, and turns the driver's error codes into prose. No context is created here.
"""

import ctypes
import uuid
from typing import Any

from preflight.model.gpu import CudaView, Device, DriverError
from preflight.probes import progress
from preflight.probes.pci import sysfs_bus_id

_NO_LIBRARY = -1
_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76


class _Driver:
    class Failed(Exception):
        pass

    def __init__(self) -> None:
        self.library = ctypes.CDLL("libcuda.so.1")

    def call(self, function: str, *arguments: Any) -> None:
        if code := getattr(self.library, function)(*arguments):
            name = ctypes.c_char_p()
            self.library.cuGetErrorName(code, ctypes.byref(name))
            raise self.Failed(DriverError(code, f"{function} gave {(name.value or b'an error').decode()} ({code})"))

    def number(self, function: str, *arguments: Any) -> int:
        answer = ctypes.c_int()
        self.call(function, ctypes.byref(answer), *arguments)
        return answer.value

    def text(self, function: str, device: int) -> str:
        answer = ctypes.create_string_buffer(256)
        self.call(function, answer, len(answer), device)
        return answer.value.decode(errors="replace")


def view() -> CudaView:
    import torch

    progress.mark("start CUDA")
    try:
        driver = _Driver()
    except OSError:
        return CudaView(DriverError(_NO_LIBRARY, "libcuda.so.1 cannot be loaded"))
    try:
        driver.call("cuInit", 0)
        version = driver.number("cuDriverGetVersion")
        devices = tuple(_device(driver, ordinal) for ordinal in range(driver.number("cuDeviceGetCount")))
    except _Driver.Failed as failed:
        return CudaView(failed.args[0])
    return CudaView(None, (version // 1000, version % 1000 // 10), devices, tuple(torch.cuda.get_arch_list()))


def _device(driver: _Driver, ordinal: int) -> Device:
    device = driver.number("cuDeviceGet", ordinal)
    identity = ctypes.create_string_buffer(16)
    # Only the second version, from driver 470, tells MIG instances apart.
    newer = "cuDeviceGetUuid_v2"
    driver.call(newer if hasattr(driver.library, newer) else "cuDeviceGetUuid", identity, device)
    return Device(
        ordinal=ordinal,
        name=driver.text("cuDeviceGetName", device),
        uuid=str(uuid.UUID(bytes=identity.raw)),
        bus_id=sysfs_bus_id(driver.text("cuDeviceGetPCIBusId", device)),
        capability=(
            driver.number("cuDeviceGetAttribute", _CAPABILITY_MAJOR, device),
            driver.number("cuDeviceGetAttribute", _CAPABILITY_MINOR, device),
        ),
    )
