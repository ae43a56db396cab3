"""What a run shows and leaves: progress, the verdict, the report files and Kubernetes' termination message."""

import contextlib
import json
import os
import socket
import sys
import time
from concurrent.futures import wait
from pathlib import Path

from preflight.commands.files import file_safe, write_reports
from preflight.config import Config
from preflight.model.launch import Launch
from preflight.model.text import printable
from preflight.render import terminal
from preflight.render.lines import wants_colour
from preflight.runtime.processes import in_background
from preflight.runtime.supervisor import Result
from preflight.runtime.team import WRITE_S, publishing_s
from preflight.runtime.uplink import Step

_TERMINATION_BYTES = 2048
"""The kubelet keeps 4,096 bytes for a container, and 12 KiB for all of a pod's together."""


class Output:
    def __init__(self, config: Config, launch: Launch, folder: Path) -> None:
        self.log = folder / f"task-{launch.rank}.{file_safe(socket.gethostname())}.log"
        self._config, self._launch, self._folder = config, launch, folder
        self._live = launch.rank == 0 and sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
        self._started = time.monotonic()

    def progress(self, step: Step) -> None:
        self._status(printable(f"preflight  {time.monotonic() - self._started:4.0f} s  {step.stage}: {step.name}"))

    def _status(self, text: str) -> None:
        if self._live:
            with contextlib.suppress(OSError):
                # A descriptor of its own, so that a terminal paused with Ctrl-S drops the line and blocks nothing.
                line = os.open(os.ttyname(2), os.O_WRONLY | os.O_NONBLOCK | os.O_NOCTTY)
                with open(line, "wb", buffering=0) as stream:
                    columns = os.get_terminal_size(line).columns or 80  # A new terminal has no size.
                    stream.write(f"\r\x1b[K{text[: columns - 1]}".encode())

    def publish(self, result: Result) -> None:
        self._status("")
        problem = self._write_files(result)
        showing = in_background(lambda: self._show(result, problem))
        if wait([showing], WRITE_S).done:
            with contextlib.suppress(OSError):
                showing.result()

    def _write_files(self, result: Result) -> str | None:
        """Returns what went wrong, if anything."""
        writing = in_background(lambda: write_reports(self._folder, result))
        if not wait([writing], publishing_s(result.summary.world_size) - WRITE_S).done:
            return "its filesystem does not answer"
        try:
            writing.result()
        except OSError as error:
            return error.strerror or str(error)
        return None

    def _show(self, result: Result, problem: str | None) -> None:
        self._leave_termination_message(result)
        if problem:
            _write(2, printable(f"preflight: warning: cannot write the reports to {self._folder}: {problem}"))
            for report in result.reports:
                _write(2, json.dumps(report.model_dump(mode="json")))
        first_on_node = not self._launch.local_rank
        if result.leads or not result.agreed:
            self._show_verdict(result, None if problem else str(self._folder))
        elif first_on_node and not self._launch.shared_output:
            _write(2 if self._config.as_json else 1, terminal.brief(result.reports[0]))

    def _show_verdict(self, result: Result, folder: str | None) -> None:
        """A task that has lost its leader speaks for itself: briefly, where all tasks share one screen."""
        crowded = not result.leads and self._launch.shared_output
        if crowded:
            _write(2, terminal.brief(result.reports[0]))
        elif self._config.as_json:
            _write(1, json.dumps(result.summary.model_dump(mode="json"), indent=1))
        else:
            colour = wants_colour(sys.stdout)
            _write(
                1, terminal.screen(result.summary if result.leads else result.reports[0], colour=colour, folder=folder)
            )

    def _leave_termination_message(self, result: Result) -> None:
        path = Path(os.environ.get("PREFLIGHT_TERMINATION_LOG") or "/dev/termination-log")
        with contextlib.suppress(OSError):
            if "PREFLIGHT_TERMINATION_LOG" in os.environ or path.exists():
                report = result.summary if result.leads else result.reports[0]
                path.write_text(terminal.brief(report, _TERMINATION_BYTES), encoding="utf-8")


def _write(descriptor: int, text: str) -> None:
    """Past Python's buffers, whose lock a blocked write would hold against the exit."""
    with open(descriptor, "wb", closefd=False) as stream:
        stream.write(text.rstrip("\n").encode(sys.stdout.encoding, "backslashreplace") + b"\n")
