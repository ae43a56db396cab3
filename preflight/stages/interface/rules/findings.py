"""What the choice of interface and the tests between hosts amount to."""

import shlex
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from enum import Enum, auto
from typing import Any

from preflight.model import Blame, Cause, Check, Finding, TaskInfo, as_warning, blaming
from preflight.model.frozen import frozen
from preflight.model.text import counted, host_ranges
from preflight.node.interfaces import Address
from preflight.stages.interface.facts import Listener, PathFailure, Selection
from preflight.stages.interface.rules.speed import Bottleneck
from preflight.stages.localise import Fault, Pair, localise, undirected

SELECTION = Check("interface.selection", "Will the backend choose an interface that the other hosts can reach?")
PATHS = Check("interface.paths", "Can hosts connect to each other, both ways, with small and large payloads?")
SPEED = Check("interface.speed", "Is any host or link far slower than the others?")

_NAMES = {"nccl": "NCCL", "gloo": "gloo"}
_FAILURES: dict[PathFailure, str] = {
    "filtered": "get no reply",
    "refused": "are refused",
    "host-down": "find no host",
    "no-route": "have no route",
    "wrong-host": "reach a different host",
    "large-lost": "carry small payloads but lose large ones",
}


@frozen
class Endpoint:
    """The tasks of one network that chose one address. The first makes and answers the probes for all."""

    tasks: Sequence[TaskInfo]
    listening: Listener

    @property
    def host(self) -> str:
        return self.tasks[0].host

    @property
    def address(self) -> Address | None:
        return next(iter(self.listening.selection.chosen), None)


class Flaw(Enum):
    """Why a chosen address cannot work between hosts."""

    ABSENT = auto()
    LOOPBACK = auto()
    DOWN = auto()
    DUPLICATE = auto()
    UNREACHABLE = auto()


_FLAWS = {
    Flaw.LOOPBACK: "which is loopback",
    Flaw.DOWN: "which is down",
    Flaw.DUPLICATE: "an address that other hosts have too",
    Flaw.UNREACHABLE: "which other hosts cannot reach",
}


def _settings_for(selection: Selection, addresses: Sequence[Address]) -> dict[str, str]:
    """The variables that confine the backend to these interfaces."""
    names = ",".join(address.interface for address in addresses)
    return {"GLOO_SOCKET_IFNAME": names} if selection.backend == "gloo" else {"NCCL_SOCKET_IFNAME": f"={names}"}


def _export(settings: Mapping[str, str]) -> str:
    return "export " + " ".join(f"{name}={shlex.quote(value)}" for name, value in settings.items())


def chosen(selection: Selection) -> Finding:
    names = ", ".join(address.interface for address in selection.chosen)
    nccl = "" if selection.backend == "nccl" else f"; NCCL would use {', '.join(selection.nccl) or 'none'}"
    message = f"{_NAMES[selection.backend]} uses {names}{nccl}"
    return SELECTION.passed(message, evidence=_evidence(selection))


def _evidence(selection: Selection) -> dict[str, Any]:
    addresses = [address.ip for address in selection.chosen]
    return {"nccl": list(selection.nccl), "addresses": addresses, "reason": selection.reason}


def flaws(ends: Mapping[int, Endpoint]) -> dict[int, Flaw]:
    """Those that are known without a test."""
    networks: dict[str, set[str]] = {}
    for end in ends.values():
        networks.setdefault(end.address.ip if end.address else "", set()).add(end.listening.network)
    found = {}
    for index, end in ends.items():
        if not end.address:
            found[index] = Flaw.ABSENT
        elif end.address.parsed.is_loopback:
            found[index] = Flaw.LOOPBACK
        elif not end.address.running:
            found[index] = Flaw.DOWN
        elif len(networks[end.address.ip]) > 1:
            found[index] = Flaw.DUPLICATE
    return found


def looks_local(address: Address) -> bool:
    """Such an interface may well work, so this only explains a failure."""
    return address.bridge or address.parsed.is_link_local


def bad_choice(end: Endpoint, flaw: Flaw, working: Address | None, tested: bool) -> Finding:
    selection, name = end.listening.selection, _NAMES[end.listening.selection.backend]
    blame, details = blaming(end.tasks), _evidence(selection)
    instead = f" {working.interface} works." if working and tested else ""
    unset = "; unset NCCL_COMM_ID" if selection.by_comm_id else ""
    fix = _export(_settings_for(selection, [working])) + unset if working else None
    if not end.address:
        present = ", ".join(address.interface for address in selection.others) or "lo"
        message = f"{name} will find no interface: {selection.reason} matches none of {present}.{instead}"
        return SELECTION.failed(Cause.NO_INTERFACE, message, fix=fix, blame=blame, evidence=details)
    kind = ""
    if flaw is Flaw.UNREACHABLE and looks_local(end.address):
        kind = "a bridge, " if end.address.bridge else "link-local, "
    message = f"{name} will use {end.address}, {kind}{_FLAWS[flaw]}. It goes by {selection.reason}.{instead}"
    return SELECTION.failed(Cause.WRONG_INTERFACE, message, fix=fix, blame=blame, evidence=details)


def dead_extras(end: Endpoint, extras: Sequence[Address]) -> tuple[Finding, dict[str, str]]:
    """The warning, and its fix as variables."""
    selection, names = end.listening.selection, ", ".join(address.interface for address in extras)
    message = f"{_NAMES[selection.backend]} may also send data over {names}, which other hosts cannot reach."
    settings = _settings_for(selection, [address for address in selection.chosen if address not in extras])
    fix, blame, details = _export(settings), blaming(end.tasks), _evidence(selection)
    return SELECTION.warned(Cause.WRONG_INTERFACE, message, fix=fix, blame=blame, evidence=details), settings


def _hosts(ends: Mapping[int, Endpoint], indices: Sequence[int]) -> str:
    return host_ranges(ends[index].host for index in indices)


def _blame(ends: Mapping[int, Endpoint], indices: Sequence[int]) -> Blame:
    return blaming([task for index in indices for task in ends[index].tasks])


def _suspects(ends: Mapping[int, Endpoint], fault: Fault, failed: Collection[Pair]) -> list[tuple[str, Blame]]:
    """For each part of a fault: where it is, and the blame."""
    parts = []
    if culprits := set(fault.culprits):
        partners = sorted({end for pair in failed if not culprits.isdisjoint(pair) for end in pair} - culprits)
        named = _hosts(ends, fault.culprits)
        parts.append((f"between {named} and {counted(len(partners), 'other host')}", _blame(ends, fault.culprits)))
    for link in fault.links[:8]:
        ways = [pair for pair in (link, link[::-1]) if pair in failed]
        one, other = (ends[index].host for index in ways[0])
        where = f"between {one} and {other}" if len(ways) == 2 else f"from {one} to {other} (not the other way)"
        parts.append((where, _blame(ends, link)))
    if rest := fault.links[8:]:
        parts.append(
            (f"on {counted(len(rest), 'further link')}", _blame(ends, [index for link in rest for index in link]))
        )
    if fault.sides:
        sides = [_hosts(ends, side) for side in fault.sides[:4]]
        uplinks = Blame(candidates=[f"the uplink of {side}" for side in sides])
        parts.append((f"across a partition, {' | '.join(sides)},", uplinks))
    if fault.undecided:
        candidates = [*(ends[index].host for index in fault.undecided[:8]), "the network between them"]
        where = f"among {_hosts(ends, fault.undecided)} (no test can tell which is at fault)"
        parts.append((where, Blame(candidates=candidates)))
    return parts


def broken_paths(
    ends: Mapping[int, Endpoint], tested: Sequence[Pair], failures: Mapping[Pair, PathFailure], lossy: Collection[Pair]
) -> list[Finding]:
    """`lossy` are the paths that worked, but only after losing packets."""
    findings = []
    if losing := sorted(_losing(set(tested) - failures.keys(), lossy) & {end for pair in failures for end in pair}):
        message = f"{_hosts(ends, losing)} loses so many packets that some connections time out."
        findings.append(PATHS.failed(Cause.SLOW_HOST, message, blame=_blame(ends, losing)))
        tested = [pair for pair in tested if set(pair).isdisjoint(losing)]
        failures = {pair: failures[pair] for pair in tested if pair in failures}
    fault = localise(tested, failures)
    seen: dict[int | Pair, Counter[PathFailure]] = defaultdict(Counter)
    for pair, failure in failures.items():
        for part in (*pair, undirected(pair)):
            seen[part][failure] += 1

    def how(*parts: int | Pair) -> PathFailure | None:
        return next((failure for failure, _ in sum((seen[part] for part in parts), Counter()).most_common(1)), None)

    for failure, text in _FAILURES.items():
        alike = Fault(
            [end for end in fault.culprits if how(end) == failure],
            [link for link in fault.links if how(link) == failure],
            fault.sides if how(*(end for side in fault.sides for end in side)) == failure else [],
            fault.undecided if how(*fault.undecided) == failure else [],
        )
        cause, mtu = Cause.PEER_UNREACHABLE, ""
        if failure == "large-lost":
            indices = {index for pair, why in failures.items() if why == failure for index in pair}
            mtus = " and ".join(
                map(str, sorted({address.mtu for index in indices if (address := ends[index].address)}))
            )
            cause, mtu = Cause.MTU_MISMATCH, f" The hosts' MTU is {mtus}, and something on the way carries less."
        for where, blame in _suspects(ends, alike, failures):
            findings.append(PATHS.failed(cause, f"Connections {where} {text}.{mtu}", blame=blame))
    return findings


def _losing(worked: Collection[Pair], lossy: Collection[Pair]) -> set[int]:
    """The ends that lose packets on most of their paths, where their partners do not."""
    paths, losses = (Counter(end for pair in pairs for end in pair) for pairs in (worked, lossy))
    return {end for end in localise(worked, lossy).culprits if 2 * losses[end] > paths[end]}


def slow_paths(
    ends: Mapping[int, Endpoint], bottlenecks: Sequence[Bottleneck], slow: Collection[Pair]
) -> list[Finding]:
    """Bottlenecks of one kind and weight are told together."""
    carry_data = all(end.listening.sockets_carry_data for end in ends.values())
    alike: dict[tuple[Cause, bool], list[Bottleneck]] = {}
    for each in bottlenecks:
        if each.fault.sides or not each.may_be_by_design:
            cause = Cause.SLOW_HOST if each.fault.culprits else Cause.SLOW_LINK
            alike.setdefault((cause, each.crippling and carry_data), []).append(each)
    findings = []
    for (cause, fails), group in alike.items():
        hosts = sorted(end for each in group for end in each.fault.culprits)
        links = sorted(link for each in group for link in each.fault.links)
        parts = [(Fault(hosts, links), [each for each in group if each.fault.culprits or each.fault.links])]
        parts += [(each.fault, [each]) for each in group if each.fault.sides or each.fault.undecided]
        for fault, members in parts:
            for where, blame in _suspects(ends, fault, slow):
                finding = SPEED.failed(cause, f"TCP {where} {_compared(members)}.", blame=blame)
                findings.append(finding if fails else as_warning(finding))
    if most := [each for each in bottlenecks if each.may_be_by_design and not each.fault.sides]:
        indices = [end for each in most for end in each.fault.culprits or each.fault.undecided or each.pair]
        message = f"TCP between most hosts {_compared(most)}."
        fix = "If all hosts should have the same link speed, have the slower ones' cables and ports checked."
        candidates = [f"the links of {_hosts(ends, indices)}", "a few hosts that have faster links by design"]
        findings.append(SPEED.warned(Cause.SLOW_HOST, message, fix=fix, blame=Blame(candidates=candidates)))
    return findings


def _compared(bottlenecks: Sequence[Bottleneck]) -> str:
    rates = [each.rate for each in bottlenecks]
    span = " to ".join(dict.fromkeys(map(_rate_text, (min(rates), max(rates)))))
    expected = _rate_text(max(each.expected for each in bottlenecks))
    return f"runs at {span}, measured repeatedly, against {expected} elsewhere"


def all_slow(rate: float) -> Finding:
    message = (
        f"TCP between hosts runs at about {_rate_text(rate)}, and no pair is fast enough to show which is at fault."
    )
    fix = "Check each host's link speed with ethtool, and any rate limit on the network."
    candidates = ["the links of all hosts, or of all but one", "the network between them"]
    return SPEED.warned(Cause.SLOW_LINK, message, fix=fix, blame=Blame(candidates=candidates))


def even_speed(rates: Mapping[Pair, float]) -> Finding:
    return SPEED.passed(
        f"{_rate_text(min(rates.values()))} to {_rate_text(max(rates.values()))} between hosts, on one stream"
    )


def _rate_text(gbit_per_s: float) -> str:
    return f"{gbit_per_s:.1f} Gbit/s" if gbit_per_s >= 1 else f"{gbit_per_s * 1000:.0f} Mbit/s"
