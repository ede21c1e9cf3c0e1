from engine.cache.keys import KeyChain, root_key
from engine.cache.kinds import CACHE_KINDS
from engine.cache.spec import CacheSpec
from engine.sequence import Sequence
from inspector.predict.blocks.server import SimulatedServer


def radix(num_blocks):
    return SimulatedServer(CacheSpec(1, num_blocks, CACHE_KINDS["radix"]), lambda _: None)


def begin(server, prompt):
    server.begin(sequence := Sequence(0, KeyChain(root_key("m"), 1, prompt), len(prompt)))
    return sequence


def serve(server, prompt):
    server.end(sequence := begin(server, prompt), len(prompt))
    return sequence.cached_tokens


def test_a_fork_splits_a_node():
    server = radix(99)
    serve(server, [1, 2, 3, 4, 5])
    assert serve(server, [1, 2, 9]) == 2
    [head] = server.cache.root.children.values()
    assert [len(node.keys) for node in (head, *head.children.values())] == [2, 3, 1]


def test_the_oldest_leaf_goes_whole_and_its_parent_stays():
    server = radix(10)
    for prompt in ([1, 2, 3, 4, 5, 6], [1, 2, 7, 8], [9, 9, 9]):
        serve(server, prompt)
    # One page was short, and all four of the leaf went.
    assert server.cache.evictions == 4
    assert (serve(server, [1, 2, 7, 8, 0]), serve(server, [1, 2, 3])) == (4, 2)


def test_a_running_requests_leaf_stays_though_it_is_the_oldest():
    server = radix(10)
    running = begin(server, [1, 2, 3, 4])
    for prompt in ([5, 5, 5, 5], [6, 6, 6, 6]):
        serve(server, prompt)
    server.end(running, 4)
    assert (serve(server, [1, 2, 3, 4, 0]), serve(server, [5, 5, 0])) == (4, 0)


def test_a_cache_that_never_fills_keeps_few_eviction_entries_and_still_evicts_the_oldest():
    server = radix(12)
    for turn in range(300):
        serve(server, [turn % 3] * 4)
    assert len(server.cache._leaves) <= 24
    serve(server, [7] * 4)
    assert [serve(server, [first] * 4) for first in (2, 1, 0)] == [3, 3, 0]
