"""Tokenizes a log pack by pack, on workers where there are any."""

import threading
from array import array
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from functools import partial

from msgspec import Struct

from engine.text.memo import Recent
from inspector.logs.notes import Notes
from inspector.logs.request import Hashes, Request, Skipped
from inspector.logs.sharing import Sharing
from inspector.logs.store import StoredRequests
from inspector.prompts.encoder import Encoder, EncoderState, TextOptions
from inspector.prompts.tokenized import TokenizedRequest
from inspector.runtime.spool import Pack, packed
from inspector.runtime.workers import Workers

_PACK = 256
# A Dask worker runs tasks on several threads, and an encoder is for one.
_own = threading.local()


class _Ids(Struct, frozen=True, gc=False):
    # By their place in the pack's list of parts.
    parts: list[int]
    num_tokens: int
    output: bytes
    model: str
    # Set only if encoding changed the request, as a server's route does to some.
    request: Request | None


class _Tokenized(Struct, frozen=True):
    parts: list[bytes]
    results: list[_Ids | Skipped]
    notes: Notes


def tokenized(
    requests: Sequence[Request], encoder: Encoder, workers: Workers, most_requests: int | None = None
) -> Iterator[TokenizedRequest | Skipped]:
    """Requests that are within `most_requests` of each other share their equal messages and ids."""
    opened: Iterable[tuple[Pack | None, list[Request]]]
    if isinstance(requests, StoredRequests):
        kinds, opened = list(requests.profile), requests.opened(Sharing(most_requests))
        gains = any(map(encoder.tokenizes, kinds)) and not requests.profile.shapes
        is_parallel = (
            gains and workers.start_for(requests.num_packs, len(requests), requests.num_bytes) and workers.running
        )
    else:
        opened = ((None, list(requests[at : at + _PACK])) for at in range(0, len(requests), _PACK))
        is_trace = any(isinstance(request.prompt, Hashes) for request in requests)
        is_parallel = workers.running and len(requests) > _PACK and not is_trace
    if not (is_parallel and encoder.runs_on_workers):
        for _, some in opened:
            yield from encoder.encode_pack(some)
        return
    workers.warm_up(partial(_load, workers.run, encoder.options))
    known, waiting = Recent[bytes, "array[int]"](most_requests), deque[list[Request]]()

    def packs() -> Iterator[Pack]:
        for pack, some in opened:
            waiting.append(some)
            yield pack or Pack(packed(some), len(some))

    for done in workers.map(
        partial(_tokenize, workers.run, encoder.state()), packs(), keeps_a_core=isinstance(requests, StoredRequests)
    ):
        encoder.notes.absorb(done.notes)
        known.count_uses(len(done.results))
        parts = [known.get(part) or known.setdefault(part, array("I", part)) for part in done.parts]
        for request, one in zip(waiting.popleft(), done.results, strict=True):
            if isinstance(one, Skipped):
                yield one
            else:
                own = tuple(map(parts.__getitem__, one.parts))
                yield TokenizedRequest(one.request or request, own, one.num_tokens, array("I", one.output), one.model)


def _encoder_for(run: bytes, options: TextOptions) -> Encoder:
    """A cluster's worker outlives a run, and the template's file may have changed by the next one."""
    if getattr(_own, "loaded_for", None) != (run, options):
        (encoder := Encoder(options)).load()
        _own.encoder, _own.loaded_for = encoder, (run, options)
    loaded: Encoder = _own.encoder
    return loaded


def _load(run: bytes, options: TextOptions) -> None:
    _encoder_for(run, options)


def _tokenize(run: bytes, state: EncoderState, pack: Pack) -> _Tokenized:
    encoder = _encoder_for(run, state.options)
    encoder.restore(state)
    encoder.notes, requests = Notes(), pack.open()
    prompts = encoder.encode_pack(requests)
    distinct = {id(part): part for one in prompts if isinstance(one, TokenizedRequest) for part in one.parts}
    place_of = dict(zip(distinct, range(len(distinct)), strict=True)).__getitem__
    results = [
        one
        if isinstance(one, Skipped)
        else _Ids(
            list(map(place_of, map(id, one.parts))),
            one.num_tokens,
            one.output_ids.tobytes(),
            one.model,
            None if one.request is request else one.request,
        )
        for one, request in zip(prompts, requests, strict=True)
    ]
    return _Tokenized([part.tobytes() for part in distinct.values()], results, encoder.notes)
