"""Beside a running job: does it move, and if not, which rank is not where the others are?"""

from collections.abc import Sequence
from functools import partial

from preflight.model import Call, Decision, Gathered
from preflight.model.frozen import frozen
from preflight.runtime.context import Context
from preflight.runtime.plan import Stage
from preflight.stages.stacks import rules
from preflight.stages.stacks.facts import NodeSample
from preflight.stages.stacks.probes import sample_node


@frozen
class _Reply:
    done: bool
    world: int
    ranks: tuple[int, ...]
    """The training's ranks that this task reports for."""


def stage(pids: Sequence[int]) -> Stage:
    return Stage("stacks", (rules.READ, rules.COMPARE), partial(_run, pids))


def _run(pids: Sequence[int], context: Context) -> None:
    """A short sample is enough for a job that moves. One that seems not to gets a second, longer one."""
    short, long = (max(round(context.workers.op_timeout * share), 1) for share in (0.1, 0.5))
    roster: list[tuple[int, str]] = []

    def decide(seconds: int, last: bool, nodes: Gathered[NodeSample]) -> Decision[_Reply]:
        if not (last or rules.settled(nodes)):
            return Decision(replies=[_Reply(False, 0, ())] * len(nodes))
        findings = rules.readable(nodes)
        if not findings[0].fails():
            findings.append(rules.compare(nodes, seconds))
        ranks = rules.ranks_of(nodes)
        roster.extend((each.number, each.host) for each in ranks if each.number is not None)
        world, left = rules.world_of(ranks), {id(each.sample): each.number for each in ranks}
        own = ([left.get(id(each)) for each in node.samples] for _, node in nodes)
        return Decision(findings, [_Reply(True, world, tuple(n for n in each if n is not None)) for each in own])

    for name, seconds in (("first", short), ("second", long)):
        sample = _sample(context, pids, seconds)
        reply = context.gather(name, sample, NodeSample, partial(decide, seconds, name == "second"), _Reply)
        if reply.done:
            break
    if reply.world:
        context.report_as(reply.ranks, reply.world, roster)


def _sample(context: Context, pids: Sequence[int], seconds: int) -> NodeSample:
    if context.node.task.local_rank and not pids:  # The node's first task reads all of its ranks.
        return NodeSample()
    [outcome] = context.workers.run([Call(sample_node, pids, seconds)])
    fix = "A process that is stuck in the kernel cannot be read. Look for state D in `ps -eo pid,stat,wchan`."
    return outcome.value or NodeSample(problem=f"preflight {outcome.ending}.", fix=fix)
