"""Causes that a log's usage can show without any prompt, or that the provider names in its reply."""

from functools import partial

from inspector.diagnosis.cause import Cause
from inspector.diagnosis.causes.hosted import changed_setting

TOOLS = Cause(
    "tool_set_changed",
    "tools",
    "The tools change within a conversation",
    "Connect MCP servers and load tools before the first call, and keep them until the conversation ends.",
)
SYSTEM = Cause(
    "system_changed",
    "system",
    "The system prompt changes within a conversation",
    "Keep it as it first was, and send what is new in a message. A change of mode, style or memory may rewrite it.",
)
MESSAGES = Cause(
    "history_rewritten",
    "messages",
    "Earlier messages change within a conversation",
    "Only append to the history. Look for a hook, plugin or gateway that prunes or edits old turns.",
)
OPENING_HELD = Cause(
    "opening_held",
    "after the opening",
    "Only the fixed opening held: the system prompt, the messages or a setting changed",
    "Keep those, and the thinking level, as they first were. `prefix-inspect proxy` shows which of them changes.",
)
MODEL = Cause(
    "setting_changed",
    "model",
    "The model changes within a conversation",
    "Keep each conversation on one model: each model has a cache of its own. Give other work to a sub-agent.",
)
SEVERAL_CACHES = Cause(
    "routing",
    "the route",
    "A conversation's calls are spread over several caches",
    "Send each conversation through one account and one region. A gateway's pool of keys or a cross-region profile "
    "spreads them.",
)
UNMARKED = Cause(
    "breakpoint",
    "the cache marks",
    "The end of each prompt is not written to the cache",
    "Mark the last block of each request, so that the next turn can read it.",
)
SETTINGS = Cause(
    "setting_changed",
    "the agent's settings",
    "The agent's settings change within a conversation",
    "Choose the effort, the mode and the permissions before the first call.",
)
NEW_VERSION = Cause(
    "system_changed",
    "the client's version",
    "A conversation goes on under another version of the client",
    "A new version has other tools and another system prompt. After an update, begin a new conversation.",
)
UNKNOWN = Cause(
    "unknown",
    "the log",
    "The cache broke, and the log does not show why",
    "None can be advised. The prompt may have changed, or the provider evicted it or chose another machine. "
    "`prefix-inspect proxy` logs whole requests, which would tell.",
)
# These are meant, so they have a price and are no finding.
_MEANT = partial(Cause, "history_rewritten", "messages", advice="", trims=True)
COMPACTION, REWIND = _MEANT("The conversation was compacted"), _MEANT("The conversation went back to an earlier turn")
SHORTENED = _MEANT("The prompt got much shorter, as after a compaction")

# By the names in Anthropic's `cache_miss_reason` and OpenAI's `prompt_cache_diagnostics`. Any other tells nothing.
DIAGNOSED = {
    "model_changed": MODEL,
    "tools_changed": TOOLS,
    "system_changed": SYSTEM,
    "messages_changed": MESSAGES,
    "input_changed": MESSAGES,
    "context_compacted": COMPACTION,
    "prompt_cache_key_changed": changed_setting("prompt_cache_key"),
    "text_format_changed": changed_setting("output schema"),
    "reasoning_effort_changed": changed_setting("effort"),
    "verbosity_changed": changed_setting("verbosity"),
    "service_tier_changed": changed_setting("service_tier"),
}
