"""The detectors, in the order they are tried. The first that recognises a change names it."""

from inspector.diagnosis.alignment import Alignment, Pair
from inspector.diagnosis.cause import Cause
from inspector.diagnosis.causes import history, order, resent, side_request, whitespace
from inspector.diagnosis.difference import Difference

# For two turns of a conversation as wholes.
_OF_TURNS = (history.summary_in_another_form, history.summary_in_system_prompt, side_request.detect)
# For one edit to a conversation's history.
_OF_EDITS = (
    history.trimmed,
    history.moved,
    history.signed_anew,
    history.masked,
    resent.reasoning,
    resent.call_ids,
    resent.spacing,
    resent.order,
    resent.reply,
    history.taken_off_later,
    history.inserted_or_removed,
)
# For two texts: system prompts, raw prompts, or the messages of two conversations.
_OF_TEXTS = (whitespace.detect, order.of_json, order.of_examples, order.of_items, history.trimmed_text)


def name_turns(alignment: Alignment) -> Cause | None:
    return next(filter(None, (detect(alignment) for detect in _OF_TURNS)), None)


def name_edit(alignment: Alignment, edit: Pair) -> Cause:
    found = next(filter(None, (detect(alignment, edit) for detect in _OF_EDITS)), None)
    return found or history.rewritten(alignment, edit)


def name_texts(difference: Difference) -> Cause | None:
    return next(filter(None, (detect(difference) for detect in _OF_TEXTS)), None)
