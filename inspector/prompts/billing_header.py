"""Whether a log's server kept the billing header that vLLM drops from Anthropic requests. Its usage can tell."""

from collections.abc import Callable, Iterable
from itertools import islice
from statistics import median

from engine.text.chat import Chat
from inspector.logs.request import Caveat, Request

KEPT = Caveat(
    "The logged usage shows that this server keeps the x-anthropic-billing-header block, so it is counted here.",
    estimate=False,
)
# The requests that are looked at. Each is tokenized twice.
_SAMPLE = 32
# A match that ends inside the header is at most this long, with the template's opening.
_WITHIN_HEADER = 64


def is_kept(requests: Iterable[Request], length: Callable[[Request, Chat], int | None]) -> bool:
    """`length` counts the tokens that a request would have with the given prompt."""
    sample = list(islice((r for r in requests if r.with_header and r.reported_prompt_tokens), _SAMPLE))
    kept = dropped = 0
    for request in sample:
        assert request.with_header and isinstance(request.prompt, Chat)
        kept += length(request, request.with_header) == request.reported_prompt_tokens
        dropped += length(request, request.prompt) == request.reported_prompt_tokens
    if 2 * max(kept, dropped) > len(sample):
        return kept > dropped
    # With another tokenizer no length agrees. But the cache is on, and its hits end at the header.
    hits = [request.reported_cached_tokens for request in sample if request.reported_cached_tokens]
    return bool(hits) and median(hits) <= _WITHIN_HEADER
