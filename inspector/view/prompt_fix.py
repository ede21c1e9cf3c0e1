"""One prompt's fix, tried on it and on the earlier prompt that it should have matched."""

from msgspec import Struct
from msgspec.structs import replace

from engine.errors import RequestError
from inspector.diagnosis.nearest import shared_tokens
from inspector.logs.request import Place, Request, Tokens
from inspector.prompts.encoder import Encoder
from inspector.view.case import FIXED, Case


class FixedPair(Struct, frozen=True):
    earlier: Request
    request: Request
    # The fixed prompt's tokens, and those in full blocks that it shares with the fixed earlier one.
    num_tokens: int
    shared_tokens: int


def fix_prompt(case: Case, encoder: Encoder, block_size: int) -> FixedPair | None:
    """None where no fix is mechanical, or its text cannot be tokenized as the engine's was."""
    causes = [reason.cause for reason in case.reasons if reason.cause.fix]
    if not causes or case.earlier is None:
        return None
    pair = [
        replace(side.request, place=Place(FIXED, side.index), server_ids=None) for side in (case.earlier, case.prompt)
    ]
    if any(isinstance(request.prompt, Tokens) or not encoder.can_tokenize(request) for request in pair):
        return None
    for cause in causes:
        assert cause.fix is not None
        pair = [replace(r, prompt=prompt) for r, prompt in zip(pair, cause.fix(pair, cause.notes), strict=True)]
    try:
        earlier, prompt = map(encoder.for_fixes().encode, pair)
    except RequestError:
        return None
    shared = min(shared_tokens(earlier.ids + earlier.output_ids, prompt.ids), prompt.num_tokens - 1)
    return FixedPair(pair[0], pair[1], prompt.num_tokens, shared // block_size * block_size)
