"""What input tokens cost: as the user gave it, or from the tables that genai-prices ships. Nothing is fetched."""

import math
import re
from collections.abc import Callable, Sequence
from datetime import datetime
from typing import Any, NamedTuple

from msgspec import Struct

from engine.errors import UserError
from inspector.logs.formats import providers
from inspector.logs.request import Request
from inspector.logs.times import date_of

_MILLION = 1e6
# Some prices change with the time of day, on the half hour.
_SLOT_SECONDS = 1800


class Counts(Struct, frozen=True, gc=False):
    """One call's input tokens. `read` and `written` are separate parts of `prompt`."""

    prompt: int
    read: int = 0
    written: int = 0
    # The part of `written` that is for the longer lifetime.
    written_long: int = 0


class Rates(NamedTuple):
    """The price of a million tokens of each sort."""

    input: float
    read: float
    write: float
    long_write: float

    def of(self, counts: Counts) -> float:
        plain, short = counts.prompt - counts.read - counts.written, counts.written - counts.written_long
        return (
            math.fsum(map(math.prod, zip(self, (plain, counts.read, short, counts.written_long), strict=True)))
            / _MILLION
        )


# Anthropic's, against an input price of 1. They stand in where only writes lack a price.
USUAL_FACTORS = Rates(1, 0.1, 1.25, 2)


def parse_prices(given: str | Sequence[float]) -> tuple[float, ...]:
    try:
        prices = tuple(map(float, given.replace("$", "").split(",") if isinstance(given, str) else given))
    except (ValueError, TypeError):
        prices = ()
    if len(prices) not in (2, 3) or not all(0 <= price < 1e9 for price in prices):
        raise UserError(
            f"--prices takes INPUT,CACHED or INPUT,CACHED,WRITE for a million tokens, as in 3,0.3. Got {given!r}."
        )
    if prices[1] > prices[0]:
        raise UserError(
            "--prices has a cached token dearer than a plain one. Give INPUT first, and no price for output."
        )
    return prices


def reported_counts(request: Request, predicted: Counts) -> Counts | None:
    """The server's own counts, where the log has its cached count. Those that the log lacks stay as predicted."""
    prompt, read = request.reported_prompt_tokens or predicted.prompt, request.reported_cached_tokens
    if read is None or not prompt:
        return None
    prompt = max(prompt, read)
    written = predicted.written if request.reported_written_tokens is None else request.reported_written_tokens
    long = predicted.written_long if request.reported_long_tokens is None else request.reported_long_tokens
    written = min(written, prompt - read)
    return Counts(prompt, read, written, min(long, written))


class Pricing:
    def __init__(
        self, given: tuple[float, ...] | None, factors_of: Callable[[Request], Rates], is_hosted: bool
    ) -> None:
        """Unless `is_hosted`, only a model that nobody can run on a server of their own gets a listed price."""
        self.given, self._factors_of, self._is_hosted = given, factors_of, is_hosted
        self._listed: dict[tuple[str | None, int | None], Any] = {}

    def rates(self, request: Request, prompt_tokens: int) -> Rates | None:
        """None for a model with no known price."""
        factors = self._factors_of(request)
        if self.given:
            given = (*self.given, self.given[0] * factors.write)[:3]
            return Rates._make((*given, given[2] * factors.long_write / factors.write))
        date = date_of(request)
        key = request.model, int(date.timestamp() // _SLOT_SECONDS) if date else None
        if key not in self._listed:
            is_sold = request.model and (self._is_hosted or providers.by_name(request.model))
            self._listed[key] = _listed(str(request.model), date) if is_sold else None
        if (listed := self._listed[key]) is None:
            return None
        plain, read, write, long_write = (_in_tier(price, prompt_tokens) for price in listed)
        assert plain is not None
        return Rates(
            plain,
            plain if read is None else read,
            write or plain * factors.write,
            long_write or plain * factors.long_write,
        )

    def billed(self, request: Request, counts: Counts) -> Rates | None:
        """A call with no counts has no known cost. Pricing it at 0 would lower the mean."""
        return self.rates(request, counts.prompt) if counts.prompt else None

    def lost_cost(self, request: Request, counts: Counts, lost_tokens: int) -> float | None:
        """At what this call paid for a token that it did not read, less a read's price."""
        if not (rates := self.rates(request, counts.prompt)):
            return None
        unread = Counts(counts.prompt - counts.read, 0, counts.written, counts.written_long)
        extra = rates.of(unread) - rates.of(Counts(unread.prompt, unread.prompt))
        return extra * min(lost_tokens / max(unread.prompt, 1), 1)

    def cost(self, request: Request, counts: Counts) -> float:
        """0 for a model with no known price."""
        rates = self.rates(request, counts.prompt)
        return rates.of(counts) if rates else 0.0


def _listed(model: str, date: datetime | None) -> tuple[Any, ...] | None:
    import genai_prices

    # A name with its maker in front is OpenRouter's or a gateway's, and one with dots around its maker is Bedrock's.
    sellers = ("aws",) if re.search(r"(anthropic|amazon)\.", model) else ("openrouter",) if "/" in model else ()
    for name, seller in (*((model, seller) for seller in sellers), (model.rpartition("/")[2], None)):
        try:
            found = genai_prices.calc_price(
                genai_prices.Usage(), name, provider_id=seller, genai_request_timestamp=date
            )
        except LookupError:
            continue
        keys = ("input_mtok", "cache_read_mtok", "cache_write_mtok", "cache_write_1h_mtok")
        prices = tuple(getattr(found.model_price, key, None) for key in keys)
        return None if prices[0] is None else prices
    return None


def _in_tier(price: Any, prompt_tokens: int) -> float | None:
    """A long prompt has a dearer price for all its tokens."""
    if not hasattr(price, "tiers"):
        return None if price is None else float(price)
    return float(next((tier.price for tier in reversed(price.tiers) if prompt_tokens > tier.start), price.base))
