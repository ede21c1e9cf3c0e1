"""A prompt as text or token ids, which no template touches. Also flat agent traces, and question sets."""

import re

from engine.errors import RequestError
from inspector.logs.errors import UnknownShape
from inspector.logs.fields import Fields, first, tokens, unquoted
from inspector.logs.formats import openai_chat
from inspector.logs.request import Caveat, Missing, Request, Text

EMPTY = Caveat("The prompt is empty. These are counted, and change no figure.", estimate=False)
_IDS = ("prompt_token_ids", "input_ids")
_TEXT = ("prompt", "text", "input")
# Beside one of these, `text` is one message or one event of an agent, and no whole prompt.
_OF_AN_EVENT = re.compile(r"^(type|kind|role|level|sender|speaker|author)$|^event|^(message|msg)_type$")
_LATER_TURNS = Caveat(
    "Only the first question of each is used: later turns lack the replies between them.", estimate=False
)


def matches(record: Fields) -> bool:
    # In a reply of the Responses API, `text` holds settings.
    has_text = not isinstance(record.get("text", {}), dict) and not any(map(_OF_AN_EVENT.search, record))
    return has_text or any(key in record for key in (*_IDS, "prompt", "instruction"))


def matches_trace(record: Fields) -> bool:
    return "input" in record


def matches_questions(record: Fields) -> bool:
    return "turns" in record


def read(record: Fields) -> list[Request]:
    prompt, ids = first(record, *_TEXT), first(record, *_IDS)
    if prompt is None and ids is None and "instruction" not in record:
        raise UnknownShape("The record has no prompt.")
    if "prompt" not in record and "text" in record and isinstance(record.get("input"), str) and not ids:
        raise RequestError("Both 'text' and 'input' could be the prompt. Name one with --field.")
    if "instruction" in record:
        prompt = "\n".join(str(part) for part in (record["instruction"], prompt) if part)
    if ids and not (prompt and isinstance(prompt, str)):
        return [Request(tokens(ids, "prompt_token_ids"))]
    if isinstance(prompt, str) and ("instruction" in record or first(record, "system", "system_prompt")):
        return _as_chat(record, prompt)
    if isinstance(prompt, list) and prompt and all(isinstance(item, dict) for item in prompt):
        return openai_chat.read({**record, "messages": prompt})
    # The completions API takes several prompts in one request.
    several = isinstance(prompt, list) and prompt and all(isinstance(item, str | list) for item in prompt)
    if several and len(prompt) > 1 and all(isinstance(item, str) and item.isdecimal() for item in prompt):
        raise RequestError("The prompt is a list of numbers in quotes. If they are token ids, write them as numbers.")
    return [_request(item, record) for item in (prompt if several else [prompt])]


def read_questions(record: Fields) -> list[Request]:
    turns = unquoted(record.get("turns"))
    if not isinstance(turns, list) or not turns or not isinstance(turns[0], str):
        raise RequestError("turns must be a list of questions.")
    return [Request(_as_chat(record, turns[0])[0].prompt, caveats=(_LATER_TURNS,) if len(turns) > 1 else ())]


def _as_chat(record: Fields, question: str) -> list[Request]:
    return openai_chat.read({**record, "messages": [{"role": "user", "content": question}]})


def _request(prompt: object, record: Fields) -> Request:
    if prompt is None or prompt in ("", []):
        return Request(Missing(), caveats=(EMPTY,))
    if isinstance(prompt, list):
        return Request(tokens(prompt, "prompt"))
    if not isinstance(prompt, str):
        raise UnknownShape(
            "The prompt must be a string or a list of token ids. From pandas, export with orient='records'."
        )
    return Request(Text(prompt, add_special_tokens=record.get("add_special_tokens") is not False))
