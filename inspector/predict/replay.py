"""Sends logged requests to a predictor, and totals what it says."""

import math
from collections.abc import Iterable, Iterator

from more_itertools import chunked
from msgspec import Struct
from msgspec.structs import astuple

from inspector.diagnosis.memory import Memory
from inspector.logs.request import AFTER_RESTART
from inspector.predict.keys import KeyedRequest
from inspector.predict.protocol import Admitted, CacheSetup, Finished, Outcome, Predictor
from inspector.prompts.prices import Pricing
from inspector.runtime.background import giving_way

# A smaller share of a sum of money is an error of floating point.
_NO_MONEY = 1e-9


class Totals(Struct, frozen=True):
    prompt_tokens: int = 0
    cached_tokens: int = 0
    recomputed_tokens: int = 0
    preemptions: int = 0
    # Of the requests that have a price.
    cost: float = 0.0
    # The cost at an input price of 1, which ranks two replays even where no price is known.
    weight: float = 0.0
    requests: int = 0

    @staticmethod
    def sum(parts: Iterable["Totals"]) -> "Totals":
        return Totals(*map(sum, zip(*map(astuple, parts), strict=True)))

    def __add__(self, other: "Totals") -> "Totals":
        return Totals.sum([self, other])

    def __sub__(self, other: "Totals") -> "Totals":
        return self + other.scaled(-1)

    def scaled(self, factor: float) -> "Totals":
        tokens = (self.prompt_tokens, self.cached_tokens, self.recomputed_tokens, self.preemptions)
        prompt, cached, again, preemptions = (round(factor * number) for number in tokens)
        requests = round(factor * self.requests)
        return Totals(prompt, cached, again, preemptions, factor * self.cost, factor * self.weight, requests)

    def share_of(self, whole: "Totals") -> float:
        """For a difference of two replays: in money where it has a price, and else in what stands in for that."""
        if abs(self.cost) > _NO_MONEY * whole.cost > 0:
            return self.cost / whole.cost
        return self.weight / whole.weight if whole.weight and self.weight else self.computed / max(whole.computed, 1)

    @property
    def hit_rate(self) -> float:
        return self.cached_tokens / max(self.prompt_tokens, 1)

    @property
    def computed(self) -> int:
        return self.prompt_tokens - self.cached_tokens + self.recomputed_tokens


# Each request's index, and its share of a replay's totals.
Shares = Iterable[tuple[int, Totals]]


def send(predictor: Predictor, keyed: KeyedRequest) -> None:
    """Requests must be sent in order of arrival."""
    request = keyed.prompt.request
    if request.time is not None:
        predictor.run_until(request.time)
    if request.after_clear:
        predictor.clear(request.replica, restarted=AFTER_RESTART in request.caveats)
    predictor.end(keyed)


def replay(requests: Iterable[KeyedRequest], setup: CacheSetup, memory: Memory | None = None) -> Iterator[Outcome]:
    """A request that is too large for the cache has no outcome."""
    outcomes: list[Outcome] = []
    predictor = setup.predictor(outcomes.append, memory)
    for keyed in giving_way(requests):
        send(predictor, keyed)
        yield from outcomes
        outcomes.clear()
    predictor.run_until(math.inf)
    yield from outcomes


def shares(requests: Iterable[KeyedRequest], setup: CacheSetup, pricing: Pricing | None) -> Shares:
    running, is_billed = dict[int, Admitted](), not setup.facts.is_own_server
    for outcome in replay(requests, setup):
        if isinstance(outcome, Admitted):
            running[outcome.arrival] = outcome
        elif isinstance(outcome, Finished):
            counts, request = running.pop(outcome.arrival).counts, outcome.keyed.prompt.request
            cost = pricing.cost(request, counts) if pricing else 0.0
            weight = setup.price_factors(request).of(counts) if is_billed else 0.0
            preempted = outcome.recomputed_tokens, outcome.preemptions
            yield request.index, Totals(counts.prompt, counts.read, *preempted, cost, weight, 1)


def summed(parts: Shares) -> Totals:
    return Totals.sum(map(Totals.sum, chunked((share for _, share in parts), 1024)))


def totals(requests: Iterable[KeyedRequest], setup: CacheSetup, pricing: Pricing | None = None) -> Totals:
    return summed(shares(requests, setup, pricing))
