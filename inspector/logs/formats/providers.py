"""Tells whose model a name is, and which hosted API wrote a reply. People send such names to vLLM too."""

import re
from functools import lru_cache

from inspector.logs.fields import Fields, at_path, mapping
from inspector.logs.request import Provider

# A gateway or a cloud may put its route in front of a name.
_NAMES = {
    Provider.ANTHROPIC: re.compile(r"claude|amazon\.nova-", re.IGNORECASE),
    Provider.OPENAI: re.compile(r"(?<![a-z])gpt-[3-9]|(^|[/:])(o\d(-|$)|chatgpt-|codex-)", re.IGNORECASE),
    # DeepSeek's open weights have the same names, but in capitals or under a hub's account.
    Provider.DEEPSEEK: re.compile(
        r"(^|(deepseek|litellm_proxy|openai)[/:])deepseek-(chat|reasoner|(v[\d.]+-)?(flash|pro))(-\d{4}|-latest)?$"
    ),
    Provider.GEMINI: re.compile("gemini-", re.IGNORECASE),
}
_HOSTS = {
    Provider.ANTHROPIC: re.compile(r"https://api\.anthropic\.com/"),
    Provider.OPENAI: re.compile(r"https://(api\.openai\.com|[\w-]+\.openai\.azure\.com)/"),
    Provider.DEEPSEEK: re.compile(r"https://api\.deepseek\.com/"),
}
# Open models are often named after the one that they were distilled from. A size, a family or a local route shows them.
# Not so for an OpenAI fine-tune, whose owner chooses the end of its name, nor for Gemini 1.5 Flash-8B.
_OPEN_WEIGHTS = re.compile(
    r"(?!(.*/)?(ft:|gemini-1\.5)).*([-_:.]\d+b(?![a-z\d])|qwen|llama|gemma|mistral|distill|gguf|vllm|sglang|lm_studio)",
    re.IGNORECASE,
)
_CLAUDE_USAGE_KEYS = ("cache_creation_input_tokens", "cache_write_input_tokens")
# How OpenAI writes a fingerprint, a reply's id, or a dated model name.
_OPENAI_ID = re.compile(r"fp_|resp_|.*-20\d\d-\d\d-\d\d$")


@lru_cache(maxsize=1024)
def by_name(model: str | None) -> Provider | None:
    """None for a model that people can host themselves."""
    provider = next((provider for provider, name in _NAMES.items() if name.search(model or "")), None)
    return None if provider and _OPEN_WEIGHTS.match(model or "") else provider


def by_route(url: object, model: str | None, has_marks: bool) -> Provider | None:
    """Azure and Bedrock let users name a model. Of Bedrock's, those that take marks follow Anthropic's rules."""
    if by_name(model) or _OPEN_WEIGHTS.match(model or ""):
        return None
    if has_marks and re.search(r"/model/.+/(converse|invoke)[\w-]*$", str(url)):
        return Provider.ANTHROPIC
    return Provider.OPENAI if re.search(r"/deployments/[^/]+/chat/", str(url)) else None


def of_request(record: Fields) -> Provider | None:
    """By where it was sent. A cloud's body for Claude names no model, and has `anthropic_version`."""
    if "anthropic_version" in record:
        return Provider.ANTHROPIC
    url = str(record.get("url", ""))
    return next((provider for provider, host in _HOSTS.items() if host.match(url)), None) if url else None


def of_reply(model: str | None, reply: Fields) -> Provider | None:
    """For a reply that shows no server of the user's own."""
    usage, provider = mapping(reply.get("usage")), by_name(model) or by_name(str(reply.get("model")))
    if "prompt_token_count" in mapping(reply.get("usage_metadata")):
        return Provider.GEMINI
    if not usage:
        return None
    if "prompt_cache_hit_tokens" in usage:
        return Provider.DEEPSEEK
    # OpenRouter names who served it.
    if "provider" in reply and "choices" in reply:
        return provider
    if provider is Provider.ANTHROPIC:
        return provider if any(key in usage for key in _CLAUDE_USAGE_KEYS) else None
    has_trait = "service_tier" in reply or any(
        at_path(usage, f"prompt_tokens_details.{key}") is not None for key in ("audio_tokens", "cache_write_tokens")
    )
    has_trait |= any(_OPENAI_ID.match(str(reply.get(key))) for key in ("system_fingerprint", "id", "model"))
    # Only Bedrock's Converse has its message there.
    has_trait |= isinstance(reply.get("output"), dict) and "message" in reply["output"]
    return provider if provider is Provider.OPENAI and has_trait else None
