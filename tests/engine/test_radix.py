from hypothesis import given
from hypothesis import strategies as st

from engine.cache.keys import KeyChain, blocks_for, root_key
from engine.cache.pool import BlockPool
from engine.cache.radix import RadixCache

TOKENS = st.lists(st.sampled_from([1, 1, 1, 2]), min_size=1, max_size=14)
REQUESTS = st.lists(st.tuples(TOKENS, st.lists(st.just(1), max_size=4), st.sampled_from([None, "a"])), max_size=25)


def serve(cache, size, prompt, output=(), salt=None):
    chain = KeyChain(root_key("m", salt=salt), size, [*prompt, *output])
    return cache.serve(chain, len(prompt), len(prompt) + len(output))


def nodes(cache):
    stack = list(cache._roots.values())
    while stack:
        yield (node := stack.pop())
        stack += node.children.values()


@given(REQUESTS, st.integers(1, 5))
def test_with_no_eviction_it_hits_what_the_block_cache_hits(requests, size):
    tree, pool = RadixCache(size, None), BlockPool(size, None)
    assert [serve(tree, size, *request) for request in requests] == [serve(pool, size, *r) for r in requests]


@given(REQUESTS, st.integers(1, 5), st.integers(0, 8))
def test_under_pressure_every_page_is_accounted_for(requests, size, spare):
    cache = RadixCache(size, blocks_for(18, size) + spare)
    for prompt, output, salt in requests:
        serve(cache, size, prompt, output, salt)
        assert sum(len(node.run) for node in nodes(cache)) == cache.cached_pages * size * 4
        assert cache.cached_pages <= cache.num_pages
        assert serve(cache, size, prompt, (), salt) == (len(prompt) - 1) // size


def test_a_fork_splits_a_node():
    cache = RadixCache(1, None)
    serve(cache, 1, [1, 2, 3, 4, 5])
    assert serve(cache, 1, [1, 2, 9]) == 2
    assert sorted(len(node.run) // 4 for node in nodes(cache)) == [0, 1, 2, 3]


def test_the_oldest_leaf_goes_whole_and_its_parent_stays():
    cache = RadixCache(1, 10)
    for prompt in ([1, 2, 3, 4, 5, 6], [1, 2, 7, 8], [9, 9, 9]):
        serve(cache, 1, prompt)
    # One page was short, and all four of the leaf went.
    assert cache.evictions == 4
    assert (serve(cache, 1, [1, 2, 7, 8, 0]), serve(cache, 1, [1, 2, 3])) == (4, 2)
