"""mpirun, from Open MPI or from MPICH and its relatives. Neither says where rank 0 is."""

import shlex
from typing import NamedTuple

from preflight.launch.allocation import hosts
from preflight.launch.naming import run_id
from preflight.launch.variables import BadLaunch, Variables, same_host
from preflight.model.causes import Cause
from preflight.model.launch import Launch, TcpAddress


class _Family(NamedTuple):
    rank: str
    world: str
    local_rank: str
    local_world: str
    export: str
    """mpirun's flag that gives a variable to every rank. A plain export reaches only Open MPI's local ranks."""


_OPEN_MPI = _Family(
    "OMPI_COMM_WORLD_RANK",
    "OMPI_COMM_WORLD_SIZE",
    "OMPI_COMM_WORLD_LOCAL_RANK",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "-x {}={}",
)
_HYDRA = _Family("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS", "-genv {} {}")


def _is_open_mpi(env: Variables) -> bool:
    return _OPEN_MPI.rank in env or _OPEN_MPI.world in env


def present(env: Variables) -> bool:
    # PMI_RANK would not tell: srun --mpi=pmi2 sets it too.
    return _is_open_mpi(env) or _HYDRA.local_world in env


def read(env: Variables) -> Launch:
    family = _OPEN_MPI if _is_open_mpi(env) else _HYDRA
    rank, world = env.place(family.rank, family.world)
    local_rank, local_world = env.position(family.local_rank, family.local_world)
    one_host = world in (1, local_world)
    job = env.get(env.first("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"))
    return Launch(
        "mpi",
        run_id("mpi", job or env.get("SLURM_JOB_ID")),
        rank,
        world,
        env.given or TcpAddress(env.host("MASTER_ADDR") or _master(env, family, one_host), env.port("MASTER_PORT")),
        local_rank=local_rank,
        local_world=local_world,
        nodes=1 if one_host else env.number("OMPI_MCA_orte_num_nodes", low=1),
        job=job or None,
        shared_output=True,
    )


def _master(env: Variables, family: _Family, one_host: bool) -> str:
    """mpirun's own address is no guide: it may run on a login node."""
    if one_host:
        return "127.0.0.1"
    if "SLURM_JOB_NODELIST" in env:
        first = hosts(env, "SLURM_JOB_NODELIST")[0]
        if env.rank > 0 or first == env.get("SLURMD_NODENAME") or same_host(first, env.hostname):
            return first
    flag = family.export.format("MASTER_ADDR", shlex.quote(env.hostname) if env.rank == 0 else "<host of rank 0>")
    raise BadLaunch(
        Cause.ENV_MISSING,
        "MASTER_ADDR is not set, and mpirun does not tell ranks on other hosts where rank 0 is.",
        f"mpirun {flag} ... python -m preflight",
    )
