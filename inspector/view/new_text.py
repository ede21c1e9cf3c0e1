"""A few words that tell a prompt from its neighbours in a list."""

import re
from collections.abc import Iterable

from engine.text.chat import Chat, Message
from inspector.diagnosis.alignment import has_history
from inspector.diagnosis.document import arguments_of, split_cue, texts_in
from inspector.logs.request import Request, Text, Tokens

_TAG = re.compile(r"</?[\w:-]{1,40}(?: [^<>]{0,80})?>|```\w*")
_WORD = re.compile(r"[^\W\d]{2}")
# Only this many characters at a text's start or end are read.
_LOOKED_AT = 2000


def new_text(request: Request) -> str:
    """What its turn adds to a conversation; or else its end, which is where the question is."""
    if request.fix_of is not None:
        return f"#{request.fix_of}, fixed"
    match request.prompt:
        case Chat(messages) as chat if has_history(chat):
            answer = next((message for message in reversed(messages[:-1]) if message.get("role") == "assistant"), {})
            result = _first_words(_text(messages[-1])[:_LOOKED_AT].splitlines())
            is_answered = messages[-1].get("role") == "tool" or _text(messages[-1]).startswith("<")
            action = _action(answer) if is_answered else ""
            return f"{action} → {result}" if action else result
        case Chat(messages) if messages:
            return _first_words(reversed(_text(messages[-1])[-_LOOKED_AT:].splitlines()))
        case Text(raw) | Tokens(text=str(raw)):
            return _first_words(reversed(split_cue(raw)[0][-_LOOKED_AT:].splitlines()))
        case _:
            return ""


def _action(answer: Message) -> str:
    """What an agent did last: its call, or the command that ends its message."""
    if calls := answer.get("tool_calls"):
        return f"{calls[-1]['function']['name']} {arguments_of(calls[-1]['function'])[:40]}"
    return _first_words(reversed(_text(answer)[-_LOOKED_AT:].splitlines()))[:60]


def _text(message: Message) -> str:
    return "\n".join(texts_in([{"role": "user", "content": message.get("content")}]))


def _first_words(lines: Iterable[str]) -> str:
    """The first line that has a word outside its tags."""
    plain = [" ".join(_TAG.sub(" ", line).split()) for line in lines]
    return next(filter(_WORD.search, plain), None) or next(filter(None, plain), "")
