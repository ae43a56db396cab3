"""Predict the backend's interface, then test the paths between hosts on it."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import field
from functools import partial

from preflight.model import Decision, Gathered, TaskInfo, checks_in
from preflight.model.frozen import frozen
from preflight.model.measurements import Measurements
from preflight.node import interfaces
from preflight.node.nccl_settings import rules_version
from preflight.node.rdma import usable_ports
from preflight.runtime.context import Context
from preflight.runtime.plan import Stage
from preflight.runtime.process.children import in_background
from preflight.stages.interface import probes as paths
from preflight.stages.interface.facts import Listener, PathTest, Reading, Selection
from preflight.stages.interface.rules import choice, findings
from preflight.stages.interface.rules.survey import PathSurvey
from preflight.system import clock, identity


@frozen
class Orders:
    probes: list[PathTest]
    done: bool = False
    at_fault: bool = False
    better_interface: dict[str, str] = field(default_factory=dict)


def run(context: Context) -> None:
    node, selection = context.node, select(context)
    token = node.job.instance
    with closing(paths.Responder(token, node.task.index, context.workers.op_timeout)) as responder:
        over_rdma = node.backend == "nccl" and usable_ports(node.rdma, node.nccl_settings)
        listening = Listener(selection, identity.network(), responder.port, sockets_carry_data=not over_rdma)
        survey_paths(context, listening, lambda probe: clock.undisturbed(lambda: paths.measure(probe, token)))


STAGE = Stage("interface", checks_in(findings), run)


def select(context: Context) -> Selection:
    def looked_up(look: Callable[[], str | None]) -> str | None:
        future = in_background(look)
        answered = context.workers.wait("look up this host's address", future, context.workers.op_timeout)
        return future.result() if answered else None

    settings = context.node.nccl_settings
    addresses, host = interfaces.addresses(), choice.comm_id_host(settings)
    comm_id = looked_up(partial(interfaces.first_address, host)) if host else None
    choices = {
        "nccl": choice.nccl_choice(addresses, settings, rules_version(context.node.versions.get("nccl")), comm_id)
    }
    if context.node.backend == "gloo":
        spec = os.environ.get("GLOO_SOCKET_IFNAME", "")
        choices["gloo"] = choice.gloo_choice(
            addresses, spec, None if len(spec) > 1 else looked_up(interfaces.own_address)
        )
    return choice.selection(context.node.backend, addresses, choices, settings)


def survey_paths(context: Context, listening: Listener, measure: Callable[[PathTest], Reading]) -> None:
    """Make the probes that the leader orders, round by round, until it has its findings."""
    director = _Director(context)
    orders = context.gather("listeners", listening, Listener, director.begin, Orders)
    while not orders.done:
        readings = in_background(partial(_all, measure, orders.probes))
        context.workers.wait("test the paths between hosts", readings)
        orders = context.gather("readings", readings.result(), list[Reading], director.advance, Orders)
    context.node.better_interface = orders.better_interface
    if listening.selection.chosen and not orders.at_fault:
        context.report(findings.chosen(listening.selection))


def _all(measure: Callable[[PathTest], Reading], probes: list[PathTest]) -> list[Reading]:
    if len(probes) < 2:
        return list(map(measure, probes))
    with ThreadPoolExecutor(128) as pool:
        return list(pool.map(measure, probes))


class _Director:
    """On the leader: hands out the survey's rounds."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._orders: dict[int, list[PathTest]] = {}

    def begin(self, posts: list[tuple[TaskInfo, Listener]]) -> Decision[Orders]:
        config = self._context.config
        # A path that fails is tried twice, and both tries fit in the op timeout.
        patience_s = min(self._context.workers.op_timeout / 2, 5)
        self._survey = PathSurvey(posts, patience_s, config.all_pairs, self._context.wants(findings.SPEED))
        self._rounds = self._survey.rounds()
        return self._decision([task for task, _ in posts], lambda: next(self._rounds))

    def advance(self, posts: Gathered[list[Reading]]) -> Decision[Orders]:
        readings = {
            probe: reading
            for task, posted in posts
            for probe, reading in zip(self._orders[task.index], posted, strict=True)
        }
        return self._decision([task for task, _ in posts], lambda: self._rounds.send(readings))

    def _decision(self, tasks: list[TaskInfo], next_round: Callable[[], list[PathTest]]) -> Decision[Orders]:
        self._orders = {task.index: [] for task in tasks}
        try:
            for probe in next_round():
                self._orders[probe.source].append(probe)
        except StopIteration:
            cures = self._survey.better_interfaces
            done = [Orders([], True, task.index in cures, cures.get(task.index, {})) for task in tasks]
            return Decision(self._survey.findings, done, Measurements(paths=self._survey.paths))
        return Decision(replies=[Orders(probes) for probes in self._orders.values()])
