"""A prompt parts from an earlier one inside that one's reply, and no message shows why."""

from inspector.diagnosis.cause import Cause
from inspector.diagnosis.causes.resent import AS_GENERATED
from inspector.diagnosis.document import squeeze
from inspector.diagnosis.excerpt import Excerpt, excerpts, shared_start
from inspector.diagnosis.token_break import TokenBreak
from inspector.runtime.wording import visible

# The tokens after the break whose text is compared, and those of them that are quoted.
_COMPARED = 12
_QUOTED = 4
_WHERE = "the reply's tokens"


def retokenized(at: TokenBreak) -> Cause | None:
    old, new = at.texts(0, _COMPARED)
    if not (at.is_in_reply and old and (old.startswith(new) or new.startswith(old))):
        return None
    title = "A reply tokenizes otherwise than it was generated"
    advice = "The text is the same, so send the reply back as token ids, or use a server that keeps them."
    if at.at < at.old.num_tokens:
        title = "The end of a prompt tokenizes otherwise once its reply follows"
        advice = "End the prompt, or the template's generation prompt, at a token's edge: without trailing whitespace."
    before = visible(at.texts(-2 * _QUOTED, 0)[0])
    spelled = zip(*(at.texts(start, start + 1) for start in range(_QUOTED)), strict=True)
    evidence = tuple(Excerpt(f"…{before}", visible("|".join(tokens)), "…") for tokens in spelled)
    return Cause("history_rewritten", _WHERE, title, advice, evidence, mechanism="retokenized")


def changed(at: TokenBreak) -> Cause:
    """For a raw prompt, or a reply that was logged as token ids."""
    old, new = (squeeze(text) for text in at.texts(0, _COMPARED))
    if shared_start(old, new) == min(len(old), len(new)):
        evidence = excerpts(*at.texts(-_COMPARED, _COMPARED), spacing=True)
        return Cause("whitespace", _WHERE, "A reply comes back with other whitespace", AS_GENERATED, evidence)
    return Cause(
        "history_rewritten", _WHERE, "A reply comes back changed", AS_GENERATED, at.evidence, mechanism="reply"
    )
