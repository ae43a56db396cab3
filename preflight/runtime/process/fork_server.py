"""A fork server: forked straight before or after torch's import and kept clean, so that a fresh worker costs a fork."""

import contextlib
import os
import signal
import socket
import sys
import traceback
from functools import partial
from typing import Any, TypeVar

from preflight.model.frozen import frozen
from preflight.model.outcome import Call
from preflight.model.text import clipped
from preflight.runtime.process import cleanup, signals
from preflight.runtime.process.channel import Channel
from preflight.runtime.process.children import fork, pending_signals, signal_socket, wait_readable
from preflight.system import progress

T = TypeVar("T")


@frozen
class Returned:
    value: Any


@frozen
class Raised:
    error: str


class ForkServer:
    """The runner's handle. Workers are known by the number of their request, counted from 0."""

    def __init__(self, *unwanted: Channel) -> None:
        """The `unwanted` are closed in the fork server, so that their other ends see the runner's own exit."""
        self.channel, theirs = Channel.pair()
        self.pids: dict[int, int] = {}
        self.exit_codes: dict[int, int] = {}
        self._requests = 0

        def main() -> None:
            for channel in (*unwanted, self.channel):
                channel.close()
            _serve(theirs)

        # It outlives the runner by a moment, even if it was frozen, to clear up after the workers.
        fork(main, when_orphaned=signal.SIGCONT)
        theirs.close()

    def start(self) -> tuple[int, Channel]:
        """A new worker, which makes each `Call` that it is sent."""
        ours, theirs = Channel.pair()
        with contextlib.suppress(OSError):
            socket.send_fds(self.channel.socket, [b"w"], [theirs.fileno()])
        theirs.close()
        self._requests += 1
        return self._requests - 1, ours

    def update(self) -> None:
        for number, pid, exit_code in self.channel.drain():
            self.pids[number] = pid
            if exit_code is not None:
                self.exit_codes[number] = exit_code
        if self.channel.closed:  # Its workers die with it.
            self.exit_codes = dict.fromkeys(range(self._requests), -signal.SIGKILL.value) | self.exit_codes


def _serve(runner: Channel) -> None:
    numbers: dict[int, int] = {}
    try:
        _fork_on_request(runner, numbers)
    finally:
        cleanup.kill_groups(numbers)
        cleanup.remove_leftovers()


def _fork_on_request(runner: Channel, numbers: dict[int, int]) -> None:
    """Until the runner has gone. `numbers` holds the request of each living worker, by its pid."""
    requests = 0
    runner.socket.setblocking(False)
    with signal_socket([signal.SIGCHLD]) as exits:
        while True:
            wait_readable([runner, exits], None)
            pending_signals(exits)
            while numbers and (ended := os.waitpid(-1, os.WNOHANG))[0]:
                runner.send((numbers.pop(ended[0]), ended[0], os.waitstatus_to_exitcode(ended[1])))
            with contextlib.suppress(BlockingIOError):
                _, descriptors, _, _ = socket.recv_fds(runner.socket, 1, 1)
                if not descriptors:
                    return
                channel = Channel(socket.socket(fileno=descriptors[0]))
                pid = fork(partial(_work, channel, runner))
                channel.close()
                numbers[pid] = requests
                runner.send((requests, pid, None))
                requests += 1


def _work(runner: Channel, unwanted: Channel) -> None:
    unwanted.close()
    signals.release()
    progress.listeners.append(runner.send)
    while call := _next_call(runner):
        os.environ.update(call.env)
        try:
            runner.send(Returned(call.function(*call.args)))
        except Exception as error:
            traceback.print_exc()
            runner.send(Raised(clipped(f"{type(error).__name__}: {error}".strip(), 2000)))
            _next_call(runner)  # Here, where the traceback still keeps the failed work's connections open.
            return


def _next_call(runner: Channel) -> Call[Any] | None:
    """Without one, stay until killed: were this rank's sockets to close, its peers would raise errors of their own."""
    with contextlib.suppress(OSError, ValueError):
        sys.stdout.flush()
        sys.stderr.flush()
    with contextlib.suppress(EOFError):
        call: Call[Any] = runner.receive()
        return call
    return None
