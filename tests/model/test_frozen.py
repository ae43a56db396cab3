"""`frozen` is held to the standard library's dataclass."""

import pickle
from dataclasses import dataclass, field, replace

from hypothesis import given
from hypothesis import strategies as st

from preflight.model.frozen import frozen
from preflight.runtime.control import wire


@frozen
class Ours:
    rank: int
    hosts: tuple[str, ...] = ()
    note: str = field(default="", compare=False, repr=False)


@dataclass(frozen=True)
class Theirs:
    rank: int
    hosts: tuple[str, ...] = ()
    note: str = field(default="", compare=False, repr=False)


WORDS = st.sampled_from(["", "h0", "'"])
VALUES = st.tuples(st.integers(0, 2), st.lists(WORDS, max_size=2).map(tuple), WORDS)


@given(VALUES, VALUES)
def test_it_compares_hashes_and_prints_as_a_dataclass_does(one, other):
    assert (Ours(*one) == Ours(*other)) == (Theirs(*one) == Theirs(*other))
    assert hash(Ours(*one)) == hash(Theirs(*one))
    assert repr(Ours(*one)) == repr(Theirs(*one)).replace("Theirs", "Ours")
    assert Ours(*one) != Theirs(*one)


@given(VALUES)
def test_it_is_copied_and_travels_whole(values):
    value = Ours(*values)
    for copy in (replace(value), pickle.loads(pickle.dumps(value)), wire.decode(Ours, wire.encode(value))):
        assert vars(copy) == vars(value)
