"""A model's tokenizer as transformers resolved it, running on `tokenizers` alone."""

from collections.abc import Sequence
from functools import cached_property, lru_cache, partial
from typing import TYPE_CHECKING

import tokenizers
from more_itertools import constrained_batches
from msgspec import Struct

from engine.errors import RequestError
from engine.text.words import safe_word_cuts

if TYPE_CHECKING:
    from engine.text.segments import Segments

# Characters that are tokenized at a time. The library takes about 200 bytes for each while it works.
LONGEST_STRETCH = 1 << 20
_REPLACEMENT = "\ufffd"
# UTF-8 needs at most four bytes, and so at most four tokens, for a character.
_MAX_TOKENS_IN_CHARACTER = 4


class TokenizerSpec(Struct, frozen=True):
    """What AutoTokenizer made of a model's files."""

    backend: str
    # By name. Most models have one, "default"; some add "tool_use".
    chat_templates: dict[str, str]
    special_tokens: dict[str, str]
    context_length: int | None


@lru_cache(maxsize=2)
def _backend(serialized: str) -> tokenizers.Tokenizer:
    """Shared, as making one takes 0.15 s and tens of MB, and a program may analyze many logs."""
    backend = tokenizers.Tokenizer.from_str(serialized)
    # A tokenizer.json may carry these from training; a server applies neither.
    backend.no_truncation()
    backend.no_padding()
    return backend


class Tokenizer:
    def __init__(self, name: str, spec: TokenizerSpec) -> None:
        self.name = name
        self.spec = spec
        self._backend = _backend(spec.backend)
        self._vocab_size = self._backend.get_vocab_size(with_added_tokens=False)
        self.adds_special_tokens = self._backend.num_special_tokens_to_add(False) > 0
        eos = self._backend.token_to_id(spec.special_tokens.get("eos_token", ""))
        self.eos_token_ids = frozenset(() if eos is None else (eos,))

    @cached_property
    def segments(self) -> "Segments":
        """For rendered chats, which bring their own special tokens."""
        # Imported late, as it loads numpy.
        from engine.text.segments import Segments

        added = list(self._backend.get_added_tokens_decoder().values())
        whole = partial(self.encode_batch, add_special_tokens=False)
        return Segments(added, whole, safe_word_cuts(self._backend))

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        return self.encode_batch([text], add_special_tokens=add_special_tokens)[0]

    def encode_batch(self, texts: list[str], *, add_special_tokens: bool) -> list[list[int]]:
        """Raises RequestError for a text past the limit."""
        if (longest := max(map(len, texts), default=0)) > LONGEST_STRETCH:
            raise RequestError(
                f"It has {longest:,} characters that must be tokenized in one piece, and the limit is "
                f"{LONGEST_STRETCH:,}. Is it a file, sent as text?"
            )
        return [
            encoding.ids
            for batch in constrained_batches(texts, LONGEST_STRETCH)
            for encoding in self._backend.encode_batch_fast(batch, add_special_tokens=add_special_tokens)
        ]

    def decode(self, token_ids: Sequence[int], *, skip_special_tokens: bool = False) -> str:
        """An id outside the vocabulary shows as its number; `tokenizers` would drop it."""
        parts, start = [], 0
        for at, token in enumerate(token_ids) if max(token_ids, default=0) >= self._vocab_size else ():
            if self._backend.id_to_token(token) is None:
                parts += [self._backend.decode(list(token_ids[start:at]), skip_special_tokens), f"⟨{token}⟩"]
                start = at + 1
        return "".join([*parts, self._backend.decode(list(token_ids[start:]), skip_special_tokens)])

    def decode_span(self, token_ids: Sequence[int], start: int, end: int) -> str:
        """The text of `start:end`. A character that an edge cuts goes to the span where it ends."""
        start, end = self._edge(token_ids, start), self._edge(token_ids, end)
        # Some decoders drop a leading space unless something comes before it.
        context = self._edge(token_ids, max(start - 1, 0))
        return self.decode(token_ids[context:end])[len(self.decode(token_ids[context:start])) :]

    def _edge(self, token_ids: Sequence[int], at: int) -> int:
        """The last place up to `at` that is not inside a character."""
        for edge in range(at, max(at - _MAX_TOKENS_IN_CHARACTER**2, -1), -1) if at < len(token_ids) else ():
            if not self.decode(token_ids[max(edge - _MAX_TOKENS_IN_CHARACTER, 0) : edge]).endswith(_REPLACEMENT):
                return edge
        return at

    def decoder(self, *, skip_special_tokens: bool = False) -> "Decoder":
        return Decoder(self, skip_special_tokens)


class Decoder:
    """Decodes a run of tokens piece by piece.

    `tokenizers.DecodeStream` withholds a whole piece that ends inside a character, cannot be flushed,
    and drops unknown ids.
    """

    def __init__(self, tokenizer: Tokenizer, skip_special_tokens: bool) -> None:
        self._tokenizer = tokenizer
        self._skip = skip_special_tokens
        # Tokens already shown. Some decoders drop a leading space unless something comes before it.
        self._context: list[int] = []
        self._held: list[int] = []

    def add(self, token_ids: Sequence[int]) -> str:
        self._held += token_ids
        count = len(self._held)
        for end in range(count, max(count - _MAX_TOKENS_IN_CHARACTER, -1), -1):
            if not (text := self._text(end)).endswith(_REPLACEMENT):
                return self._take(end, text)
        # Not a cut character: the text itself is broken here.
        return self.finish() if count > _MAX_TOKENS_IN_CHARACTER**2 else ""

    def finish(self) -> str:
        return self._take(len(self._held), self._text(len(self._held)))

    def _text(self, end: int) -> str:
        before = self._tokenizer.decode(self._context, skip_special_tokens=self._skip)
        return self._tokenizer.decode(self._context + self._held[:end], skip_special_tokens=self._skip)[len(before) :]

    def _take(self, end: int, text: str) -> str:
        if text:
            self._context = self._held[:end]
        del self._held[:end]
        return text
