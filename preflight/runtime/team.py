"""Rounds: every task posts a fact, the leader rules, and every task reads the answer.

A follower's cost per round is the same at any size of job. `Team` itself is a task with nobody to talk to.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

from preflight.model.figures import Figures
from preflight.model.findings import Finding
from preflight.model.job import Ruling, Seat
from preflight.probes.group import Ticket

TICK_S = 0.1
"""How often a wait looks up, to prove that it is alive and to notice a loss. What it waits for wakes it at once."""
LAST_WORDS_S = 0.6
"""How long a task that is being stopped has, before its report is written, to tell the others and to hear from them."""
WRITE_S = 3.0
"""For the report files, and again for the screen. A hung filesystem or a full pipe must not hold up the exit."""

Rule = Callable[[list[tuple[Seat, str]]], Ruling[bytes]]


def publishing_s(ranks: int) -> float:
    """The longest that a task takes to write and show the reports of this many ranks."""
    return 2 * WRITE_S + ranks / 1000


def parting_s(ranks: int) -> float:
    """The longest that a follower waits for the leader to publish, to hear every goodbye and to close the store."""
    return publishing_s(ranks) + publishing_s(1) + 2


@dataclass(frozen=True)
class Post:
    topic: str
    fact: str
    findings: list[Finding]
    """This task's findings and figures since its last post."""
    figures: Figures


@dataclass(frozen=True)
class Answer:
    findings: list[Finding] = field(default_factory=list)
    failures: list[Finding] = field(default_factory=list)
    """New failures of any task."""
    aborted: bool = False
    whole: bool = False


class TeamLost(Exception):
    """This task can no longer reach the others."""

    def __init__(self, *findings: Finding) -> None:
        self.findings = findings


class Team:
    whole = False
    ticket: Ticket | None = None

    @property
    def broken(self) -> bool:
        """A task has been lost since the last round."""
        return False

    @property
    def alarmed(self) -> bool:
        """Some task has raised the alarm since the last round."""
        return False

    def raise_alarm(self) -> None:
        """Tell the others that a worker has failed."""

    def exchange(self, seat: Seat, post: Post, rule: Rule) -> tuple[Answer, bytes]:
        ruling = rule([(seat, post.fact)])
        return Answer(list(ruling.findings)), ruling.replies[0] if ruling.replies else b""

    def rest(self) -> None:
        """The verdict is final: stop watching the others."""

    def part(self) -> None:
        """Leave together, once every report is written: launchers kill the rest as soon as one task exits."""
