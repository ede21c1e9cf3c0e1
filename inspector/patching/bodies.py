"""A request's body with a fix made in it: in its prompt, its breakpoints and its settings."""

import json
from collections.abc import Mapping
from typing import Any

from msgspec import to_builtins
from msgspec.structs import replace

from engine.text.chat import Chat, content_text
from inspector.diagnosis.document import squeeze
from inspector.logs.chains import num_system
from inspector.logs.fields import Fields, mapping
from inspector.logs.formats.content import STAND_IN
from inspector.logs.formats.openai_chat import BILLING_HEADER
from inspector.logs.formats.responses import NO_HISTORY
from inspector.logs.request import Provider, Request, Text, Tokens
from inspector.patching.dialects import Dialect, Ollama
from inspector.patching.paths import first_path, get, put
from inspector.patching.prompts import PromptWriter, Sent, chat_of, marks_of, places
from inspector.predict.hosted.blocks import blocks_of

_IDS = (["prompt_token_ids"], ["input_ids"])
_CHAINS = ("previous_response_id", "conversation", "thread")


def as_read(request: Request) -> Chat:
    """With a message for each that its body has, so with tool changes where they stand."""
    unfolded = request.hosted and request.hosted.unfolded
    return chat_of(replace(request, prompt=unfolded) if unfolded else request)


def history(own: Request, logged: Request) -> range:
    """The messages of a chained request that are not in its own body, counted from the end of its instructions."""
    return range(len(turns(logged)) - len(turns(own))) if own.link and not own.link.items else range(0)


def turns(request: Request) -> tuple[Any, ...]:
    chat = as_read(request)
    return chat.messages[num_system(chat) :]


def patched(
    body: Fields, own: Request, logged: Request, fixed: Request, others: Sent, provider: Provider | None, *, held: int
) -> Fields:
    """`own` is what the body reads as, and `logged` is that with no fix. The server still has `held` of its turns."""
    dialect = others.dialect
    body = with_settings(body, dialect, logged, fixed)
    if isinstance(own.prompt, Text | Tokens) and isinstance(fixed.prompt, Text | Tokens):
        return body if fixed.prompt == logged.prompt else _with_raw_prompt(body, fixed.prompt)
    is_expanded = own.link and own.link.items and NO_HISTORY not in logged.caveats
    if is_expanded or (history(own, logged) and not held):
        body = {key: value for key, value in body.items() if key not in _CHAINS}
    body, fixed = _header_settled(body, own, logged, fixed)
    old, new = as_read(own), chat_of(fixed)
    old_marks, marks = marks_of(own, old), marks_of(fixed, new)
    writer = PromptWriter(body, old, old_marks, others, provider)
    start = num_system(new)
    messages = [(message, marks.get(at, [])) for at, message in enumerate(new.messages)]
    body = writer.with_messages(body, messages[:start] + messages[start + held :])
    same_tools = json.dumps(new.tools) in (json.dumps(old.tools), json.dumps(chat_of(logged).tools) if held else None)
    if not same_tools or places(old_marks.get(None, ())) != places(marks.get(None, ())):
        body = writer.with_tools(body, new.tools, marks.get(None, []))
    return body


def reads_as(again: Request, fixed: Request, held: int) -> bool:
    """Whether a patched body has the fix's text. A block may have been cut elsewhere, so spaces are not compared."""

    def text(chat: Chat, skipped: int) -> str:
        start = num_system(chat)
        blocks = blocks_of(replace(chat, messages=chat.messages[:start] + chat.messages[start + skipped :]))
        return squeeze("".join(STAND_IN.sub(r"\1", block.text) for block in blocks))

    if not isinstance(again.prompt, Chat | Text):
        return isinstance(again.prompt, Tokens)
    forms = filter(None, (as_read(again), chat_of(again), again.with_header))
    return text(chat_of(fixed), held) in (text(form, 0) for form in forms)


def _with_raw_prompt(body: Fields, prompt: Text | Tokens) -> Any:
    if isinstance(prompt, Tokens):
        return put(body, first_path(body, *_IDS, ["prompt"]), list(prompt.ids))
    # SGLang takes `input_ids` or `text`.
    path = first_path(body, ["text" if "input_ids" in body else "prompt"], ["prompt"], ["text"], ["input"])
    for ids in _IDS:
        body = put(body, ids, None)
    return put(body, path, prompt.text) | ({} if prompt.add_special_tokens else {"add_special_tokens": False})


def _header_settled(body: Fields, own: Request, logged: Request, fixed: Request) -> tuple[Fields, Request]:
    """Anthropic's reader leaves out a billing header, so it stays in the body unless the fix takes it out."""
    was, now = (content_text(chat_of(one).messages[0].get("content") or "") for one in (logged, fixed))
    if not (own.with_header and was.startswith(BILLING_HEADER)):
        return body, fixed
    header, *rest = body["system"]
    if not now.startswith(header["text"]):
        return {**body, "system": rest}, fixed
    chat = fixed.prompt
    assert isinstance(chat, Chat)
    system = {**chat.messages[0], "content": now.removeprefix(header["text"])}
    return body, replace(fixed, prompt=replace(chat, messages=(system, *chat.messages[1:])))


def with_settings(body: Fields, dialect: Dialect, logged: Request, fixed: Request) -> Fields:
    changed = _changed(_settings(logged), _settings(fixed))
    for name, value in changed.items():
        body = put(body, dialect.setting(body, name), value)
    arguments = _changed(
        *(one.prompt.template_kwargs if isinstance(one.prompt, Chat) else {} for one in (logged, fixed))
    )
    if "reasoning_effort" in arguments and get(body, ["chat_template_kwargs", "reasoning_effort"]) is None:
        body = put(body, dialect.effort, arguments.pop("reasoning_effort"))
        # It follows from the effort.
        arguments.pop("enable_thinking", None)
    for name, value in arguments.items():
        is_think = isinstance(dialect, Ollama) and name == "enable_thinking"
        body = put(body, dialect.effort if is_think else ["chat_template_kwargs", name], value)
    return _with_room_to_think(body, dialect, mapping(changed.get("thinking")))


def _settings(request: Request) -> Fields:
    slots = request.slot_options
    return {
        **(request.hosted.parameters if request.hosted else {}),
        **to_builtins(request.tier or {}),
        **to_builtins(slots or {}),
        **to_builtins(request.cache_options or {}),
        "cache_salt": request.salt,
    }


def _changed(old: Mapping[str, Any], new: Mapping[str, Any]) -> Fields:
    """None for one that is gone. The order of a schema's keys counts."""
    return {name: new.get(name) for name in {**old, **new} if repr(old.get(name)) != repr(new.get(name))}


def _with_room_to_think(body: Fields, dialect: Dialect, thinking: Fields) -> Fields:
    """Anthropic refuses a budget that leaves no room for the answer, and thinking at another temperature."""
    if thinking.get("type") in (None, "disabled"):
        return body
    path = first_path(body, *dialect.max_tokens)
    most, budget = get(body, path), thinking.get("budget_tokens")
    if isinstance(most, int) and isinstance(budget, int) and budget >= most:
        body = put(body, path, budget + most)
    if get(body, temperature := [*path[:-1], "temperature"]) != 1:
        body = put(body, temperature, None)
    return put(body, dialect.setting(body, "top_k"), None)
