"""The servers' rules at their edges, which no recorded workload reaches. Each figure is worked out from the rule."""

import math

import pytest

from engine import events as ev
from engine.cache.groups import parse_groups
from engine.cache.keys import KeyChain
from engine.cache.kinds import LLAMA_CPP
from engine.cache.old_states import OldStates
from engine.cache.spec import CacheSpec
from engine.sequence import Sequence, SlotOptions
from inspector.logs.request import Request, Tokens
from inspector.predict.blocks.clock import LoggedClock, LoggedSequence
from inspector.predict.blocks.server import SimulatedServer

TEXT = list(range(100))


def vllm(groups="full", num_blocks=None, emit=None, **limits):
    return SimulatedServer(CacheSpec(4, num_blocks, groups=parse_groups(groups), **limits), lambda _: None, emit)


def llama(token_bytes=1, **rules):
    spec = CacheSpec(1, None, LLAMA_CPP, block_bytes=token_bytes, slots=ev.SlotRules(unified=False, **rules))
    return SimulatedServer(spec, lambda _: None)


def request(server, prompt, number=0, **options):
    return Sequence(number, KeyChain(b"", server.cache.spec.block_size, prompt), len(prompt), SlotOptions(**options))


def serve(server, prompt, **options):
    server.begin(sequence := request(server, prompt, **options))
    server.end(sequence, len(prompt))
    return sequence.cached_tokens


def step(server):
    """The requests that get a chunk. Each that samples gets the same token."""
    chunks = server.scheduler.schedule()
    for chunk in chunks:
        chunk.sequence.extend([7] * chunk.samples)
    return [chunk.sequence.id for chunk in chunks]


def forked(shared, length, token):
    return TEXT[:shared] + [token] * (length - shared)


def test_a_step_that_preempts_admits_nobody_though_there_is_room():
    server = vllm(num_blocks=4)
    for number in range(2):
        server.scheduler.add(request(server, TEXT[:7], number))
    # In the third step the second lacks a block. Its copy of the first's second block is then free, and is enough.
    assert [step(server) for _ in range(4)] == [[0, 1], [0, 1], [0], [0, 1]]


@pytest.mark.parametrize(("window", "positions"), [(5, [2]), (6, [1, 2])])
def test_a_window_keeps_the_blocks_of_all_its_tokens_but_the_new_one(window, positions):
    serve(server := vllm(f"window:{window},full"), TEXT[:13])
    keys = KeyChain(b"", 4, TEXT).keys
    assert [keys.index(key) for group, key in server.cache.names() if group == 0] == positions


@pytest.mark.parametrize(("computed", "positions"), [(7, [0, 1]), (8, [1, 2])])
def test_a_window_releases_a_block_once_the_next_token_does_not_read_it(computed, positions):
    server = vllm("window:5,full")
    server.scheduler.add(sequence := request(server, TEXT[:computed]))
    step(server), step(server)
    assert list(sequence.table.groups[0]) == positions


@pytest.mark.parametrize(("num_blocks", "admitted"), [(13, []), (14, [0])])
def test_admission_counts_a_window_and_a_step_and_one_more_block(num_blocks, admitted):
    server = vllm("window:5,full", num_blocks, max_num_batched_tokens=8)
    # Full attention takes 10 blocks, and the window ceil((5 - 1 + 8) / 4) + 1.
    server.scheduler.add(request(server, TEXT[:40]))
    assert step(server) == admitted


@pytest.mark.parametrize(("leave", "demotions"), [("remove", 1), ("preempt", 0)])
def test_the_third_turn_demotes_the_first_state_only_if_it_finishes(leave, demotions):
    events = []
    server = vllm("mamba,full", 99, events.append)
    serve(server, TEXT[:5]), serve(server, TEXT[:9])
    server.begin(third := request(server, TEXT[:13]))
    getattr(server.scheduler, leave)(third)
    assert sum(isinstance(event, ev.BlocksDemoted) for event in events) == demotions


@pytest.mark.parametrize(("junction", "demoted"), [(None, b"first"), (b"first", None)])
def test_a_state_at_another_requests_junction_is_not_demoted(junction, demoted):
    states = OldStates()
    states.finished(hit=None, junction=None, tip=b"first")
    states.finished(hit=b"first", junction=None, tip=b"second")
    states.finished(hit=None, junction=junction, tip=b"other")
    assert states.finished(hit=b"second", junction=None, tip=b"third") == demoted


@pytest.mark.parametrize(("shared", "cached"), [(2, 0), (3, 3)])
def test_a_slot_is_chosen_only_for_more_than_a_tenth_of_the_prompt(shared, cached):
    serve(server := llama(count=2, ram_mib=0), TEXT[:20])
    assert serve(server, forked(shared, 20, 200)) == cached


def test_the_unused_slot_with_the_highest_id_goes_first():
    serve(server := llama(count=2), TEXT[:20])
    assert serve(server, TEXT[:21], id_slot=1) == 20


@pytest.mark.parametrize(("shared", "cached"), [(9, 20), (10, 10)])
def test_a_slot_is_saved_only_if_under_half_of_it_survives(shared, cached):
    serve(server := llama(count=1), TEXT[:20])
    serve(server, forked(shared, 20, 200))
    assert serve(server, TEXT[:21]) == cached


@pytest.mark.parametrize(("in_slot", "cached"), [(20, 8), (40, 12)])
def test_a_longer_match_is_restored_only_if_it_is_also_a_larger_share_of_its_sequence(in_slot, cached):
    serve(server := llama(count=1), forked(12, 40, 200))
    serve(server, forked(8, in_slot, 201))
    assert serve(server, TEXT[:20]) == cached


def test_the_ram_cache_keeps_its_last_entry_though_that_is_over_the_limit():
    serve(server := llama(2**20, count=1, ram_mib=1), TEXT[:20])
    serve(server, TEXT[50:70])
    assert serve(server, TEXT[:21]) == 20


def test_a_request_that_ends_as_another_begins_has_freed_its_blocks():
    server, clock = vllm(num_blocks=3), LoggedClock(lambda _: None)
    serve(server, TEXT[:5])
    # The second needs two blocks. While the first holds one, it has to evict the cached one.
    for prompt, times in ((TEXT[10:13], {"time": 0}), (TEXT[20:25], {"time": 1, "ttft": 1})):
        logged, chain = Request(Tokens(prompt), duration=2, **times), KeyChain(b"", 4, prompt)
        clock.send(
            LoggedSequence(0, chain, len(prompt), request=logged, server=server, total_tokens=len(prompt), arrival=0)
        )
    clock.run_until(math.inf)
    assert serve(server, TEXT[:5]) == 4
