"""This host's addresses, in the order in which NCCL and gloo see them."""

import contextlib
import ctypes
import ipaddress
import socket
from pathlib import Path

from preflight.model.frozen import frozen
from preflight.system.sockets import is_local, resolve


@frozen
class Address:
    """One address of one interface."""

    interface: str
    ip: str
    prefix: int = 32
    index: int = 0
    running: bool = True
    bridge: bool = False
    mtu: int = 0

    @property
    def parsed(self) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
        return ipaddress.ip_address(self.ip)

    def __str__(self) -> str:
        return f"{self.interface} ({self.ip})"


_IFF_RUNNING = 0x40
_ADDRESS_BYTES = {socket.AF_INET: slice(4, 8), socket.AF_INET6: slice(8, 24)}  # Within the struct sockaddr.


class _Entry(ctypes.Structure):
    _fields_ = (
        ("next", ctypes.c_void_p),
        ("name", ctypes.c_char_p),
        ("flags", ctypes.c_uint),
        ("address", ctypes.c_void_p),
        ("netmask", ctypes.c_void_p),
    )


def addresses() -> list[Address]:
    """From getifaddrs() itself. The order decides NCCL's choice, and psutil regroups it."""
    libc, head = ctypes.CDLL(None), ctypes.c_void_p()
    if libc.getifaddrs(ctypes.byref(head)):
        return []
    found, position = [], head.value
    while position:
        entry = _Entry.from_address(position)
        position = entry.next
        family = ctypes.c_ushort.from_address(entry.address).value if entry.address else 0
        if family in _ADDRESS_BYTES:
            found.append(_address(entry, socket.AddressFamily(family)))
    libc.freeifaddrs(head)
    return found


def _address(entry: _Entry, family: socket.AddressFamily) -> Address:
    name, part = entry.name.decode(errors="replace"), _ADDRESS_BYTES[family]
    ip = socket.inet_ntop(family, ctypes.string_at(entry.address, part.stop)[part])
    prefix = int.from_bytes(ctypes.string_at(entry.netmask, part.stop)[part], "big").bit_count() if entry.netmask else 0
    device = name.partition(":")[0]  # eth0:1 is a label on eth0.
    folder, index, mtu = Path("/sys/class/net", device), 0, 0
    with contextlib.suppress(OSError, ValueError):
        index = socket.if_nametoindex(device)
        mtu = int((folder / "mtu").read_text())
    return Address(name, ip, prefix, index, bool(entry.flags & _IFF_RUNNING), (folder / "bridge").exists(), mtu)


def first_address(host: str) -> str | None:
    """May block for as long as the resolver does."""
    with contextlib.suppress(OSError):
        return resolve(host)[0]
    return None


def own_address() -> str | None:
    """The first address of this host's name that it can bind, which is gloo's default. May block likewise."""
    with contextlib.suppress(OSError):
        return next((address for address in resolve(socket.gethostname()) if is_local(address)), None)
    return None
