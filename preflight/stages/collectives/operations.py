"""The five collectives: how to run each, what a rank puts in, and what must come out.

A buffer is one part, or a part for each rank. A part repeats a row of `PERIOD` small integers.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any

from preflight.model.collectives import Op
from preflight.model.frozen import frozen

PERIOD = 251
"""A prime, so that data which lands a power of two away from its place still shows."""
EXACT = {"float32": 2**24, "float16": 2**11, "bfloat16": 2**8}
"""Each type holds every integer up to here."""
_FEWEST_VALUES = 8


def pattern(ranks: Any, size: int, exact: int = EXACT["float32"]) -> Any:
    """A row for each of these ranks. They differ by rank and position, and all `size` sum exactly, in any order."""
    import torch

    positions, ranks = torch.arange(1, PERIOD + 1), ranks[:, None]
    stride = -(-size * _FEWEST_VALUES // exact)  # Where the type cannot hold the sum of all, ranks take turns.
    most = min(PERIOD, exact // -(-size // stride))
    return (((ranks + 1) * positions + ranks // PERIOD) % most + 1) * ((ranks + positions) % stride == 0)


@frozen
class Rows:
    """The values of one group in one type, as its member `index` needs them."""

    index: int
    size: int
    exact: int

    @cached_property
    def everyone(self) -> Any:
        import torch

        return pattern(torch.arange(self.size), self.size, self.exact).float()

    @cached_property
    def total(self) -> Any:
        return self.everyone.sum(0, keepdim=True)

    def of(self, index: int) -> Any:
        return self.everyone[index % self.size][None]

    def for_each(self) -> Any:
        """This member's row, rotated by the index of the member that it is for."""
        import torch

        return self.everyone[self.index][(torch.arange(PERIOD) + torch.arange(self.size)[:, None]) % PERIOD]

    def as_received(self, rows: Any) -> Any:
        return rows.roll(-self.index, 1)


@frozen
class Peers:
    """A process group as one member sees it. torch names peers by their rank in the default group."""

    group: Any = None
    before: int = 0
    after: int = 0


def transfer(*steps: tuple[str, Any, int], group: Any = None) -> None:
    """Each step is "isend" or "irecv", a tensor and a peer. Unbatched, a pair would get a communicator."""
    import torch.distributed as dist

    batch = [dist.P2POp(getattr(dist, how), tensor, peer, group) for how, tensor, peer in steps]
    for work in dist.batch_isend_irecv(batch):
        work.wait()


def _torchs(*names: str, in_place: bool = False) -> Callable[[Any, Any, Peers], None]:
    """By the first of its names that this torch has."""

    def run(received: Any, sent: Any, peers: Peers) -> None:
        import torch.distributed as dist

        function = next(getattr(dist, name) for name in names if hasattr(dist, name))
        function(*([sent] if in_place else [received, sent]), group=peers.group)

    return run


def _ring(received: Any, sent: Any, peers: Peers) -> None:
    transfer(("isend", sent, peers.after), ("irecv", received, peers.before), group=peers.group)


@frozen
class Collective:
    """Its bus factor is in model/collectives.py."""

    run: Callable[[Any, Any, Peers], None]
    sent: Callable[[Rows], Any]
    """A row for each part."""
    expected: Callable[[Rows], Any]
    source: Callable[[Rows, int], int | None] = lambda rows, part: None
    """The member that this part of the result comes from, unless it is a sum."""
    in_place: bool = False


COLLECTIVES: dict[Op, Collective] = {
    "all_reduce": Collective(
        _torchs("all_reduce", in_place=True), lambda rows: rows.of(rows.index), lambda rows: rows.total, in_place=True
    ),
    "all_gather": Collective(
        _torchs("all_gather_single", "all_gather_into_tensor"),
        lambda rows: rows.of(rows.index),
        lambda rows: rows.everyone,
        lambda rows, part: part,
    ),
    "reduce_scatter": Collective(
        _torchs("reduce_scatter_single", "reduce_scatter_tensor"),
        Rows.for_each,
        lambda rows: rows.as_received(rows.total),
    ),
    "all_to_all": Collective(
        _torchs("all_to_all_single"), Rows.for_each, lambda rows: rows.as_received(rows.everyone), lambda _, part: part
    ),
    "send_recv": Collective(
        _ring,
        lambda rows: rows.of(rows.index),
        lambda rows: rows.of(rows.index - 1),
        lambda rows, part: (rows.index - 1) % rows.size,
    ),
}
