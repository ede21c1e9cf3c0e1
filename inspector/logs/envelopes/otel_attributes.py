"""A call from a span's attributes, by the GenAI conventions, current and indexed, or by OpenInference's."""

import re
from typing import Any

from inspector.logs.envelopes.call import Entry, ModelCall, PassedOver
from inspector.logs.envelopes.traced import body_of, response_of, usage_from
from inspector.logs.fields import Fields, first, mapping, unquoted
from inspector.logs.formats.content import tool_call
from inspector.logs.formats.usage import count_in, tier_in

_KINDS = ("openinference.span.kind", "gen_ai.operation.name", "llm.request.type", "traceloop.span.kind")
_CALLS = ("llm", "chat", "completion", "text_completion", "generate_content")
_BOUNDARIES = ("tool", "agent", "execute_tool", "invoke_agent", "create_agent")
_NO_CALLS = (*_BOUNDARIES, "chain", "workflow", "invoke_workflow", "task", "retriever", "guardrail", "evaluator")

_PROMPT = ("gen_ai.usage.input_tokens", "gen_ai.usage.prompt_tokens", "llm.token_count.prompt")
_OUTPUT = ("gen_ai.usage.output_tokens", "gen_ai.usage.completion_tokens", "llm.token_count.completion")
_CACHED = (
    "gen_ai.usage.cache_read.input_tokens",
    "gen_ai.usage.cache_read_input_tokens",
    "gen_ai.usage.input_tokens.cached",
    "llm.token_count.prompt_details.cache_read",
    "ai.usage.cachedInputTokens",
)
_WRITTEN = (
    "gen_ai.usage.cache_creation.input_tokens",
    "gen_ai.usage.cache_creation_input_tokens",
    "gen_ai.usage.cache_write_input_tokens",
    "llm.token_count.prompt_details.cache_write",
)
# Each holds the whole input as JSON: by convention, then as Vercel's SDK and Google's ADK name it.
_INPUTS = ("gen_ai.input.messages", "gen_ai.prompt", "ai.prompt.messages", "gcp.vertex.agent.llm_request")
_PARAMETERS = ("cache_salt", "extra_body", "chat_template_kwargs", "reasoning_effort", "previous_response_id", "tools")
_SERVICE_TIERS = [f"{old}openai.{side}.service_tier" for side in ("response", "request") for old in ("", "gen_ai.")]
_INDEX = re.compile(r"(\d{1,9})\.(.+)")


def _kind(attributes: Fields) -> str:
    return str(first(attributes, *_KINDS) or "").lower()


def is_boundary(attributes: Fields) -> bool:
    return _kind(attributes) in _BOUNDARIES


def call_of(line: int, key: tuple[str, str], attributes: Fields, times: Fields, has_failed: bool) -> Entry | None:
    kind = _kind(attributes)
    if kind in _NO_CALLS:
        return None
    if kind.startswith(("embedding", "rerank")):
        return PassedOver.NO_GENERATION
    usage = usage_from(*(count_in(attributes, *names) for names in (_PROMPT, _CACHED, _WRITTEN, _OUTPUT)))
    body = _body(attributes)
    if not (kind in _CALLS or usage.prompt or body):
        return None
    if has_failed and not usage.prompt:
        return PassedOver.FAILED
    session = first(attributes, "gen_ai.conversation.id", "session.id")
    facts = {
        **times,
        "model": first(attributes, "gen_ai.request.model", "llm.model_name", "gen_ai.response.model"),
        "session_id": session,
        "release": attributes.get("service.version"),
        "user": attributes.get("user.id"),
        **tier_in(mapping(attributes.get("llm.invocation_parameters"))),
    }
    if tier := first(attributes, *_SERVICE_TIERS):
        facts["service_tier"] = tier
    outputs = _messages(attributes, "gen_ai.completion.", "llm.output_messages.")
    response = response_of(attributes.get("gen_ai.output.messages") or outputs)
    thread = f"{'' if session else key[0]} {attributes.get('gen_ai.agent.name', '')}".strip() or None
    return ModelCall(line, body, response, None, facts, usage, thread=thread, id=key, source=attributes)


def _body(attributes: Fields) -> Fields | None:
    if messages := _messages(attributes, "gen_ai.prompt.", "llm.input_messages."):
        body: Fields | None = {"messages": messages}
    else:
        body = body_of(first(attributes, *_INPUTS))
        # On any other kind of span, this holds whatever its function was given.
        body = body or (body_of(attributes.get("input.value")) if _kind(attributes) == "llm" else None)
    if body is None or "messages" not in body:
        return body
    if system := unquoted(attributes.get("gen_ai.system_instructions")):
        given = body["messages"] if isinstance(body["messages"], list) else []
        if not any(mapping(message).get("role") == "system" for message in given[:1]):
            parts = system if isinstance(system, list) else [system]
            body = {**body, "messages": [{"role": "system", "parts": parts}, *given]}
    parameters = mapping(attributes.get("llm.invocation_parameters"))
    body = {**{key: parameters[key] for key in _PARAMETERS if key in parameters}, **body}
    return {**body, "tools": tools} if (tools := _tools(attributes)) else body


def _indexed(attributes: Fields, prefix: str) -> list[Fields]:
    """The items of a list that was flattened into `prefix.N.rest`, in the order of their numbers."""
    items: dict[int, Fields] = {}
    for key, value in attributes.items():
        if key.startswith(prefix) and (found := _INDEX.fullmatch(key, len(prefix))):
            items.setdefault(int(found[1]), {})[found[2]] = value
    return [items[number] for number in sorted(items)]


def _messages(attributes: Fields, *prefixes: str) -> list[Fields]:
    return next((list(map(_message, items)) for prefix in prefixes if (items := _indexed(attributes, prefix))), [])


def _message(item: Fields) -> Fields:
    item = {key.removeprefix("message."): value for key, value in item.items()}
    parts = [
        part.get("message_content.text") or {"type": part.get("message_content.type"), "source": part}
        for part in _indexed(item, "contents.")
    ]
    content = item.get("content")
    # Parts are logged as their JSON. A text that is JSON has no types in it.
    if isinstance(listed := unquoted(content), list) and listed and all(map(_is_part, listed)):
        content = listed
    calls = list(map(_tool_call, _indexed(item, "tool_calls.")))
    message = {"role": item.get("role", "user"), "content": content or parts or "", "tool_calls": calls or None}
    return {**message, "tool_call_id": item.get("tool_call_id")}


def _tool_call(item: Fields) -> Fields:
    names = ("id", "name", "arguments")
    return tool_call(*(first(item, name, f"tool_call.{name}", f"tool_call.function.{name}") for name in names))


def _is_part(value: Any) -> bool:
    kinds = ("text", "input_text", "output_text", "image", "image_url", "tool_use", "tool_result", "thinking")
    return isinstance(value, dict) and value.get("type") in kinds


def _tools(attributes: Fields) -> list[Any]:
    listed = unquoted(first(attributes, "gen_ai.tool.definitions", "ai.prompt.tools"))
    if isinstance(listed, list):
        return list(map(unquoted, listed))
    schemas = [unquoted(tool.get("tool.json_schema")) for tool in _indexed(attributes, "llm.tools.")]
    functions = _indexed(attributes, "llm.request.functions.")
    return schemas or [
        {**tool, "parameters": unquoted(first(tool, "parameters", "input_schema", "arguments")), "input_schema": None}
        for tool in functions
    ]
