"""What the runner and the supervisor say to each other."""

import os
import pickle
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import field, replace

from preflight.model.frozen import frozen
from preflight.model.outcome import Phase
from preflight.model.text import clipped
from preflight.runtime.process.channel import Channel
from preflight.runtime.process.children import start_thread
from preflight.runtime.state import RunState
from preflight.runtime.task_rules import Stop


@frozen
class Step:
    """The runner is alive and here. It will speak again within `allow_s`."""

    stage: str
    name: str
    allow_s: float
    phase: Phase = Phase.WORK
    waiting: bool = False
    """It cannot end without other ranks."""
    waiting_for: str = field(default="", compare=False)


PING, FINISHED, WRITTEN = "ping", "finished", "written"


def error_text(error: BaseException | None) -> str:
    return clipped(f"{type(error).__name__}: {error}", 500)


class SupervisorClient:
    """The runner's end."""

    def __init__(self, channel: Channel, op_timeout: float) -> None:
        self.channel = channel
        self.step = Step("launch", "start", op_timeout)
        self.on_stop: Callable[[Stop], float] = lambda stop: 0
        """Tells the other tasks, and returns the seconds for which the runner must stay so that they can read it."""
        self.on_step: Callable[[], None] = lambda: None
        self.waiting_for = ""
        """Whom the present step waits for, in words. Any thread that knows may set it."""
        self._op_timeout = op_timeout
        self._said_at = 0.0
        self._entered_at = time.monotonic()
        self._echoes = threading.Semaphore(0)
        self._written = threading.Event()

    def listen(self) -> None:
        """Start reading the supervisor's messages. Only after the fork servers' forks, which need a single thread."""
        threading.excepthook = self._thread_broke
        start_thread(self._read)

    def _thread_broke(self, failure: threading.ExceptHookArgs) -> None:
        """Have the task stopped. Without the thread it might fall silent, and be blamed as stalled."""
        traceback.print_exception(failure.exc_value)
        self.channel.send(Stop("error", error=error_text(failure.exc_value)))

    def _read(self) -> None:
        while not isinstance(message := self.channel.receive(), Stop):
            if message == WRITTEN:
                self._written.set()
            else:
                self._echoes.release()
        try:
            stay_s = self.on_stop(message)
            self.channel.send(FINISHED)
            time.sleep(stay_s)
        except Exception:
            traceback.print_exc()
        finally:
            os._exit(1)

    def enter(
        self,
        name: str,
        stage: str | None = None,
        allow_s: float | None = None,
        phase: Phase = Phase.WORK,
        waiting: bool = False,
    ) -> None:
        """Say where the runner is. Every loop that waits calls this, as proof of life."""
        step = Step(stage or self.step.stage, name, allow_s or self._op_timeout, phase, waiting)
        moved, self.step = step != self.step, step
        if moved:
            self.waiting_for, self._entered_at = "", time.monotonic()
            self.on_step()
        if moved or time.monotonic() - self._said_at > 0.2:
            self._said_at = time.monotonic()
            self.channel.send(replace(step, waiting_for=self.waiting_for))

    @property
    def waited_s(self) -> float:
        """For other ranks, in the present step."""
        return time.monotonic() - self._entered_at if self.step.waiting else 0

    def save(self, state: RunState) -> None:
        """As bytes, since the supervisor reads only the last of many."""
        self.channel.send(pickle.dumps(state))

    def tick(self) -> None:
        self.enter(self.step.name)

    def ping(self) -> None:
        """Wait for the supervisor's echo. One that is frozen or stopping gives none, so the whole task falls silent."""
        self.channel.send(PING)
        self._echoes.acquire()

    def finish(self) -> None:
        """Wait until the supervisor has written the reports."""
        self.channel.send(FINISHED)
        self._written.wait()
