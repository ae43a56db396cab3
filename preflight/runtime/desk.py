"""The leader's desk: a way to be heard for a task that cannot reach the store.

It opens only when the roll call is late, on a port derived from the run id, and no healthy run depends on it.
Without it the leader would blame the tasks that its own firewall kept out, and they would wait out a taken port.
"""

import contextlib
import socket
import threading

from preflight.model.launch import derived_ports
from preflight.model.meeting import Note, Notice
from preflight.probes.endpoint import knock, listener
from preflight.runtime import wire
from preflight.runtime.processes import in_background

_PATIENCE_S = 1.0


def _port(run_id: str) -> int:
    return derived_ports(f"desk/{run_id}", 1)[0]


def _read_line(connection: socket.socket) -> bytes:
    with connection.makefile("rb") as stream:
        return stream.readline(wire.MAX_BYTES)


class Desk:
    def __init__(self, run_id: str) -> None:
        self.notes: dict[int, Note] = {}
        self.notice = Notice()
        self.visited = threading.Event()
        self._run_id = run_id
        self._server: socket.socket | None = None

    def open(self) -> None:
        if not self._server:
            with contextlib.suppress(OSError):
                server = self._server = listener(_port(self._run_id))
                in_background(lambda: self._serve(server))

    def close(self) -> None:
        if self._server:
            with contextlib.suppress(OSError), self._server:
                self._server.shutdown(socket.SHUT_RDWR)

    def _serve(self, server: socket.socket) -> None:
        while True:
            connection, _ = server.accept()
            with contextlib.suppress(OSError, ValueError), connection:
                connection.settimeout(_PATIENCE_S)
                note = wire.decode(Note, _read_line(connection))
                if note.run_id == self._run_id:
                    connection.sendall(wire.encode(self.notice) + b"\n")
                    self.notes = self.notes | {note.task: note}
                    self.visited.set()


def visit(address: str, note: Note) -> Notice | None:
    """Leave a note. None if no desk of this run is open there."""
    connection = knock(address, _port(note.run_id), _PATIENCE_S)
    if isinstance(connection, str):
        return None
    with contextlib.suppress(OSError, ValueError), connection:
        connection.sendall(wire.encode(note) + b"\n")
        return wire.decode(Notice, _read_line(connection))
    return None
