"""Tells what sort of edit a client made to a conversation. The detectors and the general fix must agree on it."""

import re
from collections.abc import Sequence

from inspector.diagnosis.alignment import Alignment, Pair
from inspector.diagnosis.changes import share_found
from inspector.diagnosis.document import squeeze
from inspector.diagnosis.excerpt import shared_ends, shared_start
from inspector.diagnosis.messages import ParsedMessage
from inspector.logs.formats.content import unsigned

# A conversation that is trimmed again within this many turns is trimmed often: the turns that it keeps are computed
# again before the previous trim has paid off.
OFTEN = 3
# A stamp, or a marker that stands for removed text, is at most this long.
_LABEL = 80
# What a privacy filter leaves in place of a value. The words tell it from a marker such as [TRUNCATED].
_MASK = re.compile(r"(?P<word>(?i:redacted|masked|anonymi[sz]ed))|[\[<{][A-Z][A-Z_ -]{2,30}\d*[\]>}]|[*xX█•]{4,}")
_AGE = re.compile(r"\d+ ?\w{0,7} ago\b|\bjust now\b")


def system_text(messages: Sequence[ParsedMessage]) -> str:
    return "\n\n".join(message.text for message in messages)


def cores(old: str, new: str) -> tuple[str, str]:
    """What each has between their common start and their common end."""
    # One inside the other is found as a whole, as the added text may begin or end like its neighbour.
    if old in new or new in old:
        return (old.replace(new, "", 1), "") if new in old else ("", new.replace(old, "", 1))
    start, tail = shared_ends(old, new)
    return old[start : len(old) - tail], new[start : len(new) - tail]


def is_reordered(old: ParsedMessage, new: ParsedMessage) -> bool:
    """The same words, in any order and spacing."""
    same_words = sorted(re.findall(r"\w+", old.body)) == sorted(re.findall(r"\w+", new.body))
    return same_words and sorted(squeeze(old.body)) == sorted(squeeze(new.body))


def is_signed_anew(old: ParsedMessage, new: ParsedMessage) -> bool:
    return old.body != new.body and unsigned(old.body) == unsigned(new.body)


def share_sent_again(alignment: Alignment) -> float:
    """If a message came back respaced or reordered, the share of the text from there on that is not new.

    Its tokens then differ all through, so that few runs of them are seen to repeat.
    """
    old, new = first = alignment.edits[0] if alignment.edits else Pair(None, None)
    if not (old and new and old.content != new.content and is_reordered(old, new)):
        return 0
    again = sum(len(new.body) for old, new in alignment.pairs[alignment.pairs.index(first) :] if old and new)
    again -= shared_start(old.body, new.body)
    return again / max(again + sum(len(message.body) + len(message.reasoning) for message in alignment.fresh), 1)


def is_shortened(old: ParsedMessage, new: ParsedMessage) -> bool:
    removed, added = cores(old.body, new.body)
    return len(removed) > 2 * len(added) and (not added or len(removed) > _LABEL)


def is_stamped(old: ParsedMessage, new: ParsedMessage) -> bool:
    """It gained a short label, at one end or around it."""
    return bool(old.text) and old.text in new.text and 0 < len(new.text) - len(old.text) <= _LABEL


def is_masked(old: ParsedMessage, new: ParsedMessage) -> bool:
    """Something in it was replaced by a mask. No fix may send that text again."""
    if old.body in new.body:
        return False
    before, after = (_MASK.findall(message.body) for message in (old, new))
    says_so = sum(map(bool, after)) > sum(map(bool, before))
    return says_so or (len(after) > len(before) and not is_shortened(old, new))


def only_ages(old: ParsedMessage, new: ParsedMessage) -> bool:
    return _AGE.sub("", old.text) == _AGE.sub("", new.text)


def rewrites_many(alignment: Alignment) -> bool:
    """Whether several messages' texts changed a little, as when each has its age on it."""
    changed = [cores(old.text, new.text) for old, new in alignment.edits if old and new and old.text != new.text]
    return sum(0 < len(old) <= _LABEL and 0 < len(new) <= _LABEL for old, new in changed) > 1


def carried_text(alignment: Alignment) -> str:
    """Text that the client took off the last turn and put on the new one, if little else was lost after it."""
    for at, (old, new) in enumerate(alignment.pairs):
        if old and old.role != "assistant" and (text := taken_off(alignment, old, new)):
            lost_after = sum(len(later.body) for kept, later in alignment.pairs[at + 1 :] if kept and later)
            lost_after += len(new.body) - shared_start(old.body, new.body) if new else 0
            fresh = "\n".join(message.text for message in alignment.fresh if message.role != "assistant")
            return text if len(text) > lost_after and share_found(text, fresh) >= 0.5 else ""
    return ""


def taken_off(alignment: Alignment, old: ParsedMessage, new: ParsedMessage | None) -> str:
    """What a message of the earlier request's latest turn has lost, or all of it if it is gone."""
    if old.at < alignment.last_question or alignment.drops_turns:
        return ""
    if new is None:
        return old.text if old in alignment.removed else ""
    return cores(old.text, new.text)[0].strip() if old.text != new.text and is_shortened(old, new) else ""
