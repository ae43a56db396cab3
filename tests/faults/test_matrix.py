import pytest

from tests.faults.matrix import ALL_REDUCE, FAULTS, mistakes, run_preflight, sabotaged
from tests.lab.hosts import Lab
from tests.lab.job import findings, summary


@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: fault.name)
def test_every_survivor_names_the_culprit_and_no_innocent(fault):
    # A timeout that the fault should not need is long, so that a busy machine cannot trip it.
    outcomes = run_preflight(fault, join_s=5 if fault.waits == "join" else 60, op_s=4 if fault.waits == "op" else 30)
    assert not mistakes(fault, outcomes), "\n".join(result.text for result, _ in outcomes.values())


def test_a_wrong_sum_within_one_node_is_traced_to_its_rank():
    command = sabotaged("corrupt-input:4", ALL_REDUCE, "preflight")
    with Lab(2) as lab:
        tasks = [
            lab.start_task(host, "--nproc-per-node", 3, "--report-dir", lab.folder, command=command) for host in (0, 1)
        ]
        assert [task.finish().code for task in tasks] == [1, 1]
        (failure,) = findings(summary(lab.folder), "fail")
    assert (failure["cause"], failure["ranks"], failure["hosts"]) == ("wrong-result", [4], ["h1"])
