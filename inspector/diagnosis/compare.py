"""Locates what parts a request from its relative, and has the detectors name it.

Template arguments, tools, the system prompt and the messages are compared apart, so that one fault does not hide
another. The messages of one conversation are compared message by message; those of two, as text.
"""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from engine.text.chat import Chat
from inspector.diagnosis.alignment import Alignment, Pair
from inspector.diagnosis.cause import Cause
from inspector.diagnosis.causes import (
    billing_header,
    changed_text,
    reply_tokens,
    side_request,
    template,
    tools,
    varying,
)
from inspector.diagnosis.causes.table import name_edit, name_texts, name_turns
from inspector.diagnosis.difference import LEAST_RUN, Difference, difference
from inspector.diagnosis.document import SYSTEM_ROLES, TextField, pieces, size_of, squeeze, text_fields
from inspector.diagnosis.edits import carried_text, system_text
from inspector.diagnosis.excerpt import excerpts
from inspector.diagnosis.fixes.keeping import KEEP_SYSTEM
from inspector.diagnosis.messages import parse
from inspector.diagnosis.token_break import TokenBreak
from inspector.logs.request import Reply

# A cause, with the bytes of repeated text behind it.
Weighted = tuple[Cause, int]

# Two system prompts longer than this, with nothing in common, belong to two applications.
_SHORT_SYSTEM = 300
# It ends a side, so that text added to the end of a system prompt is a difference too.
_END = TextField("", "end", "\0", editable=False)
_SYSTEM = "varying system prompt"


def compare(at: TokenBreak, alignment: Alignment | None) -> list[Weighted]:
    """`alignment` is given if the two are turns of one conversation. Empty for what repeats in any content."""
    old, new = at.old.request, at.new.request
    if cause := reply_tokens.retokenized(at):
        return [(cause, 1)]
    if at.is_in_reply and not (isinstance(old.prompt, Chat) and isinstance(old.output, Reply)):
        return [(reply_tokens.changed(at), 1)]
    if cause := name_turns(alignment) if alignment else side_request.transcript(old, new):
        return [(cause, 1)]
    return list(_between_turns(at, alignment)) if alignment else _between_conversations(at)


def _settings(at: TokenBreak, behind: int) -> Iterator[Weighted]:
    old, new = at.old.request.prompt, at.new.request.prompt
    if isinstance(old, Chat) and isinstance(new, Chat):
        if cause := template.arguments(old, new, at):
            yield cause, behind + 1
        if cause := tools.detect(old.tools, new.tools):
            yield cause, sum(len(tools.tool_text(tool)) for tool in new.tools) + behind + 1


def _between_turns(at: TokenBreak, alignment: Alignment) -> Iterator[Weighted]:
    sizes = [size_of(new.body) if old and new else 0 for old, new in alignment.pairs]
    first = alignment.pairs.index(alignment.edits[0]) if alignment.edits else len(sizes)
    # The history up to its first edit follows the system prompt and the tools, and is lost with them.
    causes = list(_settings(at, sum(sizes[:first])))
    old, new = system_text(alignment.old_system), system_text(alignment.new_system)
    if old != new:
        causes.append((_changed_system(alignment, old, new), size_of(new) + sum(sizes[:first]) + 1))
    yield from causes
    if edit := _first_printed_edit(at, alignment, parts_earlier=bool(causes)):
        # A short note that always comes last costs only itself, as any new text does.
        if not 0 < size_of(carried_text(alignment)) < varying.LONG_RUN or alignment.reply:
            yield name_edit(alignment, edit), sum(sizes[alignment.pairs.index(edit) :]) + 1
    elif not causes and (alignment.reply or not at.is_in_reply):
        yield template.rendering(alignment.undone(len(alignment.pairs)), at), 1


def _changed_system(alignment: Alignment, old: str, new: str) -> Cause:
    tops = [
        [*text_fields(Chat(tuple(message.raw for message in side))), _END]
        for side in (alignment.old_system, alignment.new_system)
    ]
    found = difference(*tops)
    where = next(
        text_field.where
        for text_field in (*((found.new.text_field, found.old.text_field) if found else ()), *tops[1], *tops[0])
        if text_field.where
    )
    named = billing_header.detect(old, new, where) or (name_texts(found) if found else None)
    if named:
        return replace(named, fixes=(*named.fixes, KEEP_SYSTEM), may_be_chance=False)
    return replace(changed_text.name(old, new, where, "the system prompt"), fixes=(KEEP_SYSTEM,), mechanism=_SYSTEM)


def _first_printed_edit(at: TokenBreak, alignment: Alignment, *, parts_earlier: bool) -> Pair | None:
    """The first edit whose undoing lengthens the match. A template may not print call ids, or old reasoning.

    Only the first edit of each sort is tried, as each try renders the prompt.
    """
    firsts: dict[tuple[bool, ...], int] = {}
    for place, (old, new) in enumerate(alignment.pairs):
        if Pair(old, new).is_edit:
            same = old and new and squeeze(old.body) == squeeze(new.body)
            firsts.setdefault((old.body == new.body, old.ids == new.ids) if same and old and new else (), place)
    if not firsts:
        return None
    now = at.shared_if(alignment.undone(0)) if parts_earlier else at.at
    places = list(firsts.values())
    for place, following in zip(places, [*places[1:], len(alignment.pairs)], strict=True):
        shared = at.shared_if(alignment.undone(following))
        if now is None or shared is None or shared > now:
            return alignment.pairs[place]
    return None


def _between_conversations(at: TokenBreak) -> list[Weighted]:
    old, new = at.old.request, at.new.request
    old_system, old_rest = _zones(text_fields(old.prompt, old.output))
    new_system, new_rest = _zones(text_fields(new.prompt))
    messages = difference(old_rest, new_rest)
    behind = _size(new_rest) - sum(piece.size for _, piece in messages.new.rest) if messages else _size(old_rest)
    causes = list(_settings(at, behind))
    if system := difference([*old_system, _END], [*new_system, _END]):
        causes.append((_system_cause(system, old_system, new_system), system.repeated + behind + 1))
    if messages and messages.repeated >= LEAST_RUN:
        cause = name_texts(messages) or (varying.detect(messages) if varying.hides_fixed_text(messages) else None)
        causes += [(cause, messages.repeated)] if cause else []
    if not causes and isinstance(old.prompt, Chat) and isinstance(new.prompt, Chat):
        equal = [*new_system, *new_rest[: new_rest.index(messages.new.text_field)]] if messages else []
        # Blame the template only when the messages are equal, call ids and all.
        before = zip(
            parse(old.prompt), parse(new.prompt)[: messages.new.text_field.message if messages else None], strict=False
        )
        if all(a.says_the_same(b) for a, b in before) and (not messages or _lacks(at.texts(-at.at, 0)[1], equal)):
            causes.append((template.rendering(new.prompt, at), 1))
    return causes


def _zones(every: list[TextField]) -> tuple[list[TextField], list[TextField]]:
    end = next((at for at, text_field in enumerate(every) if text_field.role not in SYSTEM_ROLES), len(every))
    return every[:end], every[end:]


def _size(among: Sequence[TextField]) -> int:
    return sum(size_of(text_field.text) for text_field in among)


def _lacks(matched: str, equal: Sequence[TextField]) -> bool:
    """Whether the tokens part before the end of the messages that are the same in both."""
    last = next(
        (text_field for text_field in reversed(equal) if text_field.editable and len(text_field.text) >= LEAST_RUN),
        None,
    )
    # Words alone, as a template may escape the rest.
    return last is not None and _words(last.text)[-LEAST_RUN // 2 : -1] not in _words(matched)


def _words(text: str) -> str:
    return "".join(filter(str.isalnum, squeeze(text.replace("\\n", ""))))


def _system_cause(found: Difference, old: Sequence[TextField], new: Sequence[TextField]) -> Cause:
    if cause := billing_header.detect(found.old.text_field.text, found.new.text_field.text, found.new.text_field.where):
        return cause
    if _END in (found.old.text_field, found.new.text_field):
        # One has a line at its end that the other lacks. Seen from the one that has it, that line varies.
        longer = found.old if found.new.text_field is _END else found.new
        ended = replace(longer, rest=[(longer.text_field, pieces("\0")[0])], kept=[False])
        evidence = excerpts(*("".join(text_field.text for text_field in side) for side in (old, new)))
        return replace(varying.detect(Difference(longer, ended, found.before)), evidence=evidence, mechanism=_SYSTEM)
    if cause := name_texts(found):
        return cause
    cause = varying.detect(found)
    old_keys = {piece.key for text_field in old for piece in pieces(text_field.text)}
    shared = found.tail + sum(
        piece.size for text_field in new for piece in pieces(text_field.text) if piece.key in old_keys
    )
    if shared < LEAST_RUN and min(_size(old), _size(new)) > _SHORT_SYSTEM:
        advice = "These requests repeat text behind different system prompts; put what they share first."
        title = "Shared text behind different openings"
        return Cause("diverged", cause.where, title, advice, cause.evidence, may_be_chance=True)
    return replace(cause, mechanism=_SYSTEM)
