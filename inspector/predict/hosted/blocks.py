"""A chat as a hosted cache sees it: a list of blocks, tools first, some of which are marked."""

import json
from collections.abc import Iterator, Sequence
from enum import Enum, IntEnum, auto
from typing import NamedTuple

from engine.text.chat import Chat, Message, content_text
from inspector.diagnosis.document import arguments_of
from inspector.logs.formats.marks import address, is_system
from inspector.logs.request import Breakpoint


class Section(IntEnum):
    TOOLS = 0
    SYSTEM = 1
    MESSAGES = 2


class Kind(Enum):
    TOOL = auto()
    TEXT = auto()
    THINKING = auto()
    CALL = auto()
    RESULT = auto()


class Block(NamedTuple):
    text: str
    kind: Kind
    section: Section
    role: str = ""
    # Its message, from 0. A tool has none, and its number stands in `part`.
    message: int | None = None
    part: int | None = None
    call: int | None = None
    is_last: bool = False

    @property
    def opening(self) -> str:
        """What tells it from a block of another sort with the same text."""
        return f"\n[{self.role if self.kind is Kind.TEXT else self.kind.name.lower()}] "

    @property
    def where(self) -> str:
        if self.message is None:
            return f"tools[{self.part}]"
        return "system" if self.section is Section.SYSTEM else f"{self.role} {self.kind.name.lower()}"


def blocks_of(chat: Chat) -> list[Block]:
    blocks = [
        Block(
            json.dumps(tool["function"], ensure_ascii=False),
            Kind.TOOL,
            Section.TOOLS,
            part=at,
            is_last=at == len(chat.tools) - 1,
        )
        for at, tool in enumerate(chat.tools)
        # Until a search finds it, a deferred tool is no part of the prompt.
        if not tool["function"].get("defer_loading")
    ]
    section = Section.SYSTEM
    for at, message in enumerate(chat.messages):
        section = section if is_system(message) else Section.MESSAGES
        if own := [
            Block(text, kind, section, str(message.get("role")), at, part, call)
            for text, kind, part, call in _pieces(message)
        ]:
            blocks += [*own[:-1], own[-1]._replace(is_last=True)]
    return blocks


def _pieces(message: Message) -> Iterator[tuple[str, Kind, int | None, int | None]]:
    content = message.get("content") or ""
    if reasoning := message.get("reasoning") or message.get("reasoning_content"):
        yield str(reasoning), Kind.THINKING, None, None
    if message.get("role") == "tool":
        yield f"{message.get('tool_call_id', '')} {content_text(content)}", Kind.RESULT, None, None
        return
    texts = [content] if isinstance(content, str) else (part["text"] for part in content)
    yield from ((text, Kind.TEXT, at, None) for at, text in enumerate(texts) if text)
    for at, call in enumerate(message.get("tool_calls") or ()):
        yield f"{call.get('id', '')} {call['function']['name']} {arguments_of(call['function'])}", Kind.CALL, None, at


def block_at(mark: Breakpoint, chat: Chat, blocks: Sequence[Block]) -> int | None:
    """The block that a mark is on. If a fix removed its part, the last block of its message, or of one before."""
    if mark.message is None:
        own = [at for at, block in enumerate(blocks) if block.message is None]
    else:
        number = mark.message + len(chat.messages) * (mark.message < 0)
        section = Section.SYSTEM if mark.message >= 0 else Section.MESSAGES
        before = [
            at for at, b in enumerate(blocks) if b.message is not None and b.message <= number and b.section <= section
        ]
        own = [at for at in before if blocks[at].message == blocks[before[-1]].message]
    own = [at for at in own if blocks[at].kind is not Kind.THINKING]
    is_inner = mark.part is not None or mark.call is not None
    exact = (at for at in own if is_inner and (blocks[at].part, blocks[at].call) == (mark.part, mark.call))
    return next(exact, own[-1] if own else None)


def mark_on(block: Block, chat: Chat, ttl: str | None) -> Breakpoint:
    message = None if block.message is None else address(chat, block.message)
    return Breakpoint(message, ttl=ttl) if block.is_last else Breakpoint(message, block.part, block.call, ttl)
