"""A chat as a hosted cache sees it: a list of blocks, tools first, some of which are marked."""

import json
from collections.abc import Iterator, Sequence
from enum import Enum, IntEnum, auto
from itertools import chain, count, repeat, takewhile

from msgspec import Struct
from msgspec.structs import replace

from engine.text.chat import Chat, Message, content_text
from engine.text.shared import once
from inspector.diagnosis.document import arguments_of
from inspector.logs.formats.marks import address, is_system
from inspector.logs.request import Breakpoint, Request


class PromptPart(IntEnum):
    TOOLS = 0
    SYSTEM = 1
    MESSAGES = 2


class BlockKind(Enum):
    TOOL = auto()
    TEXT = auto()
    THINKING = auto()
    CALL = auto()
    RESULT = auto()


class ContentBlock(Struct, frozen=True, gc=False):
    text: str
    kind: BlockKind
    section: PromptPart
    role: str = ""
    # Its message, from 0. A tool has none, and its number stands in `part`.
    message: int | None = None
    part: int | None = None
    call: int | None = None
    is_last: bool = False

    @property
    def opening(self) -> str:
        """What tells it from a block of another sort with the same text."""
        return f"\n[{self.role if self.kind is BlockKind.TEXT else self.kind.name.lower()}] "

    @property
    def where(self) -> str:
        if self.message is None:
            return f"tools[{self.part}]"
        return "system" if self.section is PromptPart.SYSTEM else f"{self.role} {self.kind.name.lower()}"


def blocks_of(chat: Chat) -> list[ContentBlock]:
    last, top = len(chat.tools) - 1, len(list(takewhile(is_system, chat.messages)))
    of_tools = (_tool_block(tool, at, at == last) for at, tool in enumerate(chat.tools))
    sections = chain(repeat(PromptPart.SYSTEM, top), repeat(PromptPart.MESSAGES))
    return [*filter(None, of_tools), *chain.from_iterable(map(_message_blocks, chat.messages, count(), sections))]


@once
def _tool_block(tool: Message, at: int, is_last: bool) -> ContentBlock | None:
    """Until a search finds it, a deferred tool is no part of the prompt."""
    if tool["function"].get("defer_loading"):
        return None
    text = json.dumps(tool["function"], ensure_ascii=False)
    return ContentBlock(text, BlockKind.TOOL, PromptPart.TOOLS, part=at, is_last=is_last)


@once
def _message_blocks(message: Message, at: int, section: PromptPart) -> tuple[ContentBlock, ...]:
    role = str(message.get("role"))
    blocks = [ContentBlock(text, kind, section, role, at, part, call) for text, kind, part, call in _pieces(message)]
    return (*blocks[:-1], replace(blocks[-1], is_last=True)) if blocks else ()


def blocks_as_sent(request: Request) -> list[ContentBlock]:
    """In the order in which its provider gives them to the model."""
    blocks = blocks_of(request.prompt) if isinstance(request.prompt, Chat) else []
    if request.hosted and request.hosted.tools_after_system:
        blocks.sort(key=lambda block: block.section is not PromptPart.SYSTEM)
    return blocks


def _pieces(message: Message) -> Iterator[tuple[str, BlockKind, int | None, int | None]]:
    content = message.get("content") or ""
    if reasoning := message.get("reasoning") or message.get("reasoning_content"):
        yield str(reasoning), BlockKind.THINKING, None, None
    if message.get("role") == "tool":
        yield f"{message.get('tool_call_id', '')} {content_text(content)}", BlockKind.RESULT, None, None
        return
    for at, text in enumerate([content] if isinstance(content, str) else [part["text"] for part in content]):
        if text:
            yield text, BlockKind.TEXT, at, None
    for at, call in enumerate(message.get("tool_calls") or ()):
        yield (
            f"{call.get('id', '')} {call['function']['name']} {arguments_of(call['function'])}",
            BlockKind.CALL,
            None,
            at,
        )


def block_at(point: Breakpoint, chat: Chat, blocks: Sequence[ContentBlock]) -> int | None:
    """The block that a breakpoint is on. If a fix removed its part, the last block of its message, or of one before."""
    if point.message is None:
        candidates = [at for at, block in enumerate(blocks) if block.message is None]
    else:
        number = point.message if point.message >= 0 else point.message + len(chat.messages)
        section = PromptPart.SYSTEM if point.message >= 0 else PromptPart.MESSAGES
        before = [
            at for at, b in enumerate(blocks) if b.message is not None and b.message <= number and b.section <= section
        ]
        candidates = [at for at in before if blocks[at].message == blocks[before[-1]].message]
    candidates = [at for at in candidates if blocks[at].kind is not BlockKind.THINKING]
    is_inner = point.part is not None or point.call is not None
    exact = (at for at in candidates if is_inner and (blocks[at].part, blocks[at].call) == (point.part, point.call))
    return next(exact, candidates[-1] if candidates else None)


def breakpoint_on(block: ContentBlock, chat: Chat, ttl: str | None) -> Breakpoint:
    message = None if block.message is None else address(chat, block.message)
    return Breakpoint(message, ttl=ttl) if block.is_last else Breakpoint(message, block.part, block.call, ttl)
