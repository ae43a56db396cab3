"""Looks for this run's TCP store, on every port that it may have, and remembers how far it got."""

import threading
from dataclasses import replace
from functools import partial
from typing import Any

from preflight.model.launch import Launch, TcpAddress
from preflight.model.text import endpoint_text
from preflight.runtime.control import wire
from preflight.runtime.control.chunked_store import ChunkedStore
from preflight.runtime.control.handle import HEADER_KEY, Rendezvous, RunHeader, read_header, run_prefix
from preflight.runtime.control.heartbeat import LEADER_KEY
from preflight.runtime.control.messages import ConnectAttempt
from preflight.runtime.control.store import Store, delete, peek
from preflight.runtime.groups import open_store
from preflight.runtime.process.children import in_background, start_thread
from preflight.system import clock, sockets

_CONNECT_S = 1.5
_NAME_TTL_S = 2.0


class StoreConnector:
    """Each port has a thread, because any step may block for ever. No value is put in a store that is not ours."""

    def __init__(
        self, launch: Launch, address: TcpAddress, ports: tuple[int, ...], op_timeout: float, own_header: RunHeader
    ) -> None:
        self.done = threading.Event()
        self.rendezvous: Rendezvous | None = None
        self.header: RunHeader | None = None
        self.attempts = {port: ConnectAttempt("resolving", port) for port in ports}
        self.resolve_s = 0.0
        self._since = dict.fromkeys(ports, clock.now())
        self._launch, self._address, self._op_timeout = launch, address, op_timeout
        self._own_header = own_header
        self._resolving = threading.Lock()
        self._resolved: tuple[float, list[str]] = (0.0, [])
        for port in ports:
            start_thread(partial(self._dial, port))

    @property
    def attempt(self) -> ConnectAttempt:
        """The one that says most. Among derived ports, a stranger's says nothing about this job."""
        return min(self.attempts.values(), key=lambda attempt: attempt.result in ("silent", "foreign"))

    @property
    def unchanged_s(self) -> float:
        return clock.now() - self._since[self.attempt.port]

    def _record(self, attempt: ConnectAttempt) -> None:
        if {attempt.result, self.attempts[attempt.port].result} - {"resolving", "unresolved"} and (
            attempt.result != self.attempts[attempt.port].result
        ):
            self._since[attempt.port] = clock.now()
        self.attempts[attempt.port] = attempt

    def _addresses(self) -> list[str]:
        with self._resolving:
            started = clock.now()
            if not self._resolved[1] or started - self._resolved[0] > _NAME_TTL_S:
                addresses = sockets.resolve(self._address.host)
                self._resolved = (clock.now(), addresses)
                self.resolve_s = max(self.resolve_s, clock.now() - started)
            return self._resolved[1]

    def _dial(self, port: int) -> None:
        pause = 0.01
        while not self.done.is_set():
            try:
                self._try(port)
            except OSError as error:
                self._record(ConnectAttempt("unresolved", port, detail=error.strerror or str(error)))
                pause = 0.5
            except (RuntimeError, ValueError):  # Whatever listens there hung up, or is no store.
                pause = 0.5
            self.done.wait(pause := min(pause * 1.3, 0.5 if self._launch.world > 64 else max(pause, 0.05)))

    def _try(self, port: int) -> None:
        refusals = []
        for address in self._addresses():
            attempt = ConnectAttempt("filtered", port, address)
            if self.attempts[port].result in ("resolving", "unresolved"):
                self._record(attempt)
            answer = sockets.try_connect(address, port, _CONNECT_S)
            if isinstance(answer, str):
                refusals.append(replace(attempt, result=answer))
                continue
            self._record(replace(attempt, result="silent"))
            if rendezvous := self._enter(attempt):
                rendezvous.liveness_socket, self.rendezvous = answer, rendezvous
                self.done.set()
            return
        self._record(min(refusals, key=lambda refused: refused.result != "refused"))

    def _enter(self, attempt: ConnectAttempt) -> Rendezvous | None:
        address = replace(self._address, host=attempt.address, port=attempt.port)
        client, prefix = open_store(address), run_prefix(self._launch)
        pointer, leads = f"{prefix}/{HEADER_KEY}", address.agent and self._launch.rank == 0
        if leads:
            client.set(pointer, wire.encode(self._own_header))
        first_seen, pause = self._look(client, pointer), 0.002
        # An agent's store outlives runs, and a killed run leaves its header: only a change shows a live leader.
        while not (seen := self._look(client, pointer))[0] or (address.agent and not leads and seen == first_seen):
            self._record(replace(attempt, result="foreign"))
            if self.done.wait(pause := min(pause * 2, 0.5 if self._launch.world > 64 else 0.05)):
                return None
        assert seen[0]
        self.header = seen[0]
        quick, waiting = (ChunkedStore(each) if address.agent else each for each in (client, open_store(address)))
        store = Store(quick, waiting, self._prefix(self.header), self._op_timeout)
        name = endpoint_text(self._address.host, attempt.port)
        return Rendezvous(store, address, name, leads, close=partial(in_background, partial(delete, client, pointer)))

    def _prefix(self, header: RunHeader) -> str:
        return run_prefix(self._launch) + (f"/{header.instance}" if self._address.agent else "")

    def _look(self, client: Any, pointer: str) -> tuple[RunHeader | None, bytes | None]:
        """The header on the store, and on an agent's its leader's latest beat."""
        header = read_header(peek(client, pointer))
        return header, peek(client, f"{self._prefix(header)}/{LEADER_KEY}") if header and self._address.agent else None
