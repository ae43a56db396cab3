"""Names, ports and connections, with plain sockets."""

import contextlib
import ctypes
import errno
import socket
import struct
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Literal

import psutil

from preflight.model.frozen import frozen

Refusal = Literal["refused", "filtered", "host-down", "no-route"]


@frozen
class Holder:
    """The process that has a port."""

    pid: int
    name: str
    user: str

    def __str__(self) -> str:
        return f"{self.name} (pid {self.pid}, user {self.user})"


_ESTABLISHED = "01"


def resolve(host: str) -> list[str]:
    """The addresses of a name, in the resolver's order. Raises OSError, and may block for long."""
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except UnicodeError:
        raise socket.gaierror(socket.EAI_NONAME, "not a valid host name") from None
    return list(dict.fromkeys(socket.getnameinfo(entry[4], socket.NI_NUMERICHOST)[0] for entry in found))


def look_up_backwards(address: str) -> None:
    """Make the reverse look-up that torch makes when it connects to a store. Only its duration matters."""
    with contextlib.suppress(OSError):
        socket.getnameinfo((address if ":" in address else f"::ffff:{address}", 0), 0)


@cache
def _glibc() -> ctypes.CDLL | None:
    libc = ctypes.CDLL(None)
    if not hasattr(libc, "__res_init"):
        return None
    libc.__res_state.restype = ctypes.POINTER(ctypes.c_int * 2)  # The struct begins: int retrans, retry
    return libc


@contextlib.contextmanager
def without_dns() -> Iterator[None]:
    """Keep this thread's look-ups to /etc/hosts.

    TCPStore looks up the name of each new connection, only to log it. With a silent name server that takes 10 s,
    and would use up the timeouts of a job that works.
    """
    if not (libc := _glibc()):
        yield
        return
    libc.__res_init()
    state = libc.__res_state().contents
    attempts, state[1] = state[1], 0
    try:
        yield
    finally:
        state[1] = attempts


def is_local(address: str) -> bool:
    try:
        family, _, _, _, target = socket.getaddrinfo(address, 0, flags=socket.AI_NUMERICHOST)[0]
        with socket.socket(family) as trial:
            trial.bind(target)
    except OSError:
        return False
    return True


def listener(port: int = 0, segment_bytes: int = 0) -> socket.socket:
    """Listen on every address, of both families where the host has them. `segment_bytes` limits both directions."""
    both = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both else socket.AF_INET
    server = socket.create_server(("", port), family=family, dualstack_ipv6=both, backlog=socket.SOMAXCONN)
    server.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, segment_bytes)
    return server


def refusal(error: OSError) -> Refusal:
    if isinstance(error, TimeoutError):
        return "filtered"
    if isinstance(error, ConnectionError):
        return "refused"
    return "host-down" if error.errno == errno.EHOSTUNREACH else "no-route"


def try_connect(address: str, port: int, seconds: float) -> socket.socket | Refusal:
    try:
        connection = socket.create_connection((address, port), seconds)
    except OSError as error:
        return refusal(error)
    # Dialling a closed local port in the ephemeral range can connect a socket to itself.
    with contextlib.suppress(OSError):
        if connection.getsockname() != connection.getpeername():
            return connection
    connection.close()
    return "refused"


def port_holder(port: int) -> Holder | None:
    """The process that holds a local port, if this user may see it. Never its arguments, which may hold secrets."""
    with contextlib.suppress(psutil.Error):
        holders = [
            held for held in psutil.net_connections("tcp") if held.laddr and held.laddr.port == port and held.pid
        ]
        for held in sorted(holders, key=lambda held: held.status != psutil.CONN_LISTEN):
            process = psutil.Process(held.pid)
            return Holder(process.pid, process.name(), process.username())
    return None


def connection_name(address: str, port: int) -> str:
    """One spelling for an end of a connection, whichever family reports it."""
    return f"{address.removeprefix('::ffff:').partition('%')[0]} {port}"


def clients_of(port: int) -> set[str]:
    """The far ends of the open connections to a local port. Not through psutil, which would read every process."""
    clients = set()
    for family, table in ((socket.AF_INET, "tcp"), (socket.AF_INET6, "tcp6")):
        with contextlib.suppress(OSError):
            for line in Path("/proc/net", table).read_text().splitlines()[1:]:
                _, near, far, state, _ = line.split(None, 4)
                if state == _ESTABLISHED and int(near[-4:], 16) == port:
                    words = [int(far[start : start + 8], 16) for start in range(0, len(far) - 5, 8)]
                    address = socket.inet_ntop(family, struct.pack(f"={len(words)}I", *words))
                    clients.add(connection_name(address, int(far[-4:], 16)))
    return clients
