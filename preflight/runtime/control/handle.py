"""A store that has been reached, and the header on it that says whose it is."""

import socket
from collections.abc import Callable
from dataclasses import dataclass, field

from preflight.model.frozen import frozen
from preflight.model.launch import FileAddress, Launch, TcpAddress
from preflight.runtime.control import wire
from preflight.runtime.control.store import Store
from preflight.runtime.groups import GroupAddress

HEADER_KEY = "open"


@frozen
class RunHeader:
    instance: str
    world: int
    host: str


def read_header(data: bytes | None) -> RunHeader | None:
    try:
        return wire.decode(RunHeader, data or b"")
    except ValueError:
        return None


def run_prefix(launch: Launch) -> str:
    """Less the port in the run id, which differs between tasks where the master's is mapped to another."""
    port = str(launch.address.port) if isinstance(launch.address, TcpAddress) else None
    return "preflight/" + "-".join(part for part in launch.run_id.split("-") if part != port)


@dataclass
class Rendezvous:
    store: Store
    address: TcpAddress | FileAddress
    """Numeric, with the port that was agreed on."""
    name: str
    """The address as the user knows it."""
    leads: bool
    liveness_socket: socket.socket | None = None
    close: Callable[[], object] = field(default=lambda: None)
    """For the store's host. It also keeps the server alive until then."""
    leader_present: Callable[[], bool] | None = None
    """How a follower sees the leader leave, where the store cannot show it."""

    @property
    def group_address(self) -> GroupAddress:
        return GroupAddress(self.address, f"{self.store.prefix}/group")

    @property
    def borrowed(self) -> bool:
        """The store is the launcher's, and outlives this run: keys must be removed."""
        return isinstance(self.address, TcpAddress) and self.address.agent

    @property
    def hosted(self) -> bool:
        """The store is served by the leader's own process."""
        return isinstance(self.address, TcpAddress) and not self.address.agent
