"""Tokenizes each distinct message once.

A tokenizer finds its special tokens first, and then treats the text between them apart. So a prompt that is cut just
before such tokens gives the same ids piece by piece, and a conversation's history is not tokenized again each turn.
"""

import re
from array import array
from collections.abc import Iterable, Sequence
from itertools import accumulate, chain, islice, pairwise
from typing import Any

from tokenizers import AddedToken

from engine.text.memo import Recent
from engine.text.words import Encode, Words

# A message is remembered until up to this many more texts have come without it.
_REMEMBERED_TEXTS = 8000
# Long texts count for more, so that no more than 64 million characters are held.
_CHARS_A_TEXT = 8000
_MOST_CUT_TOKENS = 64
# A longer stretch without a special token is cut between words, so that raw prompts share their starts too.
_LONG = 2048
_SPARE = re.compile("reserved|unused|placeholder|SPECIAL_", re.IGNORECASE)


def safe_cuts(added: Sequence[AddedToken]) -> list[str]:
    """The special tokens before which a cut provably changes nothing."""

    def stands_alone(token: AddedToken) -> bool:
        # It must not take the space before it, nor depend on the word before it, nor be found only after normalising.
        plain = not (token.lstrip or token.single_word or token.normalized or re.match(r"[\w\s]", token.content))
        return token.special and plain and not _SPARE.search(token.content)

    def can_be_swallowed(text: str) -> bool:
        """By the match of an added token that begins earlier."""
        return any(text.startswith(rest) or rest.startswith(text) for rest in tails.get(text[0], ()))

    candidates = [token.content for token in added if token.content and stands_alone(token)][:_MOST_CUT_TOKENS]
    tails = {
        first: [
            token.content[at:]
            for token in added
            if first in token.content[1:]
            for at in range(1, len(token.content))
            if token.content[at] == first
        ]
        for first in {text[0] for text in candidates}
    }
    return [text for text in candidates if not can_be_swallowed(text)]


class Segments:
    def __init__(self, added: Sequence[AddedToken], encode: Encode, word_cuts: re.Pattern[str] | None) -> None:
        token = "|".join(map(re.escape, safe_cuts(added)))
        # The tokens that end one message and begin the next get one cut, as each part costs time.
        self._cut = re.compile(rf"(?:{token})(?:[a-z\n]{{0,12}}(?:{token}))*") if token else None
        self._word_cuts = word_cuts
        self._encode = Words(encode).encode if word_cuts else encode
        self._known = Recent[str, "array[int]"](_REMEMBERED_TEXTS)

    def encode(self, texts: Iterable[str]) -> list[tuple["array[int]", ...]]:
        """Each text's ids in parts, which other texts share and nobody may change."""
        split, kept = list[list[str]](), list[int]()
        # A text often goes on from the one before it. All but the last two parts of that are then not looked at again.
        start, starts = "", [0]
        for text in texts:
            if text.startswith(start) and len(starts) > 3:
                del starts[-2:]
            else:
                starts = [0]
            kept.append(len(starts) - 1)
            split.append(parts := self._split(text, starts[-1]))
            starts += islice(accumulate(map(len, parts), initial=starts[-1]), 1, None)
            start = text[: starts[-2]] if len(starts) > 3 else ""
        found: dict[str, Any] = {part: self._known.get(part) for part in dict.fromkeys(chain.from_iterable(split))}
        new = [part for part, ids in found.items() if ids is None]
        for part, ids in zip(new, self._encode(new), strict=True):
            found[part] = self._known.setdefault(part, array("I", ids))
        self._known.count_uses(max(len(split), sum(map(len, new)) // _CHARS_A_TEXT))
        encoded: list[tuple[array[int], ...]] = []
        for count, parts in zip(kept, split, strict=True):
            reused = encoded[-1][:count] if count else ()
            encoded.append((*reused, *map(found.__getitem__, parts)))
        return encoded

    def _split(self, text: str, first: int) -> list[str]:
        starts = [first, *map(re.Match.start, self._cut.finditer(text, first))] if self._cut else [first]
        parts = []
        for start, end in pairwise([*starts, len(text)]):
            while (
                self._word_cuts and end - start > _LONG and (found := self._word_cuts.search(text, start + _LONG, end))
            ):
                parts.append(text[start : found.start()])
                start = found.start()
            if start < end:
                parts.append(text[start:end])
        return parts
