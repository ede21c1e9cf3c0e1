"""A request as the texts that its author controls, cut into pieces that can be compared."""

import json
import re
import unicodedata
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
from msgspec import Struct

from engine.text.chat import Chat, Message
from inspector.diagnosis.memo import by_text
from inspector.diagnosis.windows import window_hashes
from inspector.logs.request import LOGGED_AT, Prompt, Reply, Text, Tokens

SYSTEM_ROLES = ("system", "developer")
# The role of a raw prompt's one slot.
RAW = "prompt"

_SENTENCE = re.compile(r"[^\n]*?(?:[.!?]\s+|[。！？]\s*|\n\s*|\Z)")
# From Thai on, most scripts have no spaces, so each character counts as a word.
_NO_SPACES = 0x0E00
_WINDOW = 8
_LONG_PIECE = 300
# What asks for the answer at the end of a prompt: `Answer:`, or a chat template's closing tokens.
_CUE = re.compile(r"(?:\s*(?:<[|｜][^<>]{1,30}>\w{0,12}|<\w+_of_turn>\w{0,12}|\[/INST\])|\n[^\n]{1,24}[:：])+\s*\Z")
_LONGEST_CUE = 200


@dataclass(frozen=True, slots=True)
class Slot:
    """One text of a request."""

    where: str
    role: str
    text: str
    message: int = 0
    # Its place in a list of parts. Calls and reasoning have `editable` false: they are the model's own words.
    part: int | None = None
    editable: bool = True


class Piece(Struct, frozen=True, gc=False):
    text: str
    # The text without its whitespace, which is what pieces are matched by.
    key: str
    # In UTF-8 bytes, which follow tokens more closely than characters do from one script to another.
    size: int
    ends_sentence: bool = True


def size_of(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode(errors="replace"))


def squeeze(text: str) -> str:
    """Equal for two texts that look the same."""
    return unicodedata.normalize("NFC", "".join(text.split()))


@by_text(4_000_000)
def pieces(text: str) -> tuple[Piece, ...]:
    """Sentences and lines, which join to the text again. Cuts depend on content, so an edit moves no other cut."""
    return tuple(piece for sentence in _SENTENCE.findall(text) if sentence for piece in _cut(sentence))


@by_text(2_000_000)
def _cut(sentence: str) -> tuple[Piece, ...]:
    ends = [0, *(_cuts(sentence) if size_of(sentence) > _LONG_PIECE else ())]
    parts = [(sentence[start:end], end == len(sentence)) for start, end in pairwise([*ends, len(sentence)])]
    return tuple(Piece(part, squeeze(part), size_of(part), last) for part, last in parts)


def _cuts(sentence: str) -> list[int]:
    """About one word's start in ten, chosen by the characters before it."""
    codes = np.frombuffer(sentence.encode("utf-32-le", errors="replace"), np.uint32)
    gap = (codes == ord(" ")) | (codes == ord(","))
    starts = (gap[_WINDOW - 1 : -1] | (codes[_WINDOW - 1 : -1] >= _NO_SPACES)) & ~gap[_WINDOW:]
    chosen = (window_hashes(codes, _WINDOW)[:-1] >> np.uint64(32)) % np.uint64(10) == 0
    return list(map(int, np.flatnonzero(starts & chosen) + _WINDOW))


def slots(prompt: Prompt, reply: Reply | Tokens | None = None) -> list[Slot]:
    """With `reply`, a chat as the next turn should repeat it."""
    match prompt:
        case Text(text):
            return [Slot("prompt", RAW, text)]
        case Tokens(ids):
            return [Slot("prompt_token_ids", RAW, " ".join(map(str, ids)), editable=False)]
        case Chat(messages):
            if isinstance(reply, Reply):
                messages = (*messages, {**reply.message, "role": "assistant", LOGGED_AT: "the reply"})
            return [slot for at, message in enumerate(messages) for slot in _message_slots(message, at)]
        case _:
            return []


def _message_slots(message: Message, at: int) -> Iterator[Slot]:
    where, role = message.get(LOGGED_AT) or f"messages[{at}].content", str(message.get("role"))
    owner = where.rpartition(".")[0] or where
    if reasoning := message.get("reasoning") or message.get("reasoning_content"):
        yield Slot(f"{owner}.reasoning", role, str(reasoning), at, editable=False)
    content = message.get("content") or ""
    if isinstance(content, list):
        yield from (Slot(where, role, part["text"], at, number) for number, part in enumerate(content))
    elif content:
        yield Slot(where, role, content, at)
    for call in message.get("tool_calls") or ():
        function = call["function"]
        yield Slot(f"{owner}.tool_calls", role, f"{function['name']} {_arguments(function)}", at, editable=False)


def _arguments(function: Message) -> str:
    """As the server reads them, so that their spacing is no difference."""
    arguments = function.get("arguments")
    try:
        return json.dumps(json.loads(arguments) if isinstance(arguments, str) else arguments, ensure_ascii=False)
    except (ValueError, RecursionError):
        return "{}"


def rewrite(prompt: Prompt, texts: Mapping[Slot, str]) -> Prompt:
    """The prompt with these slots' texts replaced. A part or a message left empty is removed."""
    texts = {slot: text for slot, text in texts.items() if slot.editable and text != slot.text}
    if not texts:
        return prompt
    if isinstance(prompt, Text):
        return replace(prompt, text=next(iter(texts.values())))
    assert isinstance(prompt, Chat)
    messages: list[Message | None] = list(prompt.messages)
    for at in {slot.message for slot in texts}:
        new = {slot.part: text for slot, text in texts.items() if slot.message == at}
        message = prompt.messages[at]
        content: object = new.get(None)
        if content is None:
            parts = (new.get(number, part["text"]) for number, part in enumerate(message["content"]))
            content = [{"type": "text", "text": text} for text in parts if text]
        keep = content or message.get("tool_calls") or message.get("role") == "tool"
        messages[at] = {**message, "content": content} if keep else None
    return replace(prompt, messages=tuple(message for message in messages if message))


def append(prompt: Prompt, text: str, message: int | None = None) -> Prompt:
    """The prompt with `text` on a line of its own at the end of a message: the last, unless one is given.

    It goes before whatever the model is to continue: a closing cue, or the start of its reply.
    """
    candidates = [
        slot
        for slot in slots(prompt)
        if slot.editable and slot.role != "assistant" and (message is None or slot.message <= message)
    ]
    if isinstance(prompt, Chat) and (not candidates or (message is None and candidates[-1].role in SYSTEM_ROLES)):
        at = len(prompt.messages) - any(last.get("role") == "assistant" for last in prompt.messages[-1:])
        added = {"role": "user", "content": text}
        return replace(prompt, messages=(*prompt.messages[:at], added, *prompt.messages[at:]))
    last = candidates[-1]
    cue = _CUE.search(last.text, max(len(last.text) - _LONGEST_CUE, 0))
    body, end = (last.text[: cue.start()], cue[0]) if cue else (last.text, "")
    return rewrite(prompt, {last: body + ("" if body.endswith("\n") else "\n") + text + end})
