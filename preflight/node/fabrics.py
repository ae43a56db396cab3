"""The fabrics that join GPU nodes. All that differs between them, beside their place in sysfs, is in this table."""

from collections.abc import Mapping
from dataclasses import field, replace
from typing import Literal

from preflight.model.frozen import frozen
from preflight.model.network import NetworkKind

FabricKind = Literal["ib", "roce", "gib", "efa", "slingshot", "tcpxo"]


@frozen
class Fabric:
    name: str
    network: NetworkKind
    in_log: str
    """Matches NCCL's name for the network that drives it, followed by libfabric's provider."""
    software: str
    """What NCCL needs in order to use it."""
    install: str
    devices: str
    """What a container must be given."""
    repair: str
    gpudirect: str
    """The fix where the driver offers no GPUDirect RDMA."""
    verbs: bool = False
    """NCCL drives it itself, and its NCCL_IB_ settings apply."""
    dedicated: bool = True
    """A node has it only in order to train over it."""
    locks_memory: bool = True
    """Its buffers count against `ulimit -l`."""
    gpudirect_from: tuple[int, int] | None = None
    """Where only the GPUs for clusters have GPUDirect RDMA on it: the compute capability of the oldest."""
    link_errors: Mapping[str, int] = field(default_factory=dict)
    """Counters of the port's own link, by their path from the port's folder, each with the rise that is a fault."""
    timeouts: Mapping[str, int] = field(default_factory=dict)
    """The same for counters that also rise when the fault is at the far end."""


# InfiniBand allows one bit error in 10^12, so a single symbol or packet error is no fault.
_VERBS_ERRORS = {
    "counters/link_downed": 1,
    "counters/link_error_recovery": 1,
    "counters/local_link_integrity_errors": 1,
    "counters/excessive_buffer_overrun_errors": 1,
    "counters/symbol_error": 2,
    "counters/port_rcv_errors": 2,
}
_INFINIBAND = Fabric(
    "InfiniBand",
    "ib",
    in_log="IB|gIB|UCX|SHARP|.*/verbs",
    software="libibverbs.so.1 and the card's provider",
    install="Install libibverbs1 and ibverbs-providers (or rdma-core), until ibv_devinfo lists the ports.",
    devices="/dev/infiniband (docker: --device /dev/infiniband; Kubernetes: request the RDMA resource)",
    repair="Have the cable and the switch port checked; ibstat and mlxlink show the link.",
    gpudirect="sudo modprobe nvidia-peermem  # or use the open GPU kernel modules with Linux 5.12, for DMA-BUF",
    verbs=True,
    link_errors=_VERBS_ERRORS,
    timeouts={"hw_counters/local_ack_timeout_err": 1},
)
_ROCE = replace(
    _INFINIBAND,
    name="RoCE",
    network="roce",
    repair="Have the cable and the switch port checked, with its PFC and ECN; ethtool -S shows the link.",
    dedicated=False,
)
_OFI = "the aws-ofi-nccl plugin (libnccl-net.so)"

FABRICS: dict[FabricKind, Fabric] = {
    "ib": _INFINIBAND,
    "roce": _ROCE,
    "gib": replace(
        _ROCE,
        name="RoCE (gIB)",
        software="libibverbs.so.1 and the gIB plugin (libnccl-net.so)",
        install="source /usr/local/gib/scripts/set_nccl_env.sh  # with /usr/local/gib/lib64 on LD_LIBRARY_PATH",
        devices="/dev/infiniband, and attach the pod to every RDMA network",
        repair="gcloud compute instances report-host-as-faulty NAME  # or recreate the VM",
        dedicated=True,
    ),
    "efa": Fabric(
        "EFA",
        "efa",
        in_log=".*(Libfabric|OFI)/(efa.*)?$",
        software=f"{_OFI} and a libfabric with the efa provider",
        install="Run AWS's EFA installer in the image, and put /opt/amazon/ofi-nccl/lib and /opt/amazon/efa/lib on "
        "LD_LIBRARY_PATH. `fi_info -p efa` must list the cards.",
        devices="/dev/infiniband (docker: --device /dev/infiniband; Kubernetes: request vpc.amazonaws.com/efa)",
        repair="Check that the instance has all its EFA interfaces, then stop and start it to change its host.",
        gpudirect="export FI_EFA_USE_DEVICE_RDMA=1  # and update the EFA driver; try fi_info -p efa -c FI_HMEM",
        gpudirect_from=(8, 0),
        timeouts={"hw_counters/unresponsive_remote_events": 1, "hw_counters/impaired_remote_conn_events": 1},
    ),
    "slingshot": Fabric(
        "Slingshot",
        "slingshot",
        in_log=".*(Libfabric|OFI)/(cxi.*)?$",
        software=f"{_OFI} and HPE's libfabric, which has the cxi provider",
        install="Load the site's aws-ofi-nccl and libfabric modules, or put both on LD_LIBRARY_PATH. "
        "`fi_info -p cxi` must list the cards.",
        devices="/dev/cxi*, and the host's libfabric and libcxi",
        repair="Have the cable and the switch port checked; cxi_stat and cxi_healthcheck show the link.",
        gpudirect="Use an aws-ofi-nccl and a libfabric that were built with CUDA: `fi_info -p cxi -c FI_HMEM`.",
        locks_memory=False,
        # The link sends such codewords again, and a healthy one has a few.
        link_errors={"telemetry/hni_pcs_uncorrected_cw": 1000},
    ),
    "tcpxo": Fabric(
        "TCPXO",
        "tcpxo",
        in_log="FasTrak",
        software="the FasTrak plugin (libnccl-net.so) and its receive data path manager",
        install="Start the receive data path manager (tcpxo-daemon), put the plugin's folder on LD_LIBRARY_PATH, "
        "and source its nccl-env-profile.sh.",
        devices="/dev/aperture_devices and /dev/dmabuf_import_helper",
        repair="gcloud compute instances report-host-as-faulty NAME  # or recreate the VM",
        gpudirect="sudo modprobe import-helper  # and source the plugin's nccl-env-profile.sh",
        locks_memory=False,
    ),
}
