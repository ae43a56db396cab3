"""Finds a training's ranks among this node's processes, without their launcher and their helpers."""

import contextlib
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import psutil

from preflight.model.frozen import frozen
from preflight.model.grouping import grouped
from preflight.stages.stacks.facts import Process
from preflight.system.sysfs import read

# The innermost launcher first.
_NUMBERINGS = (
    ("RANK", "WORLD_SIZE"),
    ("PADDLE_TRAINER_ID", "PADDLE_TRAINERS_NUM"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)
_PLACE = ("LOCAL_RANK", *(rank for rank, _ in _NUMBERINGS))
_JOB = ("SLURM_JOB_ID", "SLURM_STEP_ID", "TORCHELASTIC_RUN_ID", "MASTER_PORT", "PMIX_NAMESPACE")
_FRAMEWORK = re.compile(rb"/libtorch_python\.so|/libpaddle\.so")
_NO_RANK = re.compile(r"\S+ (?:-\S+ )*(?:(?:\S*/)?torchrun |(?:torch|paddle)\.distributed\.|\S*preflight .*\bstacks\b)")
"""A launcher that has no workers yet, and this command."""
GLOO_THREAD, NCCL_THREAD = "pt_gloo_runloop", "pt_nccl_"


class SeveralJobs(Exception):
    """Its text is one pid of each."""


@frozen
class Candidate:
    pid: int
    ancestors: tuple[int, ...]
    """The parent first."""
    env: Mapping[str, str]
    in_group: bool
    """It has the threads of a process group, which torch names since 2.5. A fork inherits none."""

    @property
    def place(self) -> tuple[str | None, ...]:
        return tuple(map(self.env.get, _PLACE))


def threads(pid: int) -> dict[Path, str]:
    """Each thread's folder in /proc, and its name."""
    return {folder: read(folder / "comm") for folder in Path(f"/proc/{pid}/task").glob("*")}


def find(pids: Sequence[int]) -> list[Process]:
    """With `pids`, the ranks among those and their descendants."""
    if pids:
        found = ranks([each for each in _candidates(anywhere=True) if {each.pid, *each.ancestors} & set(pids)])
        return numbered(found) or [Process(pid) for pid in pids if psutil.pid_exists(pid)]
    job = os.environ.get("SLURM_JOB_ID")
    found = ranks([each for each in _candidates(anywhere=False) if not job or each.env.get("SLURM_JOB_ID") == job])
    return numbered(one_job(found))


def one_job(found: Sequence[Candidate]) -> list[Candidate]:
    """A step in which no process is in a group, such as a TensorBoard's, gives way to one that trains."""
    trains = {each.env.get("SLURM_STEP_ID") for each in found if each.in_group}
    found = [each for each in found if not trains or each.env.get("SLURM_STEP_ID") in trains]
    # Lightning's first rank starts the others, and gives them variables that it was not started with.
    tops = [each for each in found if not any(other.pid in each.ancestors for other in found)]
    jobs = grouped(tops, lambda each: tuple(map(each.env.get, _JOB)))
    if len(jobs) > 1:
        raise SeveralJobs(", ".join(str(each[0].pid) for each in jobs.values()))
    return found


def _candidates(anywhere: bool) -> Iterator[Candidate]:
    """Processes with torch or Paddle: this user's, and in this network, since pods may share a machine."""
    network = os.readlink("/proc/self/ns/net")
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            if os.getuid() not in (0, process.uids().real) or _NO_RANK.match(" ".join(process.cmdline()[:40])):
                continue
            here = anywhere or os.readlink(f"/proc/{process.pid}/ns/net") == network
            if here and _FRAMEWORK.search(Path(f"/proc/{process.pid}/maps").read_bytes()):
                in_group = any(name.startswith((GLOO_THREAD, NCCL_THREAD)) for name in threads(process.pid).values())
                yield Candidate(process.pid, tuple(each.pid for each in process.parents()), process.environ(), in_group)


def ranks(candidates: Sequence[Candidate]) -> list[Candidate]:
    """A helper, such as a dataloader's worker, has its parent's place. A launcher is above ranks, and in no group."""
    places = {each.pid: each.place for each in candidates}
    placed = [
        each
        for each in candidates
        if each.in_group or (any(each.place) and each.place not in map(places.get, each.ancestors))
    ]
    above = {pid for each in placed for pid in each.ancestors}
    return [each for each in placed if each.in_group or each.pid not in above]


def numbered(found: Sequence[Candidate]) -> list[Process]:
    if lightning := next((each.env for each in found if _is_lightnings(each.env)), None):
        first = (_number(lightning, "NODE_RANK") or 0) * len(found)
        world = _number(lightning, "WORLD_SIZE")
        return [Process(each.pid, first + (_number(each.env, "LOCAL_RANK") or 0), world) for each in found]
    names = [next((pair for pair in _NUMBERINGS if pair[0] in each.env), _NUMBERINGS[0]) for each in found]
    return [
        Process(each.pid, _number(each.env, rank), _number(each.env, world))
        for each, (rank, world) in zip(found, names, strict=True)
    ]


def _is_lightnings(env: Mapping[str, str]) -> bool:
    return {"LOCAL_RANK", "NODE_RANK"} <= env.keys() and "RANK" not in env


def _number(env: Mapping[str, str], name: str) -> int | None:
    return int(env[name]) if re.fullmatch(r"[0-9]{1,6}", env.get(name, "")) else None
