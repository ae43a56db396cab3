"""A follower and the leader's watch, on a real store."""

import time
from contextlib import closing

import pytest

from preflight.model.job import Place, Seat
from preflight.model.launch import TcpAddress
from preflight.model.meeting import Arrival
from preflight.probes.group import open_store, serve_store
from preflight.runtime import wire
from preflight.runtime.channel import Channel
from preflight.runtime.follower import Follower
from preflight.runtime.ledger import Ledger
from preflight.runtime.meeting import Meeting
from preflight.runtime.piecewise import Piecewise
from preflight.runtime.pulse import Beat, Pulse
from preflight.runtime.store import Store, arrived
from preflight.runtime.team import TeamLost
from preflight.runtime.uplink import Uplink
from preflight.runtime.watch import Watch

PATIENCE_S = 60


@pytest.fixture
def meet():
    server = serve_store(0)
    address = TcpAddress("127.0.0.1", server.port)

    def meet(wrap=lambda client: client):
        store = Store(wrap(open_store(address)), wrap(open_store(address)), "run", PATIENCE_S)
        return Meeting(store, address, "here", leads=False)

    yield meet
    del server


@pytest.fixture
def uplink():
    """Its supervisor never echoes, so no beat is sent by the clock."""
    ours, theirs = Channel.pair()
    with closing(ours), closing(theirs):
        yield Uplink(ours, PATIENCE_S)


def seat(task):
    return Seat(task, f"h{task}", "", task, 0, (Place(task, None),), 1, 1)


@pytest.mark.parametrize("wrap", [lambda client: client, Piecewise], ids=["hosted", "borrowed"])
def test_a_look_at_an_absent_answer_does_not_end_the_wait_for_it(meet, wrap):
    waiter, other = meet(wrap).store, meet(wrap).store
    answered = waiter.request({"post": b"fact"}, "answer", "reply")
    assert arrived(other.watch(["post"]), PATIENCE_S)
    for _ in range(20):
        assert other.peek("answer") is None
        assert not arrived(answered, 0.01)
    other.put("answer", b"verdict")
    assert answered.result(PATIENCE_S) == (b"verdict", None)


def test_a_follower_that_cannot_read_the_answer_is_not_taken_for_crashed(meet, uplink):
    leader, arrival = meet(), Arrival(1, 2, "h1")
    leader.store.put("answer/0", b"not JSON")
    follower = Follower(meet(), Ledger("run", "h1", (1,), 2, leads=False), uplink, PATIENCE_S, seat(0))
    with pytest.raises(TeamLost):
        follower.arrive(arrival, float("inf"))
    watch, deadline = Watch(leader, PATIENCE_S, 0.25), time.monotonic() + PATIENCE_S / 2
    watch.admit({1: (arrival, seat(1))})
    while not watch.lost and time.monotonic() < deadline:
        watch.survey()
    assert [loss.how for loss in watch.lost.values()] == ["garbled"]


@pytest.mark.parametrize(("interval", "step"), [(0.25, "all-reduce"), (4, "the collectives stage")])
def test_a_beat_goes_out_with_each_step_and_in_a_large_job_with_each_stage(meet, uplink, interval, step):
    store = meet().store
    pulse = Pulse(store, "beat", uplink, interval)
    pulse.start(listen=lambda: None, last_words=lambda stop: 0)
    uplink.enter("the collectives stage", "collectives")
    uplink.enter("all-reduce")
    pulse.stop()
    beat = wire.decode(Beat, store.peek("beat"))
    assert (beat.stage, beat.step) == ("collectives", step)
