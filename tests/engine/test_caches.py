"""What holds for every kind of cache in the table, under requests that overlap."""

import random
from collections import Counter

import pytest

from engine import events as ev
from engine.cache.keys import KeyChain, matchable_blocks, pack, root_key
from engine.cache.spec import CacheSpec
from engine.sequence import Sequence
from inspector.predict.blocks.server import SimulatedServer
from inspector.view.timeline import Timeline
from inspector.view.validation import is_valid_event
from tests.harness import BLOCK_KINDS


def random_request(rng, number, size):
    """Two token values, so that prefixes and replies collide all the time."""
    prompt, reply = rng.choices([1, 1, 1, 2], k=rng.randint(1, 12)), [1] * rng.randint(0, 6)
    return Sequence(number, KeyChain(root_key("m", salt=rng.choice([None, "a"])), size, prompt + reply), len(prompt))


@pytest.mark.parametrize("kind", BLOCK_KINDS.values(), ids=BLOCK_KINDS)
def test_its_events_alone_give_its_hits_and_account_for_every_block(kind):
    seen = Counter()
    for seed in range(150):
        seen += run_with_a_viewer(random.Random(seed), kind)
    for event in (ev.BlocksHit, ev.BlocksEvicted, ev.RequestPreempted, ev.BlocksDiscarded, ev.CacheCleared):
        assert seen[event] > 50, event


def run_with_a_viewer(rng, kind):
    size, seen, timeline, running = rng.randint(1, 4), Counter(), Timeline(), []
    spec, view = CacheSpec(size, 12 // size + rng.randint(0, 12), kind), timeline.live

    def emit(event):
        seen[type(event)] += 1
        if isinstance(event, ev.BlocksAllocated):
            assert not any(view.pool.blocks[at].content or view.pool.blocks[at].holders for at in event.blocks)
        assert timeline.add(ev.Batch(0.0, 0, (event,)), is_valid_event), event

    def admitted(sequence):
        cached = {block.content.key for block in view.pool.blocks if block.content}
        keys = sequence.chain.keys[: matchable_blocks(sequence.num_tokens, size)]
        assert sequence.num_computed == size * [*(key in cached for key in keys), False].index(False)
        emit(ev.RequestAdmitted(sequence.id, sequence.num_computed, 0.0))

    def end(sequence, refused=False):
        server.abort(sequence) if refused else server.end(sequence, len(sequence.chain.token_ids))
        emit(ev.RequestFinished(sequence.id, "stop"))

    server = SimulatedServer(spec, admitted, emit)
    emit(ev.Ready("m", "", "", size, spec.num_blocks, 0))
    for number in range(40):
        running.append(sequence := random_request(rng, number, size))
        emit(ev.RequestQueued(number, pack(sequence.chain.token_ids[: sequence.num_tokens])))
        server.begin(sequence)
        while running and rng.random() < 0.55:
            end(running.pop(rng.randrange(len(running))), refused=rng.random() < 0.1)
        if rng.random() < 0.03:
            server.cache.clear()
        tables = {sequence.id: sequence.table.blocks for sequence in running if sequence.table}
        assert {request: list(view.prompts[request].table) for request in tables} == tables
        held = {(request, at) for at, block in enumerate(view.pool.blocks) for request in block.holders}
        assert held == {(request, at) for request, blocks in tables.items() for at in blocks}
    for sequence in running:
        end(sequence)
    assert (view.pool.in_use, view.pool.evictions) == (0, server.cache.evictions)
    # No block has leaked: a prompt as large as the cache is still admitted.
    emit(ev.RequestQueued(99, pack(whole := [3] * size * spec.num_blocks)))
    server.begin(Sequence(99, KeyChain(b"", size, whole), len(whole)))
    assert view.pool.in_use == spec.num_blocks
    return seen


@pytest.mark.parametrize("size", [1, 3])
def test_with_room_for_everything_all_kinds_hit_what_an_unlimited_pool_does(size):
    def hits(spec):
        rng, server = random.Random(0), SimulatedServer(spec, lambda _: None)
        for number in range(300):
            server.begin(sequence := random_request(rng, number, size))
            server.end(sequence, len(sequence.chain.token_ids))
            yield sequence.cached_tokens

    for kind in BLOCK_KINDS.values():
        assert list(hits(CacheSpec(size, 10_000, kind))) == list(hits(CacheSpec(size)))
