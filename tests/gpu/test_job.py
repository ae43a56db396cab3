"""Whole jobs on stand-in machines: every GPU branch of the stages runs, with the CPU doing the work."""

import pytest

from tests.gpu.standin import MACHINES, a100, bus_id, h100, v100_nvlink, v100_pcie
from tests.lab.job import PREFLIGHT, Process, findings, free_port, need, rank_reports, run, summary

LOCAL_STAGES = ("--only", "host,gpu,transport")


@pytest.fixture
def job(tmp_path):
    def start(machine, *flags, cuda=True, before=(), **env):
        command = [*before, *PREFLIGHT, "--report-dir", tmp_path / "reports", *(flags or LOCAL_STAGES)]
        result = run(command, machine.env(tmp_path, cuda) | env)
        print(result.text)
        return result.code, summary(tmp_path / "reports")

    return start


def problems(report):
    return {(f["check"], f["status"], f["cause"], *f["ranks"]) for f in report["findings"] if f["cause"]}


def message(report, check):
    return findings(report, check=check)[0]["message"]


@pytest.mark.parametrize(
    ("name", "row", "paths"),
    [
        ("v100-pcie", "X NODE SYS SYS", "SHM (NODE, SYS)"),
        ("v100-nvlink", "X NV1 NV1 NV2 NV2 SYS SYS SYS", "P2P (NV1, NV2, NVB)"),
        ("a100", "X" + " NV12" * 7, "P2P (NV12)"),
        ("h100", "X" + " NV18" * 7, "P2P (NV18)"),
    ],
)
def test_a_healthy_machine_passes(job, name, row, paths):
    machine = MACHINES[name]().with_torch(nccl=[2, 27, 5])  # Older ones choose by the vendor of the real CPU.
    code, report = job(machine)
    assert (code, problems(report), report["backend"], report["world_size"]) == (0, set(), "nccl", machine.count)
    for check in ("host.architecture", "gpu.kernel", "gpu.speed", "gpu.pcie", "gpu.distinct", "transport.p2p"):
        assert [found["status"] for found in findings(report, check=check)] == ["pass"]
    assert report["topologies"][0]["links"][0] == row.split()
    if report["versions"]["nccl"] == "2.27.5":  # A CUDA build of torch keeps its own.
        assert message(report, "transport.topology") == f"{paths} between local GPUs"


def test_faults_fall_on_the_rank_that_has_that_gpu(job, tmp_path):
    """CUDA counts backwards here, and is shown six of the eight: its ordinals 0 to 5 are GPUs 6 to 1."""
    machine = v100_nvlink().with_cuda_order(*range(7, -1, -1)).with_torch(slow=[4], wrong_product=[5])
    machine.with_fault("ecc", 7).with_fault("thermal", 5).with_fault("narrow-pcie", 4).with_fault("busy", 3)
    code, report = job(machine, CUDA_VISIBLE_DEVICES="1,2,3,4,5,6")
    assert problems(report) == {
        ("gpu.clocks", "fail", "gpu-slow", 1),
        ("gpu.pcie", "warn", "gpu-slow", 2),
        ("gpu.idle", "fail", "gpu-busy", 3),
        ("gpu.speed", "fail", "gpu-slow", 4),
        ("gpu.kernel", "fail", "wrong-result", 5),
    }
    for found in (found for found in report["findings"] if found["cause"]):
        gpu = 6 - found["ranks"][0]
        assert f"GPU {gpu} ({bus_id(gpu)})" in found["message"]
    assert (code, rank_reports(tmp_path / "reports")[0]["verdict"]) == (1, "blocked")


@pytest.mark.parametrize(
    ("machine", "check", "cause"),
    [
        (v100_pcie(1).with_torch(architectures=["sm_75", "sm_90"]), "host.architecture", "gpu-arch-unsupported"),
        (v100_pcie(1).with_torch(cuda="13.0").set("CudaVersion", to=12040), "host.driver", "driver-mismatch"),
        (a100(2).set("cuInit", to="!802"), "gpu.fabric", "fabric-manager"),
        (v100_pcie(1).set("cuInit", to="crash"), "host.driver", "driver-mismatch"),
        (v100_pcie(1).set("cuInit", to="!999"), "gpu.present", "gpu-missing"),
        (v100_pcie(1).with_torch(raises={"0": "CUDA error: uncorrectable ECC error"}), "gpu.kernel", "gpu-hardware"),
        (v100_pcie(2).with_fault("lost", 1).with_cuda_order(0), "gpu.responds", "gpu-hardware"),
        (a100(1).with_mig(0, instances=2), "gpu.distinct", "duplicate-gpu"),
    ],
    ids=["architecture", "old-driver", "fabric", "crash", "no-cuda", "kernel", "lost", "two-mig-instances"],
)
def test_a_machine_that_cannot_train_never_falls_back(job, machine, check, cause):
    code, report = job(machine, "--skip", "dataloader")
    assert (code, report["backend"]) == (1, "nccl")
    assert [(found["check"], found["cause"]) for found in findings(report, "fail")] == [(check, cause)]


def test_gloo_is_honoured_on_a_gpu_machine(job):
    code, report = job(v100_pcie().with_driver_mismatch(), *LOCAL_STAGES, "--backend", "gloo")
    assert (code, report["backend"]) == (0, "gloo")
    assert {found["status"] for found in report["findings"] if found["check"].startswith("gpu.")} == {"skip"}


def test_more_ranks_than_gpus_and_fewer_gpus_than_expected(job):
    _, report = job(v100_pcie(2), *LOCAL_STAGES, "--nproc-per-node", "3", "--expect-gpus", "3")
    assert problems(report) == {
        ("gpu.ordinal", "fail", "gpu-ordinal", 2),
        ("gpu.count", "fail", "gpu-missing", 0, 1, 2),
    }


def test_cuda_without_nvml_is_checked_as_far_as_it_can_be(job):
    code, report = job(v100_pcie(2).set("Init", to="!12"), CUDA_VISIBLE_DEVICES="0,1")
    assert (code, problems(report)) == (0, set())
    assert [findings(report, check=check)[0]["status"] for check in ("gpu.kernel", "gpu.ecc")] == ["pass", "skip"]


@pytest.mark.parametrize(("fault", "words"), [("corrupt_copy", "corrupted"), ("hung_copy", "no progress")])
def test_a_broken_peer_copy_names_both_gpus(job, fault, words):
    code, report = job(h100(3).with_torch(**{fault: [[2, 1]]}), "--only", "transport", "--op-timeout", "6")
    [failure] = findings(report, "fail")
    assert (code, failure["cause"]) == (1, "p2p-broken")
    assert f"from GPU 2 ({bus_id(2)}) to GPU 1 ({bus_id(1)})" in failure["message"] and words in failure["message"]


def test_four_v100s_in_a_container_with_dockers_shm(job):
    need("unshare", root=True)
    before = ["unshare", "--mount", "sh", "-ec", 'mount -t tmpfs -o size=64m tmpfs /dev/shm; exec "$@"', "sh"]
    _, report = job(v100_pcie(), "--only", "transport", before=before, NCCL_P2P_LEVEL="LOC")
    assert problems(report) == {
        ("transport.shm", "fail", "shm-too-small", 0, 1, 2, 3),
        ("transport.settings", "warn", "slow-transport", 0, 1, 2, 3),
    }


def test_two_tasks_that_are_given_the_same_gpu(tmp_path):
    env = v100_pcie().env(tmp_path, cuda=True) | {"CUDA_VISIBLE_DEVICES": "2", "MASTER_ADDR": "127.0.0.1"}
    env |= {"WORLD_SIZE": 2, "MASTER_PORT": free_port()}
    tasks = [Process([*PREFLIGHT, "--report-dir", tmp_path, *LOCAL_STAGES], env | {"RANK": rank}) for rank in (0, 1)]
    assert [task.finish().code for task in tasks] == [1, 1]
    assert problems(summary(tmp_path)) == {("gpu.distinct", "fail", "duplicate-gpu", 0, 1)}
