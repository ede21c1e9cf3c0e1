"""Tokenizes each distinct word once.

A byte-level tokenizer cuts text by a regular expression before it merges anything. In the usual ones, no match runs
from a visible character into a space, and none looks behind. So text that is cut there gives the same ids word by word.
"""

import json
import re
from array import array
from collections.abc import Callable, Iterable, Sequence
from itertools import compress, islice
from operator import not_
from typing import Any, cast

from tokenizers import Tokenizer

Encode = Callable[[list[str]], Iterable[Sequence[int]]]

# Words are remembered until they take about this many bytes.
_MOST_HELD = 32_000_000
_ENTRY = 150
WORD_END = re.compile(r" (?<=[!-~\w] )")
_BLANKS_AS_SPACES = bytes(byte if ord("!") <= byte <= ord("~") else ord(" ") for byte in range(256))
# Chinese and Japanese have no spaces, but no match runs from a letter into a stop or a comma either.
_WORD_OR_CLAUSE_END = re.compile(rf"{WORD_END.pattern}|[。，](?<=[ぁ-ゖァ-ヺ一-龥].)")

_SUFFIX = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _UPPER, _LOWER = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED = (f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*")
# The branches of the expressions of Llama 3, Qwen, gpt-oss, Mistral and DeepSeek.
# A space can only begin a match of one, or follow other whitespace.
_BRANCHES = (
    _SUFFIX,
    _LEAD + r"\p{L}+",
    _LEAD + r"[\p{L}\p{M}]+",
    *_CASED,
    *(f"{branch}{_SUFFIX}?" for branch in _CASED),
    r"[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+""",
    "[一-龥぀-ゟ゠-ヿ]+",
    r"\p{N}",
    r"\p{N}{1,3}",
    r" ?[^\s\p{L}\p{N}]+[\r\n]*",
    r" ?[^\s\p{L}\p{N}]+[\r\n/]*",
    r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*",
    r" ?[\p{P}\p{S}]+[\r\n]*",
    r"\s*[\r\n]+",
    r"\s+(?!\S)",
    r"\s+",
)


def safe_word_cuts(backend: Tokenizer) -> re.Pattern[str] | None:
    """The places before which a cut provably changes no id: the ends of words, or none."""
    added = backend.get_added_tokens_decoder().values()
    if any(token.rstrip or token.single_word or _WORD_OR_CLAUSE_END.search(token.content) for token in added):
        return None
    if any(step["type"] != "NFC" for step in _steps(backend.normalizer, "normalizers")):
        return None
    known = re.compile(f"(?:(?:{'|'.join(map(re.escape, _BRANCHES))})\\|)+")
    cuts = False
    for step in _steps(backend.pre_tokenizer, "pretokenizers"):
        if step["type"] == "ByteLevel":
            # It turns spaces into other characters, so what follows it could only cut further.
            if not (cuts or step["use_regex"]):
                return None
            return WORD_END if step["add_prefix_space"] else _WORD_OR_CLAUSE_END
        if step["type"] == "Split" and (step["behavior"], step["invert"]) in (("Isolated", False), ("Removed", True)):
            pattern = step["pattern"].get("Regex", "").replace("\r", r"\r").replace("\n", r"\n")
            if not known.fullmatch(pattern + "|"):
                return None
            cuts |= pattern.endswith(r"|\s+")
        elif step["type"] != "Digits":
            return None
    return None


def _steps(stage: Any, key: str) -> list[dict[str, Any]]:
    if stage is None:
        return []
    state = json.loads(stage.__getstate__())
    return list(state[key]) if state["type"] == "Sequence" else [state]


class Words:
    def __init__(self, encode: Encode) -> None:
        self._encode = encode
        # By word, without the space before it.
        self._ids: dict[str, bytes] = {}
        # The same for a text's first word, which has no space before it.
        self._first_ids: dict[str, bytes] = {}
        self._held = 0

    def encode(self, texts: list[str]) -> list["array[int]"]:
        if self._held > _MOST_HELD:
            self._ids, self._first_ids, self._held = {}, {}, 0
        known, split = self._ids.get, list(map(_words, texts))
        found = [[self._first_ids.get(words[0]), *map(known, islice(words, 1, None))] for words in split]
        lacking = [(words, ids) for words, ids in zip(split, found, strict=True) if None in ids]
        self._learn(self._first_ids, "", {words[0] for words, ids in lacking if ids[0] is None})
        self._learn(
            self._ids, " ", {word for words, ids in lacking for word in compress(words[1:], map(not_, ids[1:]))}
        )
        for words, ids in lacking:
            ids[:] = self._first_ids[words[0]], *map(known, words[1:])
        return [array("I", b"".join(cast("list[bytes]", ids))) for ids in found]

    def _learn(self, known: dict[str, bytes], lead: str, words: set[str]) -> None:
        if words:
            found = self._encode([lead + word for word in words])
            known.update(zip(words, (array("I", ids).tobytes() for ids in found), strict=True))
            self._held += 2 * sum(map(len, words)) + _ENTRY * len(words)


def _words(text: str) -> list[str]:
    # Where every space ends a word, as in most prose, the plain split does the same in a third of the time.
    is_prose = text.isascii() and b"  " not in (b" " + text.encode()).translate(_BLANKS_AS_SPACES)
    return text.split(" ") if is_prose else WORD_END.split(text)
