"""Asks NVML and CUDA what GPUs this task has."""

import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from preflight.config import Config
from preflight.model.launch import Launch
from preflight.model.outcome import Call, Outcome
from preflight.node import cuda_driver, nvml, pci
from preflight.node.gpus import Expectation, GpuView, Inventory, reason_to_expect
from preflight.node.software import Software


def first_calls(config: Config) -> list[Call[Any]]:
    """NVML needs no torch, and without persistence mode takes as long to start as torch does to import."""
    return [] if config.backend == "gloo" else [Call(nvml.inventory, config.startup_timeout, torch=False)]


def read_gpus(config: Config, launch: Launch, software: Software | None, probe: Callable[..., Outcome[Any]]) -> GpuView:
    """NVML first, so that CUDA never meets a driver that is known to be bad."""
    if not (calls := first_calls(config)):
        return GpuView(absent="--backend gloo leaves the GPUs out")
    expectation = Expectation(
        pci=pci.nvidia_gpus(),
        allocated=launch.gpus_on_node,
        asked=config.expect_gpus,
        visible=os.environ.get("CUDA_VISIBLE_DEVICES"),
        nccl_asked=config.backend == "nccl",
    )
    read = probe(*calls)
    view = GpuView(expectation, read.value or (Inventory(), *read.partial)[-1], nvml_ending=read.ending)
    if view.driver_silence:
        return view
    expected = reason_to_expect(expectation, view.inventory)
    amd = (software and software.hip) or (expected and os.path.exists("/dev/kfd"))
    if amd and not view.inventory.gpus and not expectation.pci:
        return replace(view, absent="AMD GPUs (ROCm) are not supported", amd=True)
    if not expected:
        return replace(view, absent="this machine has no NVIDIA GPU")
    if view.libraries_differ or not (software and software.for_gpus):
        return view
    read = probe(Call(cuda_driver.view), config.startup_timeout)
    return replace(view, cuda=read.value or view.cuda, cuda_ending=read.ending)
