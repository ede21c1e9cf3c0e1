"""Locates what parts a request from its relative, and has the detectors name it.

Template arguments, tools, the system prompt and the messages are compared apart, so that one fault does not hide
another. The messages of one conversation are compared message by message; those of two, as text.
"""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from engine.text.chat import Chat
from inspector.diagnosis.alignment import Alignment, Pair
from inspector.diagnosis.cause import Cause
from inspector.diagnosis.causes import billing_header, changed_text, resent, side_request, template, tools, varying
from inspector.diagnosis.causes.table import name_edit, name_texts, name_turns
from inspector.diagnosis.difference import LEAST_RUN, Difference, difference
from inspector.diagnosis.document import TextField, pieces, size_of, squeeze, system_length, text_fields
from inspector.diagnosis.edits import carried_text, system_text
from inspector.diagnosis.excerpt import excerpts
from inspector.diagnosis.fixes.keeping import KEEP_SYSTEM
from inspector.diagnosis.messages import ParsedMessage, parse
from inspector.diagnosis.parting import TokenBreak
from inspector.logs.request import Reply

# A cause, with the bytes of repeated text after it.
WeightedCause = tuple[Cause, int]

# Two system prompts longer than this, with nothing in common, belong to two applications.
_SHORT_SYSTEM = 300
# This is appended to both system prompts, so that text added to the end of a system prompt is a difference too.
_END = TextField("", "end", "\0", editable=False)
_VARYING_SYSTEM = "varying system prompt"


def compare(token_break: TokenBreak, alignment: Alignment | None) -> list[WeightedCause]:
    """`alignment` is given if the two are turns of one conversation. Empty if text repeats only as any content does."""
    old, new = token_break.old.request, token_break.new.request
    if cause := resent.retokenized(token_break):
        return [(cause, 1)]
    if token_break.is_in_reply and not (isinstance(old.prompt, Chat) and isinstance(old.output, Reply)):
        return [(resent.reply_tokens(token_break), 1)]
    if cause := name_turns(alignment) if alignment else side_request.transcript(old, new):
        return [(cause, 1)]
    return list(_between_turns(token_break, alignment)) if alignment else _between_conversations(token_break)


def _settings(token_break: TokenBreak, following: int) -> Iterator[WeightedCause]:
    """Changes to the template's arguments or the tools. `following` is the bytes of repeated text after those."""
    old, new = token_break.old.request.prompt, token_break.new.request.prompt
    if isinstance(old, Chat) and isinstance(new, Chat):
        if cause := template.arguments(old, new, token_break):
            yield cause, following + 1
        if cause := tools.detect(old.tools, new.tools, token_break.new.request.dialect):
            yield cause, sum(len(tools.tool_text(tool)) for tool in new.tools) + following + 1


def _between_turns(token_break: TokenBreak, alignment: Alignment) -> Iterator[WeightedCause]:
    sizes = [size_of(new.body) if old and new else 0 for old, new in alignment.pairs]
    first = alignment.pairs.index(alignment.edits[0]) if alignment.edits else len(sizes)
    # The history up to its first edit follows the system prompt and the tools, and is lost with them.
    causes = list(_settings(token_break, sum(sizes[:first])))
    old, new = system_text(alignment.old_system), system_text(alignment.new_system)
    if old != new:
        causes.append((_changed_system(alignment, old, new), size_of(new) + sum(sizes[:first]) + 1))
    yield from causes
    if edit := _first_printed_edit(token_break, alignment, parts_earlier=bool(causes)):
        # A short note that always comes last costs only itself, as any new text does.
        if not 0 < size_of(carried_text(alignment)) < varying.LONG_RUN or alignment.reply:
            yield name_edit(alignment, edit), sum(sizes[alignment.pairs.index(edit) :]) + 1
    elif not causes and (alignment.reply or not token_break.is_in_reply):
        yield template.rendering(alignment.undone(len(alignment.pairs)), token_break), 1


def _changed_system(alignment: Alignment, old: str, new: str) -> Cause:
    old_fields, new_fields = (
        [*text_fields(Chat(tuple(message.raw for message in side))), _END]
        for side in (alignment.old_system, alignment.new_system)
    )
    found = difference(old_fields, new_fields)
    differing = (found.new.field, found.old.field) if found else ()
    where = next(field.where for field in (*differing, *new_fields, *old_fields) if field.where)
    named = billing_header.detect(old, new, where) or (name_texts(found) if found else None)
    if named:
        return replace(named, fixes=(*named.fixes, KEEP_SYSTEM), may_be_chance=False)
    named = changed_text.name(old, new, where, "the system prompt")
    return replace(named, fixes=(KEEP_SYSTEM,), mechanism=_VARYING_SYSTEM)


def _first_printed_edit(token_break: TokenBreak, alignment: Alignment, *, parts_earlier: bool) -> Pair | None:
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
    now = token_break.shared_if(alignment.undone(0)) if parts_earlier else token_break.position
    places = list(firsts.values())
    for place, following in zip(places, [*places[1:], len(alignment.pairs)], strict=True):
        shared = token_break.shared_if(alignment.undone(following))
        if now is None or shared is None or shared > now:
            return alignment.pairs[place]
    return None


def _between_conversations(token_break: TokenBreak) -> list[WeightedCause]:
    old, new = token_break.old.request, token_break.new.request
    old_system, old_rest = _split_system(text_fields(old.prompt, old.output))
    new_system, new_rest = _split_system(text_fields(new.prompt))
    messages = difference(old_rest, new_rest)
    following = _size(new_rest) - sum(piece.size for _, piece in messages.new.rest) if messages else _size(old_rest)
    causes = list(_settings(token_break, following))
    if system := difference([*old_system, _END], [*new_system, _END]):
        causes.append((_system_cause(system, old_system, new_system), system.repeated + following + 1))
    if messages and messages.repeated >= LEAST_RUN and (cause := name_texts(messages) or varying.if_costly(messages)):
        causes.append((cause, messages.repeated))
    if not causes and isinstance(old.prompt, Chat) and isinstance(new.prompt, Chat):
        # Blame the template only when the messages before the difference are equal, call ids and all.
        before = parse(new.prompt)[: messages.new.field.message if messages else None]
        if not all(map(ParsedMessage.says_the_same, parse(old.prompt), before)):
            return []
        equal = [*new_system, *new_rest[: new_rest.index(messages.new.field)]] if messages else []
        if not messages or _parts_within(token_break, equal):
            return [(template.rendering(new.prompt, token_break), 1)]
    return causes


def _split_system(fields: list[TextField]) -> tuple[list[TextField], list[TextField]]:
    end = system_length(field.role for field in fields)
    return fields[:end], fields[end:]


def _size(fields: Sequence[TextField]) -> int:
    return sum(size_of(field.text) for field in fields)


def _parts_within(token_break: TokenBreak, equal: Sequence[TextField]) -> bool:
    """Whether the tokens part before the end of the fields that are the same in both requests."""
    matched = token_break.texts(-token_break.position, 0)[1]
    last = next((field for field in reversed(equal) if field.editable and len(field.text) >= LEAST_RUN), None)
    # Words alone, as a template may escape the rest.
    return last is not None and _words(last.text)[-LEAST_RUN // 2 : -1] not in _words(matched)


def _words(text: str) -> str:
    return "".join(filter(str.isalnum, squeeze(text.replace("\\n", ""))))


def _system_cause(found: Difference, old: Sequence[TextField], new: Sequence[TextField]) -> Cause:
    if cause := billing_header.detect(found.old.field.text, found.new.field.text, found.new.field.where):
        return cause
    if _END in (found.old.field, found.new.field):
        # One has a line at its end that the other lacks. Seen from the one that has it, that line varies.
        longer = found.old if found.new.field is _END else found.new
        ended = replace(longer, rest=[(longer.field, pieces("\0")[0])], is_repeated=[False])
        evidence = excerpts(*("".join(field.text for field in side) for side in (old, new)))
        cause = varying.detect(Difference(longer, ended, found.before))
        return replace(cause, evidence=evidence, mechanism=_VARYING_SYSTEM)
    if cause := name_texts(found):
        return cause
    cause = varying.detect(found)
    old_keys = {piece.key for field in old for piece in pieces(field.text)}
    shared = found.tail + sum(piece.size for field in new for piece in pieces(field.text) if piece.key in old_keys)
    if shared < LEAST_RUN and min(_size(old), _size(new)) > _SHORT_SYSTEM:
        advice = "These requests repeat text after different system prompts; put what they share first."
        title = "Shared text after different openings"
        return Cause("diverged", cause.where, title, advice, cause.evidence, may_be_chance=True)
    return replace(cause, mechanism=_VARYING_SYSTEM)
