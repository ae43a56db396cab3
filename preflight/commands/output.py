"""What a run shows and leaves: progress, the verdict, the report files and Kubernetes' termination message."""

import contextlib
import json
import os
import socket
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from preflight.commands import console
from preflight.commands.console import ERR, OUT
from preflight.commands.page_renderer import PageRenderer
from preflight.commands.progress_line import ProgressLine
from preflight.commands.task_log import TaskLog
from preflight.config import Config
from preflight.model.launch import Launch
from preflight.model.report import Summary
from preflight.model.text import printable
from preflight.report import terminal
from preflight.report.folder import ReportFolder, file_safe, overwrite
from preflight.report.history.site import drop
from preflight.report.lines import wants_colour
from preflight.report.summary import Report, unfinished
from preflight.runtime.control.rounds import WRITE_S, publishing_s
from preflight.runtime.process.bounded import finished
from preflight.runtime.process.supervisor import RunResult
from preflight.system import clock

_HISTORY_S = 2.0
_TERMINATION_BYTES = 2048
"""The kubelet keeps 4,096 bytes for a container, and 12 KiB for all of a pod's together."""


def report_dir(config: Config, launch: Launch) -> Path:
    return config.report_dir or Path("preflight-reports", launch.report_id)


class Output:
    """Making one marks the run as started in its folder, so make it once, before the checks, and `publish` once."""

    def __init__(self, config: Config, launch: Launch, folder: Path, keep_earlier: bool = True) -> None:
        self._config, self._launch = config, launch
        self._folder = ReportFolder(folder, unfinished(launch, socket.gethostname(), time.time()), keep_earlier)
        self._renderer = PageRenderer(ahead=launch.rank == 0)
        self._log = TaskLog(self._folder)
        self.log = self._log.descriptor
        self._progress = ProgressLine(launch)
        self.progress = self._progress.show

    def publish(self, result: RunResult) -> None:
        problem = self.file_away(result)
        _show(self._config, self._launch, self._folder.path, result, problem)

    def file_away(self, result: RunResult) -> str | None:
        """Write the files, and show nothing. Returns what went wrong, if anything."""
        self._progress.clear()
        deadline = clock.now() + publishing_s(result.summary.world_size) - WRITE_S
        try:
            claimed = folder = self._log.folder(deadline)
            renamed = result.summary.run_id != self._launch.report_id
            if renamed and claimed == self._folder and not self._config.report_dir:
                # Behind a mapped port a task names the run wrongly, until it has met the leader.
                folder = replace(claimed, path=claimed.path.with_name(file_safe(result.summary.run_id)))
            self._folder = folder

            def write() -> None:
                folder.write(result.reports, result.summary if result.leads else None, self._renderer.render)
                claimed.release()

            finished(write, deadline)
        except OSError as error:
            return error.strerror or str(error)
        finally:
            self._renderer.close()
            self._log.close(deadline)
        return None


def publish_outcome(config: Config, launch: Launch, folder: ReportFolder, result: RunResult) -> None:
    """Like `Output.publish`, into a folder that has no log of this run."""
    problem = None
    try:
        deadline = clock.now() + publishing_s(result.summary.world_size) - WRITE_S
        finished(lambda: folder.write(result.reports, result.summary if result.leads else None), deadline)
    except OSError as error:
        problem = error.strerror or str(error)
    _show(config, launch, folder.path, result, problem)


def add_to_history(config: Config, summary: Summary) -> str | None:
    """Returns what went wrong, if anything."""
    if folder := config.history_dir:
        try:
            finished(lambda: drop(folder, summary), clock.now() + _HISTORY_S)
        except OSError as error:
            return printable(f"cannot add this run to the history in {folder}: {error.strerror or error}")
    return None


def _show(config: Config, launch: Launch, path: Path, result: RunResult, problem: str | None) -> None:
    deadline = clock.now() + WRITE_S
    for descriptor, text, is_json in _texts(config, launch, path, result, problem):
        (console.emit if is_json else console.say)(descriptor, text, max(deadline - clock.now(), 0.1))
    _leave_termination_message(result, max(deadline, clock.now() + 0.5))


def _texts(
    config: Config, launch: Launch, path: Path, result: RunResult, problem: str | None
) -> Iterator[tuple[int, str, bool]]:
    """Each with its stream, and whether it is JSON."""
    own, folder = _own(result), None if problem else str(path)
    if problem:
        warning = f"preflight: warning: cannot write the reports to {path}: {problem}"
        yield ERR, printable(warning), False
        if not launch.kubernetes:  # A pod has its termination message.
            yield from ((ERR, json.dumps(report.model_dump(mode="json")), True) for report in result.reports)
    if result.agreed and not result.leads:
        if not launch.local_rank and not launch.shared_output:
            yield ERR if config.as_json else OUT, terminal.brief(own), False
    elif not result.leads and launch.shared_output:
        # A task that has lost its leader speaks for itself: briefly, where all tasks share one screen.
        yield ERR, terminal.brief(own), False
    elif config.as_json:
        yield OUT, json.dumps(result.summary.model_dump(mode="json"), indent=1), True
    else:
        report = result.summary if result.leads else own
        yield OUT, terminal.screen(report, colour=wants_colour(OUT), folder=folder), False


def _own(result: RunResult) -> Report:
    """A task of `preflight stacks` may have no rank to report for."""
    return result.reports[0] if result.reports else result.summary


def _leave_termination_message(result: RunResult, deadline: float) -> None:
    given = os.environ.get("PREFLIGHT_TERMINATION_LOG")
    path = Path(given or "/dev/termination-log")
    if given or os.path.lexists(path):
        text = terminal.brief(result.summary if result.leads else _own(result), _TERMINATION_BYTES)
        with contextlib.suppress(OSError):
            finished(lambda: overwrite(path, text), deadline)
