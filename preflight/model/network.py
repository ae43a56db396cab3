"""What joins the nodes of a job."""

from typing import Literal

from preflight.model.frozen import frozen

NetworkKind = Literal["ib", "roce", "efa", "slingshot", "tcpxo", "tcp", "nvlink"]


@frozen
class Network:
    """One node's way to the others. Where a figure is not known it is None, never a guess."""

    kind: NetworkKind
    ports: int | None = None
    gbit: float | None = None
    """Of each port."""
