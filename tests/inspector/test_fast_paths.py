"""Each shortcut of `analyze` against the plain way."""

import random
from array import array

import pytest
import tokenizers
from tokenizers import AddedToken, models, normalizers, pre_tokenizers, trainers

from engine.text.segments import safe_cuts
from engine.text.tokenizer import Tokenizer, TokenizerSpec
from inspector.analysis.replay import CacheOptions, Jobs, replay
from inspector.diagnosis.windows import repeated_tokens
from inspector.logs.encoded import Encoded
from inspector.logs.request import Request, Tokens
from tests.traffic import Writer

ADDED = [
    AddedToken("<s>", special=True),
    AddedToken("<r>", special=True, rstrip=True),
    AddedToken("<l>", special=True, lstrip=True),
    AddedToken("<w>", special=True, single_word=True),
    AddedToken("[in]", special=True),
    AddedToken("x[i", normalized=False),
    AddedToken("ab", normalized=True),
]
BITS = [token.content for token in ADDED] + [
    "<|im_start|>",
    "<|im_end|>",
    " ",
    "  ",
    "\n",
    "x",
    "a",
    "b",
    "é",
    "harbour",
    "日本",
    "<",
    "7",
]


def trained(pre_tokenizer, normalizer=None):
    backend = tokenizers.Tokenizer(models.BPE(unk_token="?"))
    backend.pre_tokenizer, backend.normalizer = pre_tokenizer, normalizer
    backend.train_from_iterator(
        [Writer().text(30), " ".join(BITS)], trainers.BpeTrainer(special_tokens=["?"], show_progress=False)
    )
    backend.add_tokens(ADDED)
    return Tokenizer("made", TokenizerSpec(backend.to_str(), {}, {}, None))


@pytest.mark.parametrize("kind", ["real", "first", "always", "prepend", "bytes"])
def test_cutting_at_special_tokens_gives_the_same_ids(kind, tokenizer):
    if kind == "prepend":
        tokenizer = trained(None, normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]))
    elif kind != "real":
        bytes_ = pre_tokenizers.ByteLevel(add_prefix_space=True)
        tokenizer = trained(bytes_ if kind == "bytes" else pre_tokenizers.Metaspace(prepend_scheme=kind))
    rng = random.Random(0)
    texts = ["".join(rng.choices(BITS, k=rng.randint(1, 14))) for _ in range(1500)]
    parts = tokenizer.segments.encode(texts)
    assert [[at for part in own for at in part] for own in parts] == tokenizer.encode_batch(
        texts, add_special_tokens=False
    )
    assert max(map(len, parts)) > 2


def test_no_cut_is_made_at_a_token_that_depends_on_what_is_before_it():
    assert safe_cuts(ADDED) == ["<s>", "<r>"]


@pytest.mark.parametrize("size", [1, 3, 16])
def test_shared_chains_and_the_unlimited_cache_equal_the_plain_ones(size):
    rng = random.Random(size)
    parts = [array("I", rng.choices([1, 2], k=rng.randint(1, 20))) for _ in range(5)]
    prompts = []
    for index in range(200):
        own, request = (
            tuple(rng.choices(parts, k=rng.randint(1, 5))),
            Request(Tokens(()), index=index, salt=rng.choice([None, "a"])),
        )
        prompts.append(Encoded(request, own, sum(map(len, own)), rng.choice([array("I"), parts[0]]), "m"))
    unlimited = CacheOptions("radix", size, None)
    jobs = list(map(Jobs(unlimited).of, prompts))
    for job in jobs:
        plain = job.prompt.chain(size)
        plain.extend(job.prompt.output_ids)
        assert (job.chain.keys, job.chain.root, job.chain.token_ids) == (plain.keys, plain.root, plain.token_ids)
    for rules in ("vllm", "vllm-0.23", "radix"):
        assert replay(jobs, CacheOptions(rules, size, 10**6)).cached_tokens == replay(jobs, unlimited).cached_tokens


def test_repeats_found_by_hashes_are_those_found_by_comparing():
    rng = random.Random(0)
    for _ in range(60):
        other = rng.choices(range(50_000), k=120)
        own = []
        for start in rng.sample(range(100), 5):
            own += [*other[start : start + rng.randrange(40)], 50_001]
        runs = {tuple(other[at : at + 16]) for at in range(len(other) - 15)}
        covered = {n for at in range(len(own) - 15) if tuple(own[at : at + 16]) in runs for n in range(at, at + 16)}
        assert repeated_tokens(array("I", own), array("I", other), 16) == len(covered)
