"""Runs work where it can be killed, and meanwhile keeps this task in touch with the others."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, BinaryIO, TypeVar

from preflight.model.outcome import Call, Outcome, Phase
from preflight.runtime import task_rules
from preflight.runtime.control.rounds import TICK_S, StageAborted
from preflight.runtime.process import cleanup
from preflight.runtime.process.fork_server import ForkServer
from preflight.runtime.process.worker_group import Worker, WorkerGroup
from preflight.system import clock
from preflight.system.scratch import scratch_file

if TYPE_CHECKING:
    from preflight.runtime.participant import Participant

T = TypeVar("T")

ENDING = "end the workers"
_GRACE_S = 0.5
"""After one rank's failure, how long the others get to fail by themselves before they are cancelled."""


class Workers:
    def __init__(self, participant: "Participant") -> None:
        self._participant = participant
        self.op_timeout = participant.op_timeout
        self._fork_servers: dict[bool, ForkServer] = {}
        """By whether they have torch."""
        self._ahead: dict[object, Worker[Any]] = {}
        self._kept: dict[int, Worker[Any]] = {}
        self._logs: dict[int, BinaryIO] = {}

    def start_fork_server(self, torch: bool) -> None:
        """While this process has one thread. Without one that has `torch`, the other makes every worker."""
        others = [each.channel for each in self._fork_servers.values()] + [w.channel for w in self._ahead.values()]
        self._fork_servers[torch] = ForkServer(self._participant.supervisor.channel, *others)

    def close(self) -> None:
        """Have the fork servers end, without waiting for them."""
        for fork_server in self._fork_servers.values():
            fork_server.channel.close()

    def begin(self, call: Call[Any]) -> None:
        """Start a call now. The next `run` of its function takes its outcome."""
        self._ahead[call.function] = self._begun(call, self._fork_server([call]))

    def _fork_server(self, calls: Sequence[Call[Any]]) -> ForkServer:
        return self._fork_servers.get(any(call.torch for call in calls), self._fork_servers[False])

    def _begun(self, call: Call[T], fork_server: ForkServer, kept: Worker[T] | None = None) -> Worker[T]:
        worker = self._ahead.pop(call.function, None)
        if not worker:
            (worker := kept or Worker(fork_server)).begin(call)
        return worker

    def run(
        self, calls: Sequence[Call[T]], timeout: float | None = None, *, alone: bool = False, ranks: Sequence[int] = ()
    ) -> list[Outcome[T]]:
        """Run each call in a worker, all at once. `timeout` is for one step, and defaults to the op timeout.

        The workers are fresh, unless `ranks` gives each call's rank. A rank's own worker, and so its CUDA context,
        lives until one of its calls fails, or until `release`. The loss of another task aborts the stage, unless the
        work is done `alone`.
        """
        with self.group(calls, timeout, alone=alone, ranks=ranks) as outcomes:
            return outcomes

    @contextmanager
    def group(
        self,
        calls: Sequence[Call[T]],
        timeout: float | None = None,
        *,
        as_one: bool = False,
        alone: bool = False,
        ranks: Sequence[int] = (),
    ) -> Iterator[list[Outcome[T]]]:
        """Like `run`, but even fresh or failed workers live until the block ends.

        Members of a process group must `gather` inside the block, so that none is killed while a slower peer still
        needs it. With `as_one`, a failure of any rank in the job cancels all the others.
        """
        supervisor, control = self._participant.supervisor, self._participant.control
        kept = [self._kept.pop(rank, None) for rank in ranks] or [None] * len(calls)
        fork_server = self._fork_server(calls)
        members = [self._begun(call, fork_server, worker) for call, worker in zip(calls, kept, strict=True)]
        workers, phase = WorkerGroup(members, timeout or self.op_timeout), Phase.WORK
        try:
            give_up = float("inf")
            while (mark := workers.mark) and clock.now() < give_up:
                supervisor.enter(mark.step, phase=(phase := mark.phase), waiting=mark.waiting)
                workers.watch(TICK_S)
                if as_one and workers.troubled:
                    control.request_abort()
                if (control.peer_lost and not alone) or (as_one and control.aborting):
                    give_up = min(give_up, clock.now() + _GRACE_S)
            if control.peer_lost and not alone:
                raise StageAborted
            yield workers.outcomes()
        finally:
            for rank, worker in zip(ranks, members, strict=False):
                if worker.outcome and not worker.outcome.ending:
                    self._kept[rank] = worker
            self._end([worker for worker in members if worker not in self._kept.values()], phase)

    def log_of(self, rank: int) -> BinaryIO:
        """A file that lasts as long as the rank's own worker: NCCL opens its log once in a process."""
        if rank not in self._logs:
            self._logs[rank] = scratch_file()
        return self._logs[rank]

    def release(self) -> None:
        """End the ranks' own workers, which frees their GPUs."""
        kept, self._kept = list(self._kept.values()), {}
        self._end(kept, Phase.WORK)
        while self._logs:
            self._logs.popitem()[1].close()

    def _end(self, workers: Sequence[Worker[Any]], phase: Phase) -> None:
        if workers:
            supervisor = self._participant.supervisor
            supervisor.enter(ENDING, phase=phase)
            if stuck := WorkerGroup(workers, self.op_timeout).kill(self.op_timeout):
                self._participant.report(task_rules.left_behind(supervisor.step.stage, stuck))
            if not self._kept:  # NCCL attaches some segments only at their first use.
                cleanup.remove_leftovers()

    def wait(self, step: str, future: "Future[Any]", seconds: float = float("inf")) -> bool:
        """Wait for a thread. Returns whether it has finished."""
        control, deadline = self._participant.control, clock.now() + seconds
        while not clock.wait(future, min(control.tick_s, deadline - clock.now())) and clock.now() < deadline:
            self._participant.supervisor.enter(step)
            if control.peer_lost:
                raise StageAborted
        return future.done()
