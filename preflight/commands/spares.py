"""`--use-nodes`: check the job, drop nodes, and check the rest, until one group of that many has passed.

Each attempt is a whole run, with its reports in `attempts/`. The one that settles the job is also written at the top of
the report folder. That is where a task which has lost touch learns whether the others went on without it.
"""

import contextlib
import os
import socket
import time
import zlib
from collections.abc import Callable, Sequence
from dataclasses import field, replace
from pathlib import Path
from typing import TypeVar

from preflight.commands import console
from preflight.commands.output import Output, publish_outcome
from preflight.config import Config
from preflight.model import Cause, Finding, as_warning, merged
from preflight.model.errors import BadInput
from preflight.model.frozen import frozen
from preflight.model.launch import Launch, TcpAddress
from preflight.model.measurements import Measurements, combined
from preflight.model.report import ATTEMPTS, DROPPED_FOR, SUMMARY_FILE, RankReport, Summary, with_exclusions
from preflight.model.secrets import mended
from preflight.model.text import counted, host_ranges, printable
from preflight.report.folder import ReportFolder
from preflight.report.reader import Damaged, read_report
from preflight.report.summary import ended_at, unfinished
from preflight.runtime.control.rounds import WRITE_S, exit_barrier_s
from preflight.runtime.process import signals
from preflight.runtime.process.bounded import NoAnswer, finished
from preflight.runtime.process.supervisor import Hooks, RunResult, supervise
from preflight.runtime.selection import Selection
from preflight.stages import JOB
from preflight.system import clock

Report = TypeVar("Report", RankReport, Summary)

_LOOK_S = 1.0


@frozen
class Group:
    """The tasks of one attempt, as one of them sees it."""

    launch: Launch
    dropped: tuple[str, ...] = ()
    faults: tuple[Finding, ...] = ()
    measurements: Measurements = field(default_factory=Measurements)
    """Like the faults, those of the dropped hosts."""
    name: str = "all"

    def without(self, selection: Selection, task_hosts: Sequence[str]) -> "Group":
        """Tasks that disagree on who is dropped get different run ids, and so never meet."""
        launch, gone = self.launch, set(selection.dropped)
        kept = [number for number in range(launch.world) if number not in gone]
        # Slurm's names are sure to resolve.
        hosts = tuple((launch.task_hosts or task_hosts)[number] for number in kept)
        name = f"{len(set(hosts))}-nodes-{zlib.crc32(f'{self.name}{selection.dropped}'.encode()):08x}"
        address = launch.address
        if isinstance(address, TcpAddress) and 0 in gone:
            address = TcpAddress(hosts[0], address.port)
        smaller = replace(
            launch,
            run_id=f"{launch.run_id.removesuffix(f'.{self.name}')}.{name}",
            name=None,
            rank=kept.index(launch.rank),
            world=len(kept),
            nodes=len(set(hosts)),
            address=address,
            task_hosts=hosts,
        )
        dropped, faults = (
            (*self.dropped, *selection.dropped_hosts),
            (*self.faults, *map(_left_behind, selection.faults)),
        )
        return Group(smaller, dropped, faults, _together(self.measurements, selection.measurements), name)

    def told(self, result: RunResult, run_id: str) -> RunResult:
        """The attempt's reports as the job's, with what was dropped on the way."""

        def whole(report: Report) -> Report:
            fields = dict(_together(self.measurements, report))
            fields |= {"run_id": run_id, "dropped": sorted(self.dropped)}
            fields |= {"findings": merged([*report.findings, *self.faults])}
            # A strict pass has no warning but those about dropped hosts, which must not fail it when it is read again.
            strict = report.strict and not (self.faults and report.verdict == "pass")
            return report.model_copy(update=fields | {"strict": strict})

        if self.name == "all":
            return result
        return replace(result, reports=list(map(whole, result.reports)), summary=with_exclusions(whole(result.summary)))


class Attempts:
    """One task's way through them. `settled` is called with the job's outcome, before the tasks leave."""

    def __init__(
        self, config: Config, launch: Launch, folder: Path, started: float, settled: Callable[[Launch, RunResult], None]
    ) -> None:
        self._config, self._first, self._started, self._settled = config, launch, started, settled
        self._wanted, self._host = config.use_nodes or 0, mended(socket.gethostname())
        self._started_at = time.time() - (clock.now() - started)
        self._nodes = launch.nodes or 0
        self._folder = ReportFolder(folder, unfinished(launch, self._host, self._started_at), keep_earlier=True)
        with contextlib.suppress(OSError):
            self._folder = finished(self._make_way, clock.now() + WRITE_S)

    def run(self, hung: NoAnswer | None) -> tuple[Launch, RunResult] | None:
        """This task's last place, with the job's outcome. None if the job has gone on without it."""
        group, invited = Group(replace(self._first, keep_nodes=self._wanted)), True
        while True:
            result = self._attempt(group, hung)
            if invited or self._is_final(result):
                last = group.launch, group.told(result, self._first.report_id)
            if self._is_final(result):
                return last
            invited = result.selection is not None
            hosts = result.joined.task_hosts if result.joined else group.launch.task_hosts
            selection = result.selection or self._without_leader(group.launch, result, hosts)
            if result.signalled or not selection or not selection.dropped:
                return self._follow_from_afar(*last)
            if group.launch.rank in selection.dropped:
                return None
            group = group.without(selection, hosts)
            if group.launch.rank == 0:
                _say(_notice(selection, group.launch))

    def _attempt(self, group: Group, hung: NoAnswer | None) -> RunResult:
        config, launch = self._config, group.launch
        if group.name != "all":
            timeout = config.timeout or clock.now() - self._started + config.total_seconds(0, launch.kubernetes)
            config = config.model_copy(update={"timeout": timeout, "expect_nodes": self._wanted})
        own = self._folder.path / ATTEMPTS / group.name
        output = Output(config.model_copy(update={"report_dir": own}), launch, own)

        def publish(result: RunResult) -> None:
            output.file_away(result)
            if result.joined and not self._nodes:
                hosts = result.joined.task_hosts
                self._nodes = len(set(hosts) - {""}) + hosts.count("")  # At most.
            if self._is_final(result):
                self._conclude(launch, group.told(result, self._first.report_id))

        return supervise(config, launch, JOB, Hooks(output.log, output.progress, publish), self._started, hung)

    @property
    def _one_group_at_most(self) -> bool:
        """Else the two halves of a split network could each train, and write the same checkpoints."""
        return 2 * self._wanted > self._nodes

    def _is_final(self, result: RunResult) -> bool:
        """A leader that has lost too many nodes may be the one that is cut off, while they go on."""
        if not (selection := result.selection) or selection.dropped:
            return False
        return not self._one_group_at_most or self._nodes - selection.nodes_present < self._wanted

    def _without_leader(self, launch: Launch, result: RunResult, hosts: Sequence[str]) -> Selection | None:
        """What every task decides for itself on losing the leader. The next one's roll call shows if they agree."""
        own = result.reports[0]
        if not hosts or not self._one_group_at_most or own.rank == 0 or hosts[launch.rank] == hosts[0]:
            return None
        failures = [found for found in own.findings if found.fails()]
        unreachable = (Cause.MASTER_UNREACHABLE, Cause.PEER_UNREACHABLE)
        lost = [found for found in failures if 0 in found.ranks or (not found.ranks and found.cause in unreachable)]
        others = set(hosts) - {hosts[0], ""}
        if not lost or len(others) < self._wanted or any(own.rank in found.ranks for found in lost):
            return None
        dropped = tuple(number for number, host in enumerate(hosts) if host not in others)
        return Selection(0, dropped, (hosts[0],), tuple(lost))

    def _conclude(self, launch: Launch, result: RunResult) -> None:
        publish_outcome(self._config, launch, self._folder, result)
        self._settled(launch, result)

    def _follow_from_afar(self, launch: Launch, result: RunResult) -> tuple[Launch, RunResult] | None:
        """Exit 1 would have srun kill the training, and exit 0 without proof of one would pass a job that failed."""
        outcome = self._await_outcome()
        if outcome and outcome.verdict == "pass":
            _say(f"the job has gone on without {self._host}. Reports: {self._folder.path}")
            return None
        if not outcome or not outcome.dropped:
            self._conclude(launch, result)
        return launch, result

    def _await_outcome(self) -> Summary | None:
        """Until the deadline, but only for as long as another task is at work."""
        config, kubernetes = self._config, self._first.kubernetes
        began = busy_at = clock.now()
        deadline = (self._started if config.timeout else began) + config.total_seconds(0, kubernetes)
        between_attempts_s = exit_barrier_s(self._first.world) + WRITE_S
        while not signals.received() and clock.now() < min(deadline, busy_at + between_attempts_s):
            late = clock.now() - began > config.join_seconds(0, kubernetes)
            with contextlib.suppress(OSError):
                outcome, busy = finished(lambda: (self._outcome(), self._at_work(late)), clock.now() + WRITE_S)  # noqa: B023
                if outcome:
                    return outcome
                busy_at = clock.now() if busy else busy_at
            time.sleep(_LOOK_S)
        return None

    def _outcome(self) -> Summary | None:
        """srun gives each run its own id. Under other launchers, one that ended before this task began is another."""
        with contextlib.suppress(OSError, Damaged, BadInput):
            if SUMMARY_FILE in os.listdir(self._folder.path):  # NFS would remember for a minute that it was absent.
                summary = read_report(self._folder.path / SUMMARY_FILE, Summary)
                fresh = self._first.launcher == "slurm" or ended_at(summary) > self._started_at
                return summary if fresh and summary.run_id == self._first.report_id else None
        return None

    def _at_work(self, late: bool) -> bool:
        """Long after an attempt's summary, a task's mark shows only that it was killed."""
        marks = self._folder.path.glob(f"{ATTEMPTS}/*/task-*.started")
        return any(not late or not mark.with_name(SUMMARY_FILE).exists() for mark in marks)

    def _make_way(self) -> ReportFolder:
        """An earlier run's pass must not stand for this one."""
        if self._outcome():
            return self._folder
        (claimed := self._folder.claim()).release()
        return claimed


def _together(dropped: Measurements, later: Measurements) -> Measurements:
    return combined([dropped, later]).model_copy(update={"node_rates": [*later.node_rates, *dropped.node_rates]})


def _left_behind(fault: Finding) -> Finding:
    """It no longer fails the job, and its ranks now belong to other tasks."""
    evidence = fault.evidence | ({DROPPED_FOR: True} if fault.fails() else {})
    return as_warning(fault).model_copy(update={"ranks": [], "evidence": evidence})


def _notice(selection: Selection, launch: Launch) -> str:
    causes = ", ".join(dict.fromkeys(str(found.cause) for found in selection.faults)) or "the slowest"
    who = host_ranges(selection.dropped_hosts) or counted(len(selection.dropped), "task")
    return f"leaving out {who} ({causes}), and checking the other {counted(launch.nodes or 0, 'node')}"


def _say(text: str) -> None:
    console.say(console.ERR, f"preflight: {printable(text)}")
