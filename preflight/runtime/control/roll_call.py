"""The roll call, from the leader's side and from a follower's."""

import secrets
import time
import zlib
from collections.abc import Callable, Sequence
from dataclasses import replace

from preflight.model.findings import Finding
from preflight.model.job import Decision, Job, RankAssignment, TaskInfo
from preflight.model.launch import TcpAddress
from preflight.runtime import task_rules
from preflight.runtime.control import roll_rules, store_rules, wire
from preflight.runtime.control.follower import Follower
from preflight.runtime.control.handle import HEADER_KEY, Rendezvous, RunHeader, read_header
from preflight.runtime.control.leader import Leader
from preflight.runtime.control.messages import JoinReply, JoinRequest, Roll, SideReply
from preflight.runtime.control.rounds import TICK_S, ControlLost
from preflight.runtime.control.side_channel import SideChannel
from preflight.runtime.control.store import StoreLost, arrived
from preflight.runtime.participant import Participant
from preflight.system import clock, identity
from preflight.system.sockets import connection_name

SIDE_CHANNEL_AFTER_S = 1.0
_STRAGGLERS_S = 3.0
"""When a failure is already certain, the wait for each further task, so that it hears the cause too."""


def _as_read_now(request: JoinRequest) -> JoinRequest:
    return replace(request, clock=request.clock - time.monotonic())


class RollCall:
    def __init__(self, participant: Participant) -> None:
        self.participant, self.launch = participant, participant.launch
        self.started = clock.now()
        self._paused_s = clock.paused_s()
        self._join_s = participant.config.join_seconds(self.started - participant.started, self.launch.kubernetes)
        self.header = RunHeader(secrets.token_hex(6), participant.launch.world, participant.host)
        self.side_channel = SideChannel(participant.launch.run_id)
        self.admitted = False
        participant.assign(roll_rules.assign_ranks([self._request()], numbered=False)[0])

    @property
    def deadline(self) -> float:
        """The join timeout begins anew whenever a task says that it is still starting."""
        return max(self.started, self.side_channel.starting_at) + self._join_s

    def keep_waiting(self) -> None:
        self.side_channel.starting_at = clock.now()

    @property
    def waited_s(self) -> float:
        return clock.now() - self.started

    def _request(self, rendezvous: Rendezvous | None = None) -> JoinRequest:
        participant, launch, socket = self.participant, self.launch, rendezvous and rendezvous.liveness_socket
        return JoinRequest(
            launch.rank,
            launch.world,
            participant.host,
            identity.machine(),
            identity.network(),
            gpus=len(participant.node.usable),
            gpu_set=zlib.crc32("".join(sorted(device.uuid for device in participant.node.usable)).encode()),
            nproc=participant.config.nproc_per_node,
            one_rank=launch.one_rank or (launch.local_world or 1) > 1,
            local_rank=launch.local_rank,
            device=launch.device,
            patience_s=self.deadline - clock.now(),
            liveness_socket=connection_name(*socket.getsockname()[:2]) if socket else "",
            clock=time.time(),
        )

    def announce(self, failures: Sequence[Finding]) -> None:
        """Task 0 cannot host the store: tell those who come looking."""
        self.side_channel.reply = SideReply(tuple(failures), final=True)
        patience_s, asked_at = min(_STRAGGLERS_S, self.participant.op_timeout), clock.now()
        while len(self.side_channel.side_requests) < self.launch.world - 1 and clock.now() < self.deadline:
            self.side_channel.open()  # At first, the announcer of a runner that was just killed may have the port.
            self.participant.supervisor.enter("tell the other tasks")
            if self.side_channel.asked.wait(TICK_S):
                self.side_channel.asked.clear()
                asked_at = clock.now()
            elif clock.now() > asked_at + patience_s:
                return

    def attend(self, rendezvous: Rendezvous, reconsider: Callable[[Roll], Roll] = lambda taken: taken) -> None:
        """Join the control group at a store. `reconsider` lets the leader reread a roll call with gaps."""
        participant = self.participant
        participant.state.store, participant.state.leads = rendezvous.name, rendezvous.leads
        participant.state.port = rendezvous.address.port if isinstance(rendezvous.address, TcpAddress) else None
        participant.save()
        try:
            if rendezvous.leads:
                self._lead(rendezvous, reconsider)
            else:
                self._follow(rendezvous)
        except StoreLost as lost:
            participant.record(task_rules.store_lost("rendezvous", rendezvous.name, lost.silent))
        except ControlLost as lost:
            participant.record(*lost.findings)

    def _lead(self, rendezvous: Rendezvous, reconsider: Callable[[Roll], Roll]) -> None:
        participant = self.participant
        if rendezvous.borrowed:
            rendezvous.store.put(HEADER_KEY, wire.encode(self.header))
        leader = Leader(rendezvous, participant)
        requests = self._gather(leader, rendezvous)
        present, absent = list(requests.values()), self.side_channel.side_requests
        taken = reconsider(roll_rules.take_roll(present, absent, self.launch, rendezvous.name, self.waited_s))
        clocks = dict(zip(taken.tasks, (request.clock for request in requests.values()), strict=True))
        findings = [*taken.findings, roll_rules.clocks(clocks, clock.paused_s() - self._paused_s)]
        if taken.complete and participant.config.expect_nodes:
            findings.append(roll_rules.node_count(taken.tasks, participant.config.expect_nodes))
        job = Job(taken.world_size, len({task.node for task in taken.tasks}), self.header.instance)
        hosts = self._task_hosts(present, taken) if self.launch.keep_nodes else ()
        own, *others = (JoinReply(task, taken.tasks[0], job, self.launch.report_id, hosts) for task in taken.tasks)
        members = dict(zip(requests, zip(requests.values(), taken.tasks, strict=True), strict=True))
        del members[0]
        leader.admit(members, taken.complete, Decision(findings, [wire.encode(other) for other in others]))
        participant.state.roster = [(rank, task.host) for task in taken.tasks for rank in task.ranks]
        participant.state.absent = taken.absent
        participant.control = leader
        self._admit(own, findings)

    def _task_hosts(self, present: Sequence[JoinRequest], taken: Roll) -> tuple[str, ...]:
        """A task that is absent is known by the launcher's name for its host, which may lack the domain."""
        known, given = {request.task: request.host for request in present}, self.launch.task_hosts
        own_names = {given[number]: host for number, host in known.items() if number < len(given)}
        known |= {number: own_names.get(host, host) for number, host in taken.absent if host}
        return tuple(known.get(number, "") for number in range(self.launch.world))

    def _gather(self, leader: Leader, rendezvous: Rendezvous) -> dict[int, JoinRequest]:
        """Wait until all have come, a failure is certain, or the first task's join timeout ends."""
        requests, deadline, last_news = {0: self._request()}, self.deadline, clock.now()
        full = rendezvous.store.watch(["full"])
        while True:
            self.participant.supervisor.enter("roll call")
            if new := leader.new_requests():
                last_news = clock.now()
                deadline = min(deadline, last_news + min(request.patience_s for request in new.values()))
                requests |= {number: _as_read_now(request) for number, request in new.items()}
            present, side_requests = list(requests.values()), self.side_channel.side_requests
            missing = roll_rules.missing_tasks(present)
            quiet_s = _STRAGGLERS_S if len(present) < self.launch.world else _STRAGGLERS_S / 2
            certain = roll_rules.contradictory(present) and clock.now() - last_news > quiet_s
            if (
                certain
                or clock.now() > max(deadline, self.side_channel.starting_at + self._join_s)
                or all(index in side_requests and side_requests[index].failures for index in missing)
            ):
                break
            if self.waited_s > SIDE_CHANNEL_AFTER_S and isinstance(rendezvous.address, TcpAddress):
                kept_out = [index for index in missing if index in side_requests and side_requests[index].filtered]
                failures = roll_rules.absences(kept_out, present, side_requests, self.launch, rendezvous.name)
                self.side_channel.reply = SideReply(tuple(failures))
                self.side_channel.open()
            if full.done():  # Everyone has a number, and the last few are still writing.
                time.sleep(min(TICK_S, (clock.now() - last_news) / 2 + 0.001))
            else:
                arrived(full, TICK_S)
        rendezvous.store.put("full", b"1")
        return requests | {0: _as_read_now(self._request(rendezvous))}

    def _follow(self, rendezvous: Rendezvous) -> None:
        participant, request = self.participant, self._request(rendezvous)
        header = read_header(rendezvous.store.peek(HEADER_KEY))
        host = header.host if header else rendezvous.name.rpartition(":")[0]
        follower = Follower(rendezvous, participant, TaskInfo(0, host, "", 0, 0, (RankAssignment(0, None),)))
        answered = follower.arrive(request, self.deadline)
        if answered and answered[1]:
            admitted_as = wire.decode(JoinReply, answered[1])
            follower.leader, participant.control = admitted_as.leader, follower
            self._admit(admitted_as, answered[0].findings)
            return
        follower.stop_heartbeat()
        if answered:
            participant.record(*roll_rules.too_late(request, answered[0].findings, (header or request).world))
        else:
            participant.record(store_rules.leader_absent(self.launch, rendezvous.name))

    def _admit(self, reply: JoinReply, findings: Sequence[Finding]) -> None:
        participant, state, self.admitted = self.participant, self.participant.state, True
        participant.node.job, state.run_id = reply.job, reply.run_id
        state.world_size, state.instance, state.joined = reply.job.ranks, reply.job.instance, reply
        participant.assign(reply.task)
        participant.save(findings)
