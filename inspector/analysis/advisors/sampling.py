"""Chooses the requests of a long log that its fixes are replayed on, and says how many requests each stands for.

Short stretches are taken evenly from the whole log, so faults that overlap for only part of it do so in the sample too.
A fault that those pass over gets some requests of its own. What these requests hit or repeat was sent before them, so
that is replayed too, with a weight of zero.
"""

from array import array
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from more_itertools import consecutive_groups

from inspector.analysis.history import History
from inspector.diagnosis.ledger import FIRST_SEEN
from inspector.predict.blocks.deployment import Deployment

# A sample has about this many requests, or as many as have about this many tokens. A third of them have a weight.
_SAMPLE_REQUESTS, _SAMPLE_TOKENS = 4000, 20_000_000
# With the traffic that evicts, it may have this many times as many, as the longest log that is held in memory has.
_MOST_WITH_TRAFFIC = 5
# With 16 stretches, a change in the traffic is placed to within 3% of the log. Where each needs much traffic before it,
# there are fewer.
_STRETCHES, _LEAST_STRETCHES = 16, 6
# It takes three earlier turns to tell a history that is trimmed on every turn from one that was compacted once.
_LEAST_TURNS = 3
# With fewer requests in the sample, a fault is hard to tell from chance.
_ENOUGH = 96
# Only this many faults are sampled on their own account.
_MOST_FAULTS = 20

# The places of arrival that a fault cost, each with the tokens lost.
LostTokens = Iterable[tuple[int, int]]


class Sample(NamedTuple):
    # Places of arrival, in rising order.
    arrivals: list[int]
    # By index, how many requests of the log one stands for. Those that are not here only fill the cache.
    weights: dict[int, float]
    # The indexes of those that are replayed with only part of the traffic that might have evicted their prefix.
    uncrowded: set[int]


def choose_sample(faults: Sequence[LostTokens], history: History) -> Sample:
    """`faults` has the dearest first."""
    size = min(_SAMPLE_REQUESTS, _SAMPLE_TOKENS * len(history) // history.sums.prompt_tokens + 1)
    sources, reach = _Sources(history), _reach(history)
    # The requests just before a stretch warm the cache. Where they also evict, they go back as far as the sources do,
    # or until they would have evicted them.
    distance = min(sources.usual_distance(), reach) if reach < len(history) else 0
    lead_in = min(max(distance, size // 200 + 1), 3 * size // 4)
    stretches = list(_stretches(len(history), size, lead_in))
    in_a_row = {at for stretch in stretches for at in range(max(stretch.start - lead_in, 0), stretch.stop)}
    counted = {at for stretch in stretches for at in stretch}
    strata, lost = _strata(faults[:_MOST_FAULTS], len(history))
    for stratum in strata[:-1]:
        counted.update(_passed_over(stratum, counted, len(stretches)))
    weights = {at: weight for stratum in strata for at, weight in _weights(stratum, counted, lost).items()}
    arrivals = sources.added_to(counted, size) | in_a_row
    uncrowded = _add_evicting_traffic(arrivals, counted, sources, reach, size) if reach < len(history) else []
    by_index = {history.indexes[at]: weight for at, weight in weights.items()}
    return Sample(sorted(arrivals), by_index, {history.indexes[at] for at in uncrowded})


def _add_evicting_traffic(
    arrivals: set[int], counted: set[int], sources: "_Sources", reach: int, size: int
) -> list[int]:
    """Adds the requests between each that counts and its sources. Returns those for which there is no room."""
    uncrowded = []
    for at in sorted(counted):
        between = range(max(min(sources.of(at)), at - reach), at)
        # The cache may hold far less than its reach, as hits take room too.
        if 4 * len(between) > reach and not arrivals.issuperset(between):
            if len(between) <= size and len(arrivals) < _MOST_WITH_TRAFFIC * size:
                arrivals.update(between)
            else:
                uncrowded.append(at)
    return uncrowded


def _reach(history: History) -> int:
    """Even with its prompts fixed, the cache keeps a prefix for no more than about this many requests."""
    setup, requests = history.setup, len(history)
    if not (isinstance(setup, Deployment) and setup.has_limit):
        return requests
    if not setup.cache.num_blocks:
        # Only its speed or its layers limit it, and those go by the requests nearby.
        return requests - 1
    blocks = setup.cache.num_blocks + (setup.offload.blocks if setup.offload else 0)
    return blocks * setup.cache.block_size * setup.replicas * requests // max(history.ledger[FIRST_SEEN], 1)


class _Sources:
    """The earlier requests that decide what one hits, whatever fix is made."""

    def __init__(self, history: History) -> None:
        self._history, self._links = history, history.text_losses
        # By place of arrival, the place of its application's request before it, which kept their prefix alive.
        self._before, latest = array("i"), dict[tuple[int, int], int]()
        for at, group in enumerate(zip(history.applications, history.models, strict=True)):
            self._before.append(latest.get(group, at))
            latest[group] = at

    def of(self, at: int) -> set[int]:
        """Its application's request before it, its previous turn, and the requests that it repeats and hits."""
        links = self._links
        return {self._before[at], *self._places((links.previous[at], links.relatives[at], links.nearest[at]))}

    def usual_distance(self) -> int:
        """Nine in ten requests come at most this many requests after their sources."""
        requests = len(self._history)
        distances = sorted(at - min(self.of(at)) for at in range(0, requests, requests // 1000 + 1))
        return distances[9 * len(distances) // 10]

    def added_to(self, counted: set[int], size: int) -> set[int]:
        """With their sources, and then with earlier turns of their conversations for as long as there is room."""
        added = {source for at in counted for source in self.of(at)} - counted
        arrivals, turns = counted | added, 1
        while added and (turns < _LEAST_TURNS or len(arrivals) + len(added) <= size):
            added = self._places(map(self._links.previous.__getitem__, added)) - arrivals
            arrivals |= added
            turns += 1
        return arrivals

    def _places(self, indexes: Iterable[int]) -> set[int]:
        return {at for index in indexes if index >= 0 and (at := self._history.arrival_of(index)) is not None}


def _stretches(requests: int, size: int, lead_in: int) -> Iterator[range]:
    """One from the middle of each equal part of the log."""
    number = max(min(size // (lead_in + 1), _STRETCHES), _LEAST_STRETCHES)
    length = size // (3 * number) + 1
    for part in range(number):
        start = max((2 * part + 1) * requests // (2 * number) - length // 2, 0)
        yield range(start, min(start + length, requests))


def _strata(faults: Sequence[LostTokens], requests: int) -> tuple[list["array[int]"], "array[int]"]:
    """The places of arrival with each fault, and last those with none; and by place, all the tokens lost.

    A request with several faults goes with the cheapest, which has the fewest others.
    """
    fault_of, lost = array("b", [len(faults)]) * requests, array("q", [0]) * requests
    for number, losses in enumerate(faults):
        for at, tokens in losses:
            fault_of[at] = number
            lost[at] += tokens
    strata = [array("q") for _ in range(len(faults) + 1)]
    for at, number in enumerate(fault_of):
        strata[number].append(at)
    return strata, lost


def _passed_over(stratum: Sequence[int], counted: set[int], parts: int) -> list[int]:
    """More requests of a fault, from the middle of each part of it that has too few in the sample."""
    each, more = _ENOUGH // parts, list[int]()
    for start, end in pairwise(len(stratum) * part // parts for part in range(parts + 1)):
        if 2 * len(counted.intersection(stratum[start:end])) < min(each, 2 * (end - start)):
            first = max((start + end - each) // 2, start)
            more += stratum[first : min(first + each, end)]
    return more


def _weights(stratum: Sequence[int], counted: set[int], lost: Sequence[int]) -> dict[int, float]:
    """Each run of sampled requests stands for those nearest to it in time. Then all are scaled to the true loss."""
    places = (place for place, at in enumerate(stratum) if at in counted)
    runs = [[stratum[place] for place in run] for run in consecutive_groups(places)]
    borders = [bisect_left(stratum, (one[-1] + other[0]) / 2) for one, other in pairwise(runs)]
    weights = dict[int, float]()
    for run, (start, end) in zip(runs, pairwise([0, *borders, len(stratum)]), strict=False):
        weights.update(dict.fromkeys(run, (end - start) / len(run)))
    estimate = sum(weight * lost[at] for at, weight in weights.items())
    scale = sum(map(lost.__getitem__, stratum)) / estimate if estimate else 1
    return {at: scale * weight for at, weight in weights.items()}
