"""Notices prompts that a logger shortened."""

import json
import re
import string
from collections.abc import Iterator
from itertools import chain, compress

from msgspec.structs import replace

from engine.text.chat import Chat, Message
from inspector.logs.formats.content import MEDIA, PROVIDER_ONLY
from inspector.logs.request import Caveat, Request, Text

CUT = Caveat("The logger cut or masked these prompts. Log them whole.", partial=True)

_MARKED_END = re.compile(r"(?:\.\.\.|…) ?[\[(<]?truncated[^\n]{0,30}$|\[truncated\]$", re.IGNORECASE)
# SGLang keeps this many characters at each end, with dots between. At any other length, dots are part of the prompt.
_SGLANG_HALF = 1024
_MASKS = ("redacted-by-litellm", "__REDACTED__", "<truncated due to size exceeding limit>")
_EXCEL_CELL = 32_767
# An upper bound on tokens: one for each run of this many letters, and one for each other byte.
_LETTERS_IN_TOKEN = 2.5
_LETTERS = (string.ascii_letters + " ").encode()
# What a provider may add unseen: its template, and Anthropic's instructions for tools.
_TEMPLATE_TOKENS, _TOOL_USE_TOKENS = 50, 700


def with_cuts_noted(requests: list[Request]) -> list[Request]:
    messages = [*chain.from_iterable(one.prompt.messages for one in requests if isinstance(one.prompt, Chat))]
    # Most come many times.
    distinct = dict(zip(map(id, messages), messages, strict=True))
    cut = set(compress(distinct, map(_is_cut_message, distinct.values())))
    return [replace(r, caveats=(*r.caveats, CUT)) if _has_cut_prompt(r, cut) else r for r in requests]


def _is_cut_message(message: Message) -> bool:
    content = message.get("content", "")
    return _is_cut(content) if isinstance(content, str) else any(_is_cut(part["text"]) for part in content)


def _has_cut_prompt(request: Request, cut_messages: set[int]) -> bool:
    prompt = request.prompt
    if isinstance(prompt, Chat):
        return bool(cut_messages) and not (request.server_ids or cut_messages.isdisjoint(map(id, prompt.messages)))
    if not isinstance(prompt, Text):
        return False
    if request.server_ids:
        # vLLM's --max-log-len leaves no mark, but cuts the text and the ids to one length.
        return len(prompt.text) == len(request.server_ids.ids) > 16
    # In a chat this ending was usually written by a tool, and the model saw it too.
    return _is_cut(prompt.text) or bool(_MARKED_END.search(prompt.text[-60:]))


def _is_cut(text: str) -> bool:
    is_long = len(text) > 2 * _SGLANG_HALF
    return "litellm_truncated" in text or text in _MASKS or (is_long and (len(text) == _EXCEL_CELL or is_halved(text)))


def is_halved(text: str) -> bool:
    return len(text) <= 3 * _SGLANG_HALF and text[_SGLANG_HALF:-_SGLANG_HALF] in ("...", " ... ")


def is_short(request: Request) -> bool:
    """Whether it begins with a tool's result, or has too little text for the tokens that the server counted."""
    prompt, unseen = request.prompt, _TEMPLATE_TOKENS
    if isinstance(prompt, Chat):
        if next((m["role"] for m in prompt.messages if m.get("role") != "system"), None) == "tool":
            return True
        text = json.dumps([[(m.get("content"), m.get("tool_calls")) for m in prompt.messages], prompt.tools])
        if prompt.tools:
            unseen += _TOOL_USE_TOKENS
    else:
        text = json.dumps(getattr(prompt, "text", None))
    others = len(text.encode().translate(None, _LETTERS))
    most = others + (len(text) - others) / _LETTERS_IN_TOKEN + unseen
    return (request.reported_prompt_tokens or 0) > most and {MEDIA, PROVIDER_ONLY}.isdisjoint(request.caveats)


def texts(request: Request) -> Iterator[str]:
    if isinstance(request.prompt, Text):
        yield request.prompt.text
    elif isinstance(request.prompt, Chat):
        for message in request.prompt.messages:
            content = message.get("content", "")
            yield from [content] if isinstance(content, str) else (part["text"] for part in content)
