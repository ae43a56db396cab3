"""The leader's side of the rounds."""

import contextlib
from collections.abc import Collection, Sequence

from preflight.model import Decision, Finding, TaskInfo, merged
from preflight.model.measurements import combined
from preflight.runtime import task_rules
from preflight.runtime.control import awaited, roll_rules, rounds, wire
from preflight.runtime.control.handle import HEADER_KEY, Rendezvous
from preflight.runtime.control.heartbeat import LEADER_KEY, HeartbeatSender, heartbeat_interval
from preflight.runtime.control.messages import JoinRequest
from preflight.runtime.control.monitor import RankMonitor
from preflight.runtime.control.rounds import TICK_S, Broadcast, Contribution, ControlGroup, ControlLost, Decide
from preflight.runtime.control.store import StoreLost, arrived
from preflight.runtime.participant import Participant
from preflight.runtime.task_rules import Stop

MAX_SHARED_FINDINGS = 20
"""Distinct findings sent to every task in one round, beside each check's worst. The summary has them all."""


class Leader(ControlGroup):
    """Followers are known by the number of their arrival, counted from 1. The leader is 0."""

    def __init__(self, rendezvous: Rendezvous, participant: Participant) -> None:
        state, supervisor, op_timeout = participant.state, participant.supervisor, participant.op_timeout
        self.group_address, self._participant = rendezvous.group_address, participant
        self._rendezvous, self._store, self._state, self._supervisor = rendezvous, rendezvous.store, state, supervisor
        self._strict, self._tasks = participant.config.strict, state.world_size
        self._requests = self._round = 0
        self._unread: set[int] = set()
        self._absent = frozenset(range(1, self._tasks))
        interval = heartbeat_interval(self._tasks, op_timeout)
        self._monitor = RankMonitor(rendezvous, op_timeout, interval)
        self._heartbeat = HeartbeatSender(self._store, LEADER_KEY, supervisor, interval)
        self._heartbeat.start(self._listen, self._on_stop)

    def new_requests(self) -> dict[int, JoinRequest]:
        """Those who have arrived since the last call."""
        count = min(self._store.add("arrivals", 0), 2 * self._tasks + 1024)
        # A task takes its number first, and may write under it much later, or never.
        numbers = sorted(self._unread.union(range(self._requests + 1, count + 1)))
        data = dict(zip(numbers, self._store.peek_many([f"roll/{number}" for number in numbers]), strict=True))
        self._requests, self._unread = count, {number for number in numbers if not data[number]}
        found = {}
        for number in data.keys() - self._unread:
            with contextlib.suppress(ValueError):
                found[number] = wire.decode(JoinRequest, data[number] or b"")
        if found:
            self._absent -= {request.task for request in found.values()}
            self._monitor.note_sockets()
        return found

    def admit(self, others: dict[int, tuple[JoinRequest, TaskInfo]], complete: bool, decision: Decision[bytes]) -> None:
        """End the roll call, which is round 0."""
        self.complete = complete
        self._monitor.admit(others)
        replies = dict(zip(others, decision.replies, strict=True))
        self._answer(Broadcast(list(decision.findings), complete=complete), replies)

    @property
    def peer_lost(self) -> bool:
        return bool(self._heartbeat.lost or self._monitor.lost)

    @property
    def aborting(self) -> bool:
        return self._heartbeat.beat.abort == self._round

    def request_abort(self) -> None:
        self._heartbeat.request_abort(self._round)

    def exchange(self, task: TaskInfo, post: Contribution, rule: Decide) -> tuple[Broadcast, bytes]:
        try:
            expected, posts = len(self._monitor.members), self._gather()
            news = self._file(posts.values(), post) + self._dismiss_lost(task) + self._latecomers(task)
            in_step = all(other.topic == post.topic for other in posts.values())
            aborted = len(self._monitor.members) < expected or not in_step
            if aborted and not any(found.fails() for found in (*news, *self._state.findings)):
                news.append(task_rules.internal_error(self._supervisor.step.stage, "the tasks fell out of step"))
            findings, replies = ([], {}) if aborted else self._rule(task, post, posts, rule)
            own_reply = replies.pop(0, b"")
            answer = Broadcast(self._shared(findings), self._shared(news), aborted, self.complete)
            self._answer(answer, replies)
        except StoreLost as lost:
            self.stop_heartbeat()
            raise ControlLost(self._store_lost(lost)) from None
        return answer, own_reply

    def _gather(self) -> dict[int, Contribution]:
        self._supervisor.ping()
        keys = {number: f"post/{self._round}/{number}" for number in self._monitor.members}
        posted, buried = self._store.watch(list(keys.values())), set[int]()
        while not arrived(posted, TICK_S):
            self._supervisor.enter("wait for the other tasks", waiting=True)
            if self._heartbeat.lost:
                raise self._heartbeat.lost
            if newly_lost := self._monitor.lost.keys() - buried:
                self._store.put_many({keys[number]: b"-" for number in newly_lost})  # Ends the wait in their stead.
                buried |= newly_lost
        posts = {}
        for number, data in zip(keys, self._store.get_many(list(keys.values())), strict=True):
            try:
                posts[number] = wire.decode(Contribution, data)
            except ValueError:
                self._monitor.lose(number, "garbled")
        return posts

    def _file(self, posts: Collection[Contribution], own: Contribution) -> list[Finding]:
        """Keep the followers' findings and measurements for the summary. Returns the failures, which all must hear."""
        state, findings = self._state, [found for post in posts for found in post.findings]
        if findings:
            state.job_findings = merged([*state.job_findings, *findings])
        state.job_measurements = combined([state.job_measurements, *(post.measurements for post in posts)])
        return [found for found in (*own.findings, *findings) if found.fails(self._strict)]

    def _dismiss_lost(self, task: TaskInfo) -> list[Finding]:
        others = [member.task for member in self._monitor.members.values()]
        if self._monitor.abandoned:
            self.stop_heartbeat()
            raise ControlLost(self._participant.stalled())
        new, earlier = self._monitor.dismiss()
        self.complete = self.complete and not new
        return task_rules.cut_off(self._supervisor.step.stage, task, others, new) or task_rules.lost(new, earlier)

    def _latecomers(self, task: TaskInfo) -> list[Finding]:
        if not (late := self.new_requests()):
            return []
        holders = {member.request.task: member.task for member in self._monitor.members.values()} | {0: task}
        return roll_rules.latecomers(list(late.values()), holders, self._tasks)

    def _rule(
        self, task: TaskInfo, own: Contribution, posts: dict[int, Contribution], rule: Decide
    ) -> tuple[Sequence[Finding], dict[int, bytes]]:
        facts = {0: (task, own.fact)} | {n: (self._monitor.members[n].task, post.fact) for n, post in posts.items()}
        order = sorted(facts, key=lambda number: facts[number][0].index)
        decision = rule([facts[number] for number in order])
        return decision.findings, dict(zip(order, decision.replies, strict=False))

    def _shared(self, findings: Sequence[Finding]) -> list[Finding]:
        once = sorted(merged(findings), key=lambda finding: (not finding.fails(), not finding.cause))
        self._state.job_findings += once[MAX_SHARED_FINDINGS:]
        worst = {finding.check: finding for finding in reversed(once)}
        return [each for index, each in enumerate(once) if index < MAX_SHARED_FINDINGS or worst[each.check] is each]

    def _answer(self, answer: Broadcast, replies: dict[int, bytes]) -> None:
        self._store.put_many({f"reply/{self._round}/{number}": reply for number, reply in replies.items()})
        self._round += 1
        self._store.put(f"answer/{self._round - 1}", wire.encode(answer))

    def _store_lost(self, lost: StoreLost) -> Finding:
        if self._rendezvous.borrowed:
            return task_rules.agent_lost(self._supervisor.step.stage, self._state.host, lost.silent)
        return task_rules.store_lost(self._supervisor.step.stage, self._rendezvous.name, lost.silent)

    def _listen(self) -> None:
        """After each beat: pass on an abort or a loss at once."""
        round_, beat = self._round, self._heartbeat.beat
        self._monitor.survey()
        beat.silent = self._monitor.silent
        beat.waiting_for = self._supervisor.waiting_for = self._awaited()
        if self._monitor.aborting_in(round_):
            beat.abort = round_
        if self.peer_lost:
            beat.peer_lost = round_
        if round_ in (beat.abort, beat.peer_lost):
            self._heartbeat.post()

    def _awaited(self) -> str:
        if self._round == 0:
            return awaited.absent(self._absent, self._participant.launch.task_hosts)
        if self._supervisor.waited_s < 2 * self._heartbeat.interval:  # The beats may be from before this wait.
            return ""
        others = [(member.task, member.last) for member in self._monitor.members.values()]
        return awaited.behind(others, self._heartbeat.interval)

    def _on_stop(self, stop: Stop) -> float:
        with contextlib.suppress(StoreLost):
            if stop.why != "error":  # It may have been the survey's.
                self._monitor.survey(urgent=True)
            gone = [loss for loss in self._monitor.lost.values() if loss.how == "gone"]
            self._state.findings += [self._participant.stalled()] if self._monitor.abandoned else task_rules.lost(gone)
            self._supervisor.save(self._state)
            self._heartbeat.beat.failures = self._shared([found for found in self._state.findings if found.fails()])
            self._heartbeat.sign_off(stop)
            return 1.5 * self._heartbeat.interval * bool(self._requests)  # Until every follower has looked.
        return 0

    def stop_heartbeat(self) -> None:
        self._heartbeat.stop()

    def exit_barrier(self) -> None:
        with contextlib.suppress(StoreLost):
            arrived(
                self._store.watch([f"bye/{number}" for number in self._monitor.members]), rounds.publishing_s(1) + 1
            )
            self._rendezvous.close()
            if self._rendezvous.borrowed:
                self._store.delete([key for key in self._store.list_keys() if key != HEADER_KEY])
                self._store.delete([HEADER_KEY])  # Last: the others leave when it goes.
