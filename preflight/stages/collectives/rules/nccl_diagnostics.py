"""What NCCL's own diagnostics report. They tag with [INFO] both a fault and a test that they could not run."""

import re
from collections.abc import Sequence

from preflight.model import NOBODY, Blame, Cause, Check, Finding, TaskInfo
from preflight.model.frozen import frozen
from preflight.model.text import clipped, counted
from preflight.stages.collectives.rules.group import GROUP

DIAGNOSTICS = Check(
    "transport.nccl-diagnostics",
    "Do NCCL's own diagnostics find a fault?",
    needs=(GROUP,),
    otherwise="gloo uses only TCP",
)
SINCE = (2, 31)

_MOST_LINES = 64
_LINE = re.compile(r"NCCL DIAG (\[(?:OK|INFO)\]) +(.*?)(?: in comm 0x\w+)?$", re.MULTILINE)
_BROKEN_P2P = re.compile(r"p2p: (?:(?:only )?\d+/\d+ |write mismatch|read mismatch)")
_OUTLIER = re.compile(r"net bw: \S+ rank (\d{1,7}) .*: (\d+\.\d) Gbit/s, >30% off median (\d+\.\d)")


@frozen
class Report:
    lines: list[str]
    ending: str | None = None
    """How one of the task's workers ended, if it did not finish."""


def ras_is_running(output: str) -> bool:
    return "=== RAS Diagnostics ===" in output and not re.search("RAS diagnostics (completed|skipped)", output)


def results(output: str) -> list[str]:
    """preflight compares the tasks' settings itself, and knows which of them may differ."""
    lines = (f"{tag} {text}" for tag, text in _LINE.findall(output) if not text.startswith("NCCL environment"))
    return [clipped(line, 300) for line in dict.fromkeys(lines)][:_MOST_LINES]


def judge(posts: Sequence[tuple[TaskInfo, Report]]) -> list[Finding]:
    hosts = {rank: task.host for task, _ in posts for rank in task.ranks}
    lines = list(dict.fromkeys(line for _, own in posts for line in own.lines))
    evidence, findings = {"report": lines[:_MOST_LINES]}, []

    def warn(cause: Cause, line: str, fix: str, blame: Blame) -> None:
        message = f"NCCL's diagnostics say: {line.removeprefix('[INFO] ')}"
        findings.append(DIAGNOSTICS.warned(cause, message, fix=fix, blame=blame, evidence=evidence))

    if broken := list(filter(_BROKEN_P2P.search, lines)):
        fix = "Run with NCCL_RUN_DIAGNOSTICS=1 NCCL_DEBUG=INFO NCCL_DEBUG_SUBSYS=INIT,DIAG, which names the GPUs."
        warn(Cause.P2P_BROKEN, broken[0], fix, NOBODY)
    outliers = (found for line in lines if (found := _OUTLIER.search(line)))
    if slow := {int(each[1]): each.string for each in outliers if float(each[2]) < float(each[3])}:
        # Both ends of a slow measurement are given its figure.
        ends_text = [f"rank {rank} on {hosts[rank]}" for rank in slow if rank in hosts]
        fix = "Run ib_write_bw between each of those ranks' cards and a third node."
        warn(Cause.SLOW_LINK, next(iter(slow.values())), fix, Blame(candidates=ends_text))
    good = [line for line in lines if line.startswith("[OK]") and "skipped (" not in line]
    ending = next((own.ending for _, own in posts if own.ending), None)
    if findings or ending or not good:
        reason = f"their group {ending}" if ending else "they completed no test"
        return findings or [DIAGNOSTICS.skipped(reason, evidence=evidence)]
    notes = sum(line.startswith("[INFO]") for line in lines)
    rest = f"; the report also holds {counted(notes, 'note')}" if notes else ""
    return [DIAGNOSTICS.passed(f"NCCL reports {counted(len(good), 'test')} as OK{rest}", evidence=evidence)]
