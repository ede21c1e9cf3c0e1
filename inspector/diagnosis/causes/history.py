"""Messages that a conversation already had are dropped, summarised, inserted, moved, cut short or rewritten."""

from msgspec.structs import replace

from inspector.diagnosis.alignment import Alignment, Pair
from inspector.diagnosis.cause import Cause, Kind
from inspector.diagnosis.causes import changed_text
from inspector.diagnosis.causes.value_names import name_of
from inspector.diagnosis.changes import TextChanges, changes, share_found, text_of
from inspector.diagnosis.difference import LEAST_RUN, Difference, Remainder
from inspector.diagnosis.document import SYSTEM_ROLES
from inspector.diagnosis.edits import (
    carried_text,
    cores,
    is_masked,
    is_shortened,
    is_signed_anew,
    is_stamped,
    rewrites_many,
    system_text,
    taken_off,
)
from inspector.diagnosis.excerpt import excerpts
from inspector.diagnosis.fixes.keeping import KEEP_HISTORY, MASK_AT_ONCE, STAMP_AT_ONCE
from inspector.diagnosis.messages import ParsedMessage

ONLY_APPEND = "Only append to a prompt; when it must shrink, trim it in rare, large steps."
_TRIM_RARELY = "Let the conversation grow, and trim it in rare, large steps: each trim computes what follows it again."
# Shorter text, such as "Understood.", recurs by chance.
_LEAST_SUMMARY = 100
_QUOTED = 100


def cause(
    kind: Kind, mechanism: str, where: str, title: str, advice: str, old: str, new: str, *, trims: bool = False
) -> Cause:
    """A cause that `KEEP_HISTORY` mends. `old` and `new` are the texts to quote."""
    return Cause(kind, where, title, advice, excerpts(old, new), (KEEP_HISTORY,), mechanism=mechanism, trims=trims)


def _at_the_break(alignment: Alignment, edit: Pair) -> tuple[str, str, str]:
    """The place of an edit in the later request, and the message that each request has there."""
    following = alignment.pairs[alignment.pairs.index(edit) :]
    old = next((pair.old for pair in following if pair.old), None)
    new = next((pair.new for pair in following if pair.new), alignment.fresh[0] if alignment.fresh else None)
    where = new.where if new else old.where if old else "messages"
    return where, old.body if old else "", new.body if new else ""


def trimmed(alignment: Alignment, edit: Pair) -> Cause | None:
    if not alignment.drops_turns:
        return None
    old, new = edit
    summarised = alignment.inserted or (old and new and not is_stamped(old, new))
    title = "Old turns are replaced by a summary" if summarised else "Old messages are dropped from the conversation"
    where, *texts = _at_the_break(alignment, edit)
    return cause("history_rewritten", "trimmed", where, title, _TRIM_RARELY, *texts, trims=True)


def moved(alignment: Alignment, edit: Pair) -> Cause | None:
    message = edit.old or edit.new
    if not message or message.content not in alignment.moved:
        return None
    where, *texts = _at_the_break(alignment, edit)
    if message.role == "tool":
        title = "Tool results come back in another order"
        advice = "Send the results of parallel calls in the order of the calls, from the first time on."
        return cause("unstable_order", "result order", where, title, advice, *texts)
    title = "A message moves within the conversation from turn to turn"
    advice = "Give it one place and leave it there. A fixed note belongs in the system prompt."
    return cause("content_moved", "moving message", where, title, advice, *texts)


def signed_anew(_: Alignment, edit: Pair) -> Cause | None:
    old, new = edit
    if not (old and new and is_signed_anew(old, new)):
        return None
    title = "Links to earlier images or attachments are signed anew on each turn"
    advice = "Sign each URL once, for as long as a conversation lasts, and send it again as it was. Or send a file id."
    return cause("history_rewritten", "signed", new.where, title, advice, old.body, new.body)


def masked(_: Alignment, edit: Pair) -> Cause | None:
    old, new = edit
    if not (old and new and is_masked(old, new)):
        return None
    title = "Text is masked after it was first sent"
    advice = "Mask it before the message is first sent. The server has seen it by the time it is masked now."
    found = cause("history_rewritten", "masked", new.where, title, advice, old.body, new.body)
    return replace(found, fixes=(MASK_AT_ONCE,))


def taken_off_later(alignment: Alignment, edit: Pair) -> Cause | None:
    old, new = edit
    if not (old and old.role not in ("assistant", "tool") and taken_off(alignment, old, new)):
        return None
    where, texts = new.where if new else old.where, (old.text, new.text if new else _at_the_break(alignment, edit)[2])
    if carried_text(alignment):
        title = "The same text moves to each new question"
        advice = "Attach it once, to the first question or the system prompt, and leave it there."
        return cause("content_moved", "taken off", where, title, advice, *texts)
    title = "A reminder or context on the latest question is removed a turn later"
    if new and (marker := cores(*texts)[1]) and new.text.endswith(marker) and new.text != marker:
        title = "The latest question is cut short a turn later"
    advice = "Leave it on the message that it was sent with: removing it computes everything after it again."
    return cause("history_rewritten", "taken off", where, title, advice, *texts)


def inserted_or_removed(alignment: Alignment, edit: Pair) -> Cause | None:
    if edit.old and edit.new:
        return None
    where, *texts = _at_the_break(alignment, edit)
    if edit.new:
        title = "A message is inserted above earlier ones"
        advice = "Add new material at the end, with the message that needs it."
        return cause("history_rewritten", "inserted", where, title, advice, *texts)
    if edit.old and any(message.role == edit.old.role for message in alignment.inserted):
        title = "A message is taken out of the history, and another put in further down"
        return cause("history_rewritten", "moving message", where, title, "Leave each where it was sent.", *texts)
    title, advice = "An earlier message is removed", "Leave each message where it was sent."
    return cause("history_rewritten", "removed", where, title, advice, *texts, trims=True)


def rewritten(alignment: Alignment, edit: Pair) -> Cause:
    """The last to be tried: any message that both requests have."""
    old, new = edit
    assert old and new
    if is_shortened(old, new):
        return _cut_short(old, new)
    if is_stamped(old, new) and (old.at >= alignment.last_question or old.role == "assistant"):
        return _stamped(old, new)
    if rewrites_many(alignment):
        title = "A value changes in every earlier message"
        advice = "Send earlier messages exactly as they were first sent: give a time as a date, and not as an age."
        return cause("history_rewritten", "changed", new.where, title, advice, old.body, new.body)
    if old.role == "assistant" or old.text == new.text:
        title, advice = "An earlier message is rewritten", "Send each message again exactly as it first was."
        quoted = (side.body if old.body != new.body else f"name: {side.raw.get('name')}" for side in (old, new))
        return cause("history_rewritten", "changed", new.where, title, advice, *quoted)
    named = changed_text.name(old.text, new.text, new.where, "an earlier message")
    return replace(named, fixes=(KEEP_HISTORY,), mechanism="changed")


def _cut_short(old: ParsedMessage, new: ParsedMessage) -> Cause:
    what = {"tool": "Old tool results", "assistant": "Earlier replies"}.get(old.role, "Old messages")
    what = "Old tool calls" if old.text == new.text else what
    advice = "Send them again in full, and cut many at once when the context is nearly full."
    title = f"{what} are cut short"
    return cause("history_rewritten", "cut short", new.where, title, advice, old.body, new.body, trims=True)


def _stamped(old: ParsedMessage, new: ParsedMessage) -> Cause:
    what = "A time stamp" if name_of(cores(old.text, new.text)[1:]) in ("clock", "date", "age") else "A label"
    title = f"{what} is added to a message after it was first sent"
    advice = "Add it when the message is first sent, and leave the model's replies as they were written."
    found = cause("history_rewritten", "stamped", new.where, title, advice, old.text, new.text)
    return replace(found, fixes=(STAMP_AT_ONCE, KEEP_HISTORY))


def trimmed_text(difference: Difference) -> Cause | None:
    """A prompt that holds its history as one text drops the start of it."""
    old, new = difference.old, difference.new
    # What was sent goes on where the new prompt does: the text before it is simply gone.
    dropped = new.is_repeated[0] and not old.is_repeated[0] and len(old.first_change) >= LEAST_RUN
    if new.field.role in SYSTEM_ROLES or new.field is not new.fields[-1] or not (dropped and _grew(old, new)):
        return None
    title = "Earlier text is dropped from the prompt"
    evidence = difference.evidence
    return Cause("history_rewritten", new.field.where, title, ONLY_APPEND, evidence, may_be_chance=True, trims=True)


def _grew(old: Remainder, new: Remainder) -> bool:
    """A sliding window keeps the old end, and adds to it. An optional paragraph would not."""
    return any(old.is_repeated[-3:]) and not new.is_repeated[-1] and all(old.is_repeated[-3:-1])


def summary_in_another_form(alignment: Alignment) -> Cause | None:
    """Text left the history for the system prompt or for a message of another role, or the other way round."""
    if not (alignment.removed or alignment.inserted):
        return None
    found = changes(system_text(alignment.old_system), system_text(alignment.new_system))
    top = alignment.new_system[-1].where if alignment.new_system else "messages[0].content"
    gone = [text_of(found.removed), *(message.text for message in alignment.removed[:2])]
    came = [(text_of(found.added), top), *((message.text, message.where) for message in alignment.inserted[:2])]
    # A summary may quote the turns that it replaces, but then most of what was removed is not in it.
    removed = sum(len(message.body) for message in alignment.removed) + len(gone[0])
    for at, old in enumerate(gone):
        # Text that stays in the system prompt has only changed there.
        for new, where in came[1:] if at == 0 else came:
            if (
                len(old) >= max(_LEAST_SUMMARY, removed / 2)
                and min(share_found(old, new), share_found(new, old)) >= 0.5
            ):
                title = "Earlier text, such as a summary, is sent again in another form"
                advice = "Send it in one form, with one role and in one place, from the first time on."
                evidence = excerpts(old[:_QUOTED], new[:_QUOTED])
                return Cause("content_moved", where, title, advice, evidence, mechanism="form")
    return None


def _is_summary(found: TextChanges, alignment: Alignment) -> bool:
    """A window may slide by one turn beside text that is new each turn anyway, such as retrieved passages."""
    additions = list(found.additions())
    if sum(len(text) for _, text in additions) < _LEAST_SUMMARY:
        return False
    is_replaced = len(text_of(found.removed)) >= _LEAST_SUMMARY
    drops_several = sum(message.role == "assistant" for message in alignment.removed) > 1
    return not is_replaced or drops_several or any("summar" in " ".join(one).lower() for one in additions)


def summary_in_system_prompt(alignment: Alignment) -> Cause | None:
    """Turns are dropped, and the system prompt gains their summary."""
    old, new = system_text(alignment.old_system), system_text(alignment.new_system)
    if not (alignment.drops_turns and _is_summary(changes(old, new), alignment)):
        return None
    found = trimmed(alignment, alignment.edits[0])
    title, where = "Old turns are replaced by a summary", alignment.new_system[0].where
    return found and replace(found, title=title, where=where, evidence=excerpts(old, new), fixes=())
