"""The leader's side of the rounds, and its watch over the other tasks."""

import contextlib
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from preflight.checks import process
from preflight.checks.rendezvous import roll
from preflight.model.figures import combined
from preflight.model.findings import Finding, merged
from preflight.model.job import Ruling, Seat
from preflight.model.launch import TcpAddress
from preflight.model.liveness import How, Loss, Stop
from preflight.model.meeting import Arrival
from preflight.probes.endpoint import clients_of
from preflight.runtime import wire
from preflight.runtime.ledger import Ledger
from preflight.runtime.meeting import SIGN_KEY, Meeting
from preflight.runtime.pulse import LEADER_KEY, Pulse, Vitals, beat_interval
from preflight.runtime.store import StoreLost, arrived
from preflight.runtime.team import TICK_S, Answer, Post, Rule, Team, TeamLost, publishing_s
from preflight.runtime.uplink import Uplink

MAX_SHARED_FINDINGS = 20
"""Distinct findings sent to every task in one round. The summary has them all."""


@dataclass
class _Member:
    arrival: Arrival
    seat: Seat
    tethered: bool
    """Its lifeline has been seen from here, so its absence means something. Behind NAT it never is."""
    vitals: Vitals = field(default_factory=Vitals)

    def loss(self, how: How) -> Loss:
        return Loss(self.seat, how, self.vitals.beat.stage, self.vitals.beat.step, self.vitals.silent_s)


class Leader(Team):
    """Followers are known by the number of their arrival, counted from 1."""

    def __init__(self, meeting: Meeting, ledger: Ledger, uplink: Uplink, op_timeout: float, strict: bool) -> None:
        self.ticket = meeting.ticket
        self._meeting, self._store, self._ledger, self._uplink = meeting, meeting.store, ledger, uplink
        self._op_timeout, self._strict = op_timeout, strict
        self._members: dict[int, _Member] = {}
        self._losses: dict[int, Loss] = {}  # The pulse's thread only adds to it.
        self._tethers: set[str] = set()
        self._tethers_read_at = 0.0
        self._arrivals = self._round = 0
        self._unread: set[int] = set()
        self._tasks = ledger.world_size
        self._seat: Seat | None = None
        self._pulse = Pulse(self._store, LEADER_KEY, uplink, beat_interval(ledger.world_size, op_timeout))
        self._pulse.post()
        self._pulse.start(self._survey)
        uplink.on_stop = self._last_words

    def new_arrivals(self) -> dict[int, Arrival]:
        """Those who have arrived since the last call."""
        count = min(self._store.add("arrivals", 0), 2 * self._tasks + 1024)
        # A task takes its number first, and may write under it much later, or never.
        numbers = sorted(self._unread.union(range(self._arrivals + 1, count + 1)))
        data = dict(zip(numbers, self._store.peek_many([f"roll/{number}" for number in numbers]), strict=True))
        self._arrivals, self._unread = count, {number for number in numbers if not data[number]}
        found = {}
        for number in data.keys() - self._unread:
            with contextlib.suppress(ValueError):
                found[number] = wire.decode(Arrival, data[number] or b"")
        if found and time.monotonic() > self._tethers_read_at + self._pulse.interval / 2:
            self._read_tethers()
        return found

    def _read_tethers(self) -> None:
        self._tethers |= self._lifelines()
        self._tethers_read_at = time.monotonic()

    def admit(self, seat: Seat, others: dict[int, tuple[Arrival, Seat]], whole: bool, ruling: Ruling[bytes]) -> None:
        """End the roll call, which is round 0."""
        self._seat, self.whole = seat, whole
        if others:
            self._read_tethers()
        self._members = {n: _Member(*entry, entry[0].lifeline in self._tethers) for n, entry in others.items()}
        self._answer(Answer(list(ruling.findings), whole=whole), dict(zip(others, ruling.replies, strict=True)))

    @property
    def broken(self) -> bool:
        return bool(self._pulse.lost or self._members.keys() & list(self._losses))

    @property
    def alarmed(self) -> bool:
        return self._pulse.beat.alarm == self._round

    def raise_alarm(self) -> None:
        if not self.alarmed:
            self._pulse.beat.alarm = self._round
            self._pulse.hurry()

    def exchange(self, seat: Seat, post: Post, rule: Rule) -> tuple[Answer, bytes]:
        try:
            posts, expected = self._gather(), len(self._members)
            news = self._dismiss_lost()
            aborted = len(self._members) < expected or any(other.topic != post.topic for other in posts.values())
            if late := self.new_arrivals():
                holders = {member.arrival.task: member.seat for member in self._members.values()} | {0: seat}
                news += roll.latecomers(list(late.values()), holders, self._tasks)
            self._ledger.job_findings = merged(
                [*self._ledger.job_findings, *(f for p in posts.values() for f in p.findings)]
            )
            self._ledger.job_figures = combined(
                [self._ledger.job_figures, *(other.figures for other in posts.values())]
            )
            news += [found for each in (post, *posts.values()) for found in each.findings if found.fails(self._strict)]
            if aborted and not any(found.fails() for found in (*news, *self._ledger.findings)):
                news.append(process.internal_error(self._uplink.step.stage, "the tasks fell out of step"))
            facts = {0: (seat, post.fact)} | {n: (self._members[n].seat, posts[n].fact) for n in posts if not aborted}
            order = sorted(facts, key=lambda number: facts[number][0].task)
            ruling = Ruling[bytes]() if aborted else rule([facts[number] for number in order])
            replies = dict(zip(order, ruling.replies, strict=False))
            own_reply = replies.pop(0, b"")
            answer = Answer(self._shared(ruling.findings), self._shared(news), aborted, self.whole)
            self._answer(answer, replies)
        except StoreLost as lost:
            self.rest()
            raise TeamLost(self._store_lost(lost)) from None
        return answer, own_reply

    def _shared(self, findings: Sequence[Finding]) -> list[Finding]:
        once = sorted(merged(findings), key=lambda finding: (not finding.fails(), not finding.cause))
        self._ledger.job_findings += once[MAX_SHARED_FINDINGS:]
        return once[:MAX_SHARED_FINDINGS]

    def _gather(self) -> dict[int, Post]:
        self._uplink.ping()
        keys = {number: f"post/{self._round}/{number}" for number in self._members}
        posted, buried = self._store.watch(list(keys.values())), set[int]()
        while not arrived(posted, TICK_S):
            self._uplink.enter("wait for the other tasks")
            if self._pulse.lost:
                raise self._pulse.lost
            if newly_lost := (keys.keys() & list(self._losses)) - buried:
                self._store.put_many({keys[number]: b"-" for number in newly_lost})  # Ends the wait in their stead.
                buried |= newly_lost
        posts = {}
        for number, data in zip(keys, self._store.get_many(list(keys.values())), strict=True):
            try:
                posts[number] = wire.decode(Post, data)
            except ValueError:
                self._losses.setdefault(number, self._members[number].loss("garbled"))
        return posts

    def _answer(self, answer: Answer, replies: dict[int, bytes]) -> None:
        self._store.put_many({f"reply/{self._round}/{number}": reply for number, reply in replies.items()})
        self._round += 1
        self._store.put(f"answer/{self._round - 1}", wire.encode(answer))

    def _dismiss_lost(self) -> list[Finding]:
        losses = dict(self._losses)
        new = {number: loss for number, loss in losses.items() if number in self._members}
        if not new:
            return []
        assert self._seat
        remote = {n: member.seat for n, member in self._members.items() if member.seat.node != self._seat.node}
        self._members = {number: member for number, member in self._members.items() if number not in new}
        self.whole = False
        if len({seat.node for seat in remote.values()}) > 1 and all(
            n in new and new[n].how == "silent" for n in remote
        ):
            return [process.leader_cut_off(self._uplink.step.stage, self._seat, list(remote.values()))]
        return process.lost(list(new.values()), [loss for number, loss in losses.items() if number not in new])

    def _store_lost(self, lost: StoreLost) -> Finding:
        if self._meeting.borrowed:
            return process.agent_lost(self._uplink.step.stage, self._ledger.host, lost.silent)
        return process.store_lost(self._uplink.step.stage, self._meeting.name, lost.silent)

    def _lifelines(self) -> set[str]:
        address = self._meeting.address
        return clients_of(address.port or 0) if isinstance(address, TcpAddress) else set()

    def _survey(self, urgent: bool = False) -> None:
        """Read every beat, and note who has been lost."""
        round_ = self._round
        members = {number: member for number, member in self._members.items() if number not in self._losses}
        late = urgent or any(
            m.vitals.beat.stop or m.vitals.silent_s > 2 * self._pulse.interval for m in members.values()
        )
        # Before the beats: a task writes its last words first, and closes its connections second.
        # Read twice, because the kernel's table can skip a line while other sockets come and go.
        lifelines = self._lifelines() | self._lifelines() if late else None
        leaving = {number for number, member in members.items() if member.vitals.beat.stop}
        for member, data in zip(members.values(), self._store.get_many([f"beat/{n}" for n in members]), strict=True):
            member.vitals.update(data)
        # Tasks that fell silent together reach the timeout a beat apart, and are one event.
        expired = any(member.vitals.silent_s > self._op_timeout for member in members.values())
        losses = {}
        for number, member in members.items():
            beat = member.vitals.beat
            if beat.alarm == round_:
                self._pulse.beat.alarm = round_
            if beat.stop:
                if number in leaving:  # One beat later, so that a death which set off the launcher is seen too.
                    losses[number] = member.loss(beat.stop)
            elif lifelines is not None and member.tethered and member.arrival.lifeline not in lifelines:
                if urgent or member.vitals.silent_s > self._pulse.interval:
                    losses[number] = member.loss("gone")
            elif expired and member.vitals.silent_s > self._op_timeout - 2 * self._pulse.interval:
                losses[number] = member.loss("silent")
        self._losses.update(losses)
        if self.broken:
            self._pulse.beat.broken = round_
        if self.broken or self.alarmed:
            self._pulse.post()

    def _last_words(self, stop: Stop) -> float:
        with contextlib.suppress(StoreLost):
            self._survey(urgent=True)
            self._ledger.findings += process.lost([loss for loss in list(self._losses.values()) if loss.how == "gone"])
            self._uplink.channel.send(self._ledger)
            self._pulse.beat.stop = stop
            self._pulse.beat.failures = self._shared([found for found in self._ledger.findings if found.fails()])
            self._pulse.post()
            return 1.5 * self._pulse.interval * bool(self._arrivals)  # Until every follower has looked.
        return 0

    def rest(self) -> None:
        self._pulse.stop()
        self._uplink.on_stop = lambda stop: 0

    def part(self) -> None:
        with contextlib.suppress(StoreLost):
            arrived(self._store.watch([f"bye/{number}" for number in self._members]), publishing_s(1) + 1)
            self._meeting.close()
            if self._meeting.borrowed:
                self._store.delete([key for key in self._store.list_keys() if key != SIGN_KEY])
                self._store.delete([SIGN_KEY])  # Last: the others leave when it goes.
