"""Did a port's error counters rise while the collectives ran? What they held before may be months old."""

from collections.abc import Mapping, Sequence

from preflight.model import Blame, Cause, Check, Finding, TaskInfo, blaming, merged
from preflight.model.frozen import frozen
from preflight.model.text import clipped, counted, host_ranges
from preflight.node.rdma import Port

ERRORS = Check(
    "transport.port-errors",
    "Did the fabric's ports carry the sweep without errors?",
    otherwise="no rank used a fabric",
)

Counters = Mapping[tuple[str, str], int]
"""By port and counter."""

_FULL = {"counters/link_downed": 255, "counters/link_error_recovery": 255, "counters/symbol_error": 65535}
"""InfiniBand's counters stop at their largest value."""


@frozen
class Rises:
    """On one node. Each is a text such as "symbol_error by 12 on mlx5_0:1"."""

    ports: int = 0
    """Those with a counter that could be read twice."""
    link_errors: tuple[str, ...] = ()
    timeouts: tuple[str, ...] = ()
    full: tuple[str, ...] = ()
    repair: str = ""


def rises(ports: Sequence[Port], before: Counters, after: Counters) -> Rises:
    rose = {key: after[key] - count for key, count in before.items() if key in after}

    def over(port: Port, limits: Mapping[str, int]) -> list[str]:
        by = {name: rose.get((str(port), name), 0) for name in limits}
        return [f"{name.partition('/')[2]} by {by[name]} on {port}" for name in limits if by[name] >= limits[name]]

    return Rises(
        len({port for port, _ in rose}),
        tuple(text for port in ports for text in over(port, port.fabric.link_errors)),
        tuple(text for port in ports for text in over(port, port.fabric.timeouts)),
        tuple(f"{name.partition('/')[2]} on {port}" for port, name in rose if before[port, name] == _FULL.get(name)),
        ports[0].fabric.repair if ports else "",
    )


def judge(posts: Sequence[tuple[TaskInfo, Rises]]) -> list[Finding]:
    """A sender times out when the fault is anywhere on its path, so timeouts alone convict no host."""
    if faults := [
        ERRORS.warned(
            Cause.IB_ERROR,
            f"Error counters rose while the collectives ran: {clipped(', '.join(node.link_errors), 400)}.",
            fix=node.repair,
            blame=blaming([other for other, _ in posts if other.node == task.node]),
        )
        for task, node in posts
        if node.link_errors
    ]:
        return merged(faults)
    if waited := {task.host: node for task, node in posts if node.timeouts}:
        host, worst = max(waited.items(), key=lambda item: len(item[1].timeouts))
        message = (
            f"Packets from {host_ranges(waited)} went unanswered and were sent again. {host}: {worst.timeouts[0]}."
        )
        blame = Blame(candidates=[host_ranges(waited), "their peers", "the switches between them"])
        return [ERRORS.warned(Cause.IB_ERROR, message, fix=worst.repair, blame=blame)]
    if not (ports := sum(node.ports for _, node in posts)):
        return [ERRORS.skipped("no port has error counters that can be read")]
    full = [f"{task.host}: {name}" for task, node in posts for name in node.full]
    but = f"; {len(full)} at their maximum cannot rise until `perfquery -R` clears them" if full else ""
    return [ERRORS.passed(f"no error counter rose on {counted(ports, 'port')}{but}", evidence={"full": full[:32]})]
