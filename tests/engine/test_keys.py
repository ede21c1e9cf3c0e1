import struct
from hashlib import blake2b

from engine.cache.keys import KeyChain, root_key

ROOT = root_key("model")


def test_a_key_is_blake2b_128_of_the_parent_and_little_endian_ids():
    first = blake2b(ROOT + struct.pack("<2I", 1, 70_000), digest_size=16).digest()
    second = blake2b(first + struct.pack("<2I", 3, 4), digest_size=16).digest()
    assert KeyChain(ROOT, 2, [1, 70_000, 3, 4, 5]).keys == [first, second]


def test_one_changed_token_changes_every_later_key():
    before, after = KeyChain(ROOT, 2, [1, 2, 3, 4, 5, 6]), KeyChain(ROOT, 2, [1, 2, 9, 4, 5, 6])
    assert [a == b for a, b in zip(before.keys, after.keys, strict=True)] == [True, False, False]


def test_the_same_tokens_at_another_position_have_another_key():
    assert len(set(KeyChain(ROOT, 2, [7] * 8).keys)) == 4


def test_growing_token_by_token_gives_the_same_keys():
    chain = KeyChain(ROOT, 3)
    for token in range(10):
        chain.extend([token])
    assert chain.keys == KeyChain(ROOT, 3, range(10)).keys


def test_no_two_partitions_share_a_root():
    partitions = [("ab", None, None), ("a", "b", None), ("a", None, "b"), ("a", "b", "c"), ("a", "bc", None)]
    partitions += [("a", None, None), ("a", None, "None"), ("a", None, "public")]
    assert len({root_key(*partition) for partition in partitions}) == len(partitions)


def test_an_empty_salt_is_the_public_partition():
    assert root_key("model", salt="") == ROOT
