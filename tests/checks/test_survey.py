"""The plan for testing paths, on networks that the lab cannot be."""

import pytest

from preflight.checks.interface.survey import Survey
from preflight.checks.rendezvous.roll import seated
from preflight.model.meeting import Arrival
from preflight.model.network import Address, Offer, Reading, Selection


def survey(count, answer, machine=lambda task: str(task), extra=(), sockets=True):
    seats = seated([Arrival(task, count, f"h{task}", machine(task)) for task in range(count)], numbered=True)
    chosen = [(Address("eth0", f"10.0.{task // 250}.{task % 250 + 1}"), *extra) for task in range(count)]
    offers = [Offer(Selection("nccl", each, "auto", ("eth0",)), str(n), 1, sockets) for n, each in enumerate(chosen)]
    plan = Survey(list(zip(seats, offers, strict=True)), patience_s=1)
    rounds, readings, made = plan.rounds(), None, 0
    with pytest.raises(StopIteration):
        while True:
            readings, made = {probe: answer(probe) for probe in rounds.send(readings)}, made + 1
    return [(found.status, found.cause, found.hosts) for found in plan.findings if found.cause], made


def slow_with(task, slow=0.2):
    return lambda probe: Reading(gbit_per_s=slow if task in (probe.source, probe.target) else 20)


@pytest.mark.parametrize("count", [17, 501])
def test_a_bad_host_is_found_in_a_fixed_number_of_rounds(count):
    assert survey(count, slow_with(None)) == ([], 7)
    assert survey(count, slow_with(9)) == ([("fail", "slow-host", ["h9"])], 19)
    dead = survey(count, lambda probe: Reading("filtered" if probe.target == 9 else None))
    assert dead == ([("fail", "peer-unreachable", ["h9"])], 2)


def test_a_path_that_is_slow_only_once_passes():
    assert (
        survey(4, lambda probe: Reading(gbit_per_s=0.1 if probe.source == 1 and probe.seconds < 0.2 else 20))[0] == []
    )


def test_a_slow_socket_only_warns_where_rdma_carries_the_data():
    assert survey(4, slow_with(2), sockets=False)[0] == [("warn", "slow-host", ["h2"])]


def test_pods_on_one_machine_do_not_make_the_links_between_machines_look_slow():
    def answer(probe):
        return Reading(gbit_per_s=30 if probe.source // 2 == probe.target // 2 else 0.9)

    assert survey(4, answer, machine=lambda task: str(task // 2))[0] == []


def test_an_unreachable_second_interface_warns():
    def answer(probe):
        return Reading("refused") if probe.address.bridge else Reading(gbit_per_s=20)

    found, _ = survey(2, answer, extra=[Address("br-1", "172.18.0.1", bridge=True)])
    assert found == [("warn", "wrong-interface", ["h0"]), ("warn", "wrong-interface", ["h1"])]
