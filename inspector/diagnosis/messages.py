"""A chat's messages in the form that they are compared in, and whether two are versions of one message."""

from difflib import SequenceMatcher
from typing import NamedTuple

from msgspec import Struct

from engine.text.chat import Chat, Message, content_text
from inspector.diagnosis.document import SYSTEM_ROLES, arguments_of, pieces, size_of, squeeze
from inspector.diagnosis.excerpt import shared_ends
from inspector.logs.request import LOGGED_AT, Reply

# A clock, a counter or a marker such as "[truncated]" fits in this many characters.
_SHORT_VALUE = 32
# Up to this length, two texts are also searched for a common stretch of words. That search is quadratic.
_SEARCHED = 1500


class ToolCall(NamedTuple):
    name: str
    arguments: str


class ParsedMessage(Struct, frozen=True, eq=False):
    raw: Message
    at: int
    # The path of its text in the log's record.
    where: str
    role: str
    text: str
    calls: tuple[ToolCall, ...]
    reasoning: str
    # Of its calls, or of the call that it answers.
    ids: tuple[str, ...]

    @property
    def is_system(self) -> bool:
        return self.role in SYSTEM_ROLES

    @property
    def content(self) -> object:
        """What makes it the same message, whatever became of its reasoning and ids."""
        return self.role, self.text, self.calls

    @property
    def body(self) -> str:
        """Its text and calls as one text."""
        if not self.calls:
            return self.text
        return "\n".join(filter(None, (self.text, *(f"{name} {arguments}" for name, arguments in self.calls))))

    def field(self, name: str) -> str:
        """The path of another of its fields."""
        return f"{self.where.rpartition('.')[0] or self.where}.{name}"

    def says_the_same(self, other: "ParsedMessage") -> bool:
        same_extras = self.reasoning == other.reasoning and self.ids == other.ids
        return same_extras and self.raw.get("name") == other.raw.get("name") and self.content == other.content


def parse(chat: Chat) -> list[ParsedMessage]:
    return [_parse(message, at) for at, message in enumerate(chat.messages)]


def parse_reply(reply: Reply, at: int) -> ParsedMessage:
    return _parse({**reply.message, "role": "assistant", LOGGED_AT: f"messages[{at}].content"}, at)


def _parse(message: Message, at: int) -> ParsedMessage:
    calls, answers = message.get("tool_calls") or (), message.get("tool_call_id")
    return ParsedMessage(
        message,
        at,
        message.get(LOGGED_AT) or f"messages[{at}].content",
        str(message.get("role")),
        content_text(message.get("content") or ""),
        tuple(ToolCall(str(call["function"]["name"]), arguments_of(call["function"])) for call in calls)
        if calls
        else (),
        str(message.get("reasoning") or message.get("reasoning_content") or message.get("thinking") or ""),
        tuple(str(call.get("id", "")) for call in calls) if calls else (str(answers),) if answers else (),
    )


def are_alike(a: ParsedMessage, b: ParsedMessage) -> bool:
    """Half of the shorter one is in the other."""
    if a.role != b.role:
        return False
    unshared, shared = _unshared_and_shared(a.body, b.body)
    return unshared <= shared


def is_same_message(a: ParsedMessage, b: ParsedMessage) -> bool:
    """The other has all of the shorter one, but for a value. Two questions in one long template are not the same."""
    unshared, shared = _unshared_and_shared(a.body, b.body)
    return a.role == b.role and unshared <= min(_SHORT_VALUE, shared)


def _unshared_and_shared(a: str, b: str) -> tuple[int, int]:
    """How much of the shorter text the other lacks, and how much it has."""
    short, long = sorted((a, b), key=len)
    if short in long:
        return (0, len(short)) if short or not long else (1, 0)
    if squeeze(short) == squeeze(long) or (len(short) == len(long) and sorted(short) == sorted(long)):
        return 0, len(short)
    long_keys = {piece.key for piece in pieces(long)}
    in_pieces = sum(piece.size for piece in pieces(short) if piece.key in long_keys) * len(short) // size_of(short)
    shared = max(in_pieces, sum(shared_ends(short, long)))
    if len(short) - shared > _SHORT_VALUE and len(long) <= _SEARCHED:
        words = short.split()
        start, _, length = SequenceMatcher(None, words, long.split(), autojunk=False).find_longest_match()
        shared = max(shared, len(" ".join(words[start : start + length])))
    return len(short) - shared, shared
