"""Where a text can be cut between words, and tokenized piece by piece.

A byte-level tokenizer cuts text by a regular expression before it merges anything. In the usual ones, no match runs
from a visible character into a space, and none looks behind. So text that is cut there gives the same ids word by word.
"""

import json
import re
from typing import Any

from tokenizers import Tokenizer

WORD_END = re.compile(r" (?<=[!-~\w] )")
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
