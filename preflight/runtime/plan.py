"""Which checks run: those that the user selected, those that they need, and the vital ones."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from preflight.config import Config
from preflight.model.checks import Check
from preflight.model.findings import Finding, StageName
from preflight.model.frozen import frozen
from preflight.model.outcome import Call

if TYPE_CHECKING:
    from preflight.runtime.context import Context

LEFT_OUT = "left out by --only or --skip"


@frozen
class Stage:
    name: StageName
    checks: tuple[Check, ...]
    run: "Callable[[Context], str | None]" = lambda context: None
    """Work that comes before the rules, or takes several rounds. It may return why the rest have nothing to judge."""
    ahead: Callable[[Config], list[Call[Any]]] = lambda config: []
    """Calls that `run` will make, and that can begin while torch is still being imported."""
    blocked_by: tuple[StageName, ...] = ()
    """Stages that must not have failed. With `rendezvous` among them, it also needs every task."""
    open_ended: bool = False
    """Its `run` finds further checks, which may be the selected ones. Only skipping it by name leaves it out."""
    frees_gpus: bool = False
    """No later stage needs the ranks' own workers, so they end with this one, whether it ran or not."""


@frozen
class Program:
    """The stages of a command, in the order in which they run."""

    stages: tuple[Stage, ...]
    torch: bool = True

    @property
    def checks(self) -> dict[str, Check]:
        return {check.id: check for stage in self.stages for check in stage.checks}


class Plan:
    def __init__(self, config: Config, program: Program) -> None:
        self._config, self._checks = config, program.checks
        self._running: set[Check] = set()
        self._met: set[str] = set()
        for check in self._checks.values():
            if config.wants(check.id) or (check.vital and check.rule):
                self._include(check)

    def _include(self, check: Check) -> None:
        """One that needs a stage which the user has skipped by name goes with that stage."""
        if not any(need.stage in self._config.skip for need in check.needs):
            self._running.add(check)
            for need in check.needs:
                self._include(need)

    def runs(self, check: Check) -> bool:
        return check in self._running

    def unmet(self, check: Check) -> str | None:
        """Why its rule cannot be applied on this task."""
        return next((f"needs {need.id}" for need in check.needs if need.id not in self._met), None)

    def reasons(self, checks: Iterable[Check], reason: Callable[[Check], str]) -> dict[str, str]:
        return {check.id: reason(check) if self._config.wants(check.id) else LEFT_OUT for check in checks}

    def kept(self, findings: Iterable[Finding]) -> list[Finding]:
        """Of a check that the user left out, only a failure that keeps others from running is reported."""
        kept = []
        for finding in findings:
            if finding.status in ("pass", "warn"):
                self._met.add(finding.check)
            check = self._checks.get(finding.check)
            if not check or self._config.wants(check.id) or (finding.fails() and (check.vital or self.runs(check))):
                kept.append(finding)
        return kept
