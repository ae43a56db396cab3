"""Which hosts and links are slow, from rates that noise, loss and distance have all had a part in."""

import statistics
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

from preflight.model.frozen import frozen
from preflight.stages.interface.facts import Reading
from preflight.stages.localise import Fault, Pair, best_rates, localise, undirected, usual_rate

SLOW, CRIPPLED = 1 / 4, 1 / 8
"""Of the rate elsewhere: a path warns below the first, and fails below the second."""
FAST_GBIT_PER_S = 3.0
"""Above this, one Python stream measures the CPUs as much as the link."""
BY_DESIGN_GBIT_PER_S = 0.5
"""Gigabit Ethernet reaches this, and no cluster is built with less."""
FLOOR_GBIT_PER_S = 0.08
"""Even Fast Ethernet reaches this."""
NEAR_S = 0.003
"""With a round trip below this, TCP reaches its rate within the shortest try."""
WINDOW_BYTES = 2 * 2**20
"""What one stream can keep in flight with Linux's default buffers, which limits its rate over a distance."""
NOISE = 2
"""Rates within this factor of each other may be the same rate."""
LOSSY = 0.1
"""The share of packets out of order above which a path is losing them. One loss puts a whole window out of order."""


def best_of(tries: Sequence[tuple[float, Reading]]) -> float:
    """A path's rate, from each try's seconds and reading. Busy CPUs only lower it, but a short try can miss a loss."""
    lossy = any(reading.out_of_order > LOSSY for _, reading in tries)
    shortest = max(seconds for seconds, _ in tries) if lossy else 0
    return max(reading.gbit_per_s or 0 for seconds, reading in tries if seconds >= shortest)


def between_machines(rates: Mapping[Pair, float], machines: Mapping[int, str]) -> Mapping[Pair, float]:
    """Pods on one machine are far faster with each other than any link is, so their paths count only when slow."""
    if not (between := {(a, b): rate for (a, b), rate in rates.items() if machines[a] != machines[b]}):
        return rates
    limit = SLOW * usual_rate(between)
    return between | {(a, b): rate for (a, b), rate in rates.items() if min(rate, rates[b, a]) < limit}


@frozen
class Bottleneck:
    """One slow host, link or partition, or the ends that no test tells apart. Rates are in Gbit/s."""

    fault: Fault
    pair: Pair
    """A slow path that is typical of it."""
    control: Pair
    """A path that sets the standard."""
    rate: float
    expected: float
    """What that path would reach if it were sound."""
    usual: float
    """What it would reach if it were like most."""

    def remeasured(self, rate: float, control_rate: float) -> "Bottleneck":
        return replace(self, rate=rate, expected=min(self.expected, control_rate), usual=min(self.usual, control_rate))

    @property
    def slow(self) -> bool:
        return _share(self.rate, self.expected) < SLOW

    @property
    def crippling(self) -> bool:
        """Racks are built with less between them than within. And a few fast hosts must not fail the rest."""
        return not self.fault.sides and self.rate < CRIPPLED * self.usual

    @property
    def may_be_by_design(self) -> bool:
        return self.rate >= max(SLOW * self.usual, BY_DESIGN_GBIT_PER_S)


def _share(rate: float, expected: float) -> float:
    return rate / min(expected, FAST_GBIT_PER_S / SLOW) if expected else 1


@frozen
class Speeds:
    rates: Mapping[Pair, float]
    """In both directions."""
    rtts: Mapping[Pair, float]
    """By undirected pair, where known."""

    @cached_property
    def _usual(self) -> float:
        return usual_rate(self.rates)

    @cached_property
    def _standard(self) -> float:
        """What most hosts reach, unless some are so much faster that most may be at fault."""
        most = statistics.median_high(best_rates(self.rates))
        fastest = max(min(rate, self.rates[pair[::-1]]) for pair, rate in self.rates.items())
        return fastest if most < CRIPPLED * fastest else most

    @cached_property
    def _control(self) -> Pair:
        return min((rate, pair) for pair, rate in self.rates.items() if rate >= self._standard)[1]

    def _at_distance(self, pair: Pair, rate: float) -> float:
        rtt_s = self.rtts.get(undirected(pair))
        return min(rate, WINDOW_BYTES * 8 / rtt_s / 1e9) if rtt_s else rate

    @cached_property
    def _all(self) -> "_Shares":
        shares = {pair: _share(rate, self._at_distance(pair, self._standard)) for pair, rate in self.rates.items()}
        return _Shares(shares, SLOW)

    @property
    def slow(self) -> set[Pair]:
        return self._all.slow

    def below_floor(self) -> float | None:
        """The median rate, if it is too low for any network. Comparing cannot show that: each pair has a slow end."""
        near = [rate for pair, rate in self.rates.items() if self.rtts.get(undirected(pair), 0) < NEAR_S]
        return median if near and (median := statistics.median(near)) < FLOOR_GBIT_PER_S else None

    def bottlenecks(self) -> list[Bottleneck]:
        """The worst first. Each has a slow path that no other explains."""
        if sides := localise(self.rates, self._all.doubtful).sides:
            # Paths between racks are judged against each other.
            between = {each: self.rates[each] for pair in self._all.doubtful for each in (pair, pair[::-1])}
            found = Speeds(between, self.rtts).bottlenecks()
            side = {end: number for number, ends in enumerate(sides) for end in ends}
            across = [(a, b) for a, b in self.slow if a in side and b in side and side[a] != side[b]]
            return [*found, self._bottleneck(Fault(sides=sides), across)] if across else found
        found, left = [], self._all.shares
        for threshold in (SLOW**2, SLOW):  # The plainest first, so that noise around the threshold cannot blur them.
            faults = _Shares(left, threshold).faults()
            found += [self._bottleneck(fault, pairs) for fault, pairs in faults]
            hosts = {end for fault, _ in faults for end in fault.culprits}
            links = {link for fault, _ in faults for link in fault.links}
            left = {pair: s for pair, s in left.items() if hosts.isdisjoint(pair) and undirected(pair) not in links}
        if rest := self.slow & left.keys():
            worst = min(rest, key=lambda pair: (left[pair], pair))
            found.append(self._bottleneck(Fault(undecided=sorted({end for pair in rest for end in pair})), [worst]))
        return sorted(found, key=lambda each: (each.rate, each.pair))

    def _bottleneck(self, fault: Fault, pairs: Collection[Pair]) -> Bottleneck:
        pair = sorted(pairs, key=lambda pair: (self._all.shares[pair], pair))[(len(pairs) - 1) // 2]
        expected, usual = (self._at_distance(pair, rate) for rate in (self._standard, self._usual))
        return Bottleneck(fault, pair, self._control, self.rates[pair], expected, usual)


class _Shares:
    """Each path's share of the rate that it should reach, cut at one threshold."""

    def __init__(self, shares: Mapping[Pair, float], threshold: float) -> None:
        self.shares, self._threshold = shares, threshold
        self.slow = {pair for pair, share in shares.items() if share < threshold}
        # Those about as slow count too, or a host at the threshold would look like a few bad links.
        limit = NOISE * max((shares[pair] for pair in self.slow), default=0)
        self.doubtful = self.slow | {pair for pair, share in shares.items() if share < limit}

    def faults(self) -> list[tuple[Fault, list[Pair]]]:
        """Each host and link that stands out, with the slow paths that only it explains."""
        fault = localise(self.shares, self.doubtful)
        culprits, own = set(fault.culprits), dict[int, list[Pair]]()
        for pair in self.slow:
            if len(ends := culprits.intersection(pair)) == 1:
                own.setdefault(ends.pop(), []).append(pair)
        found = [(Fault([end]), pairs) for end, pairs in own.items() if self._host_stands_out(end, culprits)]
        for link in fault.links:
            if (ways := self.slow & {link, link[::-1]}) and self._link_stands_out(link, culprits):
                found.append((Fault(links=[link]), list(ways)))
        return found

    @cached_property
    def _by_end(self) -> dict[int, dict[int, float]]:
        """Each end's share with each partner, in the slower direction."""
        by_end: dict[int, dict[int, float]] = {}
        for (one, other), share in self.shares.items():
            by_end.setdefault(one, {})[other] = min(share, self.shares[other, one])
        return by_end

    def _with_partners(self, end: int, left_out: set[int]) -> dict[int, float]:
        return {other: share for other, share in self._by_end[end].items() if other not in left_out}

    def _host_stands_out(self, host: int, culprits: set[int]) -> bool:
        """Its partners are clearly faster with others, so it has not just had the worst of the noise."""
        own = self._with_partners(host, culprits)
        elsewhere = statistics.median([s for end in own for s in self._with_partners(end, culprits).values()] or [0])
        slow_with_most = statistics.median(own.values()) < elsewhere / NOISE
        return slow_with_most or sum(share < CRIPPLED * elsewhere for share in own.values()) > 1

    def _link_stands_out(self, link: Pair, culprits: set[int]) -> bool:
        """Both ends are clearly faster with others, so it is not just the worst path of a host that is slowish."""
        limit, left_out = self._by_end[link[0]][link[1]] / self._threshold, culprits.union(link)
        return all(statistics.median(self._with_partners(end, left_out).values()) > limit for end in link)
