"""A message comes back saying the same, in another form: other call ids, reasoning, order, spacing or tokens."""

from msgspec.structs import replace

from inspector.diagnosis.alignment import Alignment, Pair
from inspector.diagnosis.cause import Cause, Effect
from inspector.diagnosis.causes.history import cause
from inspector.diagnosis.document import squeeze
from inspector.diagnosis.edits import is_reordered, is_shortened
from inspector.diagnosis.excerpt import Excerpt, excerpts, shared_start
from inspector.diagnosis.fixes.keeping import KEEP_HISTORY
from inspector.diagnosis.json_values import json_at
from inspector.diagnosis.parting import TokenBreak
from inspector.runtime.wording import visible

_AS_GENERATED = "Send each reply back exactly as it was generated, to the byte."
# The general fix, where what it undoes means nothing to the model.
_KEEP_FORM = (replace(KEEP_HISTORY, effect=Effect.NONE),)
# The tokens after the break whose text is compared, and those of them that are quoted.
_COMPARED = 12
_QUOTED = 4
_IN_TOKENS = "the reply's tokens"


def reasoning(alignment: Alignment, edit: Pair) -> Cause | None:
    old, new = edit
    if not (old and new and old.reasoning != new.reasoning and squeeze(old.body) == squeeze(new.body)):
        return None
    if new.reasoning:
        title, advice = "The model's reasoning comes back changed", _AS_GENERATED
    elif old is alignment.reply:
        title = "The model's reasoning is not sent back"
        advice = "Send it back with its reply, or the answer after it is computed again."
    else:
        title = "Reasoning is stripped from earlier turns"
        advice = "Keep sending it once a turn is over: removing it computes that whole turn again."
    return cause("history_rewritten", "reasoning", new.field("reasoning"), title, advice, old.reasoning, new.reasoning)


def call_ids(_: Alignment, edit: Pair) -> Cause | None:
    old, new = edit
    if not (old and new and old.ids != new.ids and old.content == new.content):
        return None
    where = new.field("tool_calls" if new.calls else "tool_call_id")
    title = "Tool-call ids are rewritten when the history is sent again"
    advice = "Store each call's first id and send that one: the chat template prints it."
    found = cause("history_rewritten", "call ids", where, title, advice, *(" ".join(m.ids) for m in (old, new)))
    return replace(found, fixes=_KEEP_FORM)


def spacing(_: Alignment, edit: Pair) -> Cause | None:
    old, new = edit
    if not (old and new and old.content != new.content and squeeze(old.body) == squeeze(new.body)):
        return None
    if old.role == "assistant":
        title, advice = "A reply comes back with other whitespace", _AS_GENERATED
    else:
        title, advice = "An earlier message comes back with other whitespace", "Store it as it was sent, to the byte."
    texts = (old.text, new.text) if old.text != new.text else (old.body, new.body)
    return Cause("whitespace", new.where, title, advice, excerpts(*texts, spacing=True), _KEEP_FORM)


def order(_: Alignment, edit: Pair) -> Cause | None:
    old, new = edit
    if not (old and new and old.content != new.content and is_reordered(old, new)):
        return None
    where, what = new.where, "JSON" if json_at(new.body, shared_start(old.body, new.body)) else "items"
    if old.calls != new.calls:
        # Sorting what the model wrote is the fault, not the fix.
        where, title = new.field("tool_calls"), "The model's call arguments come back in another order"
        advice = "Send them back in the order that the model wrote them, and do not sort them."
    else:
        message = "A tool result" if old.role == "tool" else "An earlier message"
        title = f"{message} comes back with its {what} reordered"
        advice = "Store it as the text that was sent, and do not parse and serialise it again."
    return replace(cause("unstable_order", "resent order", where, title, advice, old.body, new.body), fixes=_KEEP_FORM)


def reply(alignment: Alignment, edit: Pair) -> Cause | None:
    old, new = edit
    if not (old and new and old is alignment.reply):
        return None
    title = f"A reply comes back {'with a part removed' if is_shortened(old, new) else 'changed'}"
    return cause("history_rewritten", "reply", new.where, title, _AS_GENERATED, old.body, new.body)


def retokenized(token_break: TokenBreak) -> Cause | None:
    old, new = token_break.texts(0, _COMPARED) if token_break.is_in_reply else ("", "")
    if not (old and (old.startswith(new) or new.startswith(old))):
        return None
    title = "A reply tokenizes otherwise than it was generated"
    advice = "The text is the same, so send the reply back as token ids, or use a server that keeps them."
    if token_break.position < token_break.old.num_tokens:
        title = "The end of a prompt tokenizes otherwise once its reply follows"
        advice = "End the prompt, or the template's generation prompt, at a token's edge: without trailing whitespace."
    before = visible(token_break.texts(-2 * _QUOTED, 0)[0])
    spelled = zip(*(token_break.texts(start, start + 1) for start in range(_QUOTED)), strict=True)
    evidence = tuple(Excerpt(f"…{before}", visible("|".join(tokens)), "…") for tokens in spelled)
    return Cause("history_rewritten", _IN_TOKENS, title, advice, evidence, mechanism="retokenized")


def reply_tokens(token_break: TokenBreak) -> Cause:
    """For a raw prompt, or a reply that was logged as token ids."""
    old, new = (squeeze(text) for text in token_break.texts(0, _COMPARED))
    if shared_start(old, new) == min(len(old), len(new)):
        evidence = excerpts(*token_break.texts(-_COMPARED, _COMPARED), spacing=True)
        return Cause("whitespace", _IN_TOKENS, "A reply comes back with other whitespace", _AS_GENERATED, evidence)
    title = "A reply comes back changed"
    return Cause("history_rewritten", _IN_TOKENS, title, _AS_GENERATED, token_break.evidence, mechanism="reply")
