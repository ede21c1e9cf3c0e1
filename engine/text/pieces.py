"""A tokenizer with no vocabulary, for models whose own is not public. Its counts are estimates.

It cuts text into pieces of about the size of a real token. An id follows from its piece alone, so it is the same in
every process.
"""

import re
from collections.abc import Sequence
from functools import cached_property, partial
from zlib import crc32

from engine.text.segments import Segments
from engine.text.tokenizer import Tokenizer, TokenizerSpec
from engine.text.words import WORD_END

# The lengths were fitted to providers' counts of English, code and JSON. As in their tokenizers, a piece takes the
# space before it. None runs from a visible character into a space, which `Segments` relies on.
_PIECE = re.compile(
    r"""[ ]?(?:
        [A-Za-z][a-z]{1,7} | [A-Z]{2,4}
        | -{4,16} | ={4,16} | [!-/:-@\[-`{-~]{2}
        | [ \t\r\n]{2,16}
        | [\u0370-\u10ff]{2,3}  # Greek, Cyrillic, Arabic, the Indic scripts and other alphabets
        | .  # a digit; also about right for Chinese, Japanese and Korean
    )""",
    re.VERBOSE | re.DOTALL,
)
_HASHED = 1 << 31
# The pieces that this process has hashed, for decoding.
_texts: dict[int, str] = {}


def _id(piece: str) -> int:
    data = piece.encode()
    # A short piece is its own id, so that keys and base64 add little to the table.
    if len(data) <= 4 and piece.isascii() and data[0]:
        return int.from_bytes(data)
    _texts.setdefault(token := _HASHED | crc32(data), piece)
    return token


def _text(token: int) -> str:
    if token < _HASHED:
        return token.to_bytes(4).lstrip(b"\0").decode(errors="replace")
    return _texts.get(token) or f"⟨{token}⟩"


class PieceTokenizer(Tokenizer):
    def __init__(self) -> None:
        self.name, self.spec = "built-in", TokenizerSpec("", {}, {}, None)
        self.adds_special_tokens, self.eos_token_ids = False, frozenset()

    @cached_property
    def segments(self) -> Segments:
        return Segments((), partial(self.encode_batch, add_special_tokens=False), WORD_END)

    def encode_batch(self, texts: list[str], *, add_special_tokens: bool) -> list[list[int]]:
        return [list(map(_id, _PIECE.findall(text))) for text in texts]

    def decode(self, token_ids: Sequence[int], *, skip_special_tokens: bool = False) -> str:
        return "".join(map(_text, token_ids))
