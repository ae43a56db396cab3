"""The supervisor: deadlines, signals and the report. It never imports torch, and never waits without a limit."""

import contextlib
import os
import shutil
import signal
import socket
import time
from collections.abc import Callable
from concurrent.futures import wait
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from preflight.checks import process
from preflight.config import Config
from preflight.model.findings import Finding, as_warning
from preflight.model.launch import Launch
from preflight.model.liveness import Stop
from preflight.model.report import RankReport, Summary
from preflight.model.text import exit_text
from preflight.runtime.channel import Channel
from preflight.runtime.ledger import Ledger
from preflight.runtime.processes import Descendants, fork, in_background, pending_signals, signal_socket, wait_readable
from preflight.runtime.runner import Program, walk
from preflight.runtime.task import Task
from preflight.runtime.team import LAST_WORDS_S, parting_s
from preflight.runtime.uplink import FINISHED, IMPORTING, PING, WRITTEN, Step, Uplink

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_SLACK_S = 3.0
"""Added to what a step allows, so that the runner's own timeouts, which know more, come first."""


@dataclass(frozen=True)
class Result:
    reports: list[RankReport]
    summary: Summary
    """The whole job if this task `leads`, else as much of it as this task knows."""
    leads: bool
    agreed: bool
    """The leader had the same verdict, and has said so."""
    signalled: bool


def supervise(
    config: Config,
    launch: Launch,
    program: Program,
    *,
    log: Path | None = None,
    progress: Callable[[Step], None] = lambda step: None,
    publish: Callable[[Result], None] = lambda result: None,
) -> Result:
    """Run the stages in children, and end by the deadline whatever they do.

    `publish` is called before this task lets the others leave. No process of ours remains afterwards, unless it
    cannot be killed.
    """
    descendants = Descendants()
    # A signal that is ignored, as SIGHUP is under nohup, stays ignored.
    with signal_socket(each for each in _STOP_SIGNALS if signal.getsignal(each) != signal.SIG_IGN) as signals:
        run = _Run(config, launch, signals, progress)
        try:
            if not any(finding.fails() for finding in launch.findings):
                run.watch(program, log)
            result = run.result()
            publish(result)
            if run.part():
                result = replace(result, signalled=True)
        finally:
            descendants.end(2)
            run.tidy()
    return result


class _Run:
    def __init__(
        self, config: Config, launch: Launch, signals: socket.socket, progress: Callable[[Step], None]
    ) -> None:
        self._config, self._launch, self._signals, self._progress = config, launch, signals, progress
        self._ledger = Ledger.opened(launch, socket.gethostname())
        self._op_timeout = config.op_seconds(launch.world)
        self._started_at, self._started = time.time(), time.monotonic()
        self._step, self._heard_at = Step("launch", "start", config.startup_timeout), self._started
        self._startup_s = 0.0
        self._runner: Channel | None = None
        self._finished = self._signalled = self._stopped = False

    def watch(self, program: Program, log: Path | None, torch_problem: str | None = None) -> None:
        runner, theirs = Channel.pair()

        def main() -> None:
            runner.close()
            task = Task(
                self._config,
                self._launch,
                Ledger.opened(self._launch, self._ledger.host),
                Uplink(theirs, self._op_timeout),
            )
            walk(task, program, log, torch_problem)

        self._runner, pid = runner, fork(main)
        theirs.close()
        while not self._finished and not runner.closed:
            slept_at = time.monotonic()
            wait_readable([runner, self._signals], min(1, self._deadline - slept_at, self._step_deadline - slept_at))
            # After this task was frozen, the others have given it up, and all that it sees now would mislead.
            frozen = self._launch.world > 1 and time.monotonic() - slept_at > 1 + self._op_timeout
            if received := pending_signals(self._signals):
                return self._stop(runner, Stop("signal", received[0]))
            if not frozen:
                self._listen(runner, answer=True)
            if frozen or (time.monotonic() > self._step_deadline and not self._finished):
                return self._stop(runner, Stop("stall"))
            if time.monotonic() > self._deadline and not self._finished:
                return self._stop(runner, Stop("deadline"))
        if self._finished:
            return None
        code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])  # Its socket has closed, so it is past its last step.
        if self._step.name == IMPORTING and not torch_problem:
            # Another runner, only to tell the other tasks.
            return self.watch(program, log, f"its import {exit_text(code)}")
        self._ledger.findings.append(process.runner_died(self._step.stage, self._step.name, code, self._blame))
        return None

    @property
    def _deadline(self) -> float:
        return self._started + self._config.total_seconds(self._startup_s, self._launch.kubernetes)

    @property
    def _step_deadline(self) -> float:
        return self._heard_at + self._step.allow_s + (0 if self._step.name == IMPORTING else _SLACK_S)

    @property
    def _blame(self) -> dict[str, Any]:
        return {"ranks": self._ledger.ranks, "hosts": [self._ledger.host]}

    def _listen(self, runner: Channel, answer: bool) -> None:
        for message in runner.drain():
            if isinstance(message, Ledger):
                self._ledger = message
            elif isinstance(message, Step):
                self._step, self._heard_at = message, time.monotonic()
                if message.stage in ("launch", "host"):
                    self._startup_s = self._heard_at - self._started
                self._progress(message)
            elif message == FINISHED:
                self._finished = True
            elif message == PING and answer:
                runner.send(PING)

    def _stop(self, runner: Channel, stop: Stop) -> None:
        """End early, after giving the runner a moment to tell the other tasks."""
        step, known = self._step, self._ledger
        self._signalled = stop.why == "signal"
        runner.send(stop)
        deadline = time.monotonic() + (LAST_WORDS_S if known.store else 0)
        while not self._finished and not runner.closed and time.monotonic() < deadline:
            wait_readable([runner], deadline - time.monotonic())
            self._listen(runner, answer=False)
        self._runner, self._stopped = runner if self._finished else None, True
        if stop.why == "stall":
            self._ledger = known
        self._ledger.agreed = False
        self._ledger.findings.append(self._account(stop, step))

    def _account(self, stop: Stop, step: Step) -> Finding:
        if stop.why == "stall" and step.name == IMPORTING:
            return process.slow_import(step.allow_s, self._blame)
        finding = process.stopped(stop, step.stage, step.name, time.monotonic() - self._started, self._blame)
        knock_on = stop.why != "stall" and any(found.fails() for found in self._ledger.findings)
        return as_warning(finding) if knock_on else finding

    def result(self) -> Result:
        reports, summary = self._ledger.reports(self._launch, self._config.strict, self._started_at)
        return Result(reports, summary, self._ledger.leads, self._ledger.agreed, self._signalled)

    def part(self) -> bool:
        """Let the runner leave with the others. Returns whether a signal cut that short."""
        if runner := self._runner:
            runner.send(WRITTEN)
            deadline = time.monotonic() + parting_s(self._ledger.world_size) + 1
            while not runner.closed and time.monotonic() < deadline:
                wait_readable([runner, self._signals], deadline - time.monotonic())
                self._listen(runner, answer=not self._stopped)
                if pending_signals(self._signals):
                    return True
        return bool(pending_signals(self._signals))

    def tidy(self) -> None:
        if self._ledger.litter:
            wait([in_background(lambda: _remove(self._ledger.litter))], 1)  # Its filesystem may hang.


def _remove(paths: set[str]) -> None:
    for path in paths:
        shutil.rmtree(path, ignore_errors=True)
        with contextlib.suppress(OSError):
            os.unlink(path)
