"""A break between two prompts that are known only as token ids. With no text, it says only how the tokens moved."""

from array import array

from inspector.diagnosis.cause import Cause, Kind
from inspector.diagnosis.excerpt import Excerpt
from inspector.diagnosis.windows import LEAST_RUN_TOKENS, repeated_runs

# The limits that `varying.py` has for text, at about four bytes a token.
_SHORT_VALUE = 32
_LONG_RUN = 150
_SHORT_RUN = 30
_FOR_EACH_PLACE = 75
_QUOTED_IDS = 8
_WHERE = "prompt_token_ids"
_SEE_TEXT = " To see their text and replay a fix, pass the --model that made these ids."


def detect(old: "array[int]", new: "array[int]", parting: int) -> Cause | None:
    """`parting` is the length of their common prefix. None for the short repeats that come with any content."""
    old_runs, new_runs = repeated_runs(old[parting:], new[parting:]), repeated_runs(new[parting:], old[parting:])
    if not (old_runs and new_runs and _hides_stable_tokens(new_runs)):
        return None
    # The tokens that each has of its own before they meet again.
    old_own, new_own = old_runs[0][0], new_runs[0][0]
    evidence = (_excerpt(old, parting, old_own), _excerpt(new, parting, new_own))
    resumed = [ids[parting + own :][:LEAST_RUN_TOKENS] for ids, own in ((old, old_own), (new, new_own))]
    if resumed[0] != resumed[1] and max(old_own, new_own) <= _SHORT_VALUE:
        title, advice = "The same tokens, in another order", "Send the parts of this prompt in one fixed order."
        return Cause("unstable_order", _WHERE, title, advice + _SEE_TEXT, evidence, may_be_chance=True)
    if not new_own and old_own > _SHORT_VALUE:
        advice = "Only append to a prompt; when it must shrink, trim it in rare, large steps."
        return Cause(
            "history_rewritten",
            _WHERE,
            "Earlier tokens are dropped",
            advice + _SEE_TEXT,
            evidence,
            may_be_chance=True,
            trims=True,
        )
    anchors = (str(new[max(parting - _QUOTED_IDS, 0) : parting]), str(resumed[1]))
    advice = "Put the stable tokens first, and those that change last." + _SEE_TEXT
    if max(old_own, new_own) <= _SHORT_VALUE:
        title = "A few tokens change before stable ones"
        kind: Kind = "volatile_value"
    else:
        kind, title = "content_moved", "Stable tokens follow changing ones"
    return Cause(kind, _WHERE, title, advice, evidence, mechanism="varying", anchors=anchors, may_be_chance=True)


def _hides_stable_tokens(runs: list[tuple[int, int]]) -> bool:
    lengths = [end - start for start, end in runs]
    outweighs = sum(lengths) >= max(runs[-1][1] - sum(lengths), _FOR_EACH_PLACE * (len(runs) - 1))
    return max(lengths) >= _LONG_RUN or (max(lengths) >= _SHORT_RUN and outweighs)


def _excerpt(ids: "array[int]", start: int, length: int) -> Excerpt:
    def listed(first: int, end: int) -> str:
        return " ".join(map(str, ids[max(first, 0) : end]))

    changed = listed(start, start + min(length, _QUOTED_IDS)) + " …" * (length > _QUOTED_IDS)
    before = f"ids {'… ' * (start > _QUOTED_IDS // 2)}{listed(start - _QUOTED_IDS // 2, start)}"
    return Excerpt(before.rstrip() + " ", changed, f" {listed(start + length, start + length + _QUOTED_IDS // 2)} …")
