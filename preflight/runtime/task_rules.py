"""Why a task is no longer there."""

from collections.abc import Sequence
from typing import Literal

from preflight.model import Cause, Check, Ending, TaskInfo, blaming
from preflight.model.findings import NOBODY, STAGE_NAMES, Blame, Finding
from preflight.model.frozen import frozen
from preflight.model.text import exit_text, host_ranges, signal_name
from preflight.node.limits import LowLimit


@frozen
class Stop:
    """Why a supervisor ends its task early."""

    why: Literal["signal", "deadline", "stall", "error"]
    signal: int = 0
    seconds: float = 0
    """The length of a run that reached its deadline."""
    error: str = ""
    """What one of preflight's own threads raised."""


How = Stop | Literal["gone", "silent", "garbled"]


@frozen
class Loss:
    """A task that the others lost. It is `gone` if its connections closed, and `silent` if they are still open."""

    task: TaskInfo
    how: How
    stage: str
    step: str
    silent_s: float = 0


TORCH = Check("host.import", "Does torch import, with torch.distributed?", vital=True, otherwise="needs --active")
FILES = Check(
    "host.files", "Do the config, the baseline, nccl.conf and the PATH answer?", vital=True, otherwise="needs --active"
)
LIMITS = Check(
    "host.ulimits",
    "Do `ulimit -u` and `ulimit -v` leave room to run?",
    vital=True,
    otherwise="judged only when a process or thread cannot start",
)


def _alive(stage: str, name: str = "process") -> Check:
    """Each stage has these checks of the run itself. Another task's word for its stage may be anything."""
    return Check(f"{stage if stage in STAGE_NAMES else 'rendezvous'}.{name}", "Did the task last through this stage?")


def is_internal(finding: Finding) -> bool:
    return finding.check.endswith(".internal")


def internal_error(stage: str, error: str) -> Finding:
    fix = "Report this as a bug in preflight, with the log file that is beside the reports."
    return _alive(stage, "internal").failed(Cause.UNKNOWN, f"preflight itself broke: {error}", fix=fix)


def no_answer(step: str, seconds: float, blame: Blame) -> Finding:
    """`step` is as in "read /etc/nccl.conf"."""
    message = f"Cannot {step}: its filesystem does not answer."
    return FILES.failed(Cause.FILESYSTEM_HUNG, message, blame=blame, evidence={"waited_s": round(seconds, 1)})


def unread(ending: Ending) -> Finding:
    """A worker did not come back from reading a file."""
    if ending.how == "timed-out":
        return no_answer(ending.step, ending.idle_s, NOBODY)
    return FILES.failed(Cause.UNKNOWN, f"A worker {ending}.", fix="Check that file, and run again.")


def unanswered(check: Check, ending: Ending) -> Finding:
    return check.failed(Cause.UNKNOWN, f"The probe of {check.id} {ending}.")


def may_be_a_limit(finding: Finding, host: str) -> bool:
    """Whether this is how a task on this host would fail for want of threads or address space."""
    vague = finding.check == TORCH.id or finding.cause in (Cause.UNKNOWN, Cause.RANK_CRASHED)
    return finding.fails() and vague and finding.hosts in ([], [host])


def limit_too_low(limit: LowLimit, symptom: Finding, blame: Blame) -> Finding:
    setting = f"`ulimit {limit.flag}` is {'unlimited' if limit.value is None else limit.value}"
    if limit.flag == "-u":
        message = f"The task cannot start the processes and threads that it needs: {setting}."
        fix = 'ulimit -u "$(ulimit -Hu)"  # if that is no higher, raise the hard limit or the cgroup\'s pids.max'
    else:
        message, fix = f"{setting} KiB, too little address space for torch.", f"ulimit {limit.flag} unlimited"
    return LIMITS.failed(Cause.FD_LIMIT, message, fix=fix, blame=blame, evidence={"symptom": symptom.message})


def torch_broken(problem: str, python: str, blame: Blame) -> Finding:
    fix = f"Activate the training's environment, or repair this one until `{python} -c 'import torch'` works."
    return TORCH.failed(Cause.SOFTWARE_BROKEN, f"torch cannot be used: {problem}.", fix=fix, blame=blame)


def slow_import(seconds: float, blame: Blame) -> Finding:
    fix = "Check the filesystem that holds the environment, or raise --startup-timeout."
    return TORCH.failed(Cause.SOFTWARE_BROKEN, f"Importing torch took more than {seconds:g} s.", fix=fix, blame=blame)


def left_behind(stage: str, pids: Sequence[int]) -> Finding:
    message = f"Process {', '.join(map(str, pids))} outlived SIGKILL: it is stuck in a driver or a filesystem."
    fix = "Exclude the host, and have its operator save the output of dmesg, and then reboot it."
    return _alive(stage).failed(Cause.RANK_STALLED, message, fix=fix, evidence={"pids": list(pids)})


def runner_died(stage: str, step: str, exit_code: int, blame: Blame) -> Finding:
    message = f"The task {exit_text(exit_code)} during '{step}'."
    return _alive(stage).failed(Cause.RANK_CRASHED, message, blame=blame, evidence={"step": step})


def stopped(stop: Stop, stage: str, step: str, blame: Blame) -> Finding:
    """This task's own account of an early end. Only a stall is its own fault."""
    check = _alive(stage)
    if stop.why == "stall":
        message = f"The task stopped responding during '{step}'."
        return check.failed(Cause.RANK_STALLED, message, blame=blame, evidence={"step": step})
    if stop.why == "error":
        return internal_error(stage, stop.error)
    if stop.why == "deadline":
        message = f"The run reached its deadline after {stop.seconds:.0f} s, during '{step}'."
        fix = "Raise --timeout, or leave out stages with --skip."
        return check.failed(Cause.TIME_LIMIT, message, fix=fix, evidence={"step": step})
    name = signal_name(stop.signal)
    cause = Cause.LAUNCHER_HANGUP if name == "SIGHUP" else Cause.INTERRUPTED
    message = f"Stopped by {name} during '{step}', before the checks were complete."
    return check.failed(cause, message, evidence={"signal": name, "step": step})


def lost(losses: Sequence[Loss], earlier: Sequence[Loss] = ()) -> list[Finding]:
    """Blame the tasks that were lost. A signal after another loss is only the launcher clearing up."""
    first_hand = [loss for loss in losses if not isinstance(loss.how, Stop) or loss.how.why in ("stall", "error")]
    return [_loss(loss) for loss in first_hand or ([] if earlier else losses)]


def _loss(loss: Loss) -> Finding:
    how, during, cause, fix = loss.how, f"during '{loss.step}'", Cause.RANK_CRASHED, None
    seen: dict[str, object] = {"step": loss.step}
    if how == "gone":
        message = f"The task vanished with no last words, as after SIGKILL or a crash. It was last seen {during}."
        fix = "Look in that host's dmesg for the OOM killer, and in the scheduler's log for whoever killed it."
    elif how == "garbled":
        message = "The leader and another task cannot read each other's messages, as when their preflights differ."
        cause = Cause.VERSION_MISMATCH
    elif how == "silent":
        message = f"The task fell silent: it is frozen, or cut off from the network. It was last seen {during}."
        cause, seen["silent_s"] = Cause.RANK_STALLED, round(loss.silent_s, 1)
    elif how.why == "signal":
        message, seen["signal"] = f"The task was ended by {signal_name(how.signal)} {during}.", signal_name(how.signal)
        fix = "Find out who sent it: the scheduler, the launcher or a person."
    else:
        return stopped(how, loss.stage, loss.step, blaming([loss.task]))
    return _alive(loss.stage).failed(cause, message, fix=fix, blame=blaming([loss.task]), evidence=seen)


def cut_off(stage: str, leader: TaskInfo, others: Sequence[TaskInfo], losses: Sequence[Loss]) -> list[Finding]:
    """Several hosts do not freeze in the same instant, so if all the others seem to, they are not to blame."""
    remote = {task for task in others if task.node != leader.node} if losses else set()
    if len({task.node for task in remote}) < 2 or not remote <= {loss.task for loss in losses if loss.how == "silent"}:
        return []
    hosts = host_ranges(task.host for task in remote)
    finding = _alive(stage).failed(
        Cause.PEER_UNREACHABLE,
        f"Every other host ({hosts}) fell silent at once, so the fault is probably this host's network.",
        fix=f"Check the network link of {leader.host}.",
        blame=Blame(candidates=[f"the network link of {leader.host}", "the switch between the hosts"]),
    )
    return [finding]


def store_unreachable(stage: str, store: str, here: str, there: str) -> Finding:
    return _alive(stage).failed(
        Cause.PEER_UNREACHABLE,
        f"The store at {store} stopped answering, and new connections to it fail too.",
        fix=f"Check the network between {here} and {there}; the reports of other ranks show which side lost it.",
        blame=Blame(candidates=[f"the network link of {there}", f"the network link of {here}"]),
    )


def store_lost(stage: str, store: str, silent: bool) -> Finding:
    message = f"The store at {store} {'stopped answering' if silent else 'went away'}."
    return _alive(stage).failed(Cause.MASTER_UNREACHABLE, message, fix="Read the output and the report of rank 0.")


def agent_lost(stage: str, host: str, silent: bool) -> Finding:
    cause, what = (Cause.RANK_STALLED, "froze") if silent else (Cause.RANK_CRASHED, "exited")
    message = f"torchrun's agent on {host}, which hosts the store, {what}."
    fix = f"Read torchrun's output and the reports on {host}."
    return _alive(stage).failed(cause, message, fix=fix, blame=Blame(hosts=[host]))
