"""Which launcher started this task. The innermost one wins, and gives all of the task's place."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

from preflight.config import Config
from preflight.config.values import store_address
from preflight.launch import allocation, kubernetes, local, mpi, paddle, plain, slurm, tf_config, torchrun
from preflight.launch.naming import fresh_run_id, run_id
from preflight.launch.variables import BadLaunch, Variables
from preflight.model.findings import Check
from preflight.model.launch import Launch, Launcher
from preflight.model.text import counted

DETECTED = Check("launch.detected", "Who started this task, as which rank of how many?")


class Reader(NamedTuple):
    launcher: Launcher
    title: str
    present: Callable[[Variables], bool]
    read: Callable[[Variables], Launch]


ORDER = (
    # Launchers that start a node's processes. They run inside any of the others, and inherit their variables.
    Reader("torchrun", "torchrun", torchrun.present, torchrun.read),
    Reader("paddle", "paddle's launcher", paddle.launched, paddle.read),
    Reader("env", "RANK and WORLD_SIZE", plain.spawned, plain.read),
    # In a batch script every rank of mpirun has SLURM_PROCID=0.
    Reader("mpi", "mpirun", mpi.present, mpi.read),
    Reader("slurm", "srun", allocation.in_step, slurm.read_step),
    # Platforms that start one process on each node. TF_CONFIG is complete, whereas a bare pod index is not.
    Reader("kubernetes", "TF_CONFIG", tf_config.present, tf_config.read),
    Reader("kubernetes", "Kubernetes", kubernetes.present, kubernetes.read),
    Reader("env", "RANK and WORLD_SIZE", plain.present, plain.read),
    Reader("paddle", "Paddle platform", paddle.on_platform, paddle.read_platform),
    # Nothing started tasks, which is right only if there is one to start.
    Reader("slurm", "Slurm without srun", slurm.outside_step, slurm.read_outside_step),
    Reader("local", "no launcher", lambda _: True, local.read),
)


def detect(environ: Mapping[str, str], config: Config, hostname: str) -> Launch:
    """Never raises: a bad environment gives a Launch with a failure among its findings."""
    env = Variables(environ, hostname, store_address(config.init_method) if config.init_method else None)
    reader = next(reader for reader in ORDER if reader.present(env))
    try:
        launch = allocation.with_allocation(reader.read(env), env, config.expect_nodes)
    except BadLaunch as bad:
        launch = _refused(reader.launcher, env)
        finding = DETECTED.failed(bad.cause, str(bad), fix=bad.fix, ranks=[env.rank], hosts=[hostname], **env.record())
    else:
        where = f" on {counted(launch.nodes, 'node')}" if launch.nodes else ""
        finding = DETECTED.passed(f"{reader.title}, {counted(launch.world, 'task')}{where}", **env.record())
    # A Slurm cluster may itself run in pods, but its names are stable and its tasks start together.
    in_pod = launch.launcher == "kubernetes" or ("KUBERNETES_SERVICE_HOST" in env and not launch.slurm)
    return replace(launch, kubernetes=in_pod, variables=env.record(), findings=(finding, *launch.findings))


def _refused(launcher: Launcher, env: Variables) -> Launch:
    """Enough of a place to write a report from."""
    job = env.get("SLURM_JOB_ID")
    name = run_id("slurm", job) if job else fresh_run_id(launcher)
    return Launch(launcher, name, env.rank, env.world, job=job or None, slurm=bool(job))
