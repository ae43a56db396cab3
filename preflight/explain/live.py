"""Reads the log of a rank that has just failed a check, by the rules that `explain` has for any log."""

from preflight.model.causes import Cause
from preflight.model.frozen import frozen


@frozen
class Clue:
    """A cause that a rank's own error or NCCL log shows."""

    cause: Cause
    line: str
    fix: str


def recognise(path: str) -> Clue | None:
    """The cause that the log itself shows. Who crashed, stalled or is missing is known better from the processes."""
    # A healthy run never loads these.
    from preflight.explain.job import Job
    from preflight.explain.reasoning import diagnose
    from preflight.explain.scan import scan
    from preflight.explain.signatures import Role

    logs = scan([path])
    verdict = diagnose(Job(logs, logs.events))
    if not verdict or not verdict.proof or verdict.cause in (Cause.UNKNOWN, Cause.RANK_MISSING):
        return None
    line = verdict.proof[0]
    if line.role not in (Role.FAULT, Role.SYMPTOM, Role.CLUE):
        return None
    return Clue(verdict.cause, line.text, verdict.fix or verdict.cause.remedy)
