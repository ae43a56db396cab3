"""Every recorded environment resolves to the right place, or to the right error."""

import pytest

from preflight.model.launch import TcpAddress
from tests.launch.environments import DUMPS, failure, launches, problems

FIRST = TcpAddress("hp-1")
ONE_EACH = ("slurm", FIRST, [(0, 1), (0, 1)])
TWO_BY_TWO = [(0, 2), (1, 2), (0, 2), (1, 2)]
TWO_EACH = ("slurm", FIRST, TWO_BY_TWO)

# The launcher, the store, and each rank's (local rank, local size).
PLACES = {
    "slurm-srun-N2": ONE_EACH,
    "slurm-srun-export-NONE": ONE_EACH,
    "slurm-srun-export-PATH": ONE_EACH,
    "slurm-srun-gres2": ONE_EACH,
    "slurm-sbatch-srun-n2": ONE_EACH,
    "slurm-hook-taskprolog": ONE_EACH,
    "slurm-srun-N2-tpn2": TWO_EACH,
    "slurm-srun-gres2-tpn2": TWO_EACH,
    "slurm-srun-gpus-per-task1": TWO_EACH,
    "slurm-sbatch-srun": TWO_EACH,
    "slurm-srun-N2-n3": ("slurm", FIRST, [(0, 2), (1, 2), (0, 1)]),
    "slurm-srun-N2-n4-cyclic": ("slurm", FIRST, [(0, 3), (0, 1), (1, 3), (2, 3)]),
    "slurm-hetjob": ("slurm", FIRST, [(0, 1), (0, 2), (1, 2)]),
    "slurm-srun-N1-hp2": ("slurm", None, [(0, 1)]),
    "slurm-sbatch-srun-torchrun": ("torchrun", TcpAddress("hp-1", 36267, agent=True), TWO_BY_TWO),
    "torchrun-static": ("torchrun", TcpAddress("hp-1", 29500, agent=True), TWO_BY_TWO),
    "torchrun-c10d": ("torchrun", TcpAddress("hp-1", 33663, agent=True), TWO_BY_TWO),
    "torchrun-standalone": ("torchrun", TcpAddress("hp-1", 44229, agent=True), [(0, 2), (1, 2)]),
    "paddle-1x2": ("paddle", TcpAddress("10.71.0.1", 63179), [(0, 2), (1, 2)]),
    "paddle-1x2-legacy": ("paddle", TcpAddress("127.0.0.1", 58675), [(0, 2), (1, 2)]),
    "paddle-2x2-ips": ("paddle", TcpAddress("10.71.0.1", 6070), TWO_BY_TWO),
    "paddle-2x2-master": ("paddle", TcpAddress("10.71.0.1", 44356), TWO_BY_TWO),
    "mpirun-in-sbatch": ("mpi", FIRST, TWO_BY_TWO),
}
# The cause, and part of the corrected command.
ERRORS = {
    "slurm-sbatch-no-srun": ("world-size-mismatch", "srun python -m preflight"),
    "slurm-sbatch-N2-only": ("world-size-mismatch", "srun python -m preflight"),
    "slurm-salloc-no-srun": ("world-size-mismatch", "srun python -m preflight"),
    "slurm-hook-ctldprolog": ("world-size-mismatch", "srun python -m preflight"),
    "slurm-hook-srunprolog": ("world-size-mismatch", "srun python -m preflight"),
    "mpirun-2x2": ("env-missing", "mpirun -x MASTER_ADDR="),
    "mpirun-from-login": ("env-missing", "mpirun -x MASTER_ADDR="),
    "paddle-2x1-ips-hostnames": ("env-invalid", "--ips $(getent ahostsv4 hp-1"),
}
# The launcher, and what is said of it.
ALONE = {
    "slurm-sbatch-substep": ("slurm", [("warn", "world-size-mismatch")]),
    "slurm-hook-prolog": ("local", [("warn", "env-missing")]),
    "slurm-hook-healthcheck": ("local", []),
}
NESTED = "slurm-nested-srun-overlap"


def test_no_dump_is_left_out():
    assert {path.stem for path in DUMPS.iterdir()} == {*PLACES, *ERRORS, *ALONE, NESTED}


@pytest.mark.parametrize("name", PLACES)
def test_place(name):
    launcher, address, local = PLACES[name]
    found = launches(name)
    assert [(each.rank, each.world) for each in found] == [(rank, len(local)) for rank in range(len(local))]
    assert [(each.local_rank, each.local_world) for each in found] == local
    assert {(each.launcher, each.address, each.run_id) for each in found} == {(launcher, address, found[0].run_id)}
    assert {each.nodes for each in found} == {sum(rank == 0 for rank, _ in local)}
    assert not any(problems(each) for each in found)


@pytest.mark.parametrize("name", ERRORS)
def test_error(name):
    cause, fix = ERRORS[name]
    for launch in launches(name):
        assert failure(launch).cause == cause
        assert fix in failure(launch).fix


@pytest.mark.parametrize("name", ALONE)
def test_alone(name):
    for launch in launches(name):
        assert (launch.launcher, problems(launch)) == ALONE[name]
        assert (launch.rank, launch.world, launch.address) == (0, 1, None)


def test_nested_sruns_are_two_runs_of_one_job():
    found = {(each.job, each.run_id, each.rank) for each in launches(NESTED)}
    assert found == {("36", f"slurm-36.{step}", rank) for step in (1, 2) for rank in (0, 1)}
