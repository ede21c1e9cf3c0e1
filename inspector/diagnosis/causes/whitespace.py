"""The same text, with other whitespace or in another Unicode form."""

import re
import unicodedata

from inspector.diagnosis.cause import Cause, Effect, Fix, Stage, Traffic
from inspector.diagnosis.difference import Difference
from inspector.diagnosis.document import rewrite, squeeze, text_fields
from inspector.diagnosis.excerpt import excerpts, shared_start
from inspector.logs.request import Prompt

# How far past the first difference the two must agree, whitespace aside.
_AGREEMENT = 40


def detect(difference: Difference) -> Cause | None:
    old, new = difference.old.field, difference.new.field
    if old.role != new.role or old.text == new.text:
        return None
    start = shared_start(old.text, new.text)
    old_rest, new_rest = squeeze(old.text[start:]), squeeze(new.text[start:])
    if old_rest != new_rest and shared_start(old_rest, new_rest) < _AGREEMENT:
        return None
    if not (old.text[start : start + 1].isspace() or new.text[start : start + 1].isspace()):
        title, advice = "The same text, in another Unicode form", "Normalise this text to NFC before sending it."
    elif new.role == "assistant":
        title, advice = "A reply comes back with other whitespace", "Send each reply back exactly as it was generated."
    else:
        title, advice = "The same text, with other whitespace", "Build this text the same way each time, to the byte."
    notes = frozenset() if old_rest == new_rest else frozenset({new.where})
    return Cause("whitespace", new.where, title, advice, excerpts(old.text, new.text, spacing=True), (_FIX,), notes)


def _as_first_spaced(traffic: Traffic) -> list[Prompt]:
    """A text gets the whitespace it first had. Where it was noted that more varies, it is normalised."""
    first: dict[str, str] = {}
    fixed = []
    for request in traffic.requests:
        texts = {
            field: _normal(field.text)
            if field.where in traffic.notes
            else first.setdefault(squeeze(field.text), field.text)
            for field in text_fields(request.prompt)
        }
        fixed.append(rewrite(request.prompt, texts))
        for field in text_fields(request.prompt, request.output)[len(texts) :]:
            first.setdefault(squeeze(field.text), field.text)
    return fixed


def _normal(text: str) -> str:
    lines = (" ".join(line.split()) for line in unicodedata.normalize("NFC", text).strip().splitlines())
    return re.sub(r"\n{2,}", "\n", "\n".join(lines))


_FIX = Fix(_as_first_spaced, Stage.NORMALISE, Effect.NONE)
