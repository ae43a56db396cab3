"""One task's part in the job: what it records, and what it exchanges with the others."""

from collections.abc import Callable, Sequence
from typing import Any

from preflight.config import Config
from preflight.model import Finding, Gathered
from preflight.model.job import Decision, RankAssignment, TaskInfo
from preflight.model.launch import Launch
from preflight.model.measurements import Measurements, combined
from preflight.node.facts import Node
from preflight.runtime.control import wire
from preflight.runtime.control.rounds import Contribution, ControlGroup, ControlLost, StageAborted
from preflight.runtime.plan import Plan
from preflight.runtime.process.supervisor_client import SupervisorClient
from preflight.runtime.state import RunState
from preflight.runtime.task_rules import Stop, stopped
from preflight.runtime.workers import Workers
from preflight.system import clock


class Participant:
    def __init__(self, config: Config, launch: Launch, plan: Plan, state: RunState, supervisor: SupervisorClient):
        self.config, self.launch, self.plan, self.state, self.supervisor = config, launch, plan, state, supervisor
        self.host, self.op_timeout, self.started = state.host, config.op_seconds(launch.world), clock.now()
        self.control = ControlGroup()
        self.workers = Workers(self)
        alone = TaskInfo(launch.rank, self.host, "", 0, launch.local_rank or 0, (RankAssignment(launch.rank, None),))
        self.node = Node(config, launch, alone, self.workers.run)
        self._unshared, self._unshared_measurements = list(state.findings), Measurements()

    def report(self, *findings: Finding) -> None:
        """Record findings about this task. A warning or failure blames its host, and its ranks unless it names some."""
        ranks = list(self.node.task.ranks)
        blames = ({"hosts": [self.host], "ranks": each.ranks or ranks} if each.cause else {} for each in findings)
        self.record(*(each.model_copy(update=blame) for each, blame in zip(findings, blames, strict=True)))

    def record(self, *findings: Finding) -> None:
        """Record findings as they are."""
        if kept := self.plan.kept(findings):
            self._unshared += kept
            self.save(kept)

    def save(self, shared: Sequence[Finding] = ()) -> None:
        """Send the state to the supervisor, with any findings that the leader already has."""
        self.state.findings += shared
        self.supervisor.save(self.state)

    def measure(self, measurements: Measurements) -> None:
        self.state.measurements = combined([self.state.measurements, measurements])
        self._unshared_measurements = combined([self._unshared_measurements, measurements])
        self.save()

    def remove_at_exit(self, *paths: object) -> None:
        self.state.temporary_paths.update(map(str, paths))
        self.save()

    def assign(self, task: TaskInfo) -> None:
        """Adopt the roll call's numbering. What was blamed on this task so far moves to its new ranks."""

        def moved(finding: Finding) -> Finding:
            mine = finding.hosts == [self.host] and tuple(finding.ranks) == self.node.task.ranks
            return finding.model_copy(update={"ranks": list(task.ranks)}) if mine else finding

        self.state.findings = [moved(finding) for finding in self.state.findings]
        self._unshared = [moved(finding) for finding in self._unshared]
        self.node.task, self.state.ranks = task, task.ranks
        self.save()

    def stalled(self) -> Finding:
        """This task was frozen, and the others have given it up."""
        return stopped(Stop("stall"), self.supervisor.step.stage, self.supervisor.step.name, self.state.blame)

    def exchange(self, name: str, fact: object, kind: Any, decide: Callable[[Gathered[Any]], Decision[Any]]) -> bytes:
        """One round. The leader's findings are recorded on every task. Returns its reply to this one."""

        def on_leader(posts: list[tuple[TaskInfo, str]]) -> Decision[bytes]:
            decision = decide(Gathered((task, wire.decode(kind, text)) for task, text in posts))
            if decision.measurements:
                self.state.measurements = combined([self.state.measurements, decision.measurements])
            return Decision(self.plan.kept(decision.findings), [wire.encode(reply) for reply in decision.replies])

        topic = f"{self.supervisor.step.stage}/{name}"
        post = Contribution(topic, wire.encode(fact).decode(), self._unshared, self._unshared_measurements)
        if self.control.group_address:  # Alone, they are kept for the control group that the roll call will bring.
            self._unshared, self._unshared_measurements = [], Measurements()
        try:
            answer, reply = self.control.exchange(self.node.task, post, on_leader)
        except ControlLost as lost:
            self.control = ControlGroup()
            self.save(lost.findings)
            raise StageAborted from None
        if answer.failures or answer.findings or self.state.leads:  # The leader has also filed the others' posts.
            self.save([*answer.failures, *answer.findings])
        if answer.aborted:
            raise StageAborted
        return reply
