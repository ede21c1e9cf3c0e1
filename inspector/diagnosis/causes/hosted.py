"""Causes where the prompt is fine, and a hosted cache's marks, lifetime, minimum or settings are at fault."""

from functools import partial

from inspector.diagnosis import ledger
from inspector.diagnosis.cause import Cause

_PLACE = (
    "Mark the last block that stays the same from request to request, and in a conversation the last block of this "
    "turn and of the one before. --write-fixed shows where."
)
_BREAKPOINT = partial(Cause, "breakpoint", "the cache marks", advice=_PLACE, reason=ledger.NO_BREAKPOINT)

NO_BREAKPOINT = _BREAKPOINT("The requests have no cache breakpoint, so nothing is cached")
BREAKPOINT_CHANGES = _BREAKPOINT("The cache breakpoint is on a block that changes")
IMPLICIT_BREAKPOINT = _BREAKPOINT("With no marks, the implicit cache breakpoint is on a block that changes")
BREAKPOINT_TOO_EARLY = _BREAKPOINT("Text that repeats comes after the last cache breakpoint")
OUT_OF_REACH = _BREAKPOINT("The last entry lies further back than a breakpoint looks")
EXPIRY = Cause(
    "expiry", "the lifetime", "Entries expire in idle gaps", "Ask for the longer lifetime.", reason=ledger.EXPIRED
)
UNDER_MINIMUM = Cause(
    "under_minimum",
    "the minimum size",
    "The shared prefix is too short to be cached",
    "Add fixed text that is of use, such as examples, until the shared prefix reaches the minimum.",
    reason=ledger.UNDER_MINIMUM,
)
PARALLEL = Cause(
    "parallel_writes",
    "requests sent together",
    "Parallel requests all compute the same prefix",
    "An entry exists only once a reply begins. Send one request first, and the rest when its first token has come.",
    reason=ledger.ABSENT,
)
DROPPED_THINKING = Cause(
    "setting_changed",
    "thinking blocks",
    "Each new user turn drops the earlier thinking, and all after it misses",
    "Use a model that keeps it, as Opus 4.5, Sonnet 4.6, Haiku 5.5 and GPT-5.6 do. On OpenAI's Responses API, "
    "reasoning.context must then be all_turns or unset.",
    reason=ledger.SETTING_CHANGED,
)
NOT_STORED_YET = Cause(
    "not_kept",
    "the end of a shared prefix",
    "A shared prefix pays only from its third use",
    "DeepSeek stores a prefix once two prompts have shared it. Send it by itself first, or accept this.",
    reason=ledger.NOT_STORED_YET,
)
NO_CACHE = Cause(
    "not_kept",
    "the model",
    "This model has no prompt cache",
    "Use a newer model.",
    is_advisory=True,
    reason=ledger.NOT_STORED_YET,
)


def changed_setting(name: str) -> Cause:
    title = f"A change of {name} spoils the cached prefix"
    advice = "Choose one value and keep it, above all within a conversation."
    if name == "images":
        title, advice = "The first image makes all earlier messages miss", "Put a mark before the messages."
    return Cause("setting_changed", name, title, advice, reason=ledger.SETTING_CHANGED)
