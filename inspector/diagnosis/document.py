"""A request as the texts that its author controls, cut into pieces that can be compared."""

import json
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain, pairwise, takewhile

from msgspec import Struct
from msgspec.structs import replace

from engine.text.chat import Chat, Message
from engine.text.memo import by_text
from inspector.diagnosis.windows import word_cuts
from inspector.logs.request import LOGGED_AT, Prompt, Reply, Request, Text, Tokens

SYSTEM_ROLES = ("system", "developer")
# The role of a raw prompt's only text field.
RAW = "prompt"

_SENTENCE_END = re.compile(r"[.!?。！？\n](?:(?<=[。！？\n])\s*|\s+)")
_LINE_END = re.compile(r"\n\s*")
# A bullet, a numbered label such as `Step 3:`, or the sign after the first word of a path, a setting or a speaker.
_ENTRY = re.compile(r"\s*(?:(?P<label>[-*•]|\W?[^\W\d]*\W?\d+\W)|[\w.-]*(?P<sign>/| ?=|:))")
_LONG_PIECE = 300
# What asks for the answer at the end of a prompt: `Answer:`, or a chat template's closing tokens.
_CUE = re.compile(r"(?:\s*(?:<[|｜][^<>]{1,30}>\w{0,12}|<\w+_of_turn>\w{0,12}|\[/INST\])|\n[^\n]{1,24}[:：])+\s*\Z")
_LONGEST_CUE = 200
# How any cue ends. This is far quicker to rule out.
_CUE_END = re.compile(r"(?:>\w{0,12}|[\]:：])\Z")
_ASCII_SPACES = bytes(code for code in range(128) if chr(code).isspace())
_BESIDE_CONTENT = frozenset({"reasoning", "reasoning_content", "tool_calls"})


class TextField(Struct, frozen=True):
    """One text of a request: a message's content or a part of it, its reasoning, a tool call, or a raw prompt."""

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
    if text.isascii():
        return text.encode().translate(None, _ASCII_SPACES).decode()
    return unicodedata.normalize("NFC", "".join(text.split()))


def lines(text: str) -> list[str]:
    return _split(text, _LINE_END) if "\n" in text else [text]


def list_marker(line: str) -> str:
    """Equal for the entries of one list, and empty for a line that is no entry."""
    found = _ENTRY.match(line)
    return re.sub(r"\d+", "0", found["label"] or found["sign"]) if found else ""


def _split(text: str, end: re.Pattern[str]) -> list[str]:
    ends = [0, *map(re.Match.end, end.finditer(text)), len(text)]
    return [text[start:stop] for start, stop in pairwise(ends) if start < stop]


@by_text(4_000_000)
def pieces(text: str) -> tuple[Piece, ...]:
    """Sentences and lines, which join to the text again. Cuts depend on content, so an edit moves no other cut."""
    if len(split := lines(text)) > 1:
        # A line at a time, so that a text of which one line varies is not cut whole again.
        return tuple(chain.from_iterable(map(pieces, split)))
    found = []
    for sentence in _split(text, _SENTENCE_END):
        if (size := size_of(sentence)) <= _LONG_PIECE:
            found.append(Piece(sentence, squeeze(sentence), size))
            continue
        for start, end in pairwise([0, *word_cuts(sentence), len(sentence)]):
            part = sentence[start:end]
            found.append(Piece(part, squeeze(part), size_of(part), end == len(sentence)))
    return tuple(found)


def keys_and_sizes(text: str) -> list[tuple[str, int]]:
    """The key and size of each piece. One line of plain sentences, as most messages are, is cut without a regex."""
    if text.isascii() and text.isprintable() and "  " not in text:
        sentences = text.replace(". ", ". \n").replace("? ", "? \n").replace("! ", "! \n").splitlines()
        if max(map(len, sentences), default=0) <= _LONG_PIECE:
            return [(sentence.replace(" ", ""), len(sentence)) for sentence in sentences]
    return [(piece.key, piece.size) for piece in pieces(text)]


def text_fields(prompt: Prompt, reply: Reply | Tokens | None = None) -> list[TextField]:
    """A `reply` is added as a chat's last message, which gives the chat as the next turn should repeat it."""
    match prompt:
        case Text(text) | Tokens(text=str(text)):
            return [TextField("prompt", RAW, text)]
        case Chat(messages):
            if isinstance(reply, Reply):
                messages = (*messages, {**reply.message, "role": "assistant", LOGGED_AT: "the reply"})
            return [field for at, message in enumerate(messages) for field in _message_fields(message, at)]
        case _:
            return []


def opening_lines(prompt: Prompt) -> list[str]:
    """The sentences of its system prompt, or of a raw prompt."""
    opening = (field for field in text_fields(prompt) if field.role in (*SYSTEM_ROLES, RAW) and field.editable)
    return [piece.text.strip() for field in opening for piece in pieces(field.text)]


def telling_line(first: Prompt, last: Prompt, others: Iterable[Prompt]) -> str | None:
    """A line by which to know an application: its first and last prompt have it, and if possible the others lack it."""
    common, in_others = set(opening_lines(last)), {line for other in others for line in opening_lines(other)}
    lines = [line for line in opening_lines(first) if len(line.encode(errors="replace")) > 12 and line in common]
    return min(lines, key=in_others.__contains__, default=None)


def texts_in(messages: Iterable[Message]) -> list[str]:
    """The texts of their fields. This is quicker than `text_fields`."""
    texts = []
    for message in messages:
        if isinstance(content := message.get("content"), str) and _BESIDE_CONTENT.isdisjoint(message):
            if content:
                texts.append(content)
        else:
            texts += [field.text for field in _message_fields(message, 0)]
    return texts


def _message_fields(message: Message, at: int) -> Iterator[TextField]:
    where, role = message.get(LOGGED_AT) or f"messages[{at}].content", str(message.get("role"))
    owner = where.rpartition(".")[0] or where
    if reasoning := message.get("reasoning") or message.get("reasoning_content"):
        yield TextField(f"{owner}.reasoning", role, str(reasoning), at, editable=False)
    content = message.get("content") or ""
    if isinstance(content, list):
        yield from (TextField(where, role, part["text"], at, number) for number, part in enumerate(content))
    elif content:
        yield TextField(where, role, content, at)
    for call in message.get("tool_calls") or ():
        function = call["function"]
        yield TextField(f"{owner}.tool_calls", role, f"{function['name']} {arguments_of(function)}", at, editable=False)


def arguments_of(function: Message) -> str:
    """As the server reads them, so that their spacing is no difference."""
    arguments = function.get("arguments")
    try:
        return _respaced(arguments) if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    except (ValueError, RecursionError):
        return "{}"


@by_text(2_000_000)
def _respaced(arguments: str) -> str:
    return json.dumps(json.loads(arguments), ensure_ascii=False)


def rewrite(prompt: Prompt, texts: Mapping[TextField, str]) -> Prompt:
    """The prompt with these fields' texts replaced. A part or a message left empty is removed."""
    texts = {field: text for field, text in texts.items() if field.editable and text != field.text}
    if not texts:
        return prompt
    if not isinstance(prompt, Chat):
        # Text that was decoded from ids has its special tokens already.
        return Text(next(iter(texts.values())), isinstance(prompt, Text) and prompt.add_special_tokens)
    messages: list[Message | None] = list(prompt.messages)
    for at in {field.message for field in texts}:
        new = {field.part: text for field, text in texts.items() if field.message == at}
        message = prompt.messages[at]
        content: object = new.get(None)
        if content is None:
            parts = (new.get(number, part["text"]) for number, part in enumerate(message["content"]))
            content = [{"type": "text", "text": text} for text in parts if text]
        keep = content or message.get("tool_calls") or message.get("role") == "tool"
        messages[at] = {**message, "content": content} if keep else None
    return replace(prompt, messages=tuple(message for message in messages if message))


def rewrite_fields(requests: Iterable[Request], new_text: Callable[[TextField], str]) -> list[Prompt]:
    """Their prompts, with the text of each field replaced."""
    return [rewrite(r.prompt, {field: new_text(field) for field in text_fields(r.prompt)}) for r in requests]


def rewrite_chats(requests: Iterable[Request], new_chat: Callable[[Chat], Chat]) -> list[Prompt]:
    """Their prompts, with each chat replaced. Raw prompts stay as they are."""
    return [new_chat(r.prompt) if isinstance(r.prompt, Chat) else r.prompt for r in requests]


def split_cue(text: str) -> tuple[str, str]:
    """Splits off what asks for the answer at the end of a prompt, such as `Answer:`."""
    cue = _CUE_END.search(text.rstrip()[-13:]) and _CUE.search(text, max(len(text) - _LONGEST_CUE, 0))
    return (text[: cue.start()], cue[0]) if cue else (text, "")


def last_input(prompt: Prompt) -> int:
    """The place of the last message that is not the model's, counted from the end of the system prompt."""
    if not isinstance(prompt, Chat):
        return 0
    roles = [message.get("role") for message in prompt.messages]
    roles = roles[system_length(roles) :]
    inputs = (at for at in reversed(range(len(roles))) if roles[at] not in ("assistant", *SYSTEM_ROLES))
    return next(inputs, 0)


def system_length(roles: Iterable[object]) -> int:
    """How many of the leading roles are those of a system prompt."""
    return len(list(takewhile(SYSTEM_ROLES.__contains__, roles)))


def append(prompt: Prompt, text: str, place: int) -> Prompt:
    """The prompt with `text` on a line of its own at the end of a message, which is counted as `last_input` does.

    It goes before whatever the model is to continue: a closing cue, or the start of its reply.
    """
    if not isinstance(prompt, Chat):
        [field] = text_fields(prompt)
        return rewrite(prompt, {field: _ended_with(field.text, text)})
    messages, at = list(prompt.messages), system_length(message.get("role") for message in prompt.messages) + place
    if at >= len(messages) or messages[at].get("role") == "assistant":
        messages.insert(at, {"role": "user", "content": text})
    elif isinstance(content := messages[at].get("content") or "", list):
        messages[at] = {**messages[at], "content": [*content, {"type": "text", "text": text}]}
    else:
        messages[at] = {**messages[at], "content": _ended_with(content, text)}
    return replace(prompt, messages=tuple(messages))


def _ended_with(whole: str, text: str) -> str:
    body, cue = split_cue(whole)
    return body + ("" if body.endswith("\n") or not body else "\n") + text + cue
