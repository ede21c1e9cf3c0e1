"""Notices prompts that a logger shortened."""

import re
from collections.abc import Iterator

from engine.text.chat import Chat
from inspector.logs.request import Caveat, Request, Text

CUT = Caveat("The logger cut or masked these prompts. Log them whole.", partial=True)

_MARKED_END = re.compile(r"(?:\.\.\.|…) ?[\[(<]?truncated[^\n]{0,30}$|\[truncated\]$", re.IGNORECASE)
# SGLang keeps this many characters at each end, with dots between. At any other length, dots are the prompt's own.
_SGLANG_HALF = 1024
_MASKS = ("redacted-by-litellm", "__REDACTED__", "<truncated due to size exceeding limit>")
_EXCEL_CELL = 32_767


def is_cut(request: Request) -> bool:
    if not isinstance(request.prompt, Text | Chat):
        return False
    if request.server_ids:
        # vLLM's --max-log-len leaves no mark, but cuts the text and the ids to one length.
        return isinstance(request.prompt, Text) and len(request.prompt.text) == len(request.server_ids.ids) > 16
    return any(_marked(text) or is_halved(text) for text in texts(request)) or (
        # In a chat this ending is usually a tool's own, and the model saw it too.
        isinstance(request.prompt, Text) and bool(_MARKED_END.search(request.prompt.text[-60:]))
    )


def _marked(text: str) -> bool:
    return "litellm_truncated" in text or text in _MASKS or len(text) == _EXCEL_CELL


def is_halved(text: str) -> bool:
    return len(text) <= 3 * _SGLANG_HALF and text[_SGLANG_HALF:-_SGLANG_HALF] in ("...", " ... ")


def texts(request: Request) -> Iterator[str]:
    if isinstance(request.prompt, Text):
        yield request.prompt.text
    elif isinstance(request.prompt, Chat):
        for message in request.prompt.messages:
            content = message.get("content", "")
            yield from [content] if isinstance(content, str) else (part["text"] for part in content)
