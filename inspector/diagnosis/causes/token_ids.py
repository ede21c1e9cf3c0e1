"""A break between two prompts that are known only as token ids. With no text, it says only how the tokens moved."""

from array import array

from inspector.diagnosis.cause import Cause, Kind
from inspector.diagnosis.causes.history import ONLY_APPEND
from inspector.diagnosis.causes.varying import hides_fixed_text
from inspector.diagnosis.excerpt import Excerpt
from inspector.diagnosis.windows import LEAST_RUN_TOKENS, repeated_runs

# The limits for text apply here too, at about this many bytes a token.
_TOKEN_BYTES = 4
_SHORT_VALUE = 32
_QUOTED_IDS = 8
_WHERE = "prompt_token_ids"
_SEE_TEXT = " To see their text and replay a fix, pass the --model that made these ids."


def detect(old: "array[int]", new: "array[int]", parting: int) -> Cause | None:
    """`parting` is the length of their common prefix. None for the short repeats that come with any content."""
    old_runs, new_runs = repeated_runs(old[parting:], new[parting:]), repeated_runs(new[parting:], old[parting:])
    if not (old_runs and new_runs and _hides_stable_tokens(new_runs)):
        return None
    # How many tokens each has before they agree again.
    old_changed, new_changed = old_runs[0][0], new_runs[0][0]
    evidence = (_excerpt(old, parting, old_changed), _excerpt(new, parting, new_changed))
    resumed = [ids[parting + changed :][:LEAST_RUN_TOKENS] for ids, changed in ((old, old_changed), (new, new_changed))]
    if resumed[0] != resumed[1] and max(old_changed, new_changed) <= _SHORT_VALUE:
        title, advice = "The same tokens, in another order", "Send the parts of this prompt in one fixed order."
        return Cause("unstable_order", _WHERE, title, advice + _SEE_TEXT, evidence, may_be_chance=True)
    if not new_changed and old_changed > _SHORT_VALUE:
        title, advice = "Earlier tokens are dropped", ONLY_APPEND + _SEE_TEXT
        return Cause("history_rewritten", _WHERE, title, advice, evidence, may_be_chance=True, trims=True)
    anchors = (str(new[max(parting - _QUOTED_IDS, 0) : parting]), str(resumed[1]))
    advice = "Put the stable tokens first, and those that change last." + _SEE_TEXT
    if max(old_changed, new_changed) <= _SHORT_VALUE:
        title = "A few tokens change before stable ones"
        kind: Kind = "volatile_value"
    else:
        kind, title = "content_moved", "Stable tokens follow changing ones"
    return Cause(kind, _WHERE, title, advice, evidence, mechanism="varying", anchors=anchors, may_be_chance=True)


def _hides_stable_tokens(runs: list[tuple[int, int]]) -> bool:
    sizes = [_TOKEN_BYTES * (end - start) for start, end in runs]
    return hides_fixed_text(sizes, varying=_TOKEN_BYTES * runs[-1][1] - sum(sizes))


def _excerpt(ids: "array[int]", start: int, length: int) -> Excerpt:
    def listed(first: int, end: int) -> str:
        return " ".join(map(str, ids[max(first, 0) : end]))

    context = _QUOTED_IDS // 2
    before = f"ids … {listed(start - context, start)}" if start > context else f"ids {listed(0, start)}"
    changed = f"{listed(start, start + _QUOTED_IDS)} …" if length > _QUOTED_IDS else listed(start, start + length)
    return Excerpt(before.rstrip() + " ", changed, f" {listed(start + length, start + length + context)} …")
