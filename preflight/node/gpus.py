"""GPUs as NVML and CUDA describe them. A reading that is None is one that the driver does not offer."""

import re
from dataclasses import field, replace
from enum import IntEnum, IntFlag

from preflight.model.frozen import frozen
from preflight.model.outcome import Ending, Outcome
from preflight.model.text import counted

Capability = tuple[int, int]
SWITCH = "switch"
"""The far end of an NVLink that goes to an NVSwitch."""


class NvmlCode(IntEnum):
    LIBRARY_NOT_FOUND = 12
    GPU_IS_LOST = 15
    RESET_REQUIRED = 16
    VERSION_MISMATCH = 18


class Slowdown(IntFlag):
    """The reasons for low clocks that are faults. Idling and the software power cap are not."""

    HARDWARE = 0x8
    SOFTWARE_THERMAL = 0x20
    HARDWARE_THERMAL = 0x40
    POWER_BRAKE = 0x80


@frozen
class DriverError:
    code: int
    text: str


@frozen
class MemoryHealth:
    uncorrected: int | None = None
    """ECC errors since the driver was loaded."""
    uncorrected_ever: int | None = None
    retired_pages: int | None = None
    retirement_pending: bool | None = None
    remap_pending: bool | None = None
    remap_failed: bool | None = None
    sram_worn_out: bool | None = None
    """Its SRAM errors have passed the threshold at which NVIDIA replaces a GPU."""


@frozen
class Pcie:
    generation: int
    width: int

    def __str__(self) -> str:
        return f"PCIe {self.generation} x{self.width}"

    @property
    def GBps(self) -> float:
        """Each way, before the protocol's overhead."""
        return 2.0**self.generation * self.width / 8

    def reaches(self, other: "Pcie") -> bool:
        return self.generation >= other.generation and self.width >= other.width


@frozen
class Sensors:
    """What changes with the load."""

    clock_reasons: int | None = None
    celsius: int | None = None
    pcie: Pcie | None = None
    sm_MHz: int | None = None


@frozen
class Fabric:
    state: int
    """1 not started, 2 in progress, 3 completed."""
    status: int
    domain: str = ""
    """Equal for GPUs that NVLink joins across machines. Empty where it ends at the machine."""
    health_mask: int = 0
    health_summary: int = 0
    """0 unknown, 1 healthy, 2 unhealthy, 3 of limited capacity."""

    @property
    def completed(self) -> bool:
        return self.state == 3

    @property
    def unhealthy(self) -> bool:
        """Drivers before 580 give only the mask."""
        return self.health_summary == 2 or (not self.health_summary and (self._misconfigured or self._flag(4)))

    @property
    def troubles(self) -> list[str]:
        flags = {0: "less bandwidth", 2: "routes being recovered", 4: "an unhealthy route", 6: "an access timeout"}
        found = [text for shift, text in flags.items() if self._flag(shift)]
        found += ["an incorrect configuration"] * self._misconfigured
        return found or ["limited capacity"] * (self.health_summary == 3)

    @property
    def _misconfigured(self) -> bool:
        return self.health_mask >> 8 & 0xF > 1

    def _flag(self, shift: int) -> bool:
        """Two bits: 0 unknown, 1 true, 2 false."""
        return self.health_mask >> shift & 3 == 1


@frozen
class PowerLimit:
    watts: float
    default_watts: float

    @property
    def share(self) -> float:
        return min(self.watts / self.default_watts, 1)


@frozen
class Gpu:
    """One physical GPU. `index` is NVML's, as `nvidia-smi` shows it."""

    index: int
    uuid: str = ""
    name: str = ""
    bus_id: str = ""
    """As in sysfs: 0000:3b:00.0."""
    lost: str | None = None
    """NVML's error, if the GPU has stopped answering."""
    memory_total: int | None = None
    memory_used: int | None = None
    pids: tuple[int, ...] | None = None
    """The compute processes that this one can see."""
    process_memory: int = 0
    """What they hold."""
    desktop_memory: int = 0
    """What graphics processes hold, unless that is too much for a desktop."""
    compute_mode: int | None = None
    memory_health: MemoryHealth = MemoryHealth()
    sensors: Sensors = Sensors()
    best_pcie: Pcie | None = None
    """The most that the GPU and its slot allow."""
    nvlinks: tuple[str | None, ...] = ()
    """The far end of each link: a bus id, SWITCH, "" if unknown, or None if the link is down."""
    fabric: Fabric | None = None
    mig: tuple[str, ...] | None = None
    """The UUIDs of its instances, if MIG is on."""
    serial: str = ""
    virtual: bool = False
    """It is passed to a virtual machine, which cannot see how it is wired."""
    coherent: bool = False
    """Its memory is a NUMA node of the CPU, and its data does not go over PCIe."""
    slot_known: bool = False
    """sysfs showed its slot. NVML's maximum width is that of the chip alone."""
    power_limit: PowerLimit | None = None
    recovery: int | None = None
    """What the driver wants done before it is used again: an nvmlDeviceGpuRecoveryAction_t."""
    loaded: tuple[Sensors, ...] = ()
    """Samples taken during work that it completed correctly."""

    def __str__(self) -> str:
        return f"GPU {self.index} ({self.bus_id})" if self.bus_id else f"GPU {self.index}"

    @property
    def busy(self) -> bool:
        return self.mig is None and self.held >= (2**28 if self.pids else 2**30)

    @property
    def held(self) -> int:
        """By other jobs. Used memory decides, because a container cannot see their processes.

        Where that memory is a NUMA node, the kernel keeps pages in it that it gives up on demand.
        """
        return self.process_memory if self.coherent else max((self.memory_used or 0) - self.desktop_memory, 0)

    @property
    def pcie(self) -> Pcie | None:
        """The link that training will get: `best_pcie`, narrowed to the width that it had under load."""
        if self.coherent:
            return None
        widths = [sample.pcie.width for sample in self.loaded if sample.pcie]
        return replace(self.best_pcie, width=max(widths)) if self.best_pcie and widths else self.best_pcie

    @property
    def address(self) -> str:
        """For `nvidia-smi -i`. Its index in a container or a cgroup is another GPU's on the host."""
        return self.bus_id or self.uuid or str(self.index)

    @property
    def domain(self) -> str:
        return self.fabric.domain if self.fabric and self.fabric.completed else ""

    @property
    def identity(self) -> dict[str, str]:
        """What a repair ticket needs, as far as it is known."""
        known = {"uuid": self.uuid, "serial": self.serial, "bus_id": self.bus_id}
        return {key: value for key, value in known.items() if value}

    @property
    def nvlinks_up(self) -> int:
        return sum(end is not None for end in self.nvlinks)


@frozen
class Route:
    """The PCIe path between two GPUs."""

    distance: str | None = None
    """PIX, PXB, PHB, NODE or SYS."""
    peer_access: bool | None = None


@frozen
class Inventory:
    """All that NVML shows, whatever CUDA_VISIBLE_DEVICES says."""

    error: DriverError | None = None
    driver: str | None = None
    gpus: tuple[Gpu, ...] = ()
    routes: dict[tuple[int, int], Route] = field(default_factory=dict)
    """By the two indices, the lower first."""
    imex_channel: bool = False
    """This process may open one. NVLink between machines needs it."""

    @property
    def working(self) -> int:
        """How many devices CUDA should find."""
        return sum(len(gpu.mig or [gpu]) for gpu in self.gpus if not gpu.lost)

    def route(self, one: Gpu, other: Gpu) -> Route:
        return self.routes.get((min(one.index, other.index), max(one.index, other.index)), Route())


@frozen
class Device:
    """One device that CUDA shows: a GPU, or a MIG instance with its parent's bus id."""

    ordinal: int
    name: str
    uuid: str
    """Without NVML's "GPU-" or "MIG-"."""
    bus_id: str
    capability: Capability


@frozen
class CudaView:
    """What the CUDA driver shows this task."""

    error: DriverError | None = None
    version: tuple[int, int] | None = None
    """The newest CUDA that the driver supports."""
    devices: tuple[Device, ...] = ()
    architectures: tuple[str, ...] = ()
    """What torch has kernels for: sm_70, compute_90..."""
    cumem: bool = True
    cumem_host: bool = False
    """cuMem gave host memory, in which NCCL can keep what would otherwise be in /dev/shm."""

    @property
    def wrong_library(self) -> bool:
        """The stub was loaded, libcuda does not match the driver, or forward compatibility cannot work."""
        return bool(self.error and self.error.code in (34, 803, 804))

    def has_kernels_for(self, device: Device) -> bool:
        return not self.architectures or any(runs_on(each, device.capability) for each in self.architectures)


@frozen
class DeepResult:
    """What `--deep` found on one device."""

    seconds: float
    kind: str
    """Equal for devices that must give the same product, bit for bit."""
    digest: str
    """Of its first product."""
    products: int
    wrong_products: int
    """Those that differed from its first."""
    tflops: float
    """Once it was warm."""
    sensors: tuple[Sensors, ...]
    """Sampled evenly over the load."""
    to_gpu_GBps: float
    from_gpu_GBps: float
    transfers_right: bool
    tested_bytes: int
    wrong_blocks: int
    memory_health: MemoryHealth | None = None
    """Read afterwards."""

    @property
    def warm(self) -> tuple[Sensors, ...]:
        return self.sensors[len(self.sensors) // 2 :]


@frozen
class LoadResult:
    """A short, verified load on one device. Rates are the best of many repeats."""

    size: int
    """The side of the matrices."""
    product_right: bool
    copy_right: bool
    tflops: float
    copy_GBps: float
    sensors: tuple[Sensors, ...] = ()
    """Sampled under load, once a round."""
    deep: Outcome[DeepResult] | None = None
    """The longer test that followed, if any."""

    @property
    def deep_result(self) -> DeepResult | None:
        return self.deep.value if self.deep else None


@frozen
class Expectation:
    """What suggests that a task should have GPUs."""

    pci: tuple[str, ...] = ()
    """The bus ids of NVIDIA GPUs."""
    allocated: int | None = None
    asked: int | None = None
    """--expect-gpus."""
    visible: str | None = None
    """CUDA_VISIBLE_DEVICES."""
    nccl_asked: bool = False


@frozen
class GpuView:
    """A task's GPUs, read before any of the job's ranks has a context on them."""

    expectation: Expectation = Expectation()
    inventory: Inventory = field(default_factory=Inventory)
    cuda: CudaView = CudaView()
    absent: str | None = None
    """Why no GPU is to be checked, if so."""
    nvml_ending: Ending | None = None
    cuda_ending: Ending | None = None
    """How the query ended, if it gave no answer."""
    amd: bool = False
    """The GPUs are AMD's, and so are `absent`."""

    @property
    def driver_silence(self) -> Ending | None:
        """A hang or a crash, which NCCL would meet too. An exception is the Python binding's fault."""
        return next((each for each in (self.nvml_ending, self.cuda_ending) if each and each.how != "raised"), None)

    @property
    def libraries_differ(self) -> bool:
        return bool(self.inventory.error and self.inventory.error.code == NvmlCode.VERSION_MISMATCH)

    def gpu_of(self, device: Device) -> Gpu | None:
        """The physical GPU behind a device. Indices cannot tell: CUDA's and NVML's orders differ."""
        for gpu in self.inventory.gpus:
            if any(uuid.endswith(device.uuid) for uuid in (gpu.uuid, *(gpu.mig or ()))):
                return gpu
        return next((gpu for gpu in self.inventory.gpus if gpu.bus_id == device.bus_id), None)

    def label(self, device: Device) -> str:
        return str(self.gpu_of(device) or f"cuda:{device.ordinal} ({device.bus_id})")

    def identity(self, device: Device) -> dict[str, str]:
        gpu = self.gpu_of(device)
        return gpu.identity if gpu else {"uuid": f"GPU-{device.uuid}", "bus_id": device.bus_id}

    def after(self, device: Device, load: LoadResult) -> "GpuView":
        """With what the device's GPU showed under that load."""
        if not (gpu := self.gpu_of(device)):
            return self
        memory = load.deep_result and load.deep_result.memory_health
        worked = replace(gpu, loaded=load.sensors, memory_health=memory or gpu.memory_health)
        gpus = tuple(worked if each is gpu else each for each in self.inventory.gpus)
        return replace(self, inventory=replace(self.inventory, gpus=gpus))


HIDES_ALL = ("", "-1", "NoDevFiles")


def reason_to_expect(expectation: Expectation, inventory: Inventory) -> str | None:
    """What shows that this task should have GPUs, if anything does."""
    working = [gpu for gpu in inventory.gpus if not gpu.lost]
    reasons = (
        (expectation.asked, f"--expect-gpus is {expectation.asked}"),
        (expectation.allocated, f"the job was given {counted(expectation.allocated or 0, 'GPU')} here"),
        (inventory.gpus, f"the driver lists {counted(len(working), 'working GPU')}"),
        (expectation.pci, f"the PCI bus has {counted(len(expectation.pci), 'NVIDIA GPU')}"),
        ((expectation.visible or "") not in HIDES_ALL, f"CUDA_VISIBLE_DEVICES is {expectation.visible!r}"),
        (expectation.nccl_asked, "--backend is nccl"),
        (inventory.error and inventory.error.code == NvmlCode.VERSION_MISMATCH, "an NVIDIA driver is loaded"),
    )
    return next((reason for holds, reason in reasons if holds), None)


def selected(inventory: Inventory, visible: str | None) -> tuple[list[Gpu], str | None]:
    """The GPUs that a CUDA_VISIBLE_DEVICES names, and the entry that names none, at which CUDA stops reading.

    Numbers are taken as NVML's, as Slurm gives them. Where CUDA is running, it is asked instead.
    """
    if visible is None:
        return list(inventory.gpus), None
    chosen: dict[int, Gpu] = {}
    for entry in [] if visible in HIDES_ALL else visible.strip(", ").split(","):
        named = [gpu for gpu in inventory.gpus if _names(entry.strip(), gpu)]
        if len(named) != 1:
            return list(chosen.values()), None if entry.strip() == "-1" else entry
        chosen[named[0].index] = named[0]
    return list(chosen.values()), None


def _names(entry: str, gpu: Gpu) -> bool:
    if re.fullmatch(r"[0-9]{1,9}", entry):
        return int(entry) == gpu.index
    prefix = entry.removeprefix("MIG-").partition("/")[0] if entry.startswith("MIG-GPU-") else entry
    return len(prefix) > len("GPU-") and any(uuid.startswith(prefix) for uuid in (gpu.uuid, *(gpu.mig or ())))


def runs_on(architecture: str, capability: Capability) -> bool:
    """Machine code runs on later GPUs of its generation, PTX on all later GPUs, and an "a" build only on its own."""
    found = re.fullmatch(r"(sm|compute)_(\d+)(\d)([af]?)", architecture)
    if not found:
        return False
    built = (int(found[2]), int(found[3]))
    if found[4] == "a":
        return capability == built
    return capability >= built and (capability[0] == built[0] or (found[1] == "compute" and not found[4]))
