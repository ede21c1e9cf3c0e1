"""The general fix: each turn of a conversation keeps what the turn before it sent, and appends what changed."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from msgspec.structs import replace

from engine.text.chat import Chat, Message, content_text
from inspector.diagnosis.alignment import Alignment
from inspector.diagnosis.cause import Effect, Fix, Stage, Traffic
from inspector.diagnosis.changes import changes, share_found, text_of
from inspector.diagnosis.document import append, last_input, squeeze
from inspector.diagnosis.edits import (
    OFTEN,
    carried_text,
    is_masked,
    is_reordered,
    is_shortened,
    is_signed_anew,
    is_stamped,
    only_ages,
    rewrites_many,
    system_text,
)
from inspector.diagnosis.fixes.appending import Appender, only_grows, turns
from inspector.diagnosis.messages import ParsedMessage
from inspector.logs.request import Prompt

# A conversation that the client trims may grow to this many times the trimmed size, and is then trimmed at once.
_MOST_GROWTH = 2
# Longer text that the conversation already has is referred to by its start, and not sent again.
_REFERENCE = 80
# Edits that tell the model nothing that it has not seen.
_NO_NEWS = (is_shortened, is_reordered, is_masked, is_signed_anew, only_ages)


def _keep_history(traffic: Traffic) -> list[Prompt]:
    fixed: list[Prompt] = []
    # For each request, the turns since its conversation was last sent as the client had it.
    kept_for: list[int] = []
    for request, before, alignment in turns(traffic):
        prompt, age = request.prompt, 0
        is_spared = alignment and alignment.edits and request.index in traffic.spared
        if alignment and not is_spared and before is not None and isinstance(earlier := fixed[before], Chat):
            prompt, age = _continued(earlier, alignment), kept_for[before] + 1
            if age > OFTEN + 1 and _trims(alignment) and _size(prompt) > _MOST_GROWTH * _size(alignment.new_chat):
                prompt, age = request.prompt, 0
        fixed.append(prompt)
        kept_for.append(age)
    return fixed


def _continued(earlier: Chat, alignment: Alignment) -> Chat:
    history = earlier.messages[len(alignment.old_system) : -1 if earlier.continue_final_message else None]
    reply = [alignment.reply.raw] if alignment.reply else []
    kept = [*(message.raw for message in alignment.new_system), *history, *reply]
    chat = replace(alignment.new_chat, messages=(*kept, *(_paired(m, alignment) for m in _without_repeats(alignment))))
    if news := "\n".join(_news(alignment)):
        appended = append(chat, news, last_input(chat))
        assert isinstance(appended, Chat)
        return appended
    return chat


def _paired(message: Message, alignment: Alignment) -> Message:
    """A kept reply has the call ids that it was first sent with, so the calls' results need those too."""
    old, new = alignment.pairs[-1]
    first_ids = dict(zip(new.ids, old.ids, strict=False)) if old and new and old is alignment.reply else {}
    answered = first_ids.get(str(message.get("tool_call_id")))
    return {**message, "tool_call_id": answered} if answered else message


def _without_repeats(alignment: Alignment) -> Iterator[Message]:
    """The new messages, less the text that the client moved to them, which now stays where it first was."""
    carried = carried_text(alignment)
    for message in alignment.fresh:
        if not carried or message.role == "assistant" or share_found(carried, message.text) < 0.5:
            yield message.raw
        elif rest := _without(carried, message.text).strip():
            yield {**message.raw, "content": rest}
        elif message.role == "tool" or all(m is message or m.role != "user" for m in alignment.fresh):
            yield message.raw


def _without(carried: str, text: str) -> str:
    return text.replace(carried, "") if carried in text else text_of(changes(carried, text).added)


def _news(alignment: Alignment) -> Iterator[str]:
    """What the client put into the history that the model has not seen. A summary of what is kept is not."""
    if alignment.drops_turns or rewrites_many(alignment):
        return
    for old, new in alignment.edits:
        if new and not old and new in alignment.inserted and not new.calls and new.role != "tool":
            # The answer that some clients put after an inserted file only keeps the roles alternating.
            if new.role != "assistant":
                yield new.text
        elif old and new and old is not alignment.reply and not any(tells(old, new) for tells in _NO_NEWS):
            yield from _updates(old.text, new.text, None, "an earlier message")


def _updates(old: str, new: str, sent: Prompt | None, place: str = "") -> Iterator[str]:
    """`sent` is the conversation so far. `place` is used as the heading where the text has none."""
    found, last_heading = changes(old, new), ""
    for heading, text in found.additions():
        heading = heading or place
        if len(text) > 2 * _REFERENCE and squeeze(text) in _squeezed(sent):
            text = f"As above: {_start(text)}"
        yield f"Update to {heading}:\n{text}" if heading not in ("", last_heading) else text
        last_heading = heading
    if not found.added:
        yield from (f"No longer applies: {_start(text_of([run]))}" for run in found.removed)


def _start(text: str) -> str:
    start = text.partition("\n")[0][:_REFERENCE]
    return text if start == text else start + "…"


def _trims(alignment: Alignment) -> bool:
    return alignment.drops_turns or any(old and new and is_shortened(old, new) for old, new in alignment.edits)


def _size(chat: Chat) -> int:
    return sum(len(content_text(message.get("content") or "")) for message in chat.messages)


def _keep_system(traffic: Traffic) -> list[Prompt]:
    fixed: list[Prompt] = []
    tops: list[Sequence[ParsedMessage] | None] = []
    appender = Appender()
    for request, before, alignment in turns(traffic):
        if not (alignment and before is not None):
            fixed.append(appender.add(request.prompt, ()))
            tops.append(None)
            continue
        top, rest = tops[before] or alignment.old_system, alignment.new_chat.messages[len(alignment.new_system) :]
        chat = replace(alignment.new_chat, messages=(*(message.raw for message in top), *rest))
        # A history that is trimmed or edited loses the earlier updates, so it is told all that changed since the start.
        grows = only_grows(alignment)
        old, new = system_text(alignment.old_system if grows else top), system_text(alignment.new_system)
        news = list(_updates(old, new, fixed[before] if grows else chat)) if new and old != new else []
        fixed.append(appender.add(chat, news, before if grows else None))
        tops.append(top)
    return fixed


def _squeezed(prompt: Prompt | None) -> str:
    messages = prompt.messages if isinstance(prompt, Chat) else ()
    return squeeze("".join(content_text(message.get("content") or "") for message in messages))


def _edit_at_once(is_edit: Callable[[ParsedMessage, ParsedMessage], bool], traffic: Traffic) -> list[Prompt]:
    """A message that is edited later has that edit from the start. Latest first, so that it reaches every turn."""
    fixed = [request.prompt for request in traffic.requests]
    for at, (_, before, alignment) in reversed(list(enumerate(turns(traffic)))):
        if alignment and before is not None and isinstance(later := fixed[at], Chat):
            earlier = fixed[before]
            assert isinstance(earlier, Chat)
            messages = list(earlier.messages)
            for old, new in alignment.pairs:
                if old and new and old is not alignment.reply and (old.body == new.body or is_edit(old, new)):
                    messages[old.at] = {**messages[old.at], "content": later.messages[new.at].get("content")}
            fixed[before] = replace(earlier, messages=tuple(messages))
    return fixed


def _stamps_an_input(old: ParsedMessage, new: ParsedMessage) -> bool:
    return old.role != "assistant" and is_stamped(old, new)


KEEP_HISTORY = Fix(_keep_history, Stage.KEEP_HISTORY, Effect.KEEPS)
KEEP_SYSTEM = Fix(_keep_system, Stage.KEEP_OPENING, Effect.KEEPS)
STAMP_AT_ONCE = Fix(partial(_edit_at_once, _stamps_an_input), Stage.NORMALISE, Effect.MOVES)
MASK_AT_ONCE = Fix(partial(_edit_at_once, is_masked), Stage.NORMALISE, Effect.MASKS)
