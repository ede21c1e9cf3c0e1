"""What vLLM and SGLang make of the options of a request that change its hit."""

import sys
from typing import NamedTuple

from engine.cache.kinds import CacheKind, Server
from engine.text.chat import Chat
from inspector.logs.request import Request


class HitLimit(NamedTuple):
    """A cache holds no logits, so a server computes every prompt token whose logprob is asked for."""

    tokens: int = sys.maxsize
    # The request's field that sets it.
    field: str = ""


_NO_LIMIT = HitLimit()


def hit_limit(request: Request, kind: CacheKind) -> HitLimit:
    if (options := request.cache_options) is None:
        return _NO_LIMIT
    if kind.server is Server.VLLM:
        if options.prompt_logprobs is not None:
            return HitLimit(0, "prompt_logprobs")
        if options.echo and options.logprobs is not None:
            return HitLimit(0, "echo")
    if kind.server is Server.SGLANG:
        if options.return_logprob and options.logprob_start_len is not None:
            return HitLimit(options.logprob_start_len, "logprob_start_len")
        if options.echo and options.logprobs and not isinstance(request.prompt, Chat):
            return HitLimit(0, "echo")
    return _NO_LIMIT


def counts_later_sample(request: Request, kind: CacheKind) -> bool:
    """Whether the server's count is of one of the `n` samples that read the prompt which the request itself computed.

    SGLang computes the prompt before any sample. vLLM reports its last sample, or in a stream its first.
    """
    if (options := request.cache_options) is None or options.n == 1:
        return False
    return kind.server is Server.SGLANG or (kind.server is Server.VLLM and not options.stream)
