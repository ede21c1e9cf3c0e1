"""Tokenizes a log pack by pack, on workers where there are any."""

import threading
from array import array
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import count, islice, repeat

from msgspec import Struct
from xxhash import xxh3_128_digest

from engine.text.memo import Recent
from inspector.logs.notes import Notes
from inspector.logs.request import Hashes, Request, Skipped
from inspector.logs.sharing import KnownParts
from inspector.logs.store import NumberedPack, StoredRequests
from inspector.prompts.encoder import Encoder, EncoderState, TextOptions
from inspector.prompts.tokenized import TokenizedRequest
from inspector.runtime.packing import packed, unpacked_all
from inspector.runtime.spool import Pack
from inspector.runtime.workers import Workers

_PACK = 256
# A worker knows a message until up to this many requests have come without it.
_MOST_KNOWN = 2000
# A Dask worker runs tasks on several threads, and each needs its own encoder.
_per_thread = threading.local()


class _Ids(Struct, frozen=True, gc=False):
    num_parts: int
    num_tokens: int
    output: bytes
    model: str
    # Set only if encoding changed the request, as a server's route does to some.
    request: Request | None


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
    for some, done in workers.paired(task, packs, keeps_a_core=True):
        results, distinct, digests, places, [notes] = unpacked_all(done)
        encoder.notes.absorb(notes)
        known.count_uses(len(results))
        parts = map(list(known.setdefault_all(digests, map(array, repeat("I"), distinct))).__getitem__, places)
        for request, ids in zip(some, results, strict=True):
            if isinstance(ids, Skipped):
                yield ids
            else:
                prompt, output = tuple(islice(parts, ids.num_parts)), array("I", ids.output)
                yield TokenizedRequest(ids.request or request, prompt, ids.num_tokens, output, ids.model)


def _encoder_for(run: bytes, options: TextOptions) -> Encoder:
    """A cluster's worker outlives a run, and the template's file may have changed by the next one."""
    if getattr(_per_thread, "loaded_for", None) != (run, options):
        (encoder := Encoder(options)).load()
        _per_thread.known = KnownParts(_MOST_KNOWN)
        _per_thread.encoder, _per_thread.loaded_for = encoder, (run, options)
    loaded: Encoder = _per_thread.encoder
    return loaded


def _load(run: bytes, options: TextOptions) -> None:
    """Returns nothing, as a result would be sent back."""
    _encoder_for(run, options)


def _tokenize(run: bytes, state: EncoderState, pack: Pack) -> bytes:
    """Packs the results, the distinct parts of their prompts with a digest of each, and which are in each prompt."""
    encoder = _encoder_for(run, state.options)
    encoder.restore(state)
    encoder.notes = Notes()
    requests = pack.open(_per_thread.known) if isinstance(pack, NumberedPack) else pack.open()
    results, parts = list[_Ids | Skipped](), list["array[int]"]()
    for prompt, request in zip(encoder.encode_pack(requests), requests, strict=True):
        if isinstance(prompt, Skipped):
            results.append(prompt)
        else:
            changed = None if prompt.request is request else prompt.request
            results.append(
                _Ids(len(prompt.parts), prompt.num_tokens, prompt.output_ids.tobytes(), prompt.model, changed)
            )
            parts += prompt.parts
    by_identity = dict(zip(map(id, parts), parts, strict=True))
    places = list(map(dict(zip(by_identity, count())).__getitem__, map(id, parts)))
    distinct = list(map(bytes, by_identity.values()))
    return packed(results, distinct, list(map(xxh3_128_digest, distinct)), places, [encoder.notes])
