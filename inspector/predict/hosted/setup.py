"""Hosted caches as one setup. Each request follows the rules of the provider that it went to."""

from functools import cached_property

from msgspec import Struct
from msgspec.structs import replace

from engine import events as ev
from engine.cache.spec import CacheSpec
from engine.defaults import DEFAULT_BLOCK_SIZE
from inspector.diagnosis.causes.hosted import DROPPED_THINKING
from inspector.diagnosis.memory import Memory
from inspector.logs.formats import providers
from inspector.logs.notes import Notes
from inspector.logs.request import Caveat, Provider, Request
from inspector.predict.blocks.deployment import Deployment
from inspector.predict.hosted.attributor import HostedAttributor
from inspector.predict.hosted.cache import ALL_LIMITS, HostedPredictor, Limit
from inspector.predict.hosted.call import HostedCall, call_of
from inspector.predict.hosted.encoder import HostedEncoder
from inspector.predict.hosted.rules import RuleBook, Rules, factors_by_name, rule_book
from inspector.predict.keys import KeyedRequest
from inspector.predict.protocol import CacheFacts, Emit, EventSink, MakeKeys
from inspector.prompts.encoder import Encoder
from inspector.prompts.prices import Factors
from inspector.prompts.tokenized import TokenizedRequest

_BREAKPOINTS_UNLOGGED = Caveat(
    "The provider cached these, and the log has lost their cache_control marks.", partial=True
)
_WHY_LESS = "the provider may have routed or evicted, or a gateway changed the requests after they were logged"


class HostedSetup(Struct, frozen=True, dict=True):
    caches: ev.HostedCaches
    # These replay the fixes that no request can express: a lifted limit, tokens added to the opening of the requests
    # with these indexes, and a setting or a rule on thinking that no longer spoils a prefix.
    limits: Limit = ALL_LIMITS
    padding: tuple[tuple[int, int], ...] = ()
    ignored: str | None = None

    @property
    def facts(self) -> CacheFacts:
        return CacheFacts(
            "+".join(self.caches.providers),
            "entry",
            bills_writes=True,
            why_less=_WHY_LESS,
            why_more="its cache may have been warm, be shared with other traffic, or hold earlier replies",
        )

    @property
    def book(self) -> RuleBook:
        return rule_book(self.caches.rules_file, self.caches.rules_text)

    def provider_of(self, request: Request) -> str | None:
        if self.caches.is_asked:
            return self.caches.providers[0]
        if request.provider or request.served_by:
            return request.provider
        return dict(self.caches.by_model).get(request.model) or providers.by_name(request.model)

    def rules_of(self, request: Request) -> Rules:
        return self.book.of(self.provider_of(request) or self.caches.providers[0], request.model)

    def screened(self, request: Request) -> Request:
        if not self._has_rules_for(request):
            return request.sent_elsewhere()
        # Tracers and gateways often log a request without its breakpoints.
        was_cached = request.reported_cached_tokens or request.reported_written_tokens
        is_claude = self.provider_of(request) == Provider.ANTHROPIC and request.provider is Provider.ANTHROPIC
        if is_claude and was_cached and not (request.hosted and request.hosted.asks_for_caching):
            return replace(request, caveats=(*request.caveats, _BREAKPOINTS_UNLOGGED))
        return request

    def encoder(self, plain: Encoder) -> Encoder:
        return HostedEncoder(plain, self.rules_of)

    def key_maker(self) -> MakeKeys:
        return lambda prompt, original: self.call(
            KeyedRequest(_resized(prompt, original.prompt) if original else prompt)
        )

    def call(self, keyed: KeyedRequest) -> HostedCall:
        return keyed if isinstance(keyed, HostedCall) else call_of(keyed.prompt, self.rules_of(keyed.prompt.request))

    def refusal(self, num_tokens: int, longest: int = 0) -> str:
        return ""

    def fitted(self, keyed: KeyedRequest) -> KeyedRequest:
        return keyed

    def predictor(self, emit: Emit, memory: Memory | None = None, sink: EventSink | None = None) -> HostedPredictor:
        return HostedPredictor(emit, self.prepared, self.limits, memory)

    def prepared(self, keyed: KeyedRequest) -> HostedCall:
        """With the fixes that no request can express."""
        call = self.call(keyed)
        if self.ignored == DROPPED_THINKING.where:
            call = replace(call, rules=replace(call.rules, drops_thinking=False))
        elif self.ignored:
            call = replace(call, settings={name: one for name, one in call.settings.items() if name != self.ignored})
        return replace(call, padding=self._padding_of.get(call.prompt.index, 0)) if self.padding else call

    @cached_property
    def _padding_of(self) -> dict[int, int]:
        return dict(self.padding)

    def attributor(self, memory: Memory, notes: Notes) -> HostedAttributor:
        return HostedAttributor(self.call, memory, notes)

    def ideal(self) -> Deployment:
        return Deployment(CacheSpec(DEFAULT_BLOCK_SIZE))

    def price_factors(self, request: Request) -> Factors:
        return self.rules_of(request).factors if self._has_rules_for(request) else factors_by_name(request.model)

    def _has_rules_for(self, request: Request) -> bool:
        """Gemini's own count is better than any rule."""
        provider = self.provider_of(request)
        return provider is not None and (provider != Provider.GEMINI or request.reported_cached_tokens is None)


def _resized(fixed: TokenizedRequest, original: TokenizedRequest) -> TokenizedRequest:
    """The usage is of the original. Only its size still tells something: how the two tokenizers compare."""
    size = original.request.reported_prompt_tokens
    request = replace(
        fixed.request,
        reported_prompt_tokens=size and round(size * fixed.num_tokens / original.num_tokens),
        reported_cached_tokens=None,
        reported_written_tokens=None,
    )
    return replace(fixed, request=request)
