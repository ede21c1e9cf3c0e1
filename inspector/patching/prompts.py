"""Writes a fixed chat into its body. What the fix left alone stays as it was sent, wherever it now stands."""

import json
import re
from collections import ChainMap, defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

from msgspec.structs import replace

from engine.text.chat import TOOL_REFERENCE, Chat, Message, content_text
from inspector.logs.fields import Fields, mapping, unquoted
from inspector.logs.formats.anthropic import TOOL_CHANGES
from inspector.logs.formats.content import STAND_IN, text_part
from inspector.logs.formats.marks import MARK, is_system
from inspector.logs.request import LOGGED_AT, Provider, Request, Text
from inspector.patching.dialects import Dialect, Items, Ollama
from inspector.patching.paths import JsonPath, first_path, get, put, unmarked
from inspector.predict.hosted.blocks import BlockKind, ContentBlock, block_at, blocks_of

# For each message, or None for the tools: the blocks that have a breakpoint, each with its lifetime.
Marks = dict[int | None, list[tuple[ContentBlock, str | None]]]


class Sent:
    """Messages, media and tools as they were sent, by what they read as. A fix may take them from another request."""

    def __init__(self, dialect: Dialect) -> None:
        self.dialect = dialect
        self.messages: dict[Hashable, Items] = {}
        self.media: dict[str, Any] = {}
        self.tools: dict[str, Fields] = {}

    def add_body(self, body: Fields, chat: Chat) -> None:
        for message, items in zip(chat.messages, _split(body, self.dialect), strict=True):
            self.add_message(message, items)
        for tool, sent in zip(chat.tools, _tools_of(body, self.dialect), strict=True):
            self.tools.setdefault(json.dumps(tool), sent)
            self.tools.setdefault(str(tool["function"].get("name")), sent)

    def add_message(self, message: Message, items: Items) -> None:
        keys = _keys(message)
        if keys[1] in self.messages:
            # One copy serves all the turns that repeat it.
            items = self.messages[keys[1]]
        elif items and isinstance(blocks := get(items, self.dialect.content(items)), list):
            texts = zip(map(self.dialect.text_of, blocks), map(unmarked, blocks), strict=True)
            self.media |= {_name(text): block for text, block in texts if text and STAND_IN.fullmatch(text)}
        for key in keys:
            self.messages.setdefault(key, items)


def chat_of(request: Request) -> Chat:
    """With the system prompt in its blocks, as the breakpoints have it."""
    chat, parts = request.prompt, request.hosted.system_parts if request.hosted else ()
    if isinstance(chat, Text):
        return Chat(({"role": "user", "content": chat.text},))
    assert isinstance(chat, Chat)
    first = chat.messages[0]
    if len(parts) > 1 and is_system(first) and isinstance(first["content"], str):
        system = {**first, "content": list(map(text_part, _cut(first["content"], parts, "")))}
        return replace(chat, messages=(system, *chat.messages[1:]))
    return chat


def marks_of(request: Request, chat: Chat) -> Marks:
    points, marks = request.hosted.breakpoints if request.hosted else (), defaultdict(list)
    blocks = blocks_of(chat) if points else []
    for at, ttl in sorted(
        {block_at(point, chat, blocks): point.ttl for point in points}.items(), key=lambda p: p[0] or 0
    ):
        if at is not None:
            number = blocks[at].message
            marks[number - 1 if number and _lists_tools(chat.messages[number]) else number].append((blocks[at], ttl))
    return marks


def _lists_tools(message: Message) -> bool:
    """Whether it is the second message that the result of a tool search reads as."""
    content = message.get("content")
    return message.get("role") == "tool" and isinstance(content, list) and get(content, [0, "type"]) == TOOL_REFERENCE


class PromptWriter:
    """For one body, which read as `old` with `old_marks`."""

    def __init__(self, body: Fields, old: Chat, old_marks: Marks, others: Sent, provider: Provider | None) -> None:
        self._body, self._old, self._old_marks = body, old, old_marks
        self._dialect, self._others, self._provider = others.dialect, others, provider
        self._own = Sent(others.dialect)
        self._own.add_body(body, old)

    def with_messages(self, body: Fields, messages: Sequence[tuple[Message, Any]]) -> Fields:
        """Each message comes with its marks."""
        dialect, split = self._dialect, _split(self._body, self._dialect)
        own: dict[Hashable, int] = {}
        for at, message in enumerate(self._old.messages):
            for key in _keys(message):
                own.setdefault(key, at)
        written = [self._message(message, marks, own, split) for message, marks in messages]
        if json.dumps([items for items, _ in written]) == json.dumps(split):
            return body
        system_path, path = _system_path(self._body, dialect), first_path(self._body, *dialect.messages)
        if dialect.has_system_apart or get(self._body, system_path):
            content = get(written[0][0], dialect.content(written[0][0])) if is_system(messages[0][0]) else None
            # `instructions` takes only a string. A system prompt with a breakpoint has to be the first input.
            if content is not None and (isinstance(content, str) or list(system_path) != ["instructions"]):
                body, written = put(body, system_path, content), written[1:]
            else:
                body = put(body, [step for step in system_path if step != "parts"], None)
        turns = set(map(id, get(self._body, path) or ()))
        items = dialect.joined(
            [(items, at is not None and turns.issuperset(map(id, split[at]))) for items, at in written]
        )
        is_string = isinstance(unquoted(get(body, path)), str) and len(items) == 1
        content = get(items, dialect.content(items)) if is_string else None
        return put(body, path, content if isinstance(content, str) else items)

    def _message(
        self, message: Message, marks: Any, own: dict[Hashable, int], split: list[Items]
    ) -> tuple[Items, int | None]:
        """Its items, and its place in the body if it had one."""
        keys = _keys(message)
        key = next((key for key in keys if key in own or key in self._others.messages), None)
        at = own.get(key)
        items = split[at] if at is not None else self._others.messages[key] if key else self._dialect.empty(message)
        if _lists_tools(message) and (not items or key not in keys[:2]):
            # They are in the result before this. Only text that a fix added to them is left to write.
            added = [part for part in message["content"] if part["type"] != TOOL_REFERENCE]
            turn = {"role": "user", "content": added}
            return self._with_content(self._dialect.empty(turn), turn) if added else [], None
        edited = items if key in keys[:2] else self._with_content(items, message)
        if at is not None and places(self._old_marks.get(at, ())) == places(marks):
            before, after = (get(some, self._dialect.content(some)) for some in (items, edited))
            if not marks or isinstance(after, str) or len(before or ()) == len(after or ()):
                return edited, at
        edited = unmarked(edited)
        for block, ttl in reversed(marks):
            edited = self._marked(edited, block, ttl)
        return edited, at

    def _with_content(self, items: Items, message: Message) -> Items:
        dialect, content, role = self._dialect, message.get("content") or "", message.get("role")
        given = get(items, path := dialect.content(items))
        if isinstance(dialect, Ollama):
            # Its images stand beside the text.
            return put(items, path, STAND_IN.sub("", content_text(content)).removeprefix("\n"))
        if not (content or given):
            return items
        blocks = given if isinstance(given, list) else [given] if isinstance(given, dict) else []
        old = {at: text for at, block in enumerate(blocks) if (text := dialect.text_of(block)) is not None}
        if not isinstance(content, str):
            texts = [_without_loaded_tool(part["text"]) for part in content]
        elif len(old) > 1 or any(get(blocks[at], ["text"]) is None for at in old):
            texts = _cut(content, list(old.values()), "\n")
        else:
            texts = [content]
        texts = [piece for text in texts for piece in _cut(text, [m[0] for m in STAND_IN.finditer(text)], "\n")]
        known = ChainMap({_name(text): blocks[at] for at, text in old.items()}, self._own.media, self._others.media)
        is_string = not blocks and (dialect.takes_strings or given)
        if is_string and isinstance(content, str) and not any(_name(text) in known for text in texts):
            return put(items, path, content)
        spare = iter([blocks[at] for at, text in old.items() if text not in texts])
        new = [known.get(_name(text)) or dialect.with_text(next(spare, None), text, role) for text in texts]
        # Thinking and calls keep their places among the texts.
        placed, last = list[Any](), max(old, default=-1)
        for at, block in enumerate(blocks):
            taken = len(new) if at == last else 1
            placed += new[:taken] if at in old else [block]
            new = new[taken:] if at in old else new
        return put(items, path, placed + new)

    def _marked(self, items: Items, block: ContentBlock, ttl: str | None) -> Items:
        dialect = self._dialect
        path = dialect.call(items, block.call or 0) if block.kind is BlockKind.CALL else dialect.result(items)
        if path is None:
            blocks = get(items, path := dialect.content(items))
            if not (blocks and isinstance(blocks, list)):
                items = put(items, path, blocks := [dialect.text(str(blocks or ""), block.role)])
            texts = [at for at, one in enumerate(blocks) if dialect.text_of(one) is not None]
            path = (*path, texts[-1 if block.part is None else min(block.part, len(texts) - 1)])
        marked = dialect.marked(get(items, path[:-1]), int(path[-1]), self._mark(ttl))
        return put(items, path[:-1], marked)

    def _mark(self, ttl: str | None) -> Fields:
        lifetime = {"ttl": ttl} if ttl else {}
        if self._provider is Provider.OPENAI:
            return {"prompt_cache_breakpoint": {"mode": "explicit", **lifetime}}
        return {MARK: {"type": "ephemeral", **lifetime}}

    def with_tools(self, body: Fields, tools: Sequence[Fields], marks: Any) -> Fields:
        written = [unmarked(self._tool(tool)) for tool in tools]
        for block, ttl in reversed(marks):
            written = self._dialect.marked(written, block.part, self._mark(ttl))
        return put(body, first_path(body, *self._dialect.tools), self._dialect.tool_field(written) or None)

    def _tool(self, tool: Fields) -> Any:
        function, dialect = tool["function"], self._dialect
        sent = ChainMap(self._own.tools, self._others.tools)
        if exact := sent.get(json.dumps(tool)):
            return exact
        # A provider's own tool was kept as its JSON.
        if "type" in (given := mapping(function.get("description"))):
            return given
        if not (same_name := sent.get(str(function.get("name")))):
            return dialect.tool({key: value for key, value in function.items() if value is not None})
        path = dialect.function(same_name)
        edited = put(same_name, [*path, "description"], function.get("description"))
        return put(edited, [*path, *dialect.schema(get(same_name, path))], function.get("parameters"))


def message_key(message: Message) -> Hashable:
    """Equal for messages that read the same."""
    return _keys(message)[1]


def _keys(message: Message) -> list[Hashable]:
    """Best first: the same message at the same place, or at any; then one that had another content."""
    rest = json.dumps({key: value for key, value in message.items() if key not in ("content", LOGGED_AT)})
    content, place = message.get("content") or "", message.get(LOGGED_AT)
    texts = content if isinstance(content, str) else tuple(part["text"] for part in content)
    has_ids = "tool_call_id" in message or "tool_calls" in message
    return [(rest, texts, place), (rest, texts), (rest, None, place), *([rest] if has_ids else [])]


def places(marks: Any) -> list[object]:
    return [(block.kind, block.part, block.call, ttl) for block, ttl in marks]


def _system_path(body: Fields, dialect: Dialect) -> JsonPath:
    """Gemini's SDKs take a string in place of the parts."""
    return first_path(body, *dialect.system, *(path[:-1] for path in dialect.system if len(path) > 1))


def _split(body: Fields, dialect: Dialect) -> list[Items]:
    """The items of each message that the body reads as."""
    system, given = get(body, _system_path(body, dialect)), unquoted(get(body, first_path(body, *dialect.messages)))
    items = given if isinstance(given, list) else [{"role": "user", "content": given}] if given else []
    opening = [[{"role": "system", "content": system}]] if system else []
    return [*opening, *dialect.split(items)]


def _tools_of(body: Fields, dialect: Dialect) -> Items:
    return dialect.tool_list(unquoted(get(body, first_path(body, *dialect.tools))) or [])


def _name(text: str) -> str:
    """Of the image or file that it stands in for. Any other text is its own name."""
    return found[1] if (found := STAND_IN.fullmatch(text)) else text


def _without_loaded_tool(text: str) -> str:
    """A tool change reads as a line of its JSON, and then the tool that it loads."""
    line = text.partition("\n")[0]
    return line if re.match(rf'\{{"type": "({"|".join(TOOL_CHANGES)})"', line) else text


def _cut(text: str, parts: Sequence[str], separator: str) -> list[str]:
    """A text that was joined from these parts and then edited, cut around each part that it still has whole."""
    pieces, done = list[str](), 0
    for part in filter(None, parts):
        if (start := text.find(part, done)) >= 0:
            gap = text[done:start].removesuffix(separator)
            pieces += [gap.removeprefix(separator) if done else gap, part]
            done = start + len(part)
    pieces.append(text[done:].removeprefix(separator) if done else text)
    return list(filter(None, pieces))
