"""Whether a log is judged by hosted caches' rules, and by whose for each request."""

from collections import Counter
from collections.abc import Callable, Iterable
from itertools import repeat

from msgspec import Struct
from msgspec.structs import replace

from inspector.analysis.usage import needs_usage
from inspector.logs.formats import providers
from inspector.logs.formats.marks import MARK
from inspector.logs.formats.metadata import FAILED
from inspector.logs.log import Log
from inspector.logs.request import Caveat, Hashes, Missing, Provider, Request, Tokens

_ELSEWHERE = Caveat(
    "These went to a cache that is not replayed with the others. They are counted from their usage.", False
)
_NOT_SERVED = Caveat("The provider answered these with an error, so they are neither cached nor billed.", False)
_MARKS_UNLOGGED = Caveat("The provider cached these, and the log has lost their cache_control marks.", partial=True)


class HostedChoice(Struct, frozen=True):
    # Requests that cannot be replayed on these caches have moved to its `promptless`.
    log: Log
    provider_of: Callable[[Request], Provider | None]
    # Most of the log went to it.
    main: Provider


def choose_hosted(log: Log, asked: Provider | None) -> HostedChoice | None:
    """Unasked, only if most requests are for models of which the log has a provider's own replies."""
    every = [*log.representatives.counted(), *zip(log.promptless, repeat(1))]
    # Token ids and hashes go to no hosted API as they are.
    told = {r.model: r.provider for r, _ in every if r.provider and not isinstance(r.prompt, Tokens | Hashes)}

    def provider_of(request: Request) -> Provider | None:
        return asked or told.get(request.model)

    votes = Counter[Provider]()
    for request, number in every:
        votes.update({provider: number} if (provider := provider_of(request)) else {})
    if not votes or 2 * votes.total() < len(log.requests) + len(log.promptless):
        return None
    main, kept, others = votes.most_common(1)[0][0], list[Request](), list[Request]()
    for request in log.in_memory().requests:
        provider = provider_of(request)
        if main is not Provider.GEMINI and provider in (None, Provider.GEMINI):
            others.append(replace(request, prompt=Missing(), caveats=(_ELSEWHERE,)))
        elif FAILED in request.caveats and not request.reported_prompt_tokens:
            others.append(replace(request, prompt=Missing(), caveats=(_NOT_SERVED,)))
        elif provider is Provider.ANTHROPIC and _lost_its_marks(request):
            kept.append(replace(request, caveats=(*request.caveats, _MARKS_UNLOGGED)))
        else:
            kept.append(request)
    promptless = sorted([*log.promptless, *others], key=lambda request: request.index)
    return HostedChoice(replace(log, requests=kept, promptless=promptless), provider_of, main)


def _lost_its_marks(request: Request) -> bool:
    """Tracers and gateways often log a request without them."""
    fields = request.hosted
    if fields and (fields.breakpoints or MARK in fields.parameters or fields.server_tools):
        return False
    return request.provider is Provider.ANTHROPIC and bool(
        request.reported_cached_tokens or request.reported_written_tokens
    )


def drop_one_sided_usage(logs: list[Log], asked: Provider | None) -> list[Log]:
    """For `compare`. If only one hosted log has usage, that is dropped, so that both are counted in our tokens."""
    has_usage = {any(request.reported_prompt_tokens for request in log.representatives) for log in logs}
    if len(has_usage) == 1 or not any(choose_hosted(log, asked) for log in logs) or any(map(needs_usage, logs)):
        return logs
    unknown = dict.fromkeys(f"reported_{name}_tokens" for name in ("prompt", "cached", "written", "long"))
    return [replace(log, requests=[replace(request, **unknown) for request in log.requests]) for log in logs]


def notices(requests: Iterable[Request]) -> list[Caveat]:
    """For a log that only names hosted models. People give those names to servers of their own too."""
    named = Counter(filter(None, map(providers.by_name, {request.model for request in requests})))
    return [
        Caveat(
            f"These are vLLM's rules. If the requests went to their model's own API, pass --cache {provider}.", False
        )
        for provider, _ in named.most_common(1)
        if provider is not Provider.GEMINI
    ]
