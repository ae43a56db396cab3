"""A site's own checks. They come last, so that none can keep a task from the roll call or hide a built-in verdict."""

import os
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

from preflight.config import Config
from preflight.model import Call, Finding, Gathered, Outcome
from preflight.model.errors import BadInput
from preflight.runtime.context import Context
from preflight.runtime.plan import LEFT_OUT, Stage
from preflight.runtime.process.bounded import within
from preflight.stages.site import probes, rules
from preflight.stages.site.facts import Plugin, PluginCheck, Post, Refused


def stage(reserved: Collection[str], *, node: bool = False) -> Stage:
    """`reserved` are the ids of the built-in checks. A `node` alone runs no cross check."""
    checks = (rules.LOADED,) if node else (rules.LOADED, rules.SAME)
    return Stage("site", checks, lambda context: _SiteChecks(context, reserved, node).run(), open_ended=True)


def check_ids(config: Config, seconds: float, roots_only: bool = False) -> set[str]:
    """For --only and --skip, before the run. Raises BadInput for a plugin that cannot be loaded."""
    ids = {check.id for check in config.command_check}
    installed = within(seconds, "list the installed plugins", lambda: probes.installed(roots_only))
    for name in [*config.plugin, *(name for name in installed if isinstance(name, str))]:
        ids |= _ids_in(Plugin(name, roots_only), seconds)
    return ids


def _ids_in(plugin: Plugin, seconds: float) -> set[str]:
    def listed() -> set[str]:
        try:
            return {check.id for check in probes.checks_of(plugin)}
        except (Exception, SystemExit) as error:
            raise BadInput(f"cannot import {plugin.name}: {type(error).__name__}: {error}") from None

    return within(seconds, f"import {plugin.name}", listed)


@dataclass
class _SiteChecks:
    context: Context
    reserved: Collection[str]
    node: bool

    def __post_init__(self) -> None:
        self.config, self.owners, self.complete = self.context.config, dict[str, str](), True
        self.roots_only = self.node and os.geteuid() == 0

    def run(self) -> None:
        self._run_commands()
        checks = self._load_plugins()
        if self.complete:
            self.context.report(rules.loaded(self.owners))
        facts = self._probe([check for check in checks if self._selected(check.id, check.cross)])
        if not self.node:
            post = Post(rules.fingerprint(checks) if self.complete else None, facts)
            self.context.compare("checks", post, Post, lambda posts: self._compare(checks, posts))

    def _each(
        self, work: Callable[..., Any], arguments: Sequence[tuple[Any, ...]], torch: bool = True, alone: bool = False
    ) -> list[Outcome[Any]]:
        calls = [Call(probes.guarded, work, *each, torch=torch) for each in arguments]
        return self.context.workers.run(calls, alone=alone) if calls else []

    def _claim(self, check: str, source: str) -> bool:
        if owner := "preflight" if check in self.reserved or check.endswith(".stage") else self.owners.get(check):
            self._problem(rules.taken(check, source, owner))
        else:
            self.owners[check] = source
        return not owner

    def _problem(self, finding: Finding) -> None:
        self.complete = False
        self.context.report(finding)

    def _selected(self, check: str, cross: bool = False) -> bool:
        config = self.config.model_copy(update={"only": ()}) if "site" in self.config.only else self.config
        reason = LEFT_OUT if not config.wants(check) else "compares the tasks of a job" if cross and self.node else None
        self.context.skip_unless_found(check, reason or "the run ended before it")
        return not reason

    def _run_commands(self) -> None:
        claimed = [check for check in self.config.command_check if self._claim(check.id, "A [[command_check]]")]
        checks = {each: each.timeout or self.context.workers.op_timeout for each in claimed if self._selected(each.id)}
        ends = self._each(
            probes.run_command, [(each.command, limit, self.roots_only) for each, limit in checks.items()]
        )
        for (check, limit), end in zip(checks.items(), ends, strict=True):
            if isinstance(end.value, Refused):
                self.context.report(rules.refused(check.id, end.value))
            else:
                self.context.report(rules.of_command(check, end.ending or end.value, limit))  # type: ignore[arg-type]

    def _load_plugins(self) -> list[PluginCheck]:
        names = list(self.config.plugin)
        for name in self._listed(
            "the entry points", self._each(probes.installed, [(self.roots_only,)], torch=False)[0]
        ):
            if isinstance(name, Refused):
                self._problem(rules.refused(rules.LOADED.id, name))
            else:
                names.append(name)
        plugins = [Plugin(name, self.roots_only) for name in dict.fromkeys(names)]
        checks: list[PluginCheck] = []
        for plugin, outcome in zip(plugins, self._each(probes.checks_of, [(each,) for each in plugins]), strict=True):
            if outcome.value == []:
                self._problem(rules.empty(plugin.name))
            # One plugin may import another, or be given both by its name and as a file.
            known = {(check.id, check.file) for check in checks}
            new = [check for check in self._listed(plugin.name, outcome) if (check.id, check.file) not in known]
            checks += [check for check in new if self._claim(check.id, plugin.name)]
        return checks

    def _listed(self, what: str, outcome: Outcome[Any]) -> list[Any]:
        if outcome.ending:
            self._problem(rules.not_loaded(what, outcome.ending))
        elif isinstance(outcome.value, Refused):
            self._problem(rules.refused(rules.LOADED.id, outcome.value))
        return outcome.value if isinstance(outcome.value, list) else []

    def _probe(self, checks: Sequence[PluginCheck]) -> dict[str, str]:
        """Report the local checks, and return the facts of the others."""
        facts = {}
        for check, outcome in zip(checks, self._each(probes.probe, [(each,) for each in checks]), strict=True):
            if outcome.ending:
                self.context.report(rules.unanswered(check, outcome.ending))
            elif isinstance(outcome.value, Refused):
                self.context.report(rules.refused(check.id, outcome.value))
            elif isinstance(outcome.value, str):
                facts[check.id] = outcome.value
            else:
                self.context.report(*(rules.own_verdict(each, check.plugin.name) for each in outcome.value or ()))
        return facts

    def _compare(self, checks: Sequence[PluginCheck], posts: Gathered[Post]) -> list[Finding]:
        gathered = {
            check: facts
            for check in checks
            if (facts := [(task, post.facts[check.id]) for task, post in posts if check.id in post.facts])
        }
        findings = [rules.same_plugins(posts)]
        for check, outcome in zip(gathered, self._each(probes.compare, [*gathered.items()], alone=True), strict=True):
            if outcome.ending:
                findings.append(rules.broken(check, outcome.ending))
            findings += [rules.own_verdict(each, check.plugin.name) for each in outcome.value or ()]
        return findings
