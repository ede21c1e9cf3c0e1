"""A text near the top of a conversation changes between its turns: state, a plan, a list of files, recalled notes."""

import re

from inspector.diagnosis.cause import Cause
from inspector.diagnosis.causes.value_names import looks_like_value, title_of, value_advice, value_name_of
from inspector.diagnosis.changes import TextChanges, changes, text_of
from inspector.diagnosis.excerpt import excerpts, shared_start
from inspector.diagnosis.json_values import json_at

_CHECKBOX = re.compile(r"\[[ xX~>-]\]|[☐☑✅✓✔]|\b(?:todo|pending|done|in.progress|completed)\b", re.IGNORECASE)
# An added text of several lines and this many bytes is a section. Less is an entry of a list.
_SECTION = 200
_APPEND = "Send it once as it first is, and append each change to the newest message."


def name(old: str, new: str, where: str, place: str) -> Cause:
    """`place` is for the title, such as "the system prompt". The caller adds the fix."""
    found, at = changes(old, new), shared_start(old, new)
    evidence, value_name, advice = None, "", _APPEND
    if json_at(old, at) and json_at(new, at):
        title = f"JSON state in {place} changes from turn to turn"
        advice = "Take the members that change out of it, and send them last, as JSON of their own."
    elif old.count("```", 0, at) % 2:
        title, advice = f"A file that is pasted into {place} is edited", "Keep its first copy, and append the edits."
    elif not (found.added and found.removed):
        title, advice = _comes_or_goes(found, place)
    else:
        before, after = (run[0][0].text.strip() for run in (found.removed, found.added))
        if _CHECKBOX.sub("", before) == _CHECKBOX.sub("", after):
            title = f"A checklist in {place} is updated as the work goes on"
        elif looks_like_value(before, after):
            evidence = excerpts(*_from_its_line(old, new, at))
            value_name = value_name_of(evidence)
            title, advice = title_of(value_name, f"in {place}, from turn to turn"), value_advice(value_name)
        else:
            title = f"Part of {place} is replaced from turn to turn"
            advice = "Send that part with the newest message, and leave it there in later turns."
    return Cause("volatile_value", where, title, advice, evidence or excerpts(old, new), value_name=value_name)


def _from_its_line(old: str, new: str, at: int) -> list[str]:
    """Where several lines differ, the first is evidence enough."""
    ends = [at + len(text[at:].partition("\n")[0]) for text in (old, new)]
    rest = old[ends[0] :][: shared_start(old[ends[0] :], new[ends[1] :])]
    return [text[:end] + rest for text, end in zip((old, new), ends, strict=True)]


def _comes_or_goes(found: TextChanges, place: str) -> tuple[str, str]:
    runs = found.added or found.removed
    if found.added and not any(len(run) > 1 and len(text_of([run])) >= _SECTION for run in runs):
        advice = "Leave it as it first was, and send each addition at the end of the conversation, where it then stays."
        return f"Lines are added to {place} as the conversation goes on", advice
    advice = "Always send it, or add it once at the end of the conversation and leave it there."
    return f"A section of {place} comes and goes", advice
