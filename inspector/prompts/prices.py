"""What input tokens cost: as the user gave it, or from the tables that genai-prices ships. Nothing is fetched."""

import re
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, datetime
from functools import lru_cache, partial
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from engine.errors import UserError
from inspector.logs.formats import providers
from inspector.logs.request import Request, Tier
from inspector.logs.times import date_of
from inspector.runtime.wording import visible

MILLION = 1e6
# Some prices change with the time of day, on the half hour.
_SLOT_SECONDS = 1800
_PRICE_KEYS = ("input_mtok", "cache_read_mtok", "cache_write_mtok", "cache_write_1h_mtok")
# Some frameworks write `openai:gpt-5` where gateways write `openai/gpt-5`.
_SELLER_AND_COLON = re.compile(r"^(?!ft:)([a-z_-]+):")
# Bedrock puts a region and the maker before a name, and its own version after it.
_BEDROCK_PARTS = re.compile(r"^([a-z-]+\.)?(anthropic|amazon|openai)\.|-v\d+:\d+$")
# These parts of a name do not make it another model.
_SNAPSHOT = re.compile(r"-(\d{4}-\d\d-\d\d|\d{3,8}|latest|v\d+)\b")
# A gateway's alias often has words of its own in front, as in `prod-gpt-5`.
_ALIAS_START = re.compile(r"^[\w-]+?-(?=claude-|gpt-\d|gemini-)")


class Counts(Struct, frozen=True, gc=False):
    """One call's input tokens. `read` and `written` are separate parts of `prompt`."""

    prompt: int
    read: int = 0
    written: int = 0
    # The part of `written` that is for the longer lifetime.
    written_long: int = 0


class Rates(Struct, frozen=True):
    """The price of a million tokens of each sort."""

    input: float
    read: float
    write: float
    long_write: float

    def of(self, counts: Counts) -> float:
        plain, short = counts.prompt - counts.read - counts.written, counts.written - counts.written_long
        writes = self.write * short + self.long_write * counts.written_long
        return (self.input * plain + self.read * counts.read + writes) / MILLION


class Factors(Rates, frozen=True):
    """Rates against an input price of 1, from the table of rules. They stand in for prices that are not listed."""

    tiers: Mapping[str, float]


class Bill(NamedTuple):
    cost: float
    without_cache: float
    # A sentence for each price in it that is a guess.
    guesses: list[str]


# A number, or a table of the prompt lengths above which each price holds.
_Price = float | tuple[tuple[int, float], ...]


class _Listing(NamedTuple):
    # In the order of `Rates`. None for one that is not listed.
    prices: tuple[_Price | None, ...]
    # For the tiers that have no listed price.
    factor: float = 1
    guesses: tuple[str, ...] = ()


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
        self, given: tuple[float, ...] | None, factors_of: Callable[[Request], Factors], is_hosted: bool
    ) -> None:
        """Unless `is_hosted`, only a model that nobody can run on a server of their own gets a listed price."""
        self.given, self._factors_of, self._is_hosted = given, factors_of, is_hosted
        self._given = _Listing((*given, None, None)[:4]) if given else None
        self._listed: dict[tuple[str | None, Tier | None, int | None], _Listing | None] = {}

    def _listing(self, request: Request) -> _Listing | None:
        if self._given or not (request.model and (self._is_hosted or providers.by_name(request.model))):
            return self._given
        date = date_of(request)
        key = request.model, request.tier, int(date.timestamp() // _SLOT_SECONDS) if date else None
        if key not in self._listed:
            self._listed[key] = _listed(request.model, request.tier or Tier(), date, self._factors_of(request))
        return self._listed[key]

    def rates(self, request: Request, prompt_tokens: int) -> Rates | None:
        """None for a model with no known price."""
        listing = self._listing(request)
        return listing and _rates(listing, self._factors_of(request), prompt_tokens)

    def billed(self, request: Request, counts: Counts) -> Bill | None:
        """With its extra passes. A call with no counts has no known cost, and pricing it at 0 would lower the mean."""
        if not (counts.prompt and (bill := self._bill(request, counts))):
            return None
        # Without the server's counts, as for a call that is sent again, the passes are another call's.
        for extra in request.extra_passes or () if request.reported_prompt_tokens else ():
            more = self._bill(replace(request, model=extra.model or request.model), Counts(*extra.tokens))
            more = more or Bill(0, 0, [f"The passes on {_shown(extra.model)} are left out, as it has no known price."])
            bill = Bill(bill.cost + more.cost, bill.without_cache + more.without_cache, bill.guesses + more.guesses)
        return bill

    def _bill(self, request: Request, counts: Counts) -> Bill | None:
        if not (listing := self._listing(request)):
            return None
        rates, guesses = _rates(listing, self._factors_of(request), counts.prompt), list(listing.guesses)
        for sort, listed, rate, tokens in (
            ("cache reads", listing.prices[1], rates.read, counts.read),
            ("cache writes", listing.prices[2], rates.write, counts.written - counts.written_long),
            ("writes for the longer lifetime", listing.prices[3], rates.long_write, counts.written_long),
        ):
            if tokens and listed is None and rates.input:
                guesses.append(_assumed(sort, request.model, rate / rates.input, "input"))
        return Bill(rates.of(counts), rates.of(Counts(counts.prompt)), guesses)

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


def _rates(listing: _Listing, factors: Factors, prompt_tokens: int) -> Rates:
    plain, read, write, long_write = [
        None if price is None else listing.factor * _at_length(price, prompt_tokens) for price in listing.prices
    ]
    assert plain is not None
    write = plain * factors.write if write is None else write
    long_write = write * factors.long_write / factors.write if long_write is None else long_write
    return Rates(plain, plain if read is None else read, write, long_write)


def _listed(model: str, tier: Tier, date: datetime | None, factors: Factors) -> _Listing | None:
    # genai-prices takes the present for a missing date, and so does this.
    date = date or datetime.now(UTC)
    if not (matches := [match for match in _matches(model) if match[0].model.get_prices(date).input_mtok is not None]):
        return None
    found, is_exact = next((match for match in matches if match[1]), matches[0])
    guesses = [] if is_exact else [f"{_shown(model)} is priced as {found.provider.name}'s {found.model.id}."]
    context, factor = dict[str, str](), 1.0
    prices_in = partial(found.model.get_prices, date)
    for key, name in msgspec.to_builtins(tier).items():
        asked = {"processing" if name == "batch" else key: name}
        if prices_in(asked) != prices_in():
            context |= asked
        else:
            factor *= factors.tiers.get(name, 1)
            guesses.append(_assumed(f"{key} {name}", model, factors.tiers.get(name, 1), "standard"))
    prices = tuple(_price(getattr(prices_in(context), key)) for key in _PRICE_KEYS)
    return _Listing(prices, factor, tuple(guesses))


def _price(listed: Any) -> _Price | None:
    """Made of floats once, as the library's decimals are slow to convert."""
    if not hasattr(listed, "tiers"):
        return listed if listed is None else float(listed)
    return ((-1, float(listed.base)), *((tier.start, float(tier.price)) for tier in listed.tiers))


def _sellers(model: str) -> list[tuple[str | None, str]]:
    """Who may list its price, likeliest first, each with the model's name there."""
    *route, name = _SELLER_AND_COLON.sub(r"\1/", model.lower()).split("/")
    # Vertex AI puts an @ before a version, and Claude Code marks the long context.
    name, maker = name.partition("@")[0].removesuffix("[1m]"), providers.by_name(model)
    bare, at_openrouter = _BEDROCK_PARTS.sub("", name), ("openrouter", "/".join([*route[-1:], name]))
    if bare != name or "bedrock" in route:
        return [("aws", name), (maker, bare)]
    if "openrouter" in route or (route and not maker):
        return [at_openrouter, (maker, name)]
    # Azure, Vertex AI and gateways pass on the maker's prices.
    return [(maker, name), at_openrouter, (maker, _ALIAS_START.sub("", name))]


@lru_cache(maxsize=1024)
def _matches(model: str) -> list[tuple[Any, bool]]:
    """Its entries in genai-prices, likeliest first. With each, whether it is this very model at this very seller."""
    import genai_prices

    matches = []
    for at, (seller, name) in enumerate(_sellers(model)):
        try:
            found = genai_prices.calc_price(genai_prices.Usage(), name, provider_id=seller)
        except LookupError:
            continue
        # Many entries take any name that begins with theirs, such as that of a later version.
        is_loose = found.model.is_match(f"{name}?") and not _words(name) <= _words(found.model.id)
        # `anthropic/claude-…` is as likely OpenRouter's name as a gateway's.
        is_seller = at == 0 or seller == "openrouter"
        matches.append((found, is_seller and not is_loose))
    return matches


def _words(name: str) -> set[str]:
    return set(re.findall(r"[a-z]+|\d+", _SNAPSHOT.sub("", _BEDROCK_PARTS.sub("", name))))


def _shown(model: str | None) -> str:
    return visible((model or "an unnamed model")[:80])


def _assumed(what: str, model: str | None, factor: float, base: str) -> str:
    return f"No price is known for {what} on {_shown(model)}, so {factor:.3g} times the {base} price is assumed."


def _at_length(price: _Price, prompt_tokens: int) -> float:
    """A long prompt has a dearer price for all its tokens."""
    return price[bisect_left(price, (prompt_tokens,)) - 1][1] if isinstance(price, tuple) else price
