"""Whether an event from a socket or a file can be folded. The view itself trusts its events."""

import math
from collections.abc import Sequence

from msgspec import ValidationError
from msgspec.structs import asdict, replace

from engine import events as ev
from engine.cache.groups import parse_groups
from engine.cache.kinds import CACHE_KINDS, MOST_SLOTS, VLLM
from engine.errors import UserError
from inspector.predict.hosted.cache import Limit
from inspector.predict.hosted.setup import HostedSetup
from inspector.view.cache import CacheView

# Several times the largest cache in use.
MOST_BLOCKS = 20_000_000
_LARGEST_BLOCK = 1 << 20


def is_valid_event(view: CacheView, event: ev.Event) -> bool:
    match event:
        case ev.Loading() | ev.Failed() | ev.Incomplete() | ev.ServerCounted() | ev.ServerLoad() | ev.StepTaught():
            return True
        case ev.Ready():
            return _is_sane(event)
        case ev.Snapshot():
            return _is_whole(event)
        case ev.RequestQueued():
            # The proxy queues a request again when its server turns out to have another cache.
            is_new = event.request not in view.prompts or view.prompts[event.request].status == "lost"
            return is_new and _has_whole_ids(event)
        case _ if view.info is None:
            return isinstance(event, ev.RequestFinished) and event.request in view.active
        case ev.Resized():
            return view.info.inferred and _is_sane(replace(view.info, **asdict(event)))
        case ev.CacheCleared():
            return True
        case ev.SlotsChanged():
            return len(event.slots) == len(view.slots.slots)
        case ev.BlocksEvicted() | ev.BlocksDemoted():
            return _are_idle(view, event.blocks)
        case ev.ChainStored():
            return _is_chain(view, event)
        case ev.RequestReported():
            return event.request in view.prompts
        case _ if event.request not in view.active:
            return False
        case ev.RequestAdmitted():
            # After a preemption it may hit its own reply too.
            prompt = view.prompts[event.request]
            if event.call or view.source.contents == "calls":
                return _is_served(view, event)
            return prompt.cached_tokens is not None or 0 <= event.cached_tokens < prompt.num_tokens
        case ev.BlocksStored():
            in_groups = all(0 <= content.group < len(view.spec.groups) for content in event.blocks)
            return in_groups and _are_contents(event.blocks, len(view.pool.blocks))
        case _:
            return _within(ev.blocks_of(event), len(view.pool.blocks))


def _is_served(view: CacheView, event: ev.RequestAdmitted) -> bool:
    call = event.call
    if not call or view.source.contents != "calls" or not 0 <= event.cached_tokens <= call.prompt_tokens:
        return False
    return view.source.only_reports or (call.prompt_tokens > 0 and len(call.lifted_reads) == len(Limit))


def _within(blocks: Sequence[int], size: int) -> bool:
    return not blocks or (min(blocks) >= 0 and max(blocks) < size)


def _are_idle(view: CacheView, numbers: Sequence[int]) -> bool:
    blocks = view.pool.blocks
    distinct = _within(numbers, len(blocks)) and len(set(numbers)) == len(numbers)
    return distinct and all(blocks[at].content and not blocks[at].holders for at in numbers)


def _are_contents(contents: Sequence[ev.CachedBlock], size: int) -> bool:
    return all(0 <= c.block < size and not len(c.tokens) % 4 and c.key != c.parent for c in contents)


def _has_whole_ids(queued: ev.RequestQueued) -> bool:
    return not len(queued.tokens) % 4 and 0 <= queued.num_tokens <= (len(queued.tokens) + 4) * _LARGEST_BLOCK // 64


def _is_sane(ready: ev.Ready) -> bool:
    sized = 0 < ready.tokens_per_id <= ready.block_size <= _LARGEST_BLOCK
    try:
        parse_groups(ready.groups)
        if hosted := ready.hosted:
            # Raises unless the rules have each of its providers.
            book = HostedSetup(hosted).book
            return sized and bool([book.of(provider, None) for provider in hosted.providers])
    except (UserError, ValidationError):
        return False
    if ready.reported_only:
        return sized
    if (tier := ready.offload) and not (sized and 0 < tier.chunk // ready.block_size <= tier.blocks):
        return False
    limits = (ready.max_num_seqs, ready.max_num_batched_tokens, ready.step_ms, ready.block_bytes)
    if not all(limit is None or 0 < limit < math.inf for limit in limits):
        return False
    if CACHE_KINDS.get(ready.cache, VLLM).has_slots != (ready.slots is not None):
        return False
    if ready.slots:
        return sized and ready.block_size == 1 and not ready.num_blocks and 0 < ready.slots.count <= MOST_SLOTS
    return sized and (not ready.inferred) <= ready.num_blocks <= MOST_BLOCKS


def _is_chain(view: CacheView, event: ev.ChainStored) -> bool:
    queued = event.queued
    fresh = not queued or (queued.request == event.request and queued.num_tokens > 0 and is_valid_event(view, queued))
    room = min(len(view.pool.blocks) + len(event.blocks), MOST_BLOCKS)
    return (
        fresh
        and 0 <= event.loaded <= len(event.blocks)
        and all(0 <= content.group < len(view.spec.groups) for content in event.blocks)
        and _are_idle(view, event.known)
        and _are_contents(event.blocks, room)
    )


def _is_whole(snapshot: ev.Snapshot) -> bool:
    size = snapshot.ready.num_blocks
    requests = all(
        _within(request.blocks, size)
        and _has_whole_ids(request.queued)
        and request.queued.num_tokens > 0
        and all(part.request == request.queued.request for part in filter(None, (request.admitted, *request.output)))
        for request in snapshot.requests
    )
    return (
        _is_sane(snapshot.ready)
        and not any(content.group for content in snapshot.cached)
        and requests
        and _within(snapshot.free_order, size)
        and _are_contents(snapshot.cached, size)
    )
