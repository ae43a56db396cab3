"""What the collectives show of the fabric: NCCL's log, the ports' error counters, and NCCL's own diagnostics."""

import ctypes
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from preflight.model import Call, Decision, Gathered, checks_in
from preflight.model.network import Network
from preflight.node import nccl_log, pci, port_survey
from preflight.node.facts import Node
from preflight.node.software import version_of
from preflight.runtime import groups
from preflight.runtime.context import Context
from preflight.stages.collectives.rules import gpudirect, nccl_diagnostics, port_errors, rail_use
from preflight.stages.collectives.rules import nccl_log as transports
from preflight.stages.collectives.rules.nccl_diagnostics import DIAGNOSTICS
from preflight.stages.collectives.rules.wiring import Wiring
from preflight.system import progress, sysfs
from preflight.system.scratch import scratch_file

CHECKS = checks_in(transports, gpudirect, rail_use, port_errors, nccl_diagnostics)

_DIAGNOSTICS_ENV = {
    "NCCL_RUN_DIAGNOSTICS": "1",
    "NCCL_RUN_RAS_DIAGNOSTICS": "1",
    "NCCL_DEBUG": "WARN",
    "NCCL_DEBUG_FILE": os.devnull,
}
_RAS_REPORT_S = 5


def judge_log(context: Context, logs: Mapping[int, str], *, worked: bool = True) -> None:
    """Judge the transports of the whole job's group, by the log of each of this task's ranks. All tasks call it."""
    node = context.node
    wiring = Wiring(
        node.task.ranks,
        gpus={rank: node.links(device) for rank, device in node.devices.items()},
        gpu_names={rank: device.name for rank, device in node.devices.items()},
        settings=node.nccl_settings,
        platform=node.platform,
    )
    if node.job.nodes > 1 and node.rdma.ports:
        [read] = context.workers.run([Call(pci.gpu_paths, torch=False)])
        paths = {path.bus_id: path for path in read.value or ()}
        own = {rank: paths[gpu.bus_id] for rank, gpu in wiring.gpus.items() if gpu.bus_id in paths}
        wiring = replace(wiring, ports=node.rdma.ports, gpu_paths=own, machine_gpus=tuple(paths.values()))
    used = transports.used(nccl_log.of_group(logs.values(), node.job.ranks), wiring)
    context.compare("transports", used, transports.Used, transports.transports if worked else transports.one_network)


def network_used(node: Node, logs: Mapping[int, str]) -> Network | None:
    """What joined this node to the others, with all the ports that NCCL was free to use. None if that is not known."""
    log = nccl_log.of_group(logs.values(), node.job.ranks)
    network = log.joined_by(node.rdma_ports) if node.job.nodes > 1 else None
    speeds = [sysfs.read(Path("/sys/class/net", name, "speed")) for name in log.interfaces]
    gbit = min((int(speed) / 1000 for speed in speeds if speed.isdecimal()), default=None)
    return replace(network, gbit=gbit or None) if network and network.kind == "tcp" else network


@contextmanager
def counting_errors(context: Context) -> Iterator[None]:
    """Judge the ports' error counters over the block, also where a group failed in it. All tasks enter it."""
    node = context.node
    if node.backend != "nccl" or node.job.nodes < 2 or not context.wants(port_errors.ERRORS):
        yield
        return
    ports = node.rdma_ports if node.task.local_rank == 0 else []

    def read() -> port_errors.Counters:
        call = Call(port_survey.read_counters, ports, torch=False)
        return (context.workers.run([call])[0].value or {}) if ports else {}

    before = read()
    yield
    context.compare("port-errors", port_errors.rises(ports, before, read()), port_errors.Rises, port_errors.judge)


def run_diagnostics(context: Context, timeout: float) -> None:
    """All tasks call it, once the job's group has worked.

    They get a group of their own, so that they can neither disturb the sweep nor fail a healthy job.
    """
    node = context.node
    if node.backend != "nccl" or node.job.ranks < 2 or not context.wants(DIAGNOSTICS):
        return

    def all_have(posts: Gathered[bool]) -> Decision[bool]:
        return Decision(replies=[all(has for _, has in posts)] * len(posts))

    has_them = version_of(node.versions.get("nccl")) >= nccl_diagnostics.SINCE
    if not context.gather("has-diagnostics", has_them, bool, all_have, bool) or not (address := context.new_group()):
        context.report(DIAGNOSTICS.skipped("needs NCCL 2.31"))
        return
    with scratch_file() as file:
        output = Path(f"/proc/{os.getpid()}/fd/{file.fileno()}")
        calls = [
            Call(_diagnose, address, each.rank, node.job.ranks, each.device, output, env=_DIAGNOSTICS_ENV)
            for each in node.task.assignments
        ]
        with context.workers.group(calls, timeout, as_one=True) as outcomes:
            ending = next((str(each.ending) for each in outcomes if each.ending), None)
            report = nccl_diagnostics.Report(nccl_diagnostics.results(sysfs.read(output)), ending)
            context.compare("diagnostics", report, nccl_diagnostics.Report, nccl_diagnostics.judge)


def _diagnose(address: groups.GroupAddress, rank: int, size: int, device: int, output: Path) -> None:
    """NCCL runs them as a communicator starts, and prints to standard output. RAS reports a little later, on rank 0."""
    import torch

    libc = ctypes.CDLL(None)
    os.dup2(os.open(output, os.O_WRONLY | os.O_APPEND), 1)
    libc.setlinebuf(ctypes.c_void_p.in_dll(libc, "stdout"))
    progress.mark("run NCCL's diagnostics", waiting=True)
    torch.cuda.set_device(device)
    groups.join(address, rank, size, "nccl")
    torch.distributed.all_reduce(torch.zeros(1, device=f"cuda:{device}"))
    torch.cuda.synchronize()
    deadline = time.monotonic() + _RAS_REPORT_S
    while rank == 0 and nccl_diagnostics.ras_is_running(sysfs.read(output)) and time.monotonic() < deadline:
        time.sleep(0.05)
    groups.leave()
