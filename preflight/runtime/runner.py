"""The runner: imports torch once, and walks the stages."""

import contextlib
import gc
import os
import signal
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from preflight.checks import process
from preflight.model.findings import LEFT_OUT, Finding, StageName, skip
from preflight.model.secrets import redacted
from preflight.model.text import clipped
from preflight.runtime.spawner import Spawner
from preflight.runtime.task import StageAborted, Task
from preflight.runtime.uplink import IMPORTING


@dataclass(frozen=True)
class Stage:
    name: StageName
    run: Callable[[Task], None]
    needs: tuple[StageName, ...] = ()
    """Stages that must not have failed. Needing `rendezvous` also means needing every task."""
    always: Callable[[Task], None] | None = None
    """Runs first, even where the user leaves the stage out."""


@dataclass(frozen=True)
class Program:
    """The stages of a command, in the order in which they run."""

    stages: tuple[Stage, ...]
    torch: bool = True


def walk(task: Task, program: Program, log: Path | None, torch_problem: str | None) -> None:
    """The runner's whole life. `torch_problem` says how an earlier runner died importing torch."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # Slurm signals every process, and the supervisor decides.
    _redirect_output(log)
    for stage in program.stages:
        if stage.name != "launch" and not task.spawner:
            _start_spawner(task, program.torch, torch_problem)
        run_stage(task, stage, can_run=task.has_torch or not program.torch or stage.name in ("launch", "rendezvous"))
    leave(task)


def run_stage(task: Task, stage: Stage, can_run: bool = True) -> None:
    task.uplink.enter(f"the {stage.name} stage", stage.name)
    try:
        if stage.always and can_run:
            stage.always(task)
        if reason := (_obstacle(task, stage) if can_run else "needs torch"):
            task.note(_skipped(stage, reason))
        else:
            stage.run(task)
    except StageAborted:
        task.note(_skipped(stage, "not completed: a task was lost or left early"))
    except Exception as error:
        traceback.print_exc()
        task.note(process.internal_error(stage.name, _error_text(error)))
    task.close_stage()


def leave(task: Task) -> None:
    task.team.rest()
    task.ledger.agreed = task.team.ticket is not None
    task.learn([])
    task.uplink.finish()
    task.team.part()


def _obstacle(task: Task, stage: Stage) -> str | None:
    if not task.config.wants(stage.name):
        return LEFT_OUT
    if failed := [name for name in stage.needs if task.failed(name)]:
        return f"needs {failed[0]}"
    return "needs every task" if "rendezvous" in stage.needs and not task.whole else None


def _skipped(stage: Stage, reason: str) -> Finding:
    return skip(f"{stage.name}.stage", reason)


def _error_text(error: BaseException) -> str:
    return clipped(redacted(f"{type(error).__name__}: {error}"), 500)


def _redirect_output(log: Path | None) -> None:
    """torch and NCCL write to the descriptors themselves."""
    nothing = output = os.open(os.devnull, os.O_RDWR)
    if log:
        with contextlib.suppress(OSError):
            log.parent.mkdir(parents=True, exist_ok=True)
            output = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
    for target, source in enumerate((nothing, output, output)):
        os.dup2(source, target)


def _start_spawner(task: Task, torch: bool, problem: str | None) -> None:
    if torch:
        task.uplink.enter(IMPORTING, "host", task.config.startup_timeout)
        if problem := problem or _import_torch():
            task.own(process.torch_broken(problem, sys.executable))
        task.has_torch = not problem
    task.spawner = Spawner(unwanted=task.uplink.channel)
    task.uplink.listen()


def _import_torch() -> str | None:
    # The import makes a few hundred thousand objects that live for ever. Collecting among them costs a sixth of its
    # time, and would later copy every page into each worker.
    gc.disable()
    try:
        import torch.distributed

        return None if torch.distributed.is_available() else "this build has no torch.distributed"
    except (Exception, SystemExit) as error:
        traceback.print_exc()
        return f"its import raised {_error_text(error)}"
    finally:
        gc.freeze()
        gc.enable()
