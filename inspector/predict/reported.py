"""The cache of a log that cannot be replayed. It predicts nothing: each call gets the counts that its server gave."""

from array import array
from collections.abc import Iterable, Iterator

from msgspec import Struct
from msgspec.structs import replace

from engine import events as ev
from engine.cache.spec import CacheSpec
from engine.defaults import DEFAULT_BLOCK_SIZE
from engine.text.chat import Chat
from inspector.diagnosis.diagnoser import Diagnosis
from inspector.diagnosis.ledger import UNKNOWN, Ledger
from inspector.diagnosis.memory import Memory
from inspector.diagnosis.miss_report import MissReport, scaled
from inspector.logs.formats import providers
from inspector.logs.notes import Notes
from inspector.logs.request import Provider, Request, Skipped
from inspector.predict.blocks.deployment import Deployment
from inspector.predict.hosted.encoder import HostedEncoder
from inspector.predict.hosted.rules import factors_by_name
from inspector.predict.in_order import InOrderPredictor
from inspector.predict.keys import KeyedRequest
from inspector.predict.protocol import Admitted, BlocksChanged, CacheFacts, Emit, EventSink, MakeKeys
from inspector.prompts.encoder import Encoder
from inspector.prompts.prices import Counts, Factors, reported_counts
from inspector.prompts.tokenized import TokenizedRequest


class ReportedOnly(Struct, frozen=True):
    # As the start of a sentence.
    why: str
    # These replay a fix: the tokens that the calls with these indexes read more, and the lifetime of all writes.
    more_read: frozenset[tuple[int, int]] = frozenset()
    writes_long: bool | None = None

    @property
    def facts(self) -> CacheFacts:
        return CacheFacts(None, None, why_unpredicted=self.why)

    def screened(self, request: Request) -> Request:
        return request

    def encoder(self, plain: Encoder) -> Encoder:
        return _GeminiEncoder(plain)

    def key_maker(self) -> MakeKeys:
        return lambda prompt, _: KeyedRequest(prompt)

    def refusal(self, num_tokens: int, longest: int = 0) -> str:
        return ""

    def fitted(self, keyed: KeyedRequest) -> KeyedRequest:
        return keyed

    def predictor(self, emit: Emit, memory: Memory | None = None, sink: EventSink | None = None) -> InOrderPredictor:
        return _Predictor(emit, dict(self.more_read), self.writes_long)

    def attributor(self, memory: Memory, notes: Notes) -> "_Attributor":
        return _Attributor(notes)

    def ideal(self) -> Deployment:
        return Deployment(CacheSpec(DEFAULT_BLOCK_SIZE))

    def price_factors(self, request: Request) -> Factors:
        return factors_by_name(request.model)


class _GeminiEncoder(HostedEncoder):
    """Only Gemini's whole prompts get tokens, which show what could have hit. Other logs need no tokenizer."""

    def tokenizes(self, request: Request) -> bool:
        is_whole = isinstance(request.prompt, Chat) and not request.is_partial
        return is_whole and (request.provider or providers.by_name(request.model)) is Provider.GEMINI

    def encode_all(self, requests: Iterable[Request]) -> Iterator[TokenizedRequest | Skipped]:
        for request in requests:
            prompt = next(super().encode_all([request])) if self.tokenizes(request) else None
            if not isinstance(prompt, TokenizedRequest):
                prompt = TokenizedRequest(request, (), 0, array("I"), request.model or "")
            yield prompt


class _Predictor(InOrderPredictor):
    def __init__(self, emit: Emit, more_read: dict[int, int], writes_long: bool | None) -> None:
        super().__init__(emit)
        self._more_read, self._writes_long = more_read, writes_long

    def serve(self, keyed: KeyedRequest) -> tuple[Counts, ev.CallServed]:
        """A call with no cached count has no tokens here, as a count of 0 would lower the rate."""
        request = keyed.prompt.request
        counts = reported_counts(request, Counts(0)) or Counts(0)
        if more := self._more_read.get(request.index):
            read = counts.read + more
            # What it does not read it writes, as far as it wrote before. If it wrote too little, then to its end.
            end = counts.read + counts.written if counts.written >= more else counts.prompt
            written = 0 if request.reported_written_tokens is None else end - read
            counts = Counts(counts.prompt, read, written, written if counts.written_long else 0)
        if self._writes_long is not None:
            counts = replace(counts, written_long=counts.written if self._writes_long else 0)
        return counts, ev.CallServed(counts.prompt, counts.written, counts.written_long)


class _Attributor(Struct):
    notes: Notes
    has_forgotten: bool = False

    def note(self, change: BlocksChanged) -> None:
        """It has no blocks."""

    def report(self, admitted: Admitted, diagnosis: Diagnosis) -> MissReport:
        prompt, counts = admitted.keyed.prompt, admitted.counts
        for caveat in prompt.request.caveats:
            # The other estimates concern tokens of ours, and there are none.
            if caveat.partial or not caveat.estimate:
                self.notes.add(caveat, prompt.request.place)
        uncached = (counts.prompt or prompt.request.reported_prompt_tokens or 0) - counts.read
        diagnosis = scaled(diagnosis, counts.prompt / max(prompt.num_tokens, 1))
        return MissReport(prompt, diagnosis, counts, Ledger({UNKNOWN: uncached}))
