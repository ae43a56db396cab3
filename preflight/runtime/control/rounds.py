"""Rounds: every task posts a fact, the leader rules, and every task reads the answer.

A follower's cost per round is the same at any size of job. `ControlGroup` itself is a task with nobody to talk to.
"""

from collections.abc import Callable
from dataclasses import field

from preflight.model import Decision, Finding, TaskInfo
from preflight.model.frozen import frozen
from preflight.model.measurements import Measurements
from preflight.runtime.groups import GroupAddress

TICK_S = 0.1
"""How often a wait looks up, to prove that it is alive and to notice a loss. What it waits for wakes it at once."""
STOP_NOTICE_S = 0.6
"""How long a task that is being stopped has, before its report is written, to tell the others and to hear from them."""
WRITE_S = 3.0
"""For the report files, and again for the screen. A hung filesystem or a full pipe must not hold up the exit."""

Decide = Callable[[list[tuple[TaskInfo, str]]], Decision[bytes]]


def publishing_s(ranks: int) -> float:
    """The longest that a task takes to write and show the reports of this many ranks."""
    return 2 * WRITE_S + ranks / 1000


def exit_barrier_s(ranks: int) -> float:
    """The longest that a follower waits for the leader to publish, to hear every goodbye and to close the store."""
    return publishing_s(ranks) + publishing_s(1) + 2


@frozen
class Contribution:
    topic: str
    fact: str
    findings: list[Finding]
    """This task's findings and measurements since its last post."""
    measurements: Measurements


@frozen
class Broadcast:
    findings: list[Finding] = field(default_factory=list)
    failures: list[Finding] = field(default_factory=list)
    """New failures of any task."""
    aborted: bool = False
    complete: bool = False


class ControlLost(Exception):
    """This task can no longer reach the others."""

    def __init__(self, *findings: Finding) -> None:
        self.findings = findings


class StageAborted(Exception):
    """A task was lost, or left the stage early. The findings say which."""


class ControlGroup:
    complete = False
    group_address: GroupAddress | None = None
    tick_s = TICK_S
    """How often a wait looks up. A follower hears of a loss only with its heartbeat, which slows in a large job."""

    @property
    def peer_lost(self) -> bool:
        """A task has been lost since the last round."""
        return False

    @property
    def aborting(self) -> bool:
        """Some task has asked to abort since the last round."""
        return False

    def request_abort(self) -> None:
        """Tell the others that a worker has failed."""

    def exchange(self, task: TaskInfo, post: Contribution, rule: Decide) -> tuple[Broadcast, bytes]:
        decision = rule([(task, post.fact)])
        return Broadcast(list(decision.findings)), decision.replies[0] if decision.replies else b""

    def stop_heartbeat(self) -> None:
        """The verdict is final: stop watching the others."""

    def exit_barrier(self) -> None:
        """Leave together, once every report is written: launchers kill the rest as soon as one task exits."""
