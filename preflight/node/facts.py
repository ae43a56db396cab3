"""What is known of this task's node. Each fact is read once, in a worker if its reading can hang."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from preflight.config import Config
from preflight.model.job import Job, TaskInfo
from preflight.model.launch import Launch
from preflight.model.network import Network
from preflight.model.outcome import Call, Ending, Outcome
from preflight.model.report import Backend
from preflight.node import pci, port_survey, xids
from preflight.node.baseline import Baseline, load_baseline
from preflight.node.gpu_survey import read_gpus
from preflight.node.gpus import Device, GpuView, LoadResult
from preflight.node.limits import Rlimits, rlimits
from preflight.node.nccl_settings import nccl_settings, rules_version
from preflight.node.pci import PciPath, Platform
from preflight.node.rdma import Port, Rdma, network_of, usable_ports
from preflight.node.software import Software, software
from preflight.node.topology import GpuLinks
from preflight.node.xids import Xid


@dataclass
class Node:
    config: Config
    launch: Launch
    task: TaskInfo
    run: Callable[[Sequence[Call[Any]], float | None], list[Outcome[Any]]]
    """Runs probes in workers, with a timeout other than the usual one."""
    job: Job = field(default_factory=Job)
    has_torch: bool = False
    # From `survey`.
    software: Software | None = None
    gpus: GpuView = field(default_factory=lambda: GpuView(absent="needs torch"))
    nccl_settings: dict[str, str] = field(default_factory=dict)
    baseline: Baseline | None = None
    nccl_conf_ending: Ending | None = None
    baseline_ending: Ending | None = None
    # From the stages.
    loads: dict[int, Outcome[LoadResult]] = field(default_factory=dict)
    """The work that each rank's GPU was given."""
    better_interface: dict[str, str] = field(default_factory=dict)
    """The settings that leave out interfaces which other hosts cannot reach."""

    def survey(self) -> None:
        """Read what chooses the backend, and what the roll call needs."""
        self.software = software() if self.has_torch else None  # It asks no driver, so it cannot hang.
        self.gpus = read_gpus(self.config, self.launch, self.software, self._call)
        read = self._probe(nccl_settings, dict(os.environ), rules_version(self.versions.get("nccl")))
        exported = {name: value for name, value in os.environ.items() if name.startswith("NCCL_")}
        self.nccl_settings, self.nccl_conf_ending = read.value or exported, read.ending
        if self.config.baseline:
            read = self._probe(load_baseline, self.config.baseline, self.config.collectives)
            self.baseline, self.baseline_ending = read.value, read.ending

    def _call(self, call: Call[Any], timeout: float | None = None) -> Outcome[Any]:
        return self.run([call], timeout)[0]

    def _probe(self, function: Callable[..., Any], *args: object) -> Outcome[Any]:
        return self._call(Call(function, *args, torch=False))

    @property
    def backend(self) -> Backend:
        return "gloo" if self.gpus.absent else "nccl"

    @property
    def versions(self) -> dict[str, str]:
        """Of torch, cuda, nccl and driver, where known: "2.13.0+cu126", "12.6", "2.27.5", "580.65.06"."""
        found = {name: getattr(self.software, name, None) for name in ("torch", "cuda", "nccl")}
        return {name: version for name, version in (found | {"driver": self.gpus.inventory.driver}).items() if version}

    @property
    def usable(self) -> tuple[Device, ...]:
        """The GPUs that this task's torch can use, in CUDA's order."""
        return () if self.software and self.software.too_new_for(self.gpus.cuda.version) else self.gpus.cuda.devices

    @property
    def devices(self) -> dict[int, Device]:
        """The GPU of each of this task's ranks. After a failed roll call they share one rank, and so one GPU."""
        by_ordinal: dict[int | None, Device] = dict(enumerate(self.usable))
        return {each.rank: by_ordinal[each.device] for each in self.task.assignments if each.device in by_ordinal}

    @property
    def right_loads(self) -> dict[int, LoadResult]:
        """Those that the GPU completed correctly."""
        done = {rank: outcome.value for rank, outcome in self.loads.items() if outcome.value}
        return {rank: load for rank, load in done.items() if load.product_right and load.copy_right}

    def links(self, device: Device) -> GpuLinks:
        if gpu := self.gpus.gpu_of(device):
            return GpuLinks.of(gpu, self.gpus.inventory, device.capability)
        return GpuLinks(device.bus_id, device.capability)

    @cached_property
    def rdma(self) -> Rdma:
        """A card that does not answer is one that NCCL cannot use either."""
        read = self._probe(port_survey.read_ports) if port_survey.present() else Outcome(Rdma())
        return read.value or Rdma(trouble=str(read.ending))

    @property
    def rdma_ports(self) -> list[Port]:
        """Those by which NCCL can leave this node."""
        return usable_ports(self.rdma, self.nccl_settings) if self.backend == "nccl" and self.job.nodes > 1 else []

    @property
    def network(self) -> Network | None:
        """The fabric by which NCCL should leave this node. None where it has only sockets, or no need."""
        return network_of(self.rdma_ports)

    @cached_property
    def platform(self) -> Platform:
        return pci.platform() if self.usable else Platform()

    @cached_property
    def pci_paths(self) -> Sequence[PciPath]:
        return self._probe(pci.paths, [self.links(device).bus_id for device in self.devices.values()]).value or ()

    @cached_property
    def rlimits(self) -> Rlimits:
        return rlimits()

    @cached_property
    def xids(self) -> tuple[Xid, ...] | None:
        return xids.xids()
