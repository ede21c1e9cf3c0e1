"""Where two requests' tokens part. Detectors use it to quote that place, and to try what would have moved it."""

from array import array
from functools import cached_property

from msgspec import Struct
from msgspec.structs import replace

from engine.errors import RequestError
from inspector.diagnosis.excerpt import Excerpt, excerpts
from inspector.logs.request import Prompt
from inspector.prompts.encoder import Encoder
from inspector.prompts.prefix_index import shared_ids
from inspector.prompts.tokenized import TokenizedRequest

# The tokens quoted before the place.
_CONTEXT = 8


class TokenBreak(Struct, frozen=True, dict=True):
    encoder: Encoder
    old: TokenizedRequest
    new: TokenizedRequest

    @cached_property
    def theirs(self) -> "array[int]":
        """The earlier prompt and its reply."""
        return self.old.ids + self.old.output_ids

    @cached_property
    def at(self) -> int:
        return shared_ids(self.theirs, self.new.ids)

    @property
    def is_in_reply(self) -> bool:
        return bool(self.old.output_ids) and self.old.is_continued_by(self.at)

    @property
    def evidence(self) -> tuple[Excerpt, Excerpt]:
        return excerpts(*self.texts(-_CONTEXT, 2 * _CONTEXT))

    def texts(self, start: int, end: int) -> tuple[str, str]:
        """Of both requests, between two places that are counted in tokens from the break."""
        span = max(self.at + start, 0), self.at + end
        return self.encoder.quote(replace(self.old, parts=(self.theirs,)), *span), self.encoder.quote(self.new, *span)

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
