"""From tests between pairs to whoever is at fault. Serves hosts over sockets and ranks in process groups alike."""

import statistics
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import combinations

Pair = tuple[int, int]


@dataclass(frozen=True)
class Fault:
    culprits: list[int] = field(default_factory=list)
    """They fail with every partner, and those partners work with others."""
    links: list[Pair] = field(default_factory=list)
    """Both ends work with others."""
    sides: list[list[int]] = field(default_factory=list)
    """Sets that work within themselves and not with each other, the largest first."""
    undecided: list[int] = field(default_factory=list)
    """They are in failed pairs, and no test tells one end from the other."""


def localise(tested: Collection[Pair], failed: Collection[Pair]) -> Fault:
    """A pair is bad if either direction failed."""
    bad = {(min(pair), max(pair)) for pair in failed}
    good = {(min(pair), max(pair)) for pair in tested} - bad
    vouched = {end for pair in good for end in pair}
    accusers: dict[int, int] = {}
    for pair in bad:
        for end, other in (pair, pair[::-1]):
            if end not in vouched and other in vouched:
                accusers[end] = accusers.get(end, 0) + 1
    culprits = {end for end, count in accusers.items() if count > 1}
    rest = sorted(pair for pair in bad if culprits.isdisjoint(pair))
    links = [pair for pair in rest if vouched.issuperset(pair)]
    undecided = sorted({end for pair in rest if not vouched.issuperset(pair) for end in pair})
    side = _sides(good)
    if len(links) > 1 and all(side[one] is not side[other] for one, other in links):
        sides = {id(side[end]): sorted(side[end]) for pair in links for end in pair}
        return Fault(sorted(culprits), [], sorted(sides.values(), key=lambda members: -len(members)), undecided)
    return Fault(sorted(culprits), links, [], undecided)


def _sides(good: Collection[Pair]) -> dict[int, list[int]]:
    """For each end, all that it reaches over good pairs."""
    side = {end: [end] for pair in good for end in pair}
    for one, other in good:
        small, large = sorted((side[one], side[other]), key=len)
        if small is not large:
            large += small
            side.update(dict.fromkeys(small, large))
    return side


def usual_rate(rates: Mapping[Pair, float]) -> float:
    """The median of each end's best rate. The median of the pairs will not do: one slow host of three is in most."""
    best: dict[int, float] = {}
    for pair, rate in rates.items():
        for end in pair:
            best[end] = max(best.get(end, 0), rate)
    return statistics.median(best.values())


def shifts(count: int, everyone: bool) -> list[int]:
    """Rounds for a ring of ends. In each, end i sends to end i + shift, so each sends once and receives once.

    Unless `everyone`, there are at most six: three partners' distances, in both directions.
    """
    if everyone:
        return list(range(1, count))
    distances = (1, round(count**0.5), count // 2)
    return sorted({shift % count for distance in distances for shift in (distance, -distance)} - {0})


def ring_pairs(count: int, everyone: bool) -> list[Pair]:
    """Every pair, or else each end's two neighbours and, for most, one that is three away."""
    if everyone:
        return list(combinations(range(count), 2))
    return [(i, (i + step) % count) for step, stride in ((1, 1), (3, 2)) for i in range(0, count, stride)]


def in_rounds(pairs: Iterable[Pair]) -> list[list[Pair]]:
    """Nobody is in two pairs of one round."""
    rounds: dict[int, list[Pair]] = {}
    busy: set[tuple[int, int]] = set()
    for pair in pairs:
        number = next(n for n in range(len(rounds) + 1) if all((n, end) not in busy for end in pair))
        rounds.setdefault(number, []).append(pair)
        busy.update((number, end) for end in pair)
    return list(rounds.values())
