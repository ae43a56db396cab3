"""Facts about interfaces, and about the paths between hosts."""

from typing import Literal

from preflight.model.frozen import frozen
from preflight.node.interfaces import Address
from preflight.system.sockets import Refusal


@frozen
class Selection:
    """What a backend will choose on one task."""

    backend: str
    chosen: tuple[Address, ...]
    """The first carries the set-up. Empty if the backend will find none."""
    reason: str
    """The setting or rule behind it."""
    nccl: tuple[str, ...]
    """NCCL's choice, whichever backend is in use."""
    others: tuple[Address, ...] = ()
    """What could be chosen instead."""
    by_comm_id: bool = False
    """NCCL_COMM_ID decides the first, whatever NCCL_SOCKET_IFNAME says."""


@frozen
class Listener:
    """A task's part in the test of paths."""

    selection: Selection
    network: str
    port: int
    sockets_carry_data: bool
    """False where RDMA will, and then a slow socket only slows the set-up."""


@frozen
class PathTest:
    """One test, made by the task `source` against the listener of the task `target`."""

    source: int
    target: int
    address: Address
    port: int
    seconds: float
    rate_bytes: int = 0
    """With 0, echo a small and a large payload within `seconds` each. Else read this much, or for `seconds`."""
    warmup_s: float = 0
    """Read for this long first, uncounted: TCP needs several round trips to reach its rate."""


PathFailure = Refusal | Literal["wrong-host", "large-lost"]


@frozen
class Reading:
    failure: PathFailure | None = None
    gbit_per_s: float | None = None
    rtt_s: float | None = None
    """The shortest round trip that the kernel saw."""
    out_of_order: float = 0
    """The share of packets that arrived after a gap, which is how a receiver sees loss."""
