"""What NCCL's INFO log says of its transports, in the formats of NCCL 2.4 and later."""

import re
from collections.abc import Iterable, Sequence
from typing import cast

from preflight.model.frozen import frozen
from preflight.model.network import Network
from preflight.model.text import clipped
from preflight.node.fabrics import FABRICS, Fabric
from preflight.node.rdma import Port, network_of
from preflight.node.topology import TransportKind


@frozen
class Hop:
    """A connection that NCCL made from one rank to another, or from a rank to the switches and back (CollNet)."""

    source: int
    target: int
    kind: TransportKind
    network: str = ""
    """For NET: Socket, IB or a plugin's name."""
    nic: int | None = None
    gpudirect: bool = False
    received: bool = False
    """It is the target's end. Otherwise the source logged it."""
    cards: tuple[str, ...] = ()
    """The names of the cards behind `nic`, where the log gives them."""
    send_recv: bool = False
    """It serves send, recv or all-to-all, and not a ring or a tree."""

    @property
    def rank(self) -> int:
        """Whose end it is."""
        return self.target if self.received else self.source


@frozen
class NcclLog:
    hops: tuple[Hop, ...] = ()
    interfaces: tuple[str, ...] = ()
    """Those of the socket transport."""
    network: str = ""
    """The one that NCCL chose, even if this rank has no connection over it."""
    provider: str = ""
    """libfabric's."""
    plugin_error: str = ""
    """Why a plugin was not loaded or did not start."""
    no_gpu_memory: bool = False
    """A card's driver cannot reach GPU memory."""
    clique: str = ""
    """Equal for GPUs that NVLink joins across nodes."""
    mnnvl: bool = False
    """NCCL uses NVLink across nodes."""
    one_domain: bool = False
    """NCCL counts all the ranks as one node."""

    @property
    def sockets(self) -> bool:
        """libfabric has sockets of its own to fall back to."""
        return self.network == "Socket" or ("Libfabric" in self.network and self.provider in ("tcp", "sockets"))

    def uses(self, fabric: Fabric) -> bool:
        return bool(re.match(fabric.in_log, f"{self.network}/{self.provider}"))

    def joined_by(self, ports: Sequence[Port]) -> Network | None:
        """What joined the nodes of a job of several, given this node's usable ports. None if that is not known."""
        if self.mnnvl and self.one_domain:
            return Network("nvlink")
        if self.sockets:
            return Network("tcp", 1)
        kinds = {fabric.network for fabric in FABRICS.values() if self.uses(fabric)}
        named = Network(kinds.pop()) if len(kinds) == 1 else None
        return network_of(port for port in ports if self.uses(port.fabric)) or named


# Nothing is anchored to a line: logs come with prefixes, and sometimes without their line breaks.
_NET = r"NET/(?P<network>[^/\n]{1,40})/(?P<nic>\d{1,4})(?:\(\d{1,7}\))?(?P<gpudirect>/GDRDMA)?"
_HOP_OR_CARD = re.compile(
    r"(?:Channel|Ring|CollNet|Coll) \d{1,4}(?:/(?P<connection>\d))? ?: (?P<source>\d{1,7})(?:\[\w{1,16}\])?"
    r"(?: -> (?P<target>\d{1,7})(?:\[\w{1,16}\])?)? ?(?:\[(?P<end>send|receive)\] )?via "
    rf"(?:(?P<kind>P2P|SHM)/|direct shared memory|(?:COLL)?{_NET})"
    r"|(?:Made virtual device \[(?P<made>\d{1,4})\] name=|GPU Direct RDMA \w+ for HCA (?P<hca>\d{1,4}) ')"
    r"(?P<names>[\w+.-]{1,200})"
    r"|NET/g?IB : Using(?P<listed>[^;\n]{1,2048})"
)
_LISTED = re.compile(r"\[(\d{1,4})\](=\{[^}]*\}|[\w.-]+:\d)")
_SOCKETS = re.compile(r"NET/Socket : Using((?: \[\d+\]\S+)+)")
_CHOSEN = re.compile(r"Using network ((?:AWS )?[\w-]{1,40})")
_PROVIDER = re.compile(r"Selected [Pp]rovider is (\w{1,40})")
_PLUGIN_ERRORS = (
    re.compile(r"NCCL WARN (NET/(?:OFI|FasTrak|gIB)\b.*)"),
    re.compile(
        r"(NET/Plugin ?:.{0,300}(?:cannot open shared|undefined symbol|not found \(|Could not find|No plugin).*)"
    ),
)
_CLIQUE = re.compile(r"MNNVL busId \w+ fabric UUID (?!0\.0 )(\w{1,16}\.\w{1,16} cliqueId \w{1,10}) state 3")
_MNNVL = re.compile(r"localRank \d+ MNNVL 1|via P2P/MNNVL")
_NODES = re.compile(r"nRanks \d+ nNodes (\d{1,7})")
_NEW_GROUP = re.compile(r"(?=Using network )")


def of_group(logs: Iterable[str], ranks: int) -> NcclLog:
    """Of the first group of that size in each process's log.

    Some plugins cannot start twice, so a later group may fall back to sockets where the training's would not.
    """
    before, own = [], []
    for log in logs:
        start, *groups = _NEW_GROUP.split(log)
        first = next((index for index, text in enumerate(groups) if re.search(rf"n[rR]anks {ranks}\b", text)), 0)
        before += [start, *groups[:first]]
        own += groups[first : first + 1] or [start]
    return read("\n".join(own), "\n".join(before))


def read(own: str, before: str = "") -> NcclLog:
    """`before` is the log of earlier groups, which holds what NCCL says only once in a process."""
    text = f"{before}\n{own}"
    hops = _hops(text, len(before))
    interfaces = (name for line in _SOCKETS.findall(text) for name in re.findall(r" \[\d+\]([^:\s]+)", line))
    networks = [hop.network for hop in sorted(hops, key=lambda hop: hop.source == hop.target) if hop.network]
    return NcclLog(
        hops,
        tuple(dict.fromkeys(interfaces)),
        network=networks[0] if networks else _first(own, _CHOSEN),
        provider=_first(text, _PROVIDER),
        plugin_error=clipped(_first(text, *_PLUGIN_ERRORS).strip(), 200),
        no_gpu_memory="GPU Direct RDMA Disabled for HCA" in text,
        clique=_first(text, _CLIQUE),
        mnnvl=bool(_MNNVL.search(own)),
        one_domain=_first(own, _NODES) == "1",
    )


def _first(text: str, *patterns: re.Pattern[str]) -> str:
    return next((found[1] for pattern in patterns if (found := pattern.search(text))), "")


def _hops(text: str, start: int) -> tuple[Hop, ...]:
    """A connection counts once, however many channels it has. A card's number means what the log last said of it."""
    hops: list[Hop] = []
    cards: dict[int | None, tuple[str, ...]] = {}
    for found in _HOP_OR_CARD.finditer(text):
        if found["listed"]:
            listed = _LISTED.findall(found["listed"])
            cards |= {int(nic): tuple(re.findall(r"([\w.-]+):\d", names)) for nic, names in listed}
        elif found["names"]:
            cards[int(found["made"] or found["hca"])] = tuple(found["names"].split("+"))
        elif found.start() >= start:
            nic = int(found["nic"]) if found["nic"] else None
            hops.append(
                Hop(
                    int(found["source"]),
                    int(found["target"] or found["source"]),
                    cast(TransportKind, found["kind"] or ("NET" if found["network"] else "SHM")),
                    found["network"] or "",
                    nic,
                    gpudirect=bool(found["gpudirect"]),
                    received=found["end"] == "receive",
                    cards=tuple(name.removesuffix("_dma") for name in cards.get(nic, ())),  # _dma is Data Direct.
                    send_recv=found["connection"] == "1" and bool(found["target"]),
                )
            )
    return tuple(dict.fromkeys(hops))
