"""A follower's side of the rounds, and its watch over the leader."""

import contextlib
import time
from collections.abc import Sequence

from preflight.model import Finding, TaskInfo
from preflight.model.launch import TcpAddress
from preflight.runtime import task_rules
from preflight.runtime.control import awaited, rounds, wire
from preflight.runtime.control.handle import HEADER_KEY, Rendezvous
from preflight.runtime.control.heartbeat import LEADER_KEY, HeartbeatSender, LastHeartbeat, heartbeat_interval
from preflight.runtime.control.messages import JoinRequest
from preflight.runtime.control.rounds import TICK_S, Broadcast, Contribution, ControlGroup, ControlLost, Decide
from preflight.runtime.control.store import StoreLost, arrived
from preflight.runtime.participant import Participant
from preflight.runtime.process.children import wait_readable
from preflight.runtime.task_rules import How, Loss, Stop
from preflight.system import clock
from preflight.system.sockets import try_connect


class Follower(ControlGroup):
    def __init__(self, rendezvous: Rendezvous, participant: Participant, leader: TaskInfo) -> None:
        """`leader` is what is known of it before the roll call."""
        state, supervisor, op_timeout = participant.state, participant.supervisor, participant.op_timeout
        self.group_address, self.leader, self._participant = rendezvous.group_address, leader, participant
        self._rendezvous, self._store, self._state, self._supervisor = rendezvous, rendezvous.store, state, supervisor
        self._op_timeout = op_timeout
        self._last: LastHeartbeat | None = None
        self._leader_silent = self._given_up = False
        self._round = 0
        self._number = self._store.add("arrivals", 1)
        interval = heartbeat_interval(state.world_size, op_timeout)
        self._heartbeat = HeartbeatSender(self._store, f"beat/{self._number}", supervisor, interval)
        self.tick_s = max(TICK_S, interval / 2)

    def arrive(self, request: JoinRequest, deadline: float) -> tuple[Broadcast, bytes] | None:
        """Take part in the roll call, which is round 0. None if no leader has shown itself by the deadline."""
        try:
            self._heartbeat.start(self._listen, self._on_stop)
            last = {"full": b"1"} if self._number >= request.world - 1 else {}
            return self._round_trip({f"roll/{self._number}": wire.encode(request)} | last, "roll call", deadline)
        except StoreLost as lost:
            raise self._lost(lost) from None

    @property
    def peer_lost(self) -> bool:
        beat = self._last.beat if self._last else None
        return bool(
            self._heartbeat.lost
            or self._leader_silent
            or self._given_up
            or (beat and (beat.stop or beat.peer_lost == self._round))
        )

    @property
    def aborting(self) -> bool:
        return self._round in (self._heartbeat.beat.abort, self._last and self._last.beat.abort)

    def request_abort(self) -> None:
        self._heartbeat.request_abort(self._round)

    def exchange(self, task: TaskInfo, post: Contribution, rule: Decide) -> tuple[Broadcast, bytes]:
        try:
            self._supervisor.ping()
            self._check_leader()
            values = {f"post/{self._round}/{self._number}": wire.encode(post)}
            answered = self._round_trip(values, "wait for the other tasks")
        except StoreLost as lost:
            raise self._lost(lost) from None
        assert answered
        return answered

    def _round_trip(
        self, values: dict[str, bytes], step: str, deadline: float = float("inf")
    ) -> tuple[Broadcast, bytes] | None:
        own = f"{self._round}/{self._number}"
        answered = self._store.request(values, f"answer/{self._round}", f"reply/{own}")
        while not arrived(answered, self.tick_s):
            self._supervisor.enter(step, waiting=True)
            self._check_leader()
            if not self._last and clock.now() > deadline:
                return None
        data, reply = answered.result()
        try:
            answer = wire.decode(Broadcast, data)
        except ValueError:
            self._heartbeat.sign_off("garbled")  # Or the leader would take this task's exit for a crash.
            self.stop_heartbeat()
            raise ControlLost(*self._blame_leader("garbled")) from None
        if self._rendezvous.borrowed:
            self._store.delete([f"post/{own}", f"reply/{own}"])
        self._round += 1
        self.complete = answer.complete
        return answer, reply or b""

    def _listen(self) -> None:
        if data := self._store.peek(LEADER_KEY):
            self._last = self._last or LastHeartbeat()
            self._last.update(data)
            self._given_up |= self._was_frozen and self._number in self._last.beat.silent
            if self._supervisor.waited_s > 2 * (interval := self._heartbeat.interval):
                leader = awaited.behind([(self.leader, self._last)], interval)
                self._supervisor.waiting_for = self._last.beat.waiting_for or leader
        self._leader_silent = bool(self._last and self._last.silent_s > self._op_timeout)

    @property
    def _was_frozen(self) -> bool:
        """For so long that the leader, unless it was suspended too, may have given this task up."""
        return (self._last or LastHeartbeat()).missed_s > self._op_timeout / 2

    def _check_leader(self) -> None:
        if self._given_up:
            raise self._give_up([self._participant.stalled()])
        if self._last and self._last.beat.stop:
            raise self._lost(StoreLost(silent=False))
        if self._heartbeat.lost:
            raise self._heartbeat.lost
        if self._leader_silent:
            raise self._give_up(self._blame_leader("silent"))

    def _give_up(self, findings: Sequence[Finding]) -> ControlLost:
        """Closing the liveness socket shows a leader that thaws later that this task left, and did not freeze."""
        self.stop_heartbeat()
        if self._rendezvous.liveness_socket:
            self._rendezvous.liveness_socket.close()
        return ControlLost(*findings)

    def _blame_leader(self, how: How) -> Sequence[Finding]:
        # A store that the leader hosts is silent only while the leader is frozen. Any other is once it has left, too.
        if self._was_frozen and (how == "gone" or (how == "silent" and not self._rendezvous.hosted)):
            return [self._participant.stalled()]
        last = self._last or LastHeartbeat()
        return task_rules.lost([Loss(self.leader, how, last.beat.stage, last.beat.step, last.silent_s)])

    def _lost(self, lost: StoreLost) -> ControlLost:
        """Tell a leader that was stopped, died or froze from a network that failed."""
        self.stop_heartbeat()
        self._supervisor.tick()
        stage, address = self._supervisor.step.stage, self._rendezvous.address
        if self._last and (beat := self._last.beat).stop:
            broke = isinstance(beat.stop, Stop) and beat.stop.why == "error"
            return ControlLost(*beat.failures, *(self._blame_leader(beat.stop) if broke or not beat.failures else ()))
        if lost.silent:
            # The kernel still accepts connections for a process that is frozen.
            tcp = isinstance(address, TcpAddress) and address
            answer = try_connect(tcp.host, tcp.port or 0, 1.5) if tcp else "filtered"
            if isinstance(answer, str) and answer != "refused":
                here, there = self._state.host, self.leader.host
                return ControlLost(task_rules.store_unreachable(stage, self._rendezvous.name, here, there))
        if self._rendezvous.borrowed and (lost.silent or not self._was_frozen):
            return ControlLost(task_rules.agent_lost(stage, self.leader.host, lost.silent))
        return self._give_up(self._blame_leader("silent" if lost.silent else "gone"))

    def _on_stop(self, stop: Stop) -> float:
        with contextlib.suppress(StoreLost):
            self._heartbeat.sign_off(stop)
            time.sleep(rounds.STOP_NOTICE_S / 4)
            self._listen()
        if self._last:
            self._state.findings += self._last.beat.failures
            self._supervisor.save(self._state)
        return 0

    def stop_heartbeat(self) -> None:
        self._heartbeat.stop()

    def exit_barrier(self) -> None:
        """Leave only once the leader has, or the training that follows would connect to a dying store."""
        with contextlib.suppress(StoreLost):
            self._store.put(f"bye/{self._number}", b"1")
            if self._rendezvous.hosted:
                wait_readable([self._rendezvous.liveness_socket], None)  # The supervisor limits this wait.
                return
            deadline, pause = clock.now() + rounds.exit_barrier_s(self._state.world_size), 0.002
            present = self._rendezvous.leader_present or (lambda: bool(self._store.peek(HEADER_KEY)))
            while present() and clock.now() < deadline:  # Nothing can wait for a deletion.
                time.sleep(pause := min(pause * 1.5, 0.25))
