"""Tokenizes each distinct message once.

A tokenizer finds its special tokens first, and then treats the text between them apart. So a prompt that is cut just
before such tokens gives the same ids piece by piece, and a conversation's history is not tokenized again each turn.
"""

import re
import threading
from array import array
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice, starmap
from operator import add

from tokenizers import AddedToken

from engine.text.framed import Frame, Framed
from engine.text.memo import Recent
from engine.text.word_table import Encode, WordTable

# A message is remembered until up to this many more texts have come without it.
_REMEMBERED_TEXTS = 8000
# Long texts count for more, so that no more than 64 million characters are held.
_CHARS_A_TEXT = 8000
_MOST_CUT_TOKENS = 64
# A longer stretch without a special token is cut between words, so that raw prompts share their starts too.
_LONG = 2048
_MANY_PARTS = 24
# A new part of this length is compared with the latest one that had the same ending.
_WORTH_A_TWIN, _ENDING, _REMEMBERED_ENDINGS = 600, 48, 2000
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
        self._cut = re.compile(rf"((?:{token})(?:[a-z\n]{{0,12}}(?:{token}))*)") if token else None
        self._word_cuts = word_cuts
        self._encode = WordTable(encode).encode if word_cuts else encode
        self._known = Recent[str, "array[int]"](_REMEMBERED_TEXTS)
        self._known_framed = Recent[tuple[Frame, str], tuple["array[int]", ...]](_REMEMBERED_TEXTS)
        # By its last characters, a long part with its ids.
        self._by_ending = Recent[str, tuple[str, "array[int]"]](_REMEMBERED_ENDINGS)
        # A dashboard tries fixes on a thread.
        self._lock = threading.Lock()

    def encode(self, texts: Iterable[str]) -> list[tuple["array[int]", ...]]:
        """Each text's ids in parts, which other texts share and nobody may change."""
        split, kept = list[list[str]](), list[int]()
        # A text often goes on from the one before it. All but the last two parts of that are then not looked at again.
        start, count = "", 0
        for text in texts:
            if not text.startswith(start):
                start, count = "", 0
            kept.append(count)
            split.append(parts := self._split(text[len(start) :]))
            if count + len(parts) > _MANY_PARTS:
                start, count = text[: len(text) - sum(map(len, parts[-2:]))], count + len(parts[:-2])
        with self._lock:
            ids = iter(self._ids_of(list(chain.from_iterable(split)), len(split)))
        encoded: list[tuple[array[int], ...]] = []
        for count, parts in zip(kept, split, strict=True):
            encoded.append((*(encoded[-1][:count] if count else ()), *islice(ids, len(parts))))
        return encoded

    def encode_framed(self, texts: Sequence[Framed]) -> list[tuple["array[int]", ...]]:
        """As `encode`. Only the pieces that are new are put together."""

        def encode_new(pieces: list[tuple[Frame, str]]) -> list[tuple["array[int]", ...]]:
            filled = list(starmap(Frame.around, pieces))
            self._known_framed.count_uses(max(len(texts), sum(map(len, filled)) // _CHARS_A_TEXT))
            # Long pieces may begin alike, and then share their first parts.
            long = {text: self._split(text) for text in filled if len(text) > _LONG}
            of_long = iter(self._ids_of(list(chain.from_iterable(long.values())), len(texts)))
            ids = {text: tuple(islice(of_long, len(parts))) for text, parts in long.items()}
            of_short = zip(self._encode_new([text for text in filled if len(text) <= _LONG]))
            return [ids[text] if len(text) > _LONG else next(of_short) for text in filled]

        with self._lock:
            ids = iter(self._known_framed.get_or_make([one for text in texts for one in text.pieces], encode_new))
        return [tuple(chain.from_iterable(islice(ids, len(text.pieces)))) for text in texts]

    def first_cut(self, text: str) -> int | None:
        """The first place before which it can be cut, whatever comes before it."""
        return found.start() if self._cut and (found := self._cut.search(text)) else None

    def _ids_of(self, parts: list[str], num_texts: int) -> list["array[int]"]:
        def encode_new(new: list[str]) -> list["array[int]"]:
            self._known.count_uses(max(num_texts, sum(map(len, new)) // _CHARS_A_TEXT))
            return self._encode_new(new)

        return self._known.get_or_make(parts, encode_new)

    def _split(self, text: str) -> list[str]:
        pieces = self._cut.split(text) if self._cut else [text]
        parts = [*filter(None, pieces[:1]), *map(add, pieces[1::2], pieces[2::2])]
        if self._word_cuts and max(map(len, parts), default=0) > _LONG:
            return [piece for part in parts for piece in _shortened(part, self._word_cuts)]
        return parts

    def _encode_new(self, parts: list[str]) -> list["array[int]"]:
        """A prompt with a clock near its start ends as an earlier one did. Only the starts of the two are tokenized."""
        texts, twins = parts.copy(), dict[int, "array[int]"]()
        long = [at for at, part in enumerate(parts) if len(part) > _WORTH_A_TWIN] if self._word_cuts else []
        for at in long:
            part, twin = parts[at], self._by_ending.get(parts[at][-_ENDING:])
            if twin and (shared := self._shared_end(part, twin[0])):
                texts[at], twins[at] = part[:-shared], twin[1]
                texts.append(twin[0][:-shared])
        found = [ids if isinstance(ids, array) else array("I", ids) for ids in self._encode(texts)]
        for (at, twin_ids), twin_start in zip(twins.items(), found[len(parts) :], strict=True):
            found[at] += twin_ids[len(twin_start) :]
        self._by_ending.update({parts[at][-_ENDING:]: (parts[at], found[at]) for at in long if at not in twins})
        self._by_ending.count_uses(len(long))
        return found[: len(parts)]

    def _shared_end(self, part: str, twin: str) -> int:
        """The length of an end that both have, and that begins at a cut in both. 0 unless that saves time."""
        assert self._word_cuts
        start = _ENDING
        while start < len(part) // 2:
            if twin.endswith(part[start:]):
                cut = self._word_cuts.search(part, start + 1)
                return len(part) - cut.start() if cut else 0
            start *= 2
        return 0


def _shortened(part: str, word_cuts: re.Pattern[str]) -> Iterator[str]:
    start = 0
    while len(part) - start > _LONG and (found := word_cuts.search(part, start + _LONG)):
        yield part[start : found.start()]
        start = found.start()
    yield part[start:]
