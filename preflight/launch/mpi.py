"""mpirun and its kin: launchers that number their tasks, and do not say where rank 0 is."""

import shlex

from preflight.launch.allocation import hosts, in_step
from preflight.launch.naming import run_id
from preflight.launch.variables import BadLaunch, Variables, same_host
from preflight.model.causes import Cause
from preflight.model.frozen import frozen
from preflight.model.launch import Launch, TcpAddress


@frozen
class Family:
    """One launcher's variables. An empty name stands for something that it does not tell."""

    title: str
    export: str
    """Its command, with the flag that gives a variable to every rank."""
    rank: str
    world: str
    local_rank: str = ""
    local_world: str = ""
    nodes: str = ""
    job: tuple[str, ...] = ("PMIX_NAMESPACE",)
    mark: str = ""
    """What tells it apart, where others set its rank and size too."""
    set_by_srun: bool = False
    """srun's MPI plugins set the same variables."""

    def present(self, env: Variables) -> bool:
        if self.set_by_srun and in_step(env) and (env.peek("SLURM_STEP_NUM_TASKS") != "1" or not self._many(env)):
            return False
        if self.world not in env and "RANK" in env and "WORLD_SIZE" in env:
            return False  # A wrapper has said more than the launcher does.
        return self.mark in env if self.mark else self.rank in env or self.world in env

    def _many(self, env: Variables) -> bool:
        return env.peek(self.world) not in ("", "1")

    def read(self, env: Variables) -> Launch:
        size = self.world if self.world in env else env.first("WORLD_SIZE", self.world or "WORLD_SIZE")
        rank, world = env.place(self.rank, size, self._command("WORLD_SIZE", "<number of tasks>"))
        local_rank, local_world = env.position(self.local_rank, self.local_world)
        nodes = 1 if world in (1, local_world) else self._nodes(env, world, local_world)
        job = env.get(env.first(*self.job))
        return Launch(
            "mpi",
            run_id("mpi", job or env.get("SLURM_JOB_ID")),
            rank,
            world,
            env.given or TcpAddress(env.host("MASTER_ADDR") or self._master(env, nodes), env.port("MASTER_PORT")),
            local_rank=local_rank,
            local_world=world if nodes == 1 else local_world,
            nodes=nodes,
            job=job or None,
            shared_output=True,
        )

    def _nodes(self, env: Variables, world: int, local_world: int | None) -> int | None:
        """PBS counts the job's nodes, which are the launch's only if the tasks fill them."""
        if nodes := env.number(self.nodes, low=1):
            return nodes
        allocated = env.number("PBS_JOBSIZE", low=1)
        return allocated if allocated and local_world and allocated * local_world == world else None

    def _master(self, env: Variables, nodes: int | None) -> str:
        """The launcher's own address is no guide: it may run on a login node."""
        if nodes == 1:
            return "127.0.0.1"
        if "SLURM_JOB_NODELIST" in env:
            first = hosts(env, "SLURM_JOB_NODELIST")[0]
            if env.rank > 0 or first == env.get("SLURMD_NODENAME") or same_host(first, env.hostname):
                return first
        raise BadLaunch(
            Cause.ENV_MISSING,
            f"MASTER_ADDR is not set, and {self.title} does not tell ranks on other hosts where rank 0 is.",
            self._command("MASTER_ADDR", shlex.quote(env.hostname) if env.rank == 0 else "<host of rank 0>"),
        )

    def _command(self, name: str, value: str) -> str:
        return f"{self.export.format(name, value)} ... python -m preflight"


def _prefixed(prefix: str) -> tuple[str, str, str, str]:
    return f"{prefix}_RANK", f"{prefix}_SIZE", f"{prefix}_LOCAL_RANK", f"{prefix}_LOCAL_SIZE"


FAMILIES = (
    # jsrun sets Open MPI's variables too.
    Family("jsrun", "jsrun -E {}={}", *_prefixed("JSM_NAMESPACE"), job=("PMIX_NAMESPACE", "LSB_JOBID")),
    Family(
        "mpirun",
        "mpirun -x {}={}",
        *_prefixed("OMPI_COMM_WORLD"),
        nodes="OMPI_MCA_orte_num_nodes",
        job=("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"),
    ),
    Family(
        "mpirun",
        "mpirun -genv {} {}",
        "PMI_RANK",
        "PMI_SIZE",
        "MPI_LOCALRANKID",
        "MPI_LOCALNRANKS",
        mark="MPI_LOCALNRANKS",
    ),
    # The mpiruns above run inside Flux, and Flux on a Cray sets the variables of PALS.
    Family(
        "Flux",
        "flux run --env={}={}",
        "FLUX_TASK_RANK",
        "FLUX_JOB_SIZE",
        "FLUX_TASK_LOCAL_ID",
        nodes="FLUX_JOB_NNODES",
        job=("FLUX_JOB_ID",),
    ),
    # With PMIx in place of PMI, PALS gives no size.
    Family(
        "PALS",
        "mpiexec --env {}={}",
        "PALS_RANKID",
        "PMI_SIZE",
        "PALS_LOCAL_RANKID",
        "PALS_LOCAL_SIZE",
        job=("PALS_APID",),
        mark="PALS_RANKID",
        set_by_srun=True,
    ),
    Family("PMI", "mpiexec -env {} {}", *_prefixed("PMI"), job=("PMI_JOBID",), set_by_srun=True),
    Family("PMIx", "prterun -x {}={}", "PMIX_RANK", "", set_by_srun=True),
)
"""Innermost first."""
