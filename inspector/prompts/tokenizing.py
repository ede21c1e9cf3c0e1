"""Tokenizes a log pack by pack, on workers where there are any."""

import threading
from array import array
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import repeat

from msgspec import Struct

from engine.text.memo import Recent
from inspector.logs.notes import Notes
from inspector.logs.request import Hashes, Request, Skipped
from inspector.logs.store import StoredRequests
from inspector.prompts.encoder import Encoder, EncoderState, TextOptions
from inspector.prompts.tokenized import TokenizedRequest
from inspector.runtime.packing import packed
from inspector.runtime.spool import Pack
from inspector.runtime.workers import Workers

_PACK = 256
# A Dask worker runs tasks on several threads, and each needs its own encoder.
_per_thread = threading.local()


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
        opened = requests.opened(most_requests)
        has_text = any(map(encoder.tokenizes, requests.profile)) and not requests.profile.shapes
        if has_text and encoder.runs_on_workers:
            workers.start_for(requests.num_packs, len(requests), requests.num_bytes)
        is_parallel = has_text and workers.running
    else:
        opened = ((None, list(requests[at : at + _PACK])) for at in range(0, len(requests), _PACK))
        is_trace = any(isinstance(request.prompt, Hashes) for request in requests)
        is_parallel = workers.running and len(requests) > _PACK and not is_trace
    if not (is_parallel and encoder.runs_on_workers):
        for _, some in opened:
            yield from encoder.encode_pack(some)
        return
    workers.warm_up(partial(_load, workers.run, encoder.options))
    known, task = Recent[bytes, "array[int]"](most_requests), partial(_tokenize, workers.run, encoder.state())
    packs = ((some, pack or Pack(packed(some), len(some))) for pack, some in opened)
    for some, done in workers.paired(task, packs, keeps_a_core=isinstance(requests, StoredRequests)):
        encoder.notes.absorb(done.notes)
        known.count_uses(len(done.results))
        parts = list(known.setdefault_all(done.parts, map(array, repeat("I"), done.parts)))
        for request, ids in zip(some, done.results, strict=True):
            if isinstance(ids, Skipped):
                yield ids
            else:
                prompt, output = tuple(map(parts.__getitem__, ids.parts)), array("I", ids.output)
                yield TokenizedRequest(ids.request or request, prompt, ids.num_tokens, output, ids.model)


def _encoder_for(run: bytes, options: TextOptions) -> Encoder:
    """A cluster's worker outlives a run, and the template's file may have changed by the next one."""
    if getattr(_per_thread, "loaded_for", None) != (run, options):
        (encoder := Encoder(options)).load()
        _per_thread.encoder, _per_thread.loaded_for = encoder, (run, options)
    loaded: Encoder = _per_thread.encoder
    return loaded


def _load(run: bytes, options: TextOptions) -> None:
    """Returns nothing, as a result would be sent back."""
    _encoder_for(run, options)


def _tokenize(run: bytes, state: EncoderState, pack: Pack) -> _Tokenized:
    encoder = _encoder_for(run, state.options)
    encoder.restore(state)
    encoder.notes, requests = Notes(), pack.open()
    prompts = encoder.encode_pack(requests)
    distinct = {id(part): part for prompt in prompts if isinstance(prompt, TokenizedRequest) for part in prompt.parts}
    place_of = dict(zip(distinct, range(len(distinct)), strict=True)).__getitem__
    results: list[_Ids | Skipped] = []
    for prompt, request in zip(prompts, requests, strict=True):
        if isinstance(prompt, Skipped):
            results.append(prompt)
        else:
            places = list(map(place_of, map(id, prompt.parts)))
            changed = None if prompt.request is request else prompt.request
            results.append(_Ids(places, prompt.num_tokens, prompt.output_ids.tobytes(), prompt.model, changed))
    return _Tokenized([part.tobytes() for part in distinct.values()], results, encoder.notes)
