"""Logs of real gloo jobs under torchrun and srun, in which one rank goes wrong."""

import re
from pathlib import Path

import pytest

from tests.lab.hosts import Lab
from tests.lab.job import run
from tests.lab.slurm import SlurmLab

TRAINER = Path(__file__).with_name("trainer.py")
CAUSES = {"segfault": "rank-crashed", "raise": "rank-crashed", "stall": "rank-stalled", "kill": "host-oom"}


@pytest.fixture(scope="module")
def slurm():
    with SlurmLab() as lab:
        yield lab


def check(root_of, logs, fault, culprit):
    root = root_of(logs)
    assert (root.cause, root.ranks) == (CAUSES[fault], [culprit]), logs
    assert fault != "kill" or root.evidence["candidates"] == ["rank-crashed"]
    # Older torch does not sign a rank's traceback. That may hide the culprit, but must never blame a victim.
    unsigned = {name: re.sub(r"\[rank\d+\]: ?", "", text) for name, text in logs.items()}
    assert root_of(unsigned).ranks in ([culprit], []), unsigned


@pytest.mark.parametrize("fault", CAUSES)
def test_torchrun_on_two_hosts(root_of, fault):
    """Rank 0 is alone on h0, so torchrun's "Root Cause" there is always a victim."""
    with Lab(2) as lab:
        launch = ["torchrun", "--nnodes=2", "--master-addr=h0"]
        agents = [
            lab.start(host, [*launch, f"--node-rank={host}", f"--nproc-per-node={host + 1}", TRAINER, fault, 2])
            for host in (0, 1)
        ]
        logs = {f"h{host}.log": agent.finish().text for host, agent in enumerate(agents)}
    assert re.search(r"Root Cause.*rank +: 0 ", logs["h0.log"], re.DOTALL), logs
    check(root_of, logs, fault, 2)
    assert root_of(logs).hosts == ["h1"]
    assert root_of(logs | {"h1.log": ""}).ranks == []


@pytest.mark.parametrize(("fault", "culprit"), [("segfault", 1), ("raise", 0), ("stall", 2), ("kill", 1)])
def test_srun(root_of, slurm, fault, culprit):
    labels = ["--label"] if fault == "raise" else []
    command = slurm.command("srun", "-N2", "-n3", "--kill-on-bad-exit", *labels, "python", TRAINER, fault, culprit)
    result = run(command, {"MASTER_ADDR": "hp-1", "MASTER_PORT": 29500 + list(CAUSES).index(fault)})
    check(root_of, {"slurm.out": result.text}, fault, culprit)


def test_a_healthy_job_has_no_failure(root_of, slurm):
    result = run(
        slurm.command("srun", "-N2", "python", TRAINER, "none", 0), {"MASTER_ADDR": "hp-1", "MASTER_PORT": 29400}
    )
    assert (result.code, result.out.count("step 4")) == (0, 2)
    assert root_of(result.text) is None
