"""Where a prompt parts from an earlier one, for `explain` and the dashboard to show."""

from msgspec import Struct

from inspector.diagnosis.excerpt import Excerpt, excerpts
from inspector.logs.request import Text
from inspector.prompts.encoder import Encoder
from inspector.prompts.prefix_index import shared_ids
from inspector.prompts.tokenized import TokenizedRequest


class Parting(Struct, frozen=True):
    earlier: TokenizedRequest
    prompt: TokenizedRequest
    # The tokens that the two share.
    at: int

    @staticmethod
    def of(earlier: TokenizedRequest, prompt: TokenizedRequest) -> "Parting":
        return Parting(earlier, prompt, prompt.tokens_in(shared_ids(earlier.ids, prompt.ids)))

    @property
    def relation(self) -> str | None:
        """Words for it, where one of the two ends before they differ."""
        theirs, ours = len(self.earlier.ids), len(self.prompt.ids)
        if self.prompt.ids_in(self.at) < min(theirs, ours):
            return None
        return "continues" if ours > theirs else "repeats" if ours == theirs else "is the start of"

    def evidence(self, encoder: Encoder, num_ids: int) -> tuple[Excerpt, Excerpt]:
        """From up to this many ids on each side of the place."""
        reach = self.prompt.tokens_in(num_ids)

        def quote(side: TokenizedRequest) -> str:
            if isinstance(side.request.prompt, Text) and not encoder.can_tokenize(side.request):
                # Without its tokenizer a token's place in the text is a guess, and the text itself is at hand.
                return side.request.prompt.text
            return encoder.quote(side, max(self.at - reach, 0), self.at + reach)

        return excerpts(quote(self.earlier), quote(self.prompt))
