"""The same JSON in a message, with its keys or items in another order."""

from inspector.diagnosis.cause import Cause, Effect, Fix, Stage, Traffic
from inspector.diagnosis.difference import Difference
from inspector.diagnosis.document import rewrite, text_fields
from inspector.diagnosis.excerpt import excerpts, shared_start
from inspector.diagnosis.json_values import canonical, json_at, json_spans
from inspector.logs.request import Prompt


def detect(difference: Difference) -> Cause | None:
    old, new = difference.old.text_field, difference.new.text_field
    at = shared_start(old.text, new.text)
    before, after = (json_at(text_field.text, at) for text_field in (old, new))
    if not (before and after and canonical(before.value) == canonical(after.value)):
        return None
    evidence = excerpts(old.text, new.text)
    if new.role == "assistant":
        # Sorting what the model wrote is the fault, not the fix.
        advice = "Send the model's JSON back in the order it wrote it, and do not sort it."
        return Cause("unstable_order", new.where, "The model's JSON comes back reordered", advice, evidence)
    title, advice = "The same JSON, in another order", "Serialise this JSON in one fixed order, with sorted keys."
    return Cause("unstable_order", new.where, title, advice, evidence, (_FIX,), frozenset({canonical(after.value)}))


def _as_first_written(traffic: Traffic) -> list[Prompt]:
    first: dict[str, str] = {}

    def fixed(text: str) -> str:
        parts, done = [], 0
        for start, end, value in json_spans(text):
            if (form := canonical(value)) in traffic.notes:
                parts += [text[done:start], first.setdefault(form, text[start:end])]
                done = end
        return "".join([*parts, text[done:]])

    return [
        rewrite(
            r.prompt,
            {
                text_field: fixed(text_field.text)
                for text_field in text_fields(r.prompt)
                if text_field.role != "assistant"
            },
        )
        for r in traffic.requests
    ]


_FIX = Fix(_as_first_written, Stage.NORMALISE, Effect.REORDERS)
