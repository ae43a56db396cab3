"""Opens torch's stores and forms process groups on them."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import timedelta
from typing import Any

from preflight.model.frozen import frozen
from preflight.model.launch import FileAddress, TcpAddress
from preflight.model.report import Backend
from preflight.node.software import torch_version
from preflight.system.sockets import listener, without_dns

# Deadlines are kept by the processes above, which can tell who is stuck. torch's own must never fire first:
# NCCL's would abort the process, and gloo's would make every waiting rank raise.
_NEVER = timedelta(days=7)
_SMALL_SEGMENT_BYTES = 1100
"""So that tasks can still meet across an MTU black hole, and go on to find it."""
_stores: list[Any] = []
"""That of this process's default group, while it has one."""


@frozen
class GroupAddress:
    """Where the members of one group meet. A prefix serves once: a second group would read stale keys."""

    address: TcpAddress | FileAddress
    prefix: str

    def within(self, name: str) -> "GroupAddress":
        return replace(self, prefix=f"{self.prefix}/{name}")


def serve_store(port: int) -> Any:
    """Host a TCP store on every address of this host. Port 0 takes a free one. Raises OSError if it is taken."""
    from torch.distributed import TCPStore

    server = listener(port, _SMALL_SEGMENT_BYTES)
    port = server.getsockname()[1]
    with without_dns():
        return TCPStore(
            "127.0.0.1",
            port,
            is_master=True,
            timeout=_NEVER,
            wait_for_workers=False,
            master_listen_fd=server.detach(),
            use_libuv=torch_version() >= (2, 8),  # The default from 2.4, but before 2.8 it refuses a given socket.
        )


def open_store(address: TcpAddress | FileAddress) -> Any:
    """A new client. A TCP address must be numeric."""
    from torch.distributed import FileStore, TCPStore

    if isinstance(address, TcpAddress):
        with without_dns():
            return TCPStore(address.host, address.port or 0, is_master=False, timeout=_NEVER, wait_for_workers=False)
    store = FileStore(address.path, -1)
    store.set_timeout(_NEVER)
    return store


def join(group_address: GroupAddress, rank: int, size: int, backend: Backend) -> None:
    """Form the default process group.

    No `device_id` is passed: torch 2.1 lacks it, and most training code leaves it out.
    """
    import torch.distributed as dist

    dist.set_debug_level(dist.DebugLevel.OFF)  # DETAIL puts a gloo barrier before every collective.
    _stores[:] = [dist.PrefixStore(group_address.prefix, open_store(group_address.address))]
    dist.init_process_group(backend, store=_stores[0], rank=rank, world_size=size, timeout=_NEVER)


def joined() -> bool:
    return bool(_stores)


def subgroup(ranks: Sequence[int]) -> Any:
    """Only its members call this. torch names it by the number of groups so far, so they must have had as many."""
    import torch.distributed as dist

    return dist.new_group(list(ranks), timeout=_NEVER, use_local_synchronization=True)


def leave() -> None:
    """Destroy every group, once every rank is done with them."""
    import torch.distributed as dist

    store = _stores.pop()
    if store.add("leaving", 1) == dist.get_world_size():
        store.set("left", "1")
    store.wait(["left"])
    dist.destroy_process_group()
