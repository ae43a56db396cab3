"""Meeting at a TCP store. Task 0 hosts it, then dials it by its public name like everyone else."""

import time
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

from preflight.model.findings import Finding
from preflight.model.launch import TcpAddress, derived_ports
from preflight.model.outcome import Phase
from preflight.model.text import endpoint_text
from preflight.runtime.control import side_channel, store_rules, wire
from preflight.runtime.control.connector import StoreConnector
from preflight.runtime.control.handle import HEADER_KEY, Rendezvous, run_prefix
from preflight.runtime.control.messages import SideReply, SideRequest
from preflight.runtime.control.roll_call import SIDE_CHANNEL_AFTER_S, RollCall
from preflight.runtime.control.rounds import TICK_S
from preflight.runtime.control.store import Store
from preflight.runtime.groups import open_store, serve_store
from preflight.runtime.process.children import in_background, raise_open_file_limit
from preflight.system import clock, sockets

_LOOPBACK = "127.0.0.1"
_USUAL_LIMIT = 1024
_RIVAL_S = 1.0
"""How long task 0, finding its port taken, looks for a second task 0 of this run behind it."""


def meet(call: RollCall) -> None:
    participant, launch = call.participant, call.launch
    address = launch.address if isinstance(launch.address, TcpAddress) else TcpAddress(_LOOPBACK, 0)
    ports = derived_ports(launch.run_id) if address.port is None else (address.port,)
    server = None
    if launch.rank == 0 and not address.agent:
        if not (server := _host(call, address, ports)):
            return
        ports = (server.port,)
    if launch.rank == 0 and address.agent:
        _make_room_at_the_agent(call, ports[0])
    connector = StoreConnector(launch, address, ports, participant.op_timeout, call.header)
    failures = _await_store(call, connector, address)
    rendezvous = connector.rendezvous
    if server and not rendezvous and server.add(f"{run_prefix(launch)}/arrivals", 0):
        # Others have found this store, so the address is right, and only this host cannot use it.
        participant.report(*failures)
        rendezvous = _by_loopback(call, address, server.port)
    if not rendezvous:
        participant.record(*failures)
        return
    if server and connector.header in (call.header, None):
        rendezvous = replace(rendezvous, leads=True, close=lambda: server)
    reached = rendezvous.address.host if isinstance(rendezvous.address, TcpAddress) else _LOOPBACK
    backwards = [] if reached == _LOOPBACK else [in_background(lambda: sockets.look_up_backwards(reached))]
    call.attend(rendezvous)
    if call.admitted and not failures:
        slow = not all(clock.wait(each, store_rules.SLOW_LOOKUP_S) for each in backwards)
        participant.report(store_rules.lookup_speed(address.host, connector.resolve_s, slow))
        participant.record(store_rules.CONNECT.passed(f"the store at {rendezvous.name} answers"))


def _descriptors(call: RollCall) -> int:
    """That the store's server needs: each task has three connections, and each rank one while its group exists."""
    return call.launch.world * (3 + len(call.participant.node.task.assignments)) + 64


def _make_room_at_the_agent(call: RollCall, port: int) -> None:
    """Training needs a quarter of that, so the agent's soft limit may suit the job and not preflight."""
    needed = _descriptors(call)
    agent = sockets.port_holder(port) if needed > _USUAL_LIMIT // 2 else None
    if agent and (limit := raise_open_file_limit(agent.pid)) < needed:
        call.participant.report(store_rules.too_few_descriptors(limit, needed))


def _host(call: RollCall, address: TcpAddress, ports: tuple[int, ...]) -> Any:
    """The store's server. None if there can be none, and then this task's roll call is over."""
    participant, launch = call.participant, call.launch
    needed = _descriptors(call)
    if (limit := raise_open_file_limit()) < needed:
        return _give_up(call, store_rules.too_few_descriptors(limit, needed))
    problem = ""
    for port in ports:
        try:
            server = serve_store(port)
        except OSError as error:
            problem = error.strerror or str(error)
        else:
            server.set(f"{run_prefix(launch)}/{HEADER_KEY}", wire.encode(call.header))
            participant.record(store_rules.PORT.passed(f"port {server.port} is free"))
            return server
    rival = StoreConnector(launch, replace(address, host=_LOOPBACK), ports, participant.op_timeout, call.header)
    rival.done.wait(_RIVAL_S)
    rival.done.set()
    if (
        rival.rendezvous
        and rival.header
        and rival.header.world == launch.world
        and not rival.rendezvous.store.peek("answer/0")
    ):
        return call.attend(rival.rendezvous)
    holder = sockets.port_holder(ports[0])
    return _give_up(call, store_rules.port_taken(ports[0], problem, holder, address.port is not None))


def _give_up(call: RollCall, failure: Finding) -> None:
    call.participant.report(failure)
    call.announce(call.participant.state.findings[-1:])


def _by_loopback(call: RollCall, address: TcpAddress, port: int) -> Rendezvous:
    local = TcpAddress(_LOOPBACK, port)
    keys = Store(open_store(local), open_store(local), run_prefix(call.launch), call.participant.op_timeout)
    return Rendezvous(keys, local, endpoint_text(address.host, port), leads=True)


def _await_store(call: RollCall, connector: StoreConnector, address: TcpAddress) -> list[Finding]:
    """Wait until the connector is in. Otherwise returns why it is not."""
    participant, launch = call.participant, call.launch
    asking: Future[SideReply | None] | None = None
    asked_at, reply = 0.0, SideReply()
    pace = max(1, launch.world / 100)  # Thousands of tasks must not crowd the master while it is busy letting them in.
    while not connector.done.wait(min(TICK_S * pace, 1)):
        participant.supervisor.enter("connect to the store", phase=Phase.CONNECT)
        attempt = connector.attempt
        participant.supervisor.waiting_for = endpoint_text(address.host, attempt.port)
        if asking and asking.done():
            heard, asking = asking.result(), None
            if heard and heard.starting:
                call.keep_waiting()
            reply = heard or reply
        if reply.final or _hopeless(call, connector, address):
            connector.done.set()
            if reply.failures:
                return list(reply.failures)
            if address.agent and attempt.result == "foreign":
                return [store_rules.leader_absent(launch, endpoint_text(address.host, attempt.port))]
            return [store_rules.unreachable(attempt, address.host, launch, participant.host, call.waited_s)]
        late = min(call.waited_s, clock.now() - asked_at) > SIDE_CHANNEL_AFTER_S / 2 * pace
        if late and not asking and attempt.address and launch.rank:
            filtered = attempt.result == "filtered" and connector.unchanged_s > 1
            note = SideRequest(launch.run_id, launch.rank, participant.host, filtered)
            asking, asked_at = in_background(lambda: side_channel.send_request(attempt.address, note)), clock.now()  # noqa: B023
    return []


def _hopeless(call: RollCall, connector: StoreConnector, address: TcpAddress) -> bool:
    """The join timeout is for tasks that start slowly. What depends on no other task gets the op timeout."""
    attempt, launch = connector.attempt, call.launch
    if clock.now() > call.deadline or store_rules.surely_wrong(attempt, launch):
        return True
    if launch.kubernetes or connector.unchanged_s < call.participant.op_timeout:
        return False
    stranger = attempt.result in ("silent", "foreign") and address.port is not None and not address.agent
    return stranger or attempt.result in ("resolving", "unresolved") or launch.rank == 0


def report_join_failure(call: RollCall) -> None:
    """Without torch there is no store client, but the side channel can still be told why."""
    participant, launch = call.participant, call.launch
    address, failures = launch.address, tuple(finding for finding in participant.state.findings if finding.fails())
    participant.record(store_rules.CONNECT.skipped("this task could not start"))
    if not isinstance(address, TcpAddress):
        return
    if launch.rank == 0:
        call.announce(failures)
        return
    note = SideRequest(launch.run_id, launch.rank, participant.host, failures=failures)

    def keep_trying() -> None:
        while not (reply := side_channel.send_request(address.host, note)) or reply.starting:
            if reply:
                call.keep_waiting()
            time.sleep(0.25)

    told = in_background(keep_trying)
    while not clock.wait(told, TICK_S):
        participant.supervisor.enter("tell the other tasks")
        if clock.now() > min(call.deadline, max(call.started, call.side_channel.starting_at) + participant.op_timeout):
            return
    told.result()
