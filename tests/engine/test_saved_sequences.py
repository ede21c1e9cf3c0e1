import random

import pytest

from engine.cache.keys import KeyChain
from engine.cache.saved_sequences import SavedSequences, Tokens


def common(one, other):
    pairs = zip(one.chain.token_ids, other.chain.token_ids, strict=False)
    return next((at for at, (a, b) in enumerate(pairs) if a != b), min(one.length, other.length))


def best_of_all(saved, prompt, in_slot):
    best, most = None, common(in_slot, prompt) if in_slot else 0
    best_share = most / in_slot.length if in_slot else -1
    for old in saved:
        share = common(old, prompt) / old.length
        if share >= 0.25 and share > best_share and common(old, prompt) > most:
            best, most, best_share = old, common(old, prompt), share
    return best


@pytest.mark.parametrize("seed", range(4))
def test_the_ram_cache_keeps_and_restores_what_trying_every_sequence_does(seed):
    rng, tree, plain, in_slot, restored = random.Random(seed), SavedSequences(), [], None, 0
    for request in range(400):
        ids = rng.choices([1, 1, 2, 3], k=rng.randint(1, 6 * (seed + 1)))
        prompt = Tokens(request, KeyChain(b"", 1, ids), len(ids))
        assert tree.longest_match(prompt) == max((common(old, prompt) for old in plain), default=0)
        serial = tree.best(prompt, in_slot)
        if in_slot:
            tree.add(in_slot)
            if all(common(old, in_slot) < in_slot.length for old in plain):
                plain = [*(old for old in plain if common(old, in_slot) < old.length), in_slot]
        assert tree.sequences.get(serial) is best_of_all(plain, prompt, in_slot)
        if serial is not None and rng.random() < 0.5:
            plain.remove(tree.remove(serial))
            restored += 1
        assert list(tree.sequences.values()) == plain
        assert tree.num_tokens == sum(old.length for old in plain)
        in_slot = prompt if rng.random() < 0.8 else None
    assert restored > 20
