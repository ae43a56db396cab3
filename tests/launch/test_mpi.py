from preflight.model.launch import TcpAddress
from tests.launch.environments import failure, launch_of, launches, problems, processes

HYDRA = {"PMI_RANK": 0, "PMI_SIZE": 2, "MPI_LOCALRANKID": 0, "MPI_LOCALNRANKS": 1}


def test_rank_0_gives_the_exact_flag():
    assert failure(launches("mpirun-from-login")[0]).fix.startswith("mpirun -x MASTER_ADDR=hp-1 ")
    assert failure(launch_of(HYDRA)).fix.startswith("mpirun -genv MASTER_ADDR here ")


def test_an_exported_address_is_enough():
    found = launches("mpirun-2x2", MASTER_ADDR="hp-1")
    assert {(each.address, each.job, each.nodes) for each in found} == {(TcpAddress("hp-1"), "1965883393", 2)}


def test_one_host_needs_no_address():
    assert launches("mpirun-2x2", OMPI_COMM_WORLD_LOCAL_SIZE=4)[3].address == TcpAddress("127.0.0.1")
    assert launch_of(HYDRA | {"MPI_LOCALNRANKS": 2}).address == TcpAddress("127.0.0.1")


def test_slurms_first_host_is_used_only_if_rank_0_is_there():
    assert "-x MASTER_ADDR=hp-1" in failure(launches("mpirun-in-sbatch", SLURM_JOB_NODELIST="hp-[0-1]")[0]).fix


def test_the_job_is_slurms_inside_slurm():
    assert {each.job for each in launches("mpirun-in-sbatch")} == {"1"}


def test_sruns_pmi_is_not_mpirun():
    host, environ = processes("slurm-srun-N2")[1]
    launch = launch_of(environ | {"PMI_RANK": 1, "PMI_SIZE": 2}, host)
    assert (launch.launcher, problems(launch)) == ("slurm", [])
