"""Lines up a chat's messages with those of the turn before it, to show what the client changed in between.

The diagnoser uses it to find a request's predecessor, the detectors to name the change, and the fixes to undo it.
"""

from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher
from functools import cached_property
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from engine.text.chat import Chat
from inspector.diagnosis.document import SYSTEM_ROLES, system_length
from inspector.diagnosis.excerpt import shared_items
from inspector.diagnosis.messages import ParsedMessage, are_alike, is_same_message, parse, parse_reply
from inspector.logs.request import Reply, Request

# How far ahead a changed message is looked for. Further than this, it counts as removed and inserted.
_LOOK_AHEAD = 8


class Pair(NamedTuple):
    """One side is None for a message that was inserted or removed."""

    old: ParsedMessage | None
    new: ParsedMessage | None

    @property
    def is_edit(self) -> bool:
        return not (self.old and self.new and self.old.says_the_same(self.new))


class Alignment(Struct, frozen=True, dict=True):
    old_chat: Chat
    new_chat: Chat
    # The system messages at the top of each.
    old_system: Sequence[ParsedMessage]
    new_system: Sequence[ParsedMessage]
    # The rest of the earlier request in order, and then its reply, if that was logged and came back.
    pairs: Sequence[Pair]
    reply: ParsedMessage | None
    # What the later request adds.
    fresh: Sequence[ParsedMessage]

    @cached_property
    def edits(self) -> list[Pair]:
        return [pair for pair in self.pairs if pair.is_edit]

    @cached_property
    def moved(self) -> set[object]:
        """The contents of the messages that were removed in one place and inserted in another."""
        removed = {old.content for old, new in self.edits if old and not new}
        return removed & {new.content for old, new in self.edits if new and not old}

    @cached_property
    def removed(self) -> list[ParsedMessage]:
        return [old for old, new in self.edits if old and not new and old.content not in self.moved]

    @cached_property
    def inserted(self) -> list[ParsedMessage]:
        return [new for old, new in self.edits if new and not old and new.content not in self.moved]

    @cached_property
    def drops_turns(self) -> bool:
        return any(message.role == "assistant" for message in self.removed)

    @cached_property
    def last_question(self) -> int:
        """Where the earlier request's latest turn begins: at the user's messages that come after its last answer."""
        old = [pair.old for pair in self.pairs if pair.old and pair.old is not self.reply]
        asked = max((message.at for message in old if message.role == "user"), default=0)
        return max((m.at + 1 for m in old if m.role == "assistant" and m.at < asked), default=0)

    def undone(self, pairs: int) -> Chat:
        """The later request with the earlier one's settings and system prompt, and its first `pairs` pairs unedited."""
        kept = (old if at < pairs else new for at, (old, new) in enumerate(self.pairs))
        messages = tuple(message.raw for message in (*self.old_system, *kept, *self.fresh) if message)
        old = self.old_chat
        return replace(self.new_chat, messages=messages, tools=old.tools, template_kwargs=old.template_kwargs)


def align(earlier: Request, later: Request) -> Alignment | None:
    """None unless `later` is a later turn of the same conversation: it has the other's last turn, and goes on."""
    if not (isinstance(earlier.prompt, Chat) and isinstance(later.prompt, Chat) and has_history(later.prompt)):
        return None
    old, new = parse(earlier.prompt), parse(later.prompt)
    if earlier.prompt.continue_final_message:
        # That is the start of its reply, and not a message of its own.
        old = old[:-1]
    old_top, new_top = _system_length(old, new), _system_length(new, old)
    # The later request's last answer and what follows it are new, whatever they repeat.
    complete = new[:-1] if later.prompt.continue_final_message else new
    answers = [message.at for message in complete if message.role == "assistant"]
    end = answers[-1] if answers else len(new) - 1
    pairs = list(_pairs(old[old_top:], new[new_top:end]))
    anchor = _anchor(pairs, has_answers=bool(answers))
    if anchor is None:
        return None
    answer = next((at for at in answers if at > anchor), None) if answers else end
    if answer is None:
        return None
    pairs = [Pair(a, b if b and b.at < answer else None) for a, b in pairs if a or (b and b.at < answer)]
    reply = parse_reply(earlier.output, len(old)) if isinstance(earlier.output, Reply) else None
    if reply and answers and are_alike(reply, new[answer]):
        pairs.append(Pair(reply, new[answer]))
        answer += 1
    else:
        reply = None
    alignment = Alignment(earlier.prompt, later.prompt, old[:old_top], new[:new_top], pairs, reply, new[answer:])
    return None if _asks_something_else(alignment, old) else alignment


def has_history(chat: Chat) -> bool:
    return sum(message.get("role") not in SYSTEM_ROLES for message in chat.messages) > 1


def _system_length(messages: Sequence[ParsedMessage], other: Sequence[ParsedMessage]) -> int:
    """A system message that the other request has further down is a note that moves, and belongs to the history."""
    if (top := system_length(message.role for message in messages)) <= 1:
        return top
    other_top = system_length(message.role for message in other)
    lower = {message.text for message in other[other_top:] if message.is_system}
    return next((message.at for message in messages[1:top] if message.text in lower), top)


def _pairs(old: Sequence[ParsedMessage], new: Sequence[ParsedMessage]) -> Iterator[Pair]:
    old_keys, new_keys = [message.content for message in old], [message.content for message in new]
    # Most often all of them are equal, which needs no search.
    same = shared_items(old_keys, new_keys)
    yield from map(Pair, old[:same], new[:same])
    old, new, old_keys, new_keys = old[same:], new[same:], old_keys[same:], new_keys[same:]
    if not old:
        yield from (Pair(None, message) for message in new)
        return
    on_both_sides = set(old_keys) & set(new_keys)
    for tag, a, b, c, d in SequenceMatcher(None, old_keys, new_keys, autojunk=False).get_opcodes():
        yield from map(Pair, old[a:b], new[c:d]) if tag == "equal" else _changed(old[a:b], new[c:d], on_both_sides)


def _changed(old: Sequence[ParsedMessage], new: Sequence[ParsedMessage], moved: set[object]) -> Iterator[Pair]:
    """Pairs the messages between two equal stretches, by likeness first and then by their roles."""
    old_done = new_done = 0
    for at, message in enumerate(old):
        ahead = range(new_done, min(new_done + _LOOK_AHEAD, len(new))) if message.content not in moved else ()
        match = next((n for n in ahead if new[n].content not in moved and are_alike(message, new[n])), None)
        if match is not None:
            yield from _replaced(old[old_done:at], new[new_done:match], moved)
            yield Pair(message, new[match])
            old_done, new_done = at + 1, match + 1
    yield from _replaced(old[old_done:], new[new_done:], moved)


def _replaced(old: Sequence[ParsedMessage], new: Sequence[ParsedMessage], moved: set[object]) -> list[Pair]:
    same_roles = [message.role for message in old] == [message.role for message in new]
    if same_roles and not any(message.content in moved for message in (*old, *new)):
        return list(map(Pair, old, new))
    return [*(Pair(message, None) for message in old), *(Pair(None, message) for message in new)]


def _anchor(pairs: Sequence[Pair], *, has_answers: bool) -> int | None:
    """Where the later request has the earlier one's last turn, if it does."""
    known = [pair for pair in pairs if pair.old]
    answered = max((at for at, (old, _) in enumerate(known) if old and old.role == "assistant"), default=-1)
    old_answer, new_answer = known[answered] if answered >= 0 else (None, None)
    shares_answer = bool(old_answer and new_answer and are_alike(old_answer, new_answer))
    # With no answers at all, only its very last message tells a conversation from prompts that share documents.
    for old, new in reversed(known[answered + 1 :] if has_answers else known[-1:]):
        if old and new and not old.is_system and (are_alike if shares_answer else is_same_message)(old, new):
            return new.at
    return None


def _asks_something_else(alignment: Alignment, old: Sequence[ParsedMessage]) -> bool:
    """Two conversations can begin with one document, in a message of its own before their questions."""
    last, resent = next((pair for pair in reversed(alignment.pairs) if pair.old is old[-1]), (None, None))
    if last is None or last.role != "user" or any(m and are_alike(last, m) for m in (resent, *alignment.fresh)):
        return False
    if resent:
        return True
    final = next(pair.new for pair in reversed(alignment.pairs) if pair.new and pair.new.role != "assistant")
    return last in alignment.removed and final in alignment.inserted
