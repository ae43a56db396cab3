"""Are the fabric's ports up, alike on every host, and within NCCL's reach?"""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from preflight.model import Cause, Gathered, Result, blaming, cross_check, failed, local_check, passed, skipped, warned
from preflight.model.frozen import frozen
from preflight.model.text import counted
from preflight.node.facts import Node
from preflight.node.rdma import Port, active, chosen_ports, ports_text, turned_off_by, usable_ports
from preflight.stages.transport.rules.ports import is_stuck, repair, states, states_text


@frozen
class Rails:
    """The rates, in Gb/s, of the ports that NCCL can use on a host."""

    rates: tuple[float, ...] = ()

    def __str__(self) -> str:
        return f"{counted(len(self.rates), 'usable RDMA port')}" + (
            f" ({sum(self.rates):g} Gb/s)" if self.rates else ""
        )


def rails(node: Node) -> Rails:
    return Rails(tuple(sorted(port.gbit_per_s for port in node.rdma_ports)))


class Hindrance(NamedTuple):
    """What keeps NCCL from all of some ports."""

    why: str
    fix: str
    asked: bool = False
    """The user's own setting asks for that."""


@local_check("transport.infiniband", "Are the fabric's ports up, and may NCCL use them?")
def ports(node: Node) -> Result:
    """It only warns of a fall-back to sockets: `transport.used` sees whether there is one."""
    if node.backend == "gloo" or node.job.nodes < 2:
        return skipped("gloo uses only TCP" if node.backend == "gloo" else "one node")
    rdma, settings = node.rdma, node.nccl_settings
    if rdma.trouble:
        return warned(Cause.IB_ERROR, f"Reading the RDMA ports {rdma.trouble}.")
    usable, evidence = usable_ports(rdma, settings), states(rdma.ports)
    if settings.get("NCCL_NET", "").upper() == "IB" and not any(port.fabric.verbs for port in usable):
        why = (hindrance([port for port in rdma.ports if port.fabric.verbs], settings) or ["there is none"])[0]
        message = f"NCCL_NET=IB forbids sockets, and NCCL can use no InfiniBand or RoCE port: {why}."
        return failed(Cause.IB_ERROR, message, fix="unset NCCL_NET  # or repair the ports that ibstat shows")
    if not rdma.ports:
        return skipped("no fabric port")
    if all(port.state == "DOWN" and not port.fabric.dedicated for port in rdma.ports):
        return skipped("no RoCE port is connected", evidence=evidence)
    chosen = chosen_ports(rdma.ports, settings)
    if not usable and (found := hindrance(rdma.ports, settings)):
        cause = Cause.IB_ERROR if chosen and not active(chosen) and not found.asked else Cause.SLOW_TRANSPORT
        return warned(cause, f"NCCL will use sockets and not RDMA: {found.why}.", fix=found.fix, evidence=evidence)
    named = bool(settings.get("NCCL_IB_HCA")) and not settings["NCCL_IB_HCA"].startswith("^")
    if stuck := [port for port in chosen if is_stuck(port) or (named and port.state == "DOWN")]:
        message = f"NCCL will do without {states_text(stuck)}."
        return warned(Cause.IB_ERROR, message, fix=repair(stuck), evidence=evidence)
    return passed(ports_text(usable), evidence=evidence)


@cross_check(
    "transport.infiniband-peers",
    "Has each host as many fabric ports, as fast, as the others?",
    fact=rails,
    otherwise="needs two hosts, and RDMA",
)
def peers(posts: Gathered[Rails]) -> list[Result]:
    """Hosts that fall short of the most common set-up, or of the better one where there is a tie."""
    votes = Counter({task.node: each for task, each in posts}.values())
    if votes.total() < 2 or not any(each.rates for each in votes):
        return []
    usual = max((each for each in votes if each.rates), key=lambda each: (votes[each], sum(each.rates)))
    short = [
        warned(Cause.IB_ERROR, f"This host has {each}, and its peers have {usual}.", blame=blaming([task]))
        for task, each in posts
        if sum(each.rates) < sum(usual.rates)
    ]
    return short or [passed(f"each host has {usual}")]


def hindrance(some: Sequence[Port], settings: Mapping[str, str]) -> Hindrance | None:
    """None if NCCL may use one of them, or if there are none."""
    if not some:
        return None
    names = [turned_off_by(settings, port.fabric) for port in active(some) or some]
    if all(names) and (name := names[0]):
        return Hindrance(f"{name}={settings[name]} turns it off", f"unset {name}", asked=True)
    if not (chosen := chosen_ports(some, settings)):
        why = f"NCCL_IB_HCA={settings['NCCL_IB_HCA']} selects none of {', '.join(map(str, some))}"
        return Hindrance(why, "unset NCCL_IB_HCA", asked=settings["NCCL_IB_HCA"].startswith("^"))
    if not active(chosen):
        return Hindrance(f"it finds only {states_text(chosen)}", repair(chosen))
    allowed = [port for port in active(chosen) if not turned_off_by(settings, port.fabric)]
    if not allowed or not all(port.lacks for port in allowed):
        return None
    port = allowed[0]
    fix = f"Give the job {port.fabric.devices}." if str(port.lacks).startswith("/dev") else port.fabric.install
    return Hindrance(f"this process lacks {port.lacks}", fix)
