"""Causes where the prompt is fine, and the cache's size, router, partitions or block size is at fault."""

from inspector.diagnosis import ledger
from inspector.diagnosis.cause import Cause

EVICTION = Cause(
    "eviction", "--num-blocks", "Its prefix was evicted", "Give the cache more blocks.", reason=ledger.EVICTED
)
CLEARED = Cause("cleared", "the cache", "The cache was cleared", "Its prompt is not at fault.", reason=ledger.CLEARED)
TURNED_OFF = Cause(
    "cache_off",
    "--no-enable-prefix-caching",
    "The server's prefix cache is off",
    "Start the server with --enable-prefix-caching.",
)
WAS_OFF = Cause(
    "cache_off", TURNED_OFF.where, "The server's prefix cache was off", "It has been turned on since. Keep it so."
)
ROUTING = Cause(
    "routing",
    "--router",
    "The prefix was on another replica",
    "Send it to where its prefix is.",
    reason=ledger.OTHER_REPLICA,
)
ISOLATION = Cause(
    "isolation",
    "cache_salt",
    "Each tenant computes the same prefix",
    "This is the price of isolation. Keep the salts unless everything these tenants send is public: in a shared "
    "cache, first-token time tells one tenant what another sent.",
    reason=ledger.ISOLATED,
)
SHORT_PREFIX = Cause(
    "short_prefix",
    "--block-size",
    "The shared prefix is shorter than one block",
    "Use a smaller block size if the model allows it, or lengthen the shared prefix past one block.",
    reason=ledger.BLOCK_ROUNDING,
)
ABSENT = Cause(
    "absent",
    "the cache",
    "Its prefix was sent before, but was not cached",
    "That request may have been refused, cancelled or still running, or had a salt that the events do not show. "
    "Or its eviction is no longer on record.",
    reason=ledger.ABSENT,
)
NOT_CACHED_YET = Cause(
    "parallel_writes",
    "requests sent together",
    "Requests that arrive together each compute the same prefix",
    "SGLang caches a prompt only after its forward pass, so the prefix was not cached yet. Send one request first, and "
    "the rest when its first token has come.",
    reason=ledger.ABSENT,
)
LOGPROBS_TITLE = "Requests with {} read no cache"
LOGPROBS_ADVICE = (
    "The server computes the whole prompt to give its logprobs. Ask only for those of the generated tokens, or send "
    "{} only where the prompt's are needed."
)
# By the field that asks for them.
PROMPT_LOGPROBS = {
    field: Cause(
        "setting_changed",
        field,
        LOGPROBS_TITLE.format(field),
        LOGPROBS_ADVICE.format(f"`{field}`"),
        reason=ledger.NOT_READ,
    )
    for field in ("prompt_logprobs", "echo", "logprob_start_len")
}
LARGE_BLOCK = Cause(
    "short_prefix",
    "--block-size",
    "The blocks are too large for these prompts",
    "Use a smaller block size if the model allows it.",
    reason=ledger.BLOCK_ROUNDING,
)
PREFIX_NOT_KEPT = Cause(
    "not_kept",
    "the end of a shared prefix",
    "A shared prefix pays only from its third use",
    "Send the shared prefix once by itself, before the requests that begin with it.",
    reason=ledger.NOT_KEPT,
)
REPLY_NOT_KEPT = Cause(
    "not_kept",
    "the last reply",
    "Each turn computes the last reply again",
    "vLLM keeps a window only at a prompt's end. Its prompt is not at fault.",
    reason=ledger.NOT_KEPT,
)
EDIT_NOT_KEPT = Cause(
    "not_kept",
    "a change in the history",
    "After a change in the history, what stands before it misses too",
    "Only append to a conversation: this model can resume only where an earlier prompt ended.",
    reason=ledger.NOT_KEPT,
)
PREEMPTION = Cause(
    "preemption", "--num-blocks", "Running requests are preempted for want of room", "Give the cache more blocks."
)
OVERWRITTEN = Cause(
    "slot_overwritten",
    "--slots",
    "Chats overwrite each other's slot",
    "More slots, a RAM cache or another --slot-prompt-similarity may keep them apart.",
    reason=ledger.OVERWRITTEN,
)
NOT_RESTORED = Cause(
    "slot_not_restored",
    "the choice of slot",
    "The server had the prefix, and did not use it",
    "It reuses only an idle slot, or a saved sequence of which a quarter matches.",
    reason=ledger.NOT_RESTORED,
)
CACHE_OFF = Cause(
    "cache_off",
    "cache_prompt",
    "The requests turn the cache off",
    "Leave `cache_prompt: false` out of the requests.",
    reason=ledger.NOT_RESTORED,
)
