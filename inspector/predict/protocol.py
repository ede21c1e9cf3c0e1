"""What every cache offers the analysis: a server's blocks, a hosted cache, or only the counts that a log reports.

A `CacheSetup` describes one. Its `Predictor` says what each request hits, and its `Attributor` why that was not more.
"""

from collections.abc import Callable, Collection, Iterable
from typing import Literal, NamedTuple, Protocol

from msgspec import Struct

from engine import events as ev
from engine.cache.groups import Key, Name
from inspector.diagnosis.diagnoser import Diagnosis
from inspector.diagnosis.memory import Memory
from inspector.diagnosis.miss_report import Eviction, MissReport
from inspector.logs.notes import Notes
from inspector.logs.request import Request
from inspector.predict.keys import KeyedRequest
from inspector.prompts.encoder import Encoder
from inspector.prompts.prices import Counts, Factors
from inspector.prompts.tokenized import TokenizedRequest


class Admitted(Struct, frozen=True):
    keyed: KeyedRequest
    counts: Counts
    # Its place in the order of arrival. A busy server may admit requests in another order.
    arrival: int = 0
    replica: int = 0
    # The keys of its blocks, which are read only as far as needed.
    keys: Iterable[Key] = ()
    # The most blocks that could have hit, if its length does not tell.
    matchable: int | None = None
    choice: ev.SlotChoice | None = None
    call: ev.CallServed | None = None
    # The part of its read that came from an offload tier.
    offload_tokens: int = 0
    # Only where a model ran.
    ttft_ms: float | None = None


class Finished(Struct, frozen=True):
    keyed: KeyedRequest
    arrival: int = 0
    preemptions: int = 0
    recomputed_tokens: int = 0


class BlocksChanged(Struct, frozen=True):
    """Blocks left a cache. With no `eviction` they were stored, which only a hybrid model's cache tells."""

    names: Collection[Name]
    eviction: Eviction | None
    replica: int = 0


Outcome = Admitted | Finished | BlocksChanged
Emit = Callable[[Outcome], None]


class EventSink(NamedTuple):
    """Takes a predicted cache's events, for a dashboard. Their keys are hashed with the name of `model`."""

    emit: Callable[[ev.Event], None]
    model: str


class Predictor(Protocol):
    def begin(self, keyed: KeyedRequest) -> None:
        """A request is under way, and its reply is not known yet. Only the proxy has such requests."""

    def end(self, keyed: KeyedRequest) -> None:
        """A request with its reply and usage, whether or not `begin` had it."""

    def abort(self, index: int) -> None:
        """The real server refused the request after all."""

    def run_until(self, time: float) -> None:
        """No request that is still to come arrived before this time."""

    def clear(self, replica: str | None = None, *, restarted: bool = False) -> None:
        """The real cache was reset, or its server restarted."""

    def would_hit(self, keyed: KeyedRequest) -> int:
        """In tokens, if it were sent now."""


class Attributor(Protocol):
    @property
    def has_forgotten(self) -> bool: ...

    def note(self, change: BlocksChanged) -> None: ...

    def report(self, admitted: Admitted, diagnosis: Diagnosis) -> MissReport:
        """What the cache cost this request, beside what `diagnosis` says that its text did."""


class CacheFacts(Struct, frozen=True):
    """What reports and panels ask of a cache, so that they need not know its kind."""

    name: str | None
    # What it reuses. None if nothing is predicted.
    unit: Literal["block", "token", "entry"] | None
    block_size: int = 1
    replicas: int = 1
    replica_names: tuple[str, ...] = ()
    # Whether its user runs it, and so pays in time. Otherwise a provider bills for it.
    is_own_server: bool = False
    # Whether options made it differ from the cache that served the log, whose counts it then need not explain.
    is_what_if: bool = False
    bills_writes: bool = False
    offloads: bool = False
    # Whether its advisor replays all prompts with their text, and whether every replay on it reads their tokens.
    needs_all_text: bool = False
    compares_tokens: bool = False
    # Why the real cache may hit less than predicted, or more; and the options to check if it does.
    why_less: str = ""
    why_more: str = ""
    options: str = ""
    # Why nothing is predicted, as the start of a sentence.
    why_unpredicted: str = ""

    @property
    def basis(self) -> Literal["replay", "usage"]:
        return "replay" if self.unit else "usage"

    def replica_name(self, number: int) -> str:
        return self.replica_names[number] if self.replica_names else str(number)


# Gives a prompt its keys. A prompt that a fix has changed comes with the request that it was made from.
MakeKeys = Callable[[TokenizedRequest, KeyedRequest | None], KeyedRequest]


class CacheSetup(Protocol):
    """Each is frozen and hashable, so that replays on it can be remembered."""

    @property
    def facts(self) -> CacheFacts: ...

    def screened(self, request: Request) -> Request:
        """A request that cannot be replayed on this cache loses its prompt, and gets a caveat that says why."""

    def encoder(self, plain: Encoder) -> Encoder:
        """The encoder that turns requests into this cache's prompts, with the tokenizer of `plain`."""

    def key_maker(self) -> MakeKeys:
        """Keys compare only with those of the same maker."""

    def refusal(self, num_tokens: int, longest: int = 0) -> str:
        """Why a prompt is too large for the cache, and which size would take the `longest`. Empty if it fits."""

    def fitted(self, keyed: KeyedRequest) -> KeyedRequest:
        """With its reply cut to what the cache holds."""

    def predictor(self, emit: Emit, memory: Memory | None = None, sink: EventSink | None = None) -> Predictor:
        """With an attributor's `memory`, its outcomes have all that the attributor needs, which takes longer."""

    def attributor(self, memory: Memory, notes: Notes) -> Attributor: ...

    def ideal(self) -> "CacheSetup":
        """A cache that keeps everything, where only the prompts decide what hits."""

    def price_factors(self, request: Request) -> Factors:
        """What reads and writes cost, against an input price of 1."""
