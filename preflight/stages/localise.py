"""From tests between pairs to whoever is at fault. Serves hosts over sockets and ranks in process groups alike."""

import statistics
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import field
from itertools import combinations

from preflight.model.frozen import frozen

Pair = tuple[int, int]


@frozen
class Fault:
    culprits: list[int] = field(default_factory=list)
    """Each fails with several partners that do better than it does."""
    links: list[Pair] = field(default_factory=list)
    """Both ends work with all others but the culprits."""
    sides: list[list[int]] = field(default_factory=list)
    """Sets that work within themselves and not with each other, the largest first."""
    undecided: list[int] = field(default_factory=list)
    """They are in failed pairs, and no test tells one end from the other."""


def undirected(pair: Pair) -> Pair:
    return min(pair), max(pair)


def localise(tested: Collection[Pair], failed: Collection[Pair]) -> Fault:
    """The fewest ends that explain every failure. A pair is bad if either direction failed."""
    bad = set(map(undirected, failed))
    good = set(map(undirected, tested)) - bad
    side = _sides(good)
    across = {(a, b) for a, b in bad if a in side and b in side and side[a] is not side[b]}
    sides, strays = [], set()
    if len(across) > 1:
        sides = sorted({side[end][0]: sorted(side[end]) for pair in across for end in pair}.values())
        sides.sort(key=len, reverse=True)
        bad -= across
        # An end that works with nobody may belong to a side that it was never tried with.
        tried = {(end, side[other][0]) for pair in bad for end, other in (pair, pair[::-1]) if other in side}
        counts = Counter(end for end, _ in tried)
        strays = {end for pair in bad for end in pair if end not in side and counts[end] < len(sides)}
        bad = {pair for pair in bad if strays.isdisjoint(pair)}
    culprits = _culprits(good, bad)
    culprits |= _one_way_culprits(tested, failed) & {end for pair in bad if culprits.isdisjoint(pair) for end in pair}
    rest = sorted(pair for pair in bad if culprits.isdisjoint(pair))
    failures = Counter(end for pair in rest for end in pair)
    vouched = {end for pair in good if culprits.isdisjoint(pair) for end in pair}
    links = [pair for pair in rest if all(end in vouched and failures[end] == 1 for end in pair)]
    undecided = (failures.keys() | strays) - {end for link in links for end in link}
    return Fault(sorted(culprits), links, sides, sorted(undecided))


def _culprits(good: Collection[Pair], bad: Collection[Pair]) -> set[int]:
    """Take the ends with the largest share of bad pairs, set their pairs aside, and look again."""
    culprits: set[int] = set()
    while True:
        left = [pair for pair in bad if culprits.isdisjoint(pair)]
        failures = Counter(end for pair in left for end in pair)
        successes = Counter(end for pair in good if culprits.isdisjoint(pair) for end in pair)
        share = {end: count / (count + successes[end]) for end, count in failures.items()}
        accusers = Counter(max(a, b, key=share.__getitem__) for a, b in left if share[a] != share[b])
        if not (accused := [end for end, count in accusers.items() if count > 1]):
            break
        worst = max(share[end] for end in accused)
        culprits.update(end for end in accused if share[end] == worst)
    # A partner that fails with others too may explain the pair itself, so each culprit needs one that does not.
    own = Counter(end for pair in bad if not culprits.issuperset(pair) for end in pair)
    convicted = {end for pair in bad for end, other in (pair, pair[::-1]) if not (other in culprits or failures[other])}
    return {end for end in culprits & convicted if own[end] > 1}


def _one_way_culprits(tested: Collection[Pair], failed: Collection[Pair]) -> set[int]:
    """Each end as two, a sender and a receiver: a firewall that keeps all out does not explain a failure to get out."""
    good, bad = set(tested) - set(failed), set(failed)
    if any(pair[::-1] not in good and pair[::-1] not in bad for pair in bad):  # These tests have no direction.
        return set()
    halves = _culprits(*({(2 * source, 2 * target + 1) for source, target in pairs} for pairs in (good, bad)))
    return {half // 2 for half in halves}


def _sides(good: Collection[Pair]) -> dict[int, list[int]]:
    """For each end, all that it reaches over good pairs."""
    side = {end: [end] for pair in good for end in pair}
    for one, other in good:
        small, large = sorted((side[one], side[other]), key=len)
        if small is not large:
            large += small
            side.update(dict.fromkeys(small, large))
    return side


def best_rates(rates: Mapping[Pair, float]) -> list[float]:
    """Each end's."""
    best: dict[int, float] = {}
    for pair, rate in rates.items():
        for end in pair:
            best[end] = max(best.get(end, 0), rate)
    return list(best.values())


def usual_rate(rates: Mapping[Pair, float]) -> float:
    """The median of each end's best rate. The median of the pairs will not do: one slow host of three is in most."""
    return statistics.median(best_rates(rates))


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
