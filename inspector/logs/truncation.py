"""Notices prompts that a logger shortened."""

import re
from collections.abc import Iterator

from engine.text.chat import Chat
from inspector.logs.request import Caveat, Request, Text

CUT = Caveat("The logger cut or masked these prompts. Log them whole.", partial=True)

_MARKED_END = re.compile(r"(?:\.\.\.|…) ?[\[(<]?truncated[^\n]{0,30}$|\[truncated\]$", re.IGNORECASE)
# SGLang keeps this many characters at each end, with dots between. At any other length, dots are part of the prompt.
_SGLANG_HALF = 1024
_MASKS = ("redacted-by-litellm", "__REDACTED__", "<truncated due to size exceeding limit>")
_EXCEL_CELL = 32_767


def is_cut(request: Request, uncut: set[int]) -> bool:
    """`uncut` has the identities of the messages that were found uncut, so that each is looked at only once."""
    prompt = request.prompt
    if isinstance(prompt, Text):
        if request.server_ids:
            # vLLM's --max-log-len leaves no mark, but cuts the text and the ids to one length.
            return len(prompt.text) == len(request.server_ids.ids) > 16
        # In a chat this ending was usually written by a tool, and the model saw it too.
        return _is_cut(prompt.text) or bool(_MARKED_END.search(prompt.text[-60:]))
    if not isinstance(prompt, Chat) or request.server_ids:
        return False
    for message in prompt.messages:
        if id(message) not in uncut:
            content = message.get("content", "")
            if _is_cut(content) if isinstance(content, str) else any(_is_cut(part["text"]) for part in content):
                return True
            uncut.add(id(message))
    return False


def _is_cut(text: str) -> bool:
    is_long = len(text) > 2 * _SGLANG_HALF
    return "litellm_truncated" in text or text in _MASKS or (is_long and (len(text) == _EXCEL_CELL or is_halved(text)))


def is_halved(text: str) -> bool:
    return len(text) <= 3 * _SGLANG_HALF and text[_SGLANG_HALF:-_SGLANG_HALF] in ("...", " ... ")


def texts(request: Request) -> Iterator[str]:
    if isinstance(request.prompt, Text):
        yield request.prompt.text
    elif isinstance(request.prompt, Chat):
        for message in request.prompt.messages:
            content = message.get("content", "")
            yield from [content] if isinstance(content, str) else (part["text"] for part in content)
