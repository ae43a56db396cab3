"""One task's means of reaching the ranks beside it."""

from preflight.model.frozen import frozen
from preflight.node import interfaces
from preflight.node.facts import Node
from preflight.node.nccl_settings import rules_version
from preflight.node.resources import shared_memory
from preflight.node.software import version_of
from preflight.node.topology import NcclSetup
from preflight.stages.interface.rules.choice import nccl_choice
from preflight.stages.transport.rules import settings


@frozen
class LocalPaths:
    setup: NcclSetup
    p2p_level: str = "PXB"
    for_nccl: bool = False


def local_paths(node: Node) -> LocalPaths:
    return LocalPaths(nccl_setup(node), settings.node_p2p_level(node), node.backend == "nccl")


def nccl_setup(node: Node) -> NcclSetup:
    sockets, _ = nccl_choice(interfaces.addresses(), node.nccl_settings, rules_version(node.versions.get("nccl")), None)
    return NcclSetup(
        shm=shared_memory(),
        gpus=tuple(map(node.links, node.devices.values())),
        settings=settings.shaping(node.nccl_settings),
        nccl=version_of(node.versions.get("nccl")),
        driver=node.gpus.cuda.version or (),
        runtime=version_of(node.versions.get("cuda")),
        cumem=node.gpus.cuda.cumem,
        cumem_host=node.gpus.cuda.cumem_host,
        platform=node.platform,
        nics=len(node.rdma_ports) or len(sockets),
        rdma=bool(node.rdma_ports),
    )
