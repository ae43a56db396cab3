import pytest

from tests.faults.matrix import FAULTS, mistakes, run_preflight


@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: fault.name)
def test_every_survivor_names_the_culprit_and_no_innocent(fault):
    # A timeout that the fault should not need is long, so that a busy machine cannot trip it.
    outcomes = run_preflight(fault, join_s=5 if fault.waits == "join" else 60, op_s=4 if fault.waits == "op" else 30)
    assert not mistakes(fault, outcomes), "\n".join(result.text for result, _ in outcomes.values())
