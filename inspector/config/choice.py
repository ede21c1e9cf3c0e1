"""Which cache a log is judged by: a server's, hosted ones, or only its own usage. Every command asks this."""

import dataclasses
from collections import Counter
from collections.abc import Mapping, Sequence
from fractions import Fraction
from functools import partial
from itertools import chain
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from engine import events as ev
from engine.cache.kinds import CACHE_KINDS
from engine.errors import UserError
from inspector.config.inputs import text_options, with_facts
from inspector.config.server_choice import assumed_block_size, choose_server
from inspector.config.settings import OF_A_SERVER, Settings
from inspector.logs.formats import providers
from inspector.logs.log import Log
from inspector.logs.request import OTHER_SETTINGS, Caveat, Hashes, Missing, Provider, Request, Tokens
from inspector.logs.server_facts import ServerFacts
from inspector.predict.blocks.deployment import Deployment, Pool, unless_hosted
from inspector.predict.hosted.rules import read_rules
from inspector.predict.hosted.setup import HostedSetup
from inspector.predict.protocol import CacheSetup
from inspector.predict.reported import ReportedOnly
from inspector.prompts.encoder import Encoder
from inspector.prompts.prices import Pricing, parse_prices

_LACKS_PROMPTS = "The log lacks whole prompts"
_NO_RULE = "Gemini's reads follow no rule that a log shows"


class Choice(Struct, frozen=True):
    # Requests that cannot be replayed on this cache have moved to its `promptless`.
    log: Log
    setup: CacheSetup
    encoder: Encoder
    # None if no request has a price.
    pricing: Pricing | None = None
    # What the user should know of this choice.
    caveats: Sequence[Caveat] = ()
    group_by: str | None = None
    # What was assumed for want of an option, as lines under "Method".
    assumed: Sequence[str] = ()
    # Whether options chose the cache, and not the log.
    was_given: bool = False


def choose_cache(settings: Settings, log: Log) -> Choice:
    was_given = bool(settings.given("cache", *OF_A_SERVER))
    typed, (settings, warnings) = settings, with_facts(settings, log.server)
    log, pool_sizes = _on_latest_server(typed, settings, log)
    plain = Encoder(text_options(settings, log), log)
    if plain.options.names_any and log.requests:
        # A wrong name is an error even where the log holds only token ids. This has the plainest message for it.
        plain.load()
    setup, log, caveats = choose_setup(settings, log)
    if isinstance(setup, Deployment):
        setup = replace(setup, pools=_pools(setup, log, pool_sizes), is_what_if=_is_what_if(setup, log))
        if setup.hosted_models:
            # Those calls have no say in the chat template.
            plain = Encoder(plain.options, log)
    caveats += map(Caveat, warnings if setup.facts.unit else ())
    pricing = pricing_for(settings, setup, (*log.representatives, *log.promptless_representatives))
    assumed = []
    if isinstance(setup, Deployment) and not (settings.block_size or log.trace_block_size or setup.cache.slots):
        size, why = assumed_block_size(settings, log, setup.cache.kind)
        # A Mamba state may have set another.
        assumed = [why] if size == setup.cache.block_size else []
    if isinstance(setup, Deployment) and not (was_given or plain.options.names_any or _shows_own_server(settings, log)):
        plain = _also_offline(plain, log)
    return Choice(log, setup, setup.encoder(plain), pricing, caveats, settings.group_by, assumed, was_given)


def _on_latest_server(typed: Settings, now: Settings, log: Log) -> tuple[Log, dict[ServerFacts, int | None]]:
    """Also gives each server's pool. A request whose server differs in more than that loses its prompt."""
    sizes = {}
    for server in {request.server for request in log.representatives if request.server}:
        then = now if server == log.server else with_facts(typed, server)[0]
        if dataclasses.replace(then, num_blocks=now.num_blocks, server=now.server) == now:
            sizes[server] = then.num_blocks

    def screened(request: Request) -> Request:
        is_kept = request.server is None or request.server in sizes
        return request if is_kept else replace(request, prompt=Missing(), caveats=(OTHER_SETTINGS,))

    return log.changed(screened), sizes


def _pools(deployment: Deployment, log: Log, sizes: Mapping[ServerFacts, int | None]) -> tuple[Pool, ...]:
    now, latest, pools = deployment.cache.num_blocks, dict[int, int](), []
    if not now or len(set(sizes.values())) < 2 or deployment.replicas != (len(log.replica_names) or 1):
        return ()
    for request in log.requests:
        replica, size = deployment.replicas_called(request.replica)[0], request.server and sizes[request.server]
        if size and latest.get(replica) != size:
            latest[replica] = size
            pools.append(Pool(replica, request.time or 0, Fraction(size, now)))
    return tuple(pools)


def _is_what_if(deployment: Deployment, log: Log) -> bool:
    """Whether options go against what the log shows of its servers."""
    told, cache = log.server, deployment.cache
    if log.replica_names and deployment.router != "logged":
        return True
    return told is not None and (
        CACHE_KINDS.get(told.cache or "", cache.kind).server is not cache.kind.server
        or deployment.replicas != (len(log.replica_names) or 1)
        or (told.num_blocks is not None and (told.num_blocks, told.block_size) != (cache.num_blocks, cache.block_size))
    )


def _also_offline(plain: Encoder, log: Log) -> Encoder:
    """Calls that we saw go to a mock or to an unknown API have no tokenizer to match, so none is worth failing for."""
    try:
        if log.requests and all(request.proxied for request in log.representatives):
            plain.load()
    except UserError:
        return Encoder(replace(plain.options, is_built_in=True), log)
    return plain


def choose_setup(settings: Settings, log: Log) -> tuple[CacheSetup, Log, list[Caveat]]:
    """The proxy asks this again as replies come, with the log so far."""
    asked, of_a_server = settings.provider, settings.given(*OF_A_SERVER)
    if asked and of_a_server:
        raise UserError(f"{of_a_server[0]} describes a server of your own, and --cache {asked} a hosted one. Pass one.")
    is_open = not (of_a_server or settings.cache)
    hosted, main = _hosted(settings, log) if asked or is_open else (None, None)
    if settings.cache_rules and not hosted and (log.inputs or not is_open):
        raise UserError("--cache-rules is for a hosted cache. Pass --cache anthropic, openai or deepseek with it.")
    is_counted = main == Provider.GEMINI and any(one.reported_cached_tokens is not None for one in log.representatives)
    if hosted and not is_counted:
        log = log.changed(hosted.screened)
    if (lacks_prompts := needs_usage(log)) or is_counted:
        unused = " and ".join(of_a_server + settings.given("cache", "tokenizer"))
        caveats = [Caveat(f"Nothing is replayed, so {unused} had no effect.")] if unused else []
        return ReportedOnly(_LACKS_PROMPTS if lacks_prompts else _NO_RULE), log, caveats
    if hosted:
        return hosted, log, []
    models = frozenset(providers_by_model(settings, log) if is_open else ())
    if all(request.model in models for request in log.representatives):
        models = frozenset()
    log = log.changed(partial(unless_hosted, models))
    deployment, caveats = choose_server(settings, log)
    return replace(deployment, hosted_models=models), log, caveats


def left_out(log: Log, setup: CacheSetup) -> Log | None:
    """Its calls that have a prompt, and went to another cache than this one. None unless only some did."""

    def is_left_out(request: Request) -> bool:
        return isinstance(setup.screened(request).prompt, Missing)

    if set(map(is_left_out, log.representatives)) != {True, False}:
        return None
    others = log.changed(lambda request: request if is_left_out(request) else request.sent_elsewhere())
    return replace(others, promptless=[], skipped=[], unlisted=0)


def _hosted(settings: Settings, log: Log) -> tuple[HostedSetup | None, str | None]:
    """With the provider that most of the log went to.

    Unasked, only if most requests are for providers' models.
    """
    file = settings.cache_rules
    rules: dict[str, Any] = {"rules_file": file, "rules_text": read_rules(file)} if file else {}
    if settings.provider:
        return HostedSetup(ev.HostedCaches((settings.provider,), is_asked=True, **rules)), settings.provider
    every = [*log.representatives.counted(), *log.promptless_representatives.counted()]
    by_model = providers_by_model(settings, log)
    votes = Counter[str]()
    for request, number in every:
        if provider := by_model.get(request.model):
            votes[provider.value] += number
    if not votes or 2 * votes.total() < len(log.requests) + len(log.promptless):
        return None, None
    is_uncounted = any(r.reported_cached_tokens is None and by_model.get(r.model) is Provider.GEMINI for r, _ in every)
    replayed = tuple(provider for provider in votes if provider != Provider.GEMINI or is_uncounted)
    inferred = tuple((model, one.value) for model, one in by_model.items() if one is not providers.by_name(model))
    return HostedSetup(ev.HostedCaches(replayed, by_model=inferred, **rules)), votes.most_common(1)[0][0]


def providers_by_model(settings: Settings, log: Log) -> dict[str | None, Provider]:
    """Replies tell best. Names tell too, unless the log shows a server of the user's own, which may have any name."""
    every = [*log.representatives, *log.promptless_representatives]
    # Token ids and hashes go to no hosted API as they are.
    by_model = {r.model: r.provider for r in every if r.provider and not isinstance(r.prompt, Tokens | Hashes)}
    for request in every if not _shows_own_server(settings, log) else ():
        if named := providers.by_name(request.model):
            by_model.setdefault(request.model, named)
    return by_model


def _shows_own_server(settings: Settings, log: Log) -> bool:
    """By its replies, or by a request that no hosted API takes."""
    return log.own_server is not None or any(
        isinstance(r.prompt, Tokens | Hashes) or r.server_ids or r.adapter or (r.salt and not settings.tenant_field)
        for r in log.representatives
    )


def needs_usage(log: Log) -> bool:
    """Whether most of the log lacks its prompts, and has the server's counts to stand in. A replay would mislead."""
    if not log.requests:
        return bool(log.promptless)
    lacking = (call for call in chain(log.representatives, log.promptless_representatives) if call.is_partial)
    if not any(call.reported_prompt_tokens and call.reported_cached_tokens is not None for call in lacking):
        return False
    # A partial call adds to both sums, and a whole one subtracts from them.
    calls = tokens = 0
    for call in chain(log.requests, log.promptless):
        # Where the log does not give its tokens, a rough count will do.
        size = call.reported_prompt_tokens or getattr(call.prompt, "num_tokens", 0) or len(repr(call.prompt)) // 4
        calls, tokens = (calls + 1, tokens + size) if call.is_partial else (calls - 1, tokens - size)
    return calls >= 0 or tokens >= 0


def pricing_for(settings: Settings, setup: CacheSetup, requests: Sequence[Request]) -> Pricing | None:
    """None if none of these requests has a price."""
    given = parse_prices(settings.prices) if settings.prices is not None else None
    # With --model, the user has said what really runs under the log's names.
    if settings.model and not given:
        return None
    pricing = Pricing(given, setup.price_factors, setup.facts.bills_writes)
    one_of_each = {request.model: request for request in requests}
    return pricing if any(pricing.rates(request, 0) for request in one_of_each.values()) else None


def drop_one_sided_usage(logs: list[Log], settings: Settings) -> list[Log]:
    """For `compare`. If only one hosted log has usage, that is dropped, so that both are counted in our tokens."""
    has_usage = {any(request.reported_prompt_tokens for request in log.representatives) for log in logs}
    if len(has_usage) == 1 or not any(_hosted(settings, log)[0] for log in logs) or any(map(needs_usage, logs)):
        return logs
    return [log.changed(Request.without_usage) for log in logs]
