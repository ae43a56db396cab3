"""The supervisor: deadlines, signals and the report. It never imports torch, and never waits without a limit."""

import contextlib
import glob
import os
import pickle
import socket
import sys
import time
from collections.abc import Callable
from dataclasses import replace

from preflight.config import Config
from preflight.model import Finding, Phase, as_warning
from preflight.model.frozen import frozen
from preflight.model.launch import Launch
from preflight.model.report import RankReport, Summary
from preflight.model.secrets import mended
from preflight.model.text import exit_text
from preflight.runtime import task_rules
from preflight.runtime.control.messages import JoinReply
from preflight.runtime.control.rounds import STOP_NOTICE_S, exit_barrier_s
from preflight.runtime.participant import Participant
from preflight.runtime.plan import Plan, Program
from preflight.runtime.process import cleanup, signals
from preflight.runtime.process.bounded import NoAnswer
from preflight.runtime.process.channel import Channel
from preflight.runtime.process.children import Descendants, end_child, fork, wait_readable
from preflight.runtime.process.runner import walk
from preflight.runtime.process.supervisor_client import FINISHED, PING, WRITTEN, Step, SupervisorClient, error_text
from preflight.runtime.selection import Selection
from preflight.runtime.state import RunState
from preflight.runtime.task_rules import Stop
from preflight.system import clock, leftovers

_SLACK_S = 3.0
"""Added to what a step allows, so that the runner's own timeouts, which know more, come first."""


@frozen
class RunResult:
    reports: list[RankReport]
    summary: Summary
    """The whole job if this task `leads`, else as much of it as this task knows."""
    leads: bool
    agreed: bool
    """The leader had the same verdict, and has said so."""
    signalled: bool
    joined: JoinReply | None = None
    port: int | None = None
    """Of the TCP store."""
    selection: Selection | None = None
    """Under --use-nodes, the leader's word on which nodes stay."""


@frozen
class Hooks:
    log: int | None = None
    """The descriptor that gets what torch, NCCL and the user's code print."""
    progress: Callable[[Step], None] = lambda step: None
    """Called at every step, and at every tick between."""
    publish: Callable[[RunResult], None] = lambda result: None
    """Called before this task lets the others leave."""
    revise: Callable[[list[Finding]], list[Finding]] = lambda findings: findings


def supervise(
    config: Config, launch: Launch, program: Program, hooks: Hooks, started: float = 0, hung: NoAnswer | None = None
) -> RunResult:
    """Run the stages in children, and end by the deadline whatever they do. No process that can be killed remains.

    The deadline counts from `started`. After a read that `hung`, the task only tells the others.
    """
    signals.catch()
    clock.keep()
    descendants = Descendants()
    with leftovers.tracking():
        run = _Supervisor(config, launch, program, hooks, started or clock.now())
        try:
            if not any(finding.fails() for finding in launch.findings):
                run.watch(hung)
            hooks.publish(result := run.result())
            run.exit_barrier()
        finally:
            cleanup.kill(descendants.pids())
            descendants.end(2)
            leftovers.record(*map(glob.escape, run.state.temporary_paths))
            cleanup.remove_leftovers()
    return replace(result, signalled=bool(signals.received()))


class _Supervisor:
    def __init__(self, config: Config, launch: Launch, program: Program, hooks: Hooks, started: float) -> None:
        self._program, self._plan = program, Plan(config, program)
        self._config, self._launch, self._hooks, self._started = config, launch, hooks, started
        self._state: RunState | bytes = self._new_state()
        self._op_timeout = config.op_seconds(launch.world)
        self._began = time.monotonic() - (clock.now() - started)
        self._started_at = time.time() - (clock.now() - started)
        self._step, self._heard_at = Step("launch", "start", config.startup_timeout), clock.now()
        self._startup_s = 0.0
        self._runner: Channel | None = None
        self._asked: Stop | None = None
        self._finished = self._stopped = False

    @property
    def state(self) -> RunState:
        self._state = state = pickle.loads(self._state) if isinstance(self._state, bytes) else self._state
        return state

    def _new_state(self) -> RunState:
        state = RunState.opened(self._launch, mended(socket.gethostname()))
        state.skip_reasons = self._plan.reasons(self._program.checks.values(), lambda _: "the run ended before it")
        return state

    def watch(self, hung: NoAnswer | None) -> None:
        if received := signals.received():
            self.state.findings.append(self._account(Stop("signal", received[0]), self._step))
            return
        failure = task_rules.no_answer(hung.step, hung.seconds, self.state.blame) if hung else None
        if failure := self._watch_runner(failure):
            self._watch_runner(self.state.with_limit_named(failure))

    def _watch_runner(self, failure: Finding | None) -> Finding | None:
        """Returns how the import of torch ended the runner, if it did. A second one then tells the other tasks."""
        self._state = self._new_state()
        self.state.findings += [failure] if failure else []
        self._step, self._heard_at = Step("launch", "start", self._config.startup_timeout), clock.now()
        # A runner that is stuck would be taken for a second copy of the job.
        launch = replace(self._launch, job=None) if failure else self._launch
        runner, theirs = Channel.pair()

        def main() -> None:
            runner.close()
            client = SupervisorClient(theirs, self._op_timeout)
            walk(
                Participant(self._config, launch, self._plan, self.state, client),
                self._program,
                self._hooks.log,
                failure,
            )

        with contextlib.closing(theirs):
            try:
                pid = fork(main)
            except OSError as error:
                self.state.findings.append(task_rules.internal_error("launch", error_text(error)))
                return None
        while not self._finished and not runner.closed:
            wait_readable([runner], clock.TICK_S)
            if not signals.received():
                self._listen(runner, answer=True)
                self._hooks.progress(self._step)
            if stop := self._reason_to_stop():
                if stop.why == "stall" and self._step.phase is Phase.IMPORT_TORCH:
                    end_child(pid)
                    return task_rules.slow_import(self._step.allow_s, self.state.blame)
                self._stop(runner, stop)
                return None
        if self._finished:
            self._runner = runner
            return None
        code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])  # Its socket has closed, so it is past its last step.
        if self._step.phase is Phase.IMPORT_TORCH:
            return task_rules.torch_broken(f"its import {exit_text(code)}", sys.executable, self.state.blame)
        self.state.findings.append(task_rules.runner_died(self._step.stage, self._step.name, code, self.state.blame))
        return None

    def _reason_to_stop(self) -> Stop | None:
        now, received = clock.now(), signals.received()
        if self._finished:
            return None
        if received:
            return Stop("signal", received[0])
        if now > self._heard_at + self._step.allow_s + (0 if self._step.phase is Phase.IMPORT_TORCH else _SLACK_S):
            return Stop("stall")
        if now > self._started + self._config.total_seconds(self._startup_s, self._launch.kubernetes):
            return Stop("deadline", seconds=now - self._started)
        return self._asked

    def _listen(self, runner: Channel, answer: bool) -> None:
        for message in runner.drain():
            if isinstance(message, bytes):
                self._state = message
            elif isinstance(message, Step):
                self._step, self._heard_at = message, clock.now()
                if message.stage in ("launch", "host"):
                    self._startup_s = self._heard_at - self._started
                self._hooks.progress(message)
            elif isinstance(message, Stop):
                self._asked = self._asked or message
            elif message == FINISHED:
                self._finished = not self._asked or self._stopped
            elif message == PING and answer:
                runner.send(PING)

    def _stop(self, runner: Channel, stop: Stop) -> None:
        """End early, after giving the runner a moment to tell the other tasks."""
        step, known, self._stopped = self._step, self.state, True
        runner.send(stop)
        deadline = clock.now() + (STOP_NOTICE_S if known.store else 0)
        while not self._finished and not runner.closed and clock.now() < deadline:
            wait_readable([runner], clock.TICK_S)
            self._listen(runner, answer=False)
        self._runner = runner if self._finished else None
        if stop.why == "stall":
            self._state = known
        self.state.agreed = False
        self.state.findings.append(self._account(stop, step))

    def _account(self, stop: Stop, step: Step) -> Finding:
        finding = task_rules.stopped(stop, step.stage, step.name, self.state.blame)
        secondary = stop.why in ("signal", "deadline") and any(found.fails() for found in self.state.findings)
        return as_warning(finding) if secondary else finding

    def result(self) -> RunResult:
        state = self.state
        state.findings = self._hooks.revise([state.with_limit_named(finding) for finding in state.findings])
        duration_s = time.monotonic() - self._began
        reports, summary = state.reports(self._launch, self._config.strict, self._started_at, duration_s)
        signalled, selection = bool(signals.received()), state.selection if state.agreed else None
        return RunResult(reports, summary, state.leads, state.agreed, signalled, state.joined, state.port, selection)

    def exit_barrier(self) -> None:
        """Let the runner leave with the others, unless a further signal comes."""
        if runner := self._runner:
            runner.send(WRITTEN)
            deadline, known = clock.now() + exit_barrier_s(self.state.world_size) + 1, signals.received()
            while not runner.closed and clock.now() < deadline and signals.received() == known:
                wait_readable([runner], clock.TICK_S)
                self._listen(runner, answer=not self._stopped)
