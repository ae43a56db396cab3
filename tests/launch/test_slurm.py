import pytest

from preflight.model.launch import TcpAddress
from tests.launch.environments import failure, launch_of, launches, problems, processes

ONE_TASK = {"SLURM_JOB_NUM_NODES": 1, "SLURM_NTASKS": 1, "SLURM_JOB_NODELIST": "hp-1"}


def test_the_users_address_is_honoured():
    assert launches("slurm-srun-N2", MASTER_ADDR="10.0.0.1")[1].address == TcpAddress("10.0.0.1")
    assert launches("slurm-srun-N2", MASTER_PORT=1234)[1].address == TcpAddress("hp-1", 1234)


def test_the_master_is_the_steps_first_host():
    assert launches("slurm-sbatch-substep", MASTER_PORT=1234)[0].address == TcpAddress("hp-2", 1234)


def test_hosts_are_named_only_where_the_layout_is_certain():
    assert {each.task_hosts for each in launches("slurm-srun-N2-n3")} == {("hp-1", "hp-1", "hp-2")}
    assert {each.task_hosts for each in launches("slurm-sbatch-srun-n2")} == {("hp-1", "hp-2")}
    assert {each.task_hosts for each in launches("slurm-srun-N2-n4-cyclic")} == {()}
    assert {each.task_hosts for each in launches("slurm-srun-N2-n4-cyclic", SLURM_DISTRIBUTION=None)} == {()}


def test_an_arbitrary_layout_needs_an_address_if_rank_0_is_elsewhere():
    assert not any(map(problems, launches("slurm-srun-N2", SLURM_DISTRIBUTION="arbitrary")))
    rank_0 = launches("slurm-srun-N2", SLURM_DISTRIBUTION="arbitrary", SLURM_NODEID=1)[0]
    assert "export MASTER_ADDR=" in failure(rank_0).fix


def test_gpus_and_cores_are_the_nodes():
    assert {(each.gpus_on_node, each.cpus_on_node) for each in launches("slurm-srun-gpus-per-task1")} == {(2, 2)}


def test_a_step_with_fewer_gpus_warns():
    first, second = launches("slurm-sbatch-srun-n2", SLURM_GPUS_ON_NODE=1)
    assert (problems(first), problems(second)) == ([("warn", "gpu-missing")], [])


def test_a_batch_script_with_one_task_is_fine():
    (launch,) = launches("slurm-sbatch-no-srun", **ONE_TASK)
    assert (launch.launcher, launch.run_id, launch.gpus_on_node, problems(launch)) == ("slurm", "slurm-34", 2, [])


def test_salloc_with_one_task_must_be_on_its_node():
    ((login, environ),) = processes("slurm-salloc-no-srun")
    environ |= ONE_TASK | {"SLURM_NODELIST": "hp-1"}
    assert "runs on hp-ctl" in failure(launch_of(environ, login)).message
    assert problems(launch_of(environ, "hp-1.example.org")) == []


def test_sallocs_interactive_shell_is_no_step():
    launch = launches("slurm-srun-N2", SLURM_STEP_ID=4294967290)[0]
    assert "without srun" in failure(launch).message


def test_a_rank_exported_once_for_all_tasks_warns():
    found = launches("slurm-srun-N2", RANK=0, LOCAL_RANK=0, WORLD_SIZE=2)
    assert [(each.launcher, each.rank) for each in found] == [("slurm", 0), ("slurm", 1)]
    assert [problems(each) for each in found] == [[], [("warn", "rank-duplicate")]]


@pytest.mark.parametrize("outer", ["slurm-sbatch-N2-only", "slurm-srun-N2"])
def test_torchrun_on_one_node_of_two_fails_unless_it_is_meant(outer):
    allocation = processes(outer)[0][1]
    found = failure(launches("torchrun-standalone", **allocation)[0])
    assert found.cause == "world-size-mismatch"
    assert "--nnodes=2" in found.fix
    assert "--rdzv-endpoint=hp-1:" in found.fix
    assert problems(launches("torchrun-standalone", {"expect_nodes": 1}, **allocation)[0]) == []


def test_one_step_for_each_torchrun_agent_is_fine():
    assert not any(map(problems, launches("torchrun-c10d", **processes("slurm-sbatch-substep")[0][1])))


@pytest.mark.parametrize(
    ("name", "value", "reason"),
    [
        ("SLURM_STEP_NODELIST", "hp-[1-2", "unexpected '['"),
        ("SLURM_STEP_NODELIST", "hp-[1-99999999999]", "limit of 65536 hosts"),
        ("SLURM_STEP_TASKS_PER_NODE", "1(x", "expected counts"),
        ("SLURM_STEP_TASKS_PER_NODE", "2(x2)", "does not fit"),
        ("SLURM_NODEID", "2", "from 0 to 1"),
        ("SLURM_PROCID", "2", "does not fit"),
    ],
)
def test_bad_variables_are_named(name, value, reason):
    message = failure(launches("slurm-srun-N2", **{name: value})[0]).message
    assert f"{name}='{value}'" in message
    assert reason in message
