"""Which report a log gets: a replay on a server, a replay on hosted caches, or its usage alone.

`analyze`, `explain`, `compare` and the Python API call it.
"""

from engine.errors import UserError
from inspector.analysis.hosted_run import predict_hosted
from inspector.analysis.resources import Resources
from inspector.analysis.summing_up import summed_up, usage_summed_up
from inspector.analysis.usage import LACKS_PROMPTS, from_usage, needs_usage
from inspector.config.hosted_choice import choose_hosted, notices
from inspector.config.server_choice import SETS_A_CACHE, predict
from inspector.config.settings import SLOT_OPTIONS, Settings
from inspector.logs.log import Log
from inspector.logs.request import Provider, Request
from inspector.predict.hosted.encoder import HostedEncoder
from inspector.predict.hosted.rules import RuleBook, Rules
from inspector.prompts.encoder import Encoder
from inspector.prompts.prices import Pricing, parse_prices
from inspector.report.either import AnyAnalysis

_OF_A_SERVER = (
    *("model", "chat_template", "kv_cache_dtype", *SLOT_OPTIONS),
    *(name for name in SETS_A_CACHE if name != "cache"),
)
_NO_RULE = "Gemini's reads follow no rule that a log shows (--cache vllm finds faults in the prompts)"


def report_on(
    settings: Settings,
    log: Log,
    encoder: Encoder,
    replicas: int = 1,
    router: str | None = None,
    resources: Resources | None = None,
) -> AnyAnalysis:
    resources = resources or Resources()
    progress = resources.progress
    asked = settings.provider
    of_a_server = settings.given(*_OF_A_SERVER) + ["--replicas"] * (replicas > 1) + ["--router"] * bool(router)
    if asked and of_a_server:
        raise UserError(f"{of_a_server[0]} describes a server of your own, and --cache {asked} a hosted one. Pass one.")
    hosted = None if of_a_server or (settings.cache and not asked) else choose_hosted(log, asked)
    book, log = RuleBook(settings.cache_rules) if hosted else None, hosted.log if hosted else log
    if settings.cache_rules and not hosted:
        raise UserError("--cache-rules is for a hosted cache. Pass --cache anthropic, openai or deepseek with it.")
    pricing = pricing_for(settings, log, is_hosted=hosted is not None)
    if (lacks_prompts := needs_usage(log)) or (hosted and hosted.main is Provider.GEMINI):
        analysis = from_usage(
            log.in_memory(),
            of_a_server + settings.given("cache", "tokenizer"),
            LACKS_PROMPTS if lacks_prompts else _NO_RULE,
        )
        return usage_summed_up(analysis, pricing, settings.group_by)
    if not (hosted and book):
        told = [] if of_a_server or settings.cache else notices(log.representatives)
        return summed_up(
            predict(settings, log, encoder, replicas, router, pricing, resources, told), settings.group_by, progress
        )

    def rules_of(request: Request) -> Rules:
        return book.of(hosted.provider_of(request) or hosted.main, request.model)

    return summed_up(
        predict_hosted(log, HostedEncoder(encoder.options), rules_of, book.dated, pricing, progress), settings.group_by
    )


def pricing_for(settings: Settings, log: Log, *, is_hosted: bool) -> Pricing | None:
    """None if no request has a price."""
    pricing = Pricing(parse_prices(settings.prices) if settings.prices else None, is_hosted=is_hosted)
    # With --model, the user has said what really runs under the log's names.
    if settings.model and not pricing.given:
        return None
    one_of_each = {request.model: request for request in (*log.representatives, *log.promptless)}
    return pricing if any(pricing.rates(request, 0) for request in one_of_each.values()) else None
