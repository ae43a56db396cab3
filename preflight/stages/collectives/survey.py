"""Carries out the leader's survey of pairs of nodes, in the job's group."""

from collections.abc import Callable
from dataclasses import field

from preflight.model import NOBODY, Blame, Call, Decision, Gathered, Outcome, TaskInfo
from preflight.model.frozen import frozen
from preflight.model.measurements import Measurements
from preflight.node import nccl_log
from preflight.runtime.context import Context
from preflight.stages.collectives import ping_pong
from preflight.stages.collectives.facts import PairReading, PairRound, Sweep
from preflight.stages.collectives.rules.slow_nodes import Survey, Turn
from preflight.stages.collectives.trial import Trial, group_timeout, seats_of, trial_of

_SMALLEST = 2**20
_LARGEST = {"nccl": 2**26, "gloo": 2**22}
_MESSAGE_S = 0.01
_FIRST, _RETRY = (3, 0.03), (12, 0.15)
"""The most messages in each direction, and the seconds after which no other is begun."""

_Readings = dict[int, list[PairReading | None]]
"""For each rank, one for each turn."""


@frozen
class _Orders:
    partners: dict[int, list[int | None]] = field(default_factory=dict)
    """For each rank, one for each turn. Empty once the survey is done."""
    retry: bool = False


@frozen
class _Links:
    gpus: list[str]
    p2p_peers: list[int]


def survey(context: Context, job: Trial) -> tuple[Trial | None, Blame]:
    """Returns the round that broke, if one did, and on the leader the ranks that are slow."""
    director, members, seats = _Director(), [result.member for result in job.own], seats_of(context)
    ranks, hops = [member.rank for member in members], nccl_log.read("\n".join(job.logs.values())).hops
    gpus = sorted({device.name for device in context.node.devices.values()})
    links = _Links(gpus, sorted({hop.target for hop in hops if hop.kind == "P2P"}))
    orders = context.gather("links", links, _Links, director.begin, _Orders)
    while orders.partners:
        order = _round(context, job.work, *(_RETRY if orders.retry else _FIRST))
        calls = [Call(ping_pong.measure, m, order, orders.partners[m.rank], seats[m.rank]) for m in members]
        with context.workers.group(calls, group_timeout(context), as_one=True, ranks=ranks) as outcomes:
            ended = [Outcome(None if each.ending else Sweep(), each.ending, each.partial) for each in outcomes]
            trial = trial_of(context, members, ended, list(map(context.workers.log_of, ranks)))
        if not trial.ok:
            return trial, NOBODY
        readings = {rank: each.value or [] for rank, each in zip(ranks, outcomes, strict=True)}
        orders = context.gather("rates", readings, _Readings, director.advance, _Orders)
    return None, director.blame


def _kinds(posts: Gathered[_Links]) -> list[tuple[TaskInfo, str]]:
    """Other GPUs come with other ports. And NVLink joins a rack's nodes many times faster than it does a stray one."""
    nodes = {rank: task.node for task, _ in posts for rank in task.ranks}
    racked = {task.node for task, own in posts if any(nodes.get(peer) != task.node for peer in own.p2p_peers)}
    return [(task, f"{own.gpus} {task.node in racked}") for task, own in posts]


def _round(context: Context, swept: Sweep, messages: int, window_s: float) -> PairRound:
    """Every rank has the same rows, and so chooses the same size: one that latency has little part in."""
    row = swept.others["send_recv"][-1]
    room = max(each.bytes for each in (row, *swept.rows))
    wanted = 1 << int(row.algbw_GBps * 1e9 * _MESSAGE_S).bit_length()
    size = max(_SMALLEST, min(wanted, _LARGEST[context.node.backend], room))
    return PairRound(size, messages, window_s, extra_s=min(8 * size / row.algbw_GBps / 1e9, 30))


class _Director:
    """On the leader: hands out the survey's rounds."""

    blame = NOBODY
    _turns: list[Turn]

    def begin(self, posts: Gathered[_Links]) -> Decision[_Orders]:
        self._survey = Survey(_kinds(posts))
        self._rounds = self._survey.rounds()
        return self._decision([task for task, _ in posts], lambda: next(self._rounds))

    def advance(self, posts: Gathered[_Readings]) -> Decision[_Orders]:
        sent = {rank: readings for _, own in posts for rank, readings in own.items()}
        readings = [
            {pair: min(filter(None, (sent[end][number] for end in pair)), key=lambda each: each.GBps) for pair in turn}
            for number, turn in enumerate(self._turns)
        ]
        return self._decision([task for task, _ in posts], lambda: self._rounds.send(readings))

    def _decision(self, tasks: list[TaskInfo], next_round: Callable[[], tuple[list[Turn], bool]]) -> Decision[_Orders]:
        try:
            self._turns, retry = next_round()
        except StopIteration:
            findings = self._survey.findings()
            if ranks := [rank for each in findings for rank in each.ranks]:
                self.blame = Blame(ranks, [host for each in findings for host in each.hosts])
            return Decision(findings, [_Orders()] * len(tasks), Measurements(node_rates=self._survey.node_rates()))
        partners = [{one: other for pair in turn for one, other in (pair, pair[::-1])} for turn in self._turns]
        return Decision(
            replies=[_Orders({rank: [each.get(rank) for each in partners] for rank in t.ranks}, retry) for t in tasks]
        )
