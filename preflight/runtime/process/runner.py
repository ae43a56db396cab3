"""The runner: imports torch once, and walks the stages."""

import contextlib
import gc
import os
import sys
import traceback

from preflight.model import Decision, Finding, Gathered, Phase
from preflight.model.launch import FileAddress
from preflight.runtime import selection, task_rules
from preflight.runtime.context import Context
from preflight.runtime.control import starting
from preflight.runtime.control.rounds import StageAborted
from preflight.runtime.participant import Participant
from preflight.runtime.plan import Program
from preflight.runtime.process import signals
from preflight.runtime.process.children import end_child
from preflight.runtime.process.supervisor_client import error_text
from preflight.runtime.stage import run_stage


def walk(participant: Participant, program: Program, log: int | None, failure: Finding | None) -> None:
    """The runner's whole life. With a `failure` from before it began, it only tells the other tasks."""
    signals.ignore()
    _redirect_output(log)
    announcer = None if failure else _announce_start(participant)
    first_with_workers = next(stage for stage in program.stages if stage.name != "launch")
    for stage in program.stages:
        if stage is first_with_workers:
            failure = _start_fork_servers(participant, program, failure)
        if stage.name == "rendezvous" and announcer:
            end_child(announcer)
        needs = None if not failure else "torch" if failure.check == task_rules.TORCH.id else failure.check
        run_stage(participant, stage, None if stage.name in ("launch", "rendezvous") else needs)
        if stage.name == "host" and not failure:
            participant.state.backend, participant.state.versions = participant.node.backend, participant.node.versions
    if participant.launch.keep_nodes:
        _select_nodes(participant, participant.launch.keep_nodes)
    _leave(participant)


def _select_nodes(participant: Participant, wanted: int) -> None:
    state, launch = participant.state, participant.launch

    def decide(posts: Gathered[int]) -> Decision[selection.Selection]:
        assert state.joined
        summary = state.reports(launch, participant.config.strict, 0)[1]
        chosen = selection.select(summary, {number: task for task, number in posts}, state.joined.task_hosts, wanted)
        short = summary.verdict == "pass" and chosen.nodes_present < wanted
        return Decision([selection.too_few_nodes(chosen.nodes_present, wanted)] if short else [], [chosen] * len(posts))

    while participant.control.group_address and not state.selection:
        with contextlib.suppress(StageAborted):
            state.selection = Context(participant).gather("selection", launch.rank, int, decide, selection.Selection)


def _announce_start(participant: Participant) -> int | None:
    launch = participant.launch
    if launch.world == 1:
        return None
    if isinstance(launch.address, FileAddress):
        participant.remove_at_exit(starting.marker_path(launch.address))
    join_s = participant.config.join_seconds(0, launch.kubernetes)
    return starting.announce(launch, participant.host, join_s, participant.supervisor.channel)


def _leave(participant: Participant) -> None:
    participant.workers.close()
    participant.control.stop_heartbeat()
    participant.state.agreed = participant.control.group_address is not None
    participant.save()
    participant.supervisor.finish()
    participant.control.exit_barrier()


def _redirect_output(log: int | None) -> None:
    """torch and NCCL write to the descriptors themselves."""
    nothing = os.open(os.devnull, os.O_RDWR)
    output = nothing if log is None else log
    for target, source in enumerate((nothing, output, output)):
        os.dup2(source, target)


def _start_fork_servers(participant: Participant, program: Program, failure: Finding | None) -> Finding | None:
    """Returns the failure that keeps the stages from running."""
    participant.workers.start_fork_server(torch=False)
    if program.torch and not failure:
        for call in (call for stage in program.stages for call in stage.ahead(participant.config)):
            participant.workers.begin(call)
        participant.supervisor.enter("import torch", "host", participant.config.startup_timeout, Phase.IMPORT_TORCH)
        if problem := _import_torch():
            failure = participant.state.with_limit_named(
                task_rules.torch_broken(problem, sys.executable, participant.state.blame)
            )
            participant.record(failure)
        participant.node.has_torch = not problem
        participant.workers.start_fork_server(torch=True)
    participant.supervisor.listen()
    return failure


def _import_torch() -> str | None:
    # The import makes a few hundred thousand objects that live for ever. Collecting among them costs a sixth of its
    # time, and would later copy every page into each worker.
    gc.disable()
    try:
        import torch.distributed

        return None if torch.distributed.is_available() else "this build has no torch.distributed"
    except (Exception, SystemExit) as error:
        traceback.print_exc()
        return f"its import raised {error_text(error)}"
    finally:
        gc.freeze()
        gc.enable()
