"""A prompt that holds its history as one text drops the start of it."""

from inspector.diagnosis.cause import Cause
from inspector.diagnosis.difference import LEAST_RUN, Difference
from inspector.diagnosis.document import SYSTEM_ROLES
from inspector.diagnosis.excerpt import excerpts


def detect(difference: Difference) -> Cause | None:
    old, new = difference.old, difference.new
    # What was sent goes on where the new prompt does: the text before it is simply gone.
    dropped = new.kept[0] and not old.kept[0] and len(old.first_change) >= LEAST_RUN
    if (
        new.text_field.role in SYSTEM_ROLES
        or new.text_field is not new.text_fields[-1]
        or not (dropped and _grew(difference))
    ):
        return None
    title = "Earlier text is dropped from the prompt"
    advice = "Only append to a prompt; when it must shrink, trim it in rare, large steps."
    evidence = excerpts(old.text_field.text, new.text_field.text)
    return Cause("history_rewritten", new.text_field.where, title, advice, evidence, may_be_chance=True, trims=True)


def _grew(difference: Difference) -> bool:
    """A sliding window keeps the old end, and adds to it. An optional paragraph would not."""
    return any(difference.old.kept[-3:]) and not difference.new.kept[-1] and all(difference.old.kept[-3:-1])
