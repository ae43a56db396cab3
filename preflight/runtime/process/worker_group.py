"""Workers as the runner sees them: started together, watched step by step, and killed."""

import contextlib
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Generic, Literal, TypeVar

import psutil

from preflight.model.outcome import Call, Ending, Outcome
from preflight.runtime.process import cleanup
from preflight.runtime.process.children import wait_readable
from preflight.runtime.process.fork_server import ForkServer, Raised, Returned
from preflight.system import clock, leftovers
from preflight.system.progress import Mark, Partial

T = TypeVar("T")

_LONGEST_REST_S = 0.01
"""A sweep marks hundreds of steps a second. To wake for each, and pass it on, would take the CPU from its ranks."""


class Worker(Generic[T]):
    """A process that makes one call at a time."""

    def __init__(self, fork_server: ForkServer) -> None:
        self.fork_server = fork_server
        self.number, self.channel = fork_server.start()
        self._nccl_log: str | None = None
        self._logged_bytes = 0

    def begin(self, call: Call[T]) -> None:
        self.channel.send(call)
        self.mark = Mark(getattr(call.function, "__name__", "start").strip("_").replace("_", " "))
        self.outcome: Outcome[T] | None = None
        self._nccl_log = self._nccl_log or call.env.get("NCCL_DEBUG_FILE")
        self._marked_at = clock.now()
        self._partial: list[Any] = []

    def update(self, timeout: float) -> None:
        exit_code = self.fork_server.exit_codes.get(self.number)
        for message in self.channel.drain():
            if isinstance(message, Mark):
                self.mark, self._marked_at = message, clock.now()
            elif isinstance(message, Partial):
                self._partial.append(message.value)
            elif isinstance(message, Returned):
                self.outcome = Outcome(message.value, partial=tuple(self._partial))
            elif isinstance(message, Raised):
                self.end("raised", error=message.error)
        if exit_code is not None:
            self.end("died", exit_code=exit_code)
        elif clock.now() - self._marked_at > timeout + self.mark.extra_s:
            self.end("timed-out")

    def end(self, how: Literal["raised", "died", "timed-out", "cancelled"], **details: Any) -> None:
        if self.outcome is None:
            idle_s = clock.now() - self._marked_at
            ending = Ending(
                how, self.mark.step, self.mark.waiting, idle_s, stopped=self._stopped(), phase=self.mark.phase
            )
            self.outcome = Outcome(ending=replace(ending, **details), partial=tuple(self._partial))

    def follow_log(self) -> None:
        """As it grows, because the log dies with the runner."""
        if self._nccl_log:
            with contextlib.suppress(OSError), open(self._nccl_log, "rb") as log:
                log.seek(self._logged_bytes)
                lines = log.read()
                self._logged_bytes += lines.rfind(b"\n") + 1
                leftovers.record_log(lines.decode(errors="replace"))

    def _stopped(self) -> bool:
        try:
            status = psutil.Process(self.fork_server.pids[self.number]).status()
        except (KeyError, psutil.Error):
            return False
        return status in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)


class WorkerGroup(Generic[T]):
    """Workers of one fork server that have each begun a call. `timeout` is the longest that one may stay in a step."""

    def __init__(self, workers: Sequence[Worker[T]], timeout: float) -> None:
        self._workers, self._timeout, self._began = workers, timeout, time.monotonic()

    @property
    def _fork_server(self) -> ForkServer:
        return self._workers[0].fork_server

    @property
    def _busy(self) -> list[Worker[T]]:
        return [worker for worker in self._workers if worker.outcome is None]

    @property
    def mark(self) -> Mark | None:
        """Where the first unfinished worker is, or one that the others wait for. None once all have ended."""
        return min((worker.mark for worker in self._busy), key=lambda mark: mark.waiting, default=None)

    @property
    def troubled(self) -> bool:
        return any(worker.outcome and worker.outcome.ending for worker in self._workers)

    def watch(self, seconds: float) -> None:
        """Wait for news, for at most this long."""
        time.sleep(min((time.monotonic() - self._began) / 10, _LONGEST_REST_S))
        channels = [self._fork_server.channel, *(worker.channel for worker in self._busy)]
        wait_readable([channel for channel in channels if not channel.closed], seconds)
        self._fork_server.update()
        for worker in self._busy:
            worker.update(self._timeout)
        for worker in self._workers:
            worker.follow_log()

    def outcomes(self) -> list[Outcome[T]]:
        """Those of workers that are still busy are `cancelled`."""
        for worker in self._busy:
            worker.end("cancelled")
        return [worker.outcome for worker in self._workers if worker.outcome]

    def kill(self, seconds: float) -> list[int]:
        """Kill the workers and their children, and wait until their GPUs are free. Returns the pids that stay."""
        fork_server, deadline = self._fork_server, clock.now() + seconds
        started = [worker.number for worker in self._workers if worker.number in fork_server.pids]
        cleanup.kill_groups([fork_server.pids[number] for number in started])
        for worker in self._workers:
            worker.channel.close()
        while (alive := [n for n in started if n not in fork_server.exit_codes]) and clock.now() < deadline:
            wait_readable([fork_server.channel], deadline - clock.now())
            fork_server.update()
        for worker in self._workers:
            worker.follow_log()
        return [fork_server.pids[number] for number in alive]
