"""Changes that span the system prompt and the history, and are one change: mostly, what is done with a summary."""

from msgspec.structs import replace

from inspector.diagnosis.alignment import Alignment
from inspector.diagnosis.cause import Cause
from inspector.diagnosis.causes import history
from inspector.diagnosis.changes import changes, share_found, text_of
from inspector.diagnosis.edits import system_text
from inspector.diagnosis.excerpt import excerpts

# Shorter text, such as "Understood.", recurs by chance.
_LEAST = 100
_QUOTED = 100


def in_another_form(alignment: Alignment) -> Cause | None:
    """Text left the history for the system prompt or for a message of another role, or the other way round."""
    if not (alignment.removed or alignment.inserted):
        return None
    found = changes(system_text(alignment.old_system), system_text(alignment.new_system))
    top = alignment.new_system[-1].where if alignment.new_system else "messages[0].content"
    gone = [text_of(found.removed), *(message.text for message in alignment.removed[:2])]
    came = [(text_of(found.added), top), *((message.text, message.where) for message in alignment.inserted[:2])]
    # A summary may quote the turns that it replaces, but then most of what was removed is not in it.
    removed = sum(len(message.body) for message in alignment.removed) + len(gone[0])
    for old in (text for text in gone if len(text) >= max(_LEAST, removed / 2)):
        for new, where in came:
            if min(share_found(old, new), share_found(new, old)) >= 0.5:
                title = "Earlier text, such as a summary, is sent again in another form"
                advice = "Send it in one form, with one role and in one place, from the first time on."
                return Cause(
                    "content_moved", where, title, advice, excerpts(old[:_QUOTED], new[:_QUOTED]), mechanism="form"
                )
    return None


def in_system_prompt(alignment: Alignment) -> Cause | None:
    """Turns are dropped, and the system prompt gains their summary."""
    old, new = system_text(alignment.old_system), system_text(alignment.new_system)
    if not alignment.drops_turns or len(text_of(changes(old, new).added)) < _LEAST:
        return None
    trimmed = history.trimmed(alignment, alignment.edits[0])
    title, where = "Old turns are replaced by a summary", alignment.new_system[0].where
    return trimmed and replace(trimmed, title=title, where=where, evidence=excerpts(old, new), fixes=())
