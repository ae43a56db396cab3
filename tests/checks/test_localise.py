from itertools import combinations

from hypothesis import given
from hypothesis import strategies as st

from preflight.checks.localise import Fault, in_rounds, localise, ring_pairs, shifts, usual_rate


def shifted_pairs(count, everyone):
    return [(end, (end + shift) % count) for shift in shifts(count, everyone) for end in range(count)]


@given(st.integers(3, 300), st.data())
def test_six_rounds_find_one_bad_host_among_any_number(count, data):
    bad, tested = data.draw(st.integers(0, count - 1)), shifted_pairs(count, everyone=False)
    assert len(shifts(count, everyone=False)) <= 6
    assert localise(tested, [pair for pair in tested if bad in pair]) == Fault(culprits=[bad])


@given(st.integers(17, 300), st.data())
def test_a_healthy_host_is_never_a_culprit_however_many_are_bad(count, data):
    bad, tested = data.draw(st.sets(st.integers(0, count - 1), min_size=1, max_size=4)), shifted_pairs(count, False)
    fault = localise(tested, [pair for pair in tested if bad & set(pair)])
    assert set(fault.culprits) <= bad <= {*fault.culprits, *fault.undecided}
    assert not fault.links


@given(st.integers(3, 100), st.data())
def test_small_groups_find_one_bad_rank(count, data):
    rounds, bad = in_rounds(ring_pairs(count, everyone=count <= 6)), data.draw(st.integers(0, count - 1))
    assert all(len({end for pair in pairs for end in pair}) == 2 * len(pairs) for pairs in rounds)
    tested = [pair for pairs in rounds for pair in pairs]
    assert localise(tested, [pair for pair in tested if bad in pair]) == Fault(culprits=[bad])


@given(st.integers(2, 20))
def test_the_full_schedules_hold_every_pair_once(count):
    pairs = list(combinations(range(count), 2))
    assert sorted(pair for pairs in in_rounds(ring_pairs(count, True)) for pair in pairs) == pairs
    assert sorted(shifted_pairs(count, True)) == sorted(pairs + [pair[::-1] for pair in pairs])


def test_links_partitions_and_what_cannot_be_decided():
    four = shifted_pairs(4, True)
    assert localise(four, [(3, 1)]) == Fault(links=[(1, 3)])
    assert localise(four, [(a, b) for a, b in four if a // 2 != b // 2]) == Fault(sides=[[0, 1], [2, 3]])
    assert localise(four, four) == Fault(undecided=[0, 1, 2, 3])
    assert localise(shifted_pairs(2, True), [(0, 1)]) == Fault(undecided=[0, 1])


def test_one_slow_host_of_three_does_not_set_the_usual_rate():
    assert usual_rate({pair: 0.2 if 1 in pair else 10 for pair in shifted_pairs(3, True)}) == 10
