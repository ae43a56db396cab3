"""A follower and the leader's watch, on a real store."""

import time
from contextlib import closing

import pytest
import torch.distributed

from preflight.config import Config
from preflight.model.job import RankAssignment, TaskInfo
from preflight.model.launch import TcpAddress
from preflight.runtime.control import wire
from preflight.runtime.control.chunked_store import ChunkedStore
from preflight.runtime.control.follower import Follower
from preflight.runtime.control.handle import Rendezvous
from preflight.runtime.control.heartbeat import Heartbeat, HeartbeatSender
from preflight.runtime.control.messages import JoinRequest
from preflight.runtime.control.monitor import RankMonitor
from preflight.runtime.control.rounds import ControlLost
from preflight.runtime.control.store import Store, arrived
from preflight.runtime.groups import open_store, serve_store
from preflight.runtime.process.channel import Channel
from preflight.runtime.process.supervisor_client import SupervisorClient
from preflight.stages import JOB
from tests.lab.in_process import participant

PATIENCE_S = 60


@pytest.fixture
def meet():
    server = serve_store(0)
    address = TcpAddress("127.0.0.1", server.port)

    def meet(wrap=lambda client: client):
        store = Store(wrap(open_store(address)), wrap(open_store(address)), "run", PATIENCE_S)
        return Rendezvous(store, address, "here", leads=False)

    yield meet
    del server


@pytest.fixture
def supervisor():
    """Its supervisor never echoes, so no beat is sent by the clock."""
    ours, theirs = Channel.pair()
    with closing(ours), closing(theirs):
        yield SupervisorClient(ours, PATIENCE_S)


def task_info(index):
    return TaskInfo(index, f"h{index}", "", index, 0, (RankAssignment(index, None),), 1, 1)


@pytest.fixture(params=["this torch", "torch 2.3"])
def any_torch(request, monkeypatch):
    """As torch 2.3, the real store lacks only the method that crashes there."""
    if request.param == "torch 2.3":
        monkeypatch.setattr(torch, "__version__", "2.3.1+cu121")
        monkeypatch.delattr(torch.distributed.Store, "compare_set")


either_store = pytest.mark.parametrize("wrap", [lambda client: client, ChunkedStore], ids=["hosted", "borrowed"])


@either_store
@pytest.mark.parametrize("value", [b"short", bytes(range(256)) * 10], ids=["short", "long"])
def test_a_value_is_seen_from_when_it_is_put_until_it_is_deleted(meet, wrap, value, any_torch):
    store = meet(wrap).store
    assert store.peek("key") is None
    store.put("key", value)
    assert store.peek_many(["key", "other", "key"]) == [value, None, value]
    store.delete(["key"])
    assert store.peek("key") is None


@either_store
def test_a_look_at_an_absent_answer_does_not_end_the_wait_for_it(meet, wrap, any_torch):
    waiter, other = meet(wrap).store, meet(wrap).store
    answered = waiter.request({"post": b"fact"}, "answer", "reply")
    assert arrived(other.watch(["post"]), PATIENCE_S)
    for _ in range(20):
        assert other.peek("answer") is None
        assert not arrived(answered, 0.01)
    other.put("answer", b"verdict")
    assert answered.result(PATIENCE_S) == (b"verdict", None)


def test_a_follower_that_cannot_read_the_answer_is_not_taken_for_crashed(meet):
    leader, request = meet(), JoinRequest(1, 2, "h1")
    leader.store.put("answer/0", b"not JSON")
    follower = Follower(meet(), participant(Config(op_timeout=PATIENCE_S), JOB, 1, 2, 1), task_info(0))
    with pytest.raises(ControlLost):
        follower.arrive(request, float("inf"))
    watch, deadline = RankMonitor(leader, PATIENCE_S, 0.25), time.monotonic() + PATIENCE_S / 2
    watch.admit({1: (request, task_info(1))})
    while not watch.lost and time.monotonic() < deadline:
        watch.survey()
    assert [loss.how for loss in watch.lost.values()] == ["garbled"]


@pytest.mark.parametrize(("interval", "step"), [(0.25, "all-reduce"), (4, "the collectives stage")])
def test_a_beat_goes_out_with_each_step_and_in_a_large_job_with_each_stage(meet, supervisor, interval, step):
    store = meet().store
    heartbeat = HeartbeatSender(store, "beat", supervisor, interval)
    heartbeat.start(listen=lambda: None, on_stop=lambda stop: 0)
    supervisor.enter("the collectives stage", "collectives")
    supervisor.enter("all-reduce")
    heartbeat.stop()
    beat = wire.decode(Heartbeat, store.peek("beat"))
    assert (beat.stage, beat.step) == ("collectives", step)


@pytest.mark.parametrize("version", ["2.4.0+cu121", "2.7.1"])
def test_a_torch_whose_libuv_server_refuses_a_given_socket_hosts_with_its_other(monkeypatch, version):
    monkeypatch.setattr(torch, "__version__", version)
    server = serve_store(0)
    open_store(TcpAddress("127.0.0.1", server.port)).add("count", 3)
    assert server.add("count", 0) == 3
    assert not getattr(server, "libuvBackend", False)
