"""Where a prompt's tokens part from those of an earlier request."""

from array import array

from msgspec import Struct
from msgspec.structs import replace

from engine.errors import RequestError
from inspector.diagnosis.excerpt import Excerpt, excerpts
from inspector.logs.request import Prompt, Text
from inspector.prompts.encoder import Encoder
from inspector.prompts.prefix_index import shared_from, shared_ids
from inspector.prompts.tokenized import TokenizedRequest

# The tokens quoted before the place.
_CONTEXT = 8


class Parting(Struct, frozen=True):
    """For `explain` and the dashboard to show."""

    earlier: TokenizedRequest
    prompt: TokenizedRequest
    # The tokens that the two share.
    at: int

    @staticmethod
    def of(earlier: TokenizedRequest, prompt: TokenizedRequest) -> "Parting":
        return Parting(earlier, prompt, prompt.tokens_in(shared_ids(earlier.ids, prompt.ids)))

    @property
    def relation(self) -> str | None:
        """How the prompt relates to the earlier one, in words. None unless one of them ends before they differ."""
        old_length, new_length = len(self.earlier.ids), len(self.prompt.ids)
        if self.prompt.ids_in(self.at) < min(old_length, new_length):
            return None
        return "continues" if new_length > old_length else "repeats" if new_length == old_length else "is the start of"

    def evidence(self, encoder: Encoder, num_ids: int) -> tuple[Excerpt, Excerpt]:
        """From up to this many ids on each side of the place."""
        reach = self.prompt.tokens_in(num_ids)

        def quote(side: TokenizedRequest) -> str:
            if isinstance(side.request.prompt, Text) and not encoder.can_tokenize(side.request):
                # Without its tokenizer a token's place in the text is a guess, and the text itself is at hand.
                return side.request.prompt.text
            return encoder.quote(side, max(self.at - reach, 0), self.at + reach)

        return excerpts(quote(self.earlier), quote(self.prompt))


class TokenBreak(Struct, frozen=True):
    """For the detectors, which quote the place, and try what would have moved it. It may be in the old reply."""

    encoder: Encoder
    old: TokenizedRequest
    new: TokenizedRequest
    # Of the earlier prompt and its reply.
    old_ids: "array[int]"
    new_ids: "array[int]"
    position: int

    @staticmethod
    def between(encoder: Encoder, old: TokenizedRequest, new: TokenizedRequest) -> "TokenBreak":
        before, after = b"".join((*old.parts, old.output_ids)), b"".join(new.parts)
        return TokenBreak(encoder, old, new, array("I", before), array("I", after), shared_from(before, after, 0))

    @property
    def is_in_reply(self) -> bool:
        return bool(self.old.output_ids) and self.old.is_continued_by(self.position)

    @property
    def evidence(self) -> tuple[Excerpt, Excerpt]:
        return excerpts(*self.texts(-_CONTEXT, 2 * _CONTEXT))

    def texts(self, start: int, end: int) -> tuple[str, str]:
        """Of both requests, between two places that are counted in tokens from the break."""
        span = max(self.position + start, 0), self.position + end
        return self.encoder.quote(replace(self.old, parts=(self.old_ids,)), *span), self.encoder.quote(self.new, *span)

    def shared_if(self, new: Prompt) -> int | None:
        """The tokens that the two would share if the later one had this prompt. None if that cannot be told."""
        later = self._encoded(self.new, new)
        return later.shared_tokens(self.old) if later and self.encoder.tokenizes(self.old.request) else None

    def would_continue(self, old: Prompt, new: Prompt) -> bool:
        """Whether, with these prompts, the later request would begin with all of the earlier one."""
        earlier, later = self._encoded(self.old, old), self._encoded(self.new, new)
        return bool(earlier and later and earlier.is_continued_by(later.shared_tokens(earlier)))

    def _encoded(self, side: TokenizedRequest, prompt: Prompt) -> TokenizedRequest | None:
        """None where the log's tokens are the server's, which ours need not equal."""
        if not self.encoder.tokenizes(side.request):
            return None
        try:
            return self.encoder.for_fixes().encode(replace(side.request, prompt=prompt, output=None))
        except RequestError:
            return None
