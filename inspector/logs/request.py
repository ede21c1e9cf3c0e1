"""The one request type that every log format is read into."""

from collections.abc import Iterable, Mapping, Sequence
from enum import Enum, StrEnum
from itertools import pairwise
from typing import Any

from msgspec import Struct, field
from msgspec.structs import replace

from engine.sequence import SlotOptions
from engine.text.chat import Chat, Message
from inspector.logs.server_facts import ServerFacts


class Place(Struct, frozen=True):
    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


# The key under which a message keeps the path of its text in the record, as in `system` or `input[2].content`.
LOGGED_AT = "logged_at"
# How that path begins if the message is in another record, and the server added it to this prompt.
INHERITED = "an earlier call's "

# The key under which our proxy writes its log's version.
PROXY_LOG = "proxy_log"
CACHE_CLEARED, RESTARTED = "cache_cleared", "restarted"
# How a file from `--write-fixed` begins. Blank space marks it, as an API would refuse a request with a key of ours.
FIXED_COPY = "{ \t "

# The place of a request that comes from no file.
TYPED = Place("typed", 0)


class Text(Struct, frozen=True):
    text: str
    # False for text that a template has already written them into.
    add_special_tokens: bool = True


class Tokens(Struct, frozen=True):
    ids: Sequence[int]
    # What they decode to, where their tokenizer is known.
    text: str | None = None


class Hashes(Struct, frozen=True):
    """A prompt known only by an id for each block, the last of which may be partial."""

    ids: tuple[int | str, ...]
    num_tokens: int


class Missing(Struct, frozen=True):
    """An empty prompt, or one that the log lacks. Its request is counted, and never replayed."""


# What a source tells of a prompt.
Prompt = Chat | Text | Tokens | Hashes | Missing


def has_text(prompt: Prompt) -> bool:
    return isinstance(prompt, Chat | Text) or (isinstance(prompt, Tokens) and prompt.text is not None)


class Reply(Struct, frozen=True):
    message: Message
    # Ended by the token limit, and not by an end-of-turn token.
    cut_off: bool = False
    # All of a Responses reply as it was logged, for the calls that continue it.
    items: tuple[dict[str, Any], ...] = ()


class Link(Struct, frozen=True):
    """What ties a request to a history that its server keeps."""

    # The id of the reply that it continues, or of its conversation.
    parent: str | None = None
    conversation: str | None = None
    is_thread: bool = False
    # Its input as it was logged, if that refers to earlier items by their ids.
    items: tuple[dict[str, Any], ...] = ()


def is_inherited(message: Message) -> bool:
    """Whether a message of a rebuilt prompt is in an earlier call's record, and not in its request's."""
    return str(message.get(LOGGED_AT)).startswith(INHERITED)


class Caveat(Struct, frozen=True):
    text: str
    # Whether the request's tokens differ from what its server saw.
    estimate: bool = True
    # Whether the log lacks part of the prompt, or all of it.
    partial: bool = False


CACHING_OFF = Caveat("The server said that its prefix cache was off.", estimate=False)
AFTER_RESTART = Caveat("The server had just been restarted, so its cache was empty.", estimate=False)
_ELSEWHERE = Caveat(
    "Calls to a cache that is not replayed with the others count by their usage, if they have any.",
    estimate=False,
)
OTHER_SETTINGS = Caveat(
    "Their server had another block size, model, tier or kind of cache than the latest traffic, so they are not "
    "replayed. Analyze them by themselves.",
    estimate=False,
)


class Event(Enum):
    """What an agent's log shows between one call and the next, in words that a report prints."""

    COMPACTION = "a compaction"
    REWIND = "a rewind to an earlier turn"
    NEW_VERSION = "another version of the client"
    NEW_SETTINGS = "other settings"


class MessagesApi(Struct, frozen=True):
    """What a server's `/v1/messages` route settles by trying its template."""

    has_inline_system: bool
    thinking_off: bool


class Provider(StrEnum):
    """Whose rules a hosted cache follows, whichever cloud or gateway it is reached through."""

    ANTHROPIC = "anthropic"
    OPENAI = "openai"
    DEEPSEEK = "deepseek"
    GEMINI = "gemini"


class Breakpoint(Struct, frozen=True):
    """A cache breakpoint. It is kept apart from the prompt, as it is no text and may move."""

    # None for a tool. The opening system messages count from 0, and all others back from -1, so that a mark keeps
    # its meaning when a fix makes the history longer.
    message: int | None
    # The tool, part or call that it is on. With neither, it is on the last of them.
    part: int | None = None
    call: int | None = None
    ttl: str | None = None


class HostedFields(Struct, frozen=True):
    """What a request says that matters only to a hosted cache."""

    breakpoints: tuple[Breakpoint, ...] = ()
    # The system prompt's blocks, which a server of one's own joins into one text.
    system_parts: tuple[str, ...] = ()
    # As they were sent: the settings that are part of a prefix, and the cache's own options.
    parameters: Mapping[str, Any] = field(default_factory=dict)
    # The types of the tools that the provider runs itself.
    server_tools: tuple[str, ...] = ()
    # Whether one of them ran, or may have. None until the reply has been looked at.
    ran_server_tools: bool | None = None
    # The prompt with its tool changes in place, which vLLM folds into the tool list. The breakpoints are then on this.
    unfolded: Chat | None = None
    # Set by the encoder, from its provider's rules.
    tools_after_system: bool = False

    @property
    def asks_for_caching(self) -> bool:
        """By a breakpoint or a top-level `cache_control`; or by a server tool, whose results the provider caches."""
        return bool(self.breakpoints or "cache_control" in self.parameters or self.server_tools)


class Tier(Struct, frozen=True, omit_defaults=True):
    """The options that change a call's price, under their names in the APIs. None is the standard."""

    service_tier: str | None = None
    speed: str | None = None
    inference_geo: str | None = None


class ExtraPass(Struct, frozen=True):
    """Input that a call is billed for beside its prompt, such as a compaction's."""

    # None for the call's model.
    model: str | None
    # The fields of `Counts`.
    tokens: tuple[int, int, int, int]


class CacheOptions(Struct, frozen=True, omit_defaults=True):
    """What a request asks of vLLM or SGLang that changes its hit, under their names."""

    n: int = 1
    stream: bool = False
    echo: bool = False
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    return_logprob: bool = False
    logprob_start_len: int | None = None


class Request(Struct, frozen=True):
    prompt: Prompt
    place: Place = TYPED
    # Its one number, on every screen and for `explain`. From 0, in input order; the proxy logs its own.
    index: int = 0
    model: str | None = None
    adapter: str | None = None
    salt: str | None = None
    # Set if SGLang's `extra_key` is part of its salt, as other servers ignore that field. It may be empty.
    salt_without_key: str | None = None
    # Neither partitions the cache. A sticky router goes by them.
    user: str | None = None
    session: str | None = None
    # Tells apart the conversations within a session, such as a sub-agent's, or stands in where there is no session.
    thread: str | None = None
    # The folder that a coding agent's session works in.
    project: str | None = None
    # The id of the call that it goes on from, where an agent's log tells.
    follows: str | None = None
    events: tuple[Event, ...] = ()
    # Unix seconds, or seconds from any start.
    time: float | None = None
    # Seconds until its reply ended, and until its first token.
    duration: float | None = None
    ttft: float | None = None
    # Whether our proxy predicted it as it came.
    proxied: bool = False
    # Whether its replica's cache was cleared since the request before it.
    after_clear: bool = False
    output: Reply | Tokens | None = None
    # The reply's tokens as the log counts them. It stands in where the log lacks the reply itself.
    output_length: int | None = None
    slot_options: SlotOptions | None = None
    cache_options: CacheOptions | None = None
    # Set where its reply shows a server of the user's own.
    served_by: ServerFacts | None = None
    # What that server had told our proxy of its settings.
    server: ServerFacts | None = None
    # Whose id it is (its reply's, its client's or an export's), and the id.
    call_id: tuple[str, str] | None = None
    link: Link | None = None
    # What joins a line of a batch's input to its line of the output.
    custom_id: str | None = None
    # The prompt as the server tokenized it, where the log has that beside the text.
    server_ids: Tokens | None = None
    # The prompt with a billing header that vLLM would drop. The encoder decides which of the two was served.
    with_header: Chat | None = None
    messages_api: MessagesApi | None = None
    hosted: HostedFields | None = None
    # The format of its body, where it has tools. Their paths depend on that.
    dialect: str = "openai"
    # Set where its reply is a hosted API's own, or it was sent to one.
    provider: Provider | None = None
    # As its reply names it, or else as it asked.
    tier: Tier | None = None
    # The release or client version that sent it, and its value for `--group-by`.
    release: str | None = None
    group: str | None = None
    # The replica that served it, where the log tells.
    replica: str | None = None
    # How long the server took over the prompt, where it says.
    prefill_seconds: float | None = None
    reported_cached_tokens: int | None = None
    reported_prompt_tokens: int | None = None
    reported_written_tokens: int | None = None
    # Of those, the ones that it wrote for the longer lifetime.
    reported_long_tokens: int | None = None
    extra_passes: tuple[ExtraPass, ...] | None = None
    # Why the provider says that it missed, in its own word for that.
    miss_reason: str | None = None
    # Whether it has usage from a source that leaves out a cached count of 0.
    omits_zero: bool = False
    # As logged, and unchecked: they matter only to an engine that generates.
    sampling: Mapping[str, Any] = field(default_factory=dict)
    # If it has a reported cached count: its record's other fields by JSON path, in short and without secrets.
    other_fields: Mapping[str, str] = field(default_factory=dict)
    caveats: tuple[Caveat, ...] = ()
    # The request that this one is a fixed copy of, if the dashboard sent it as such.
    fix_of: int | None = None

    def sent_elsewhere(self) -> "Request":
        """For a call to another cache than the one that is replayed."""
        return replace(self, prompt=Missing(), caveats=(_ELSEWHERE,))

    def without_usage(self) -> "Request":
        return replace(
            self,
            reported_prompt_tokens=None,
            reported_cached_tokens=None,
            reported_written_tokens=None,
            reported_long_tokens=None,
            miss_reason=None,
        )

    @property
    def is_partial(self) -> bool:
        return any(caveat.partial for caveat in self.caveats)


def overlap(requests: Iterable[Request]) -> bool:
    """Whether any of these, which are in order of arrival, is logged as running when the next one came."""
    timed = ((request.time, request.duration or 0) for request in requests if request.time is not None)
    return any(time + duration > following for (time, duration), (following, _) in pairwise(timed))


class Skipped(Struct, frozen=True):
    place: Place
    reason: str
    # None if it was skipped before it got a number.
    index: int | None = None
