"""The same prompts in a radix tree and in the block table."""

import timeit
from collections.abc import Callable

from engine.cache.keys import KeyChain, pack, root_key
from engine.cache.kinds import CACHE_KINDS
from engine.cache.spec import CacheSpec
from engine.sequence import Sequence
from inspector.lessons.lab import Lab
from inspector.lessons.lesson import Lesson, Result, Subject
from inspector.lessons.texts import BEES, BREAD, COMETS, LIBRARY, QUESTIONS
from inspector.predict.blocks.server import SimulatedServer
from inspector.prompts.prefix_index import PrefixIndex

lesson = Lesson(
    "radix",
    "Another way to find a prefix",
    "Press e, change the end of the prompt, and send it with ctrl+s. Then press t, and see the tree fork.",
    Subject.TREE,
)
_HEADING = ["tokens hit", "#1", "#2", "#3"]
_ROOT = root_key("lesson")
# Blocks enough that nothing is evicted.
_ROOM = 10_000


def _prompts(lab: Lab) -> list[list[int]]:
    asked = [f"{question} {more}" for question, more in zip(QUESTIONS, (BREAD, BEES), strict=False)]
    return [lab.chat(LIBRARY, question) for question in (*asked, f"{asked[0]} {COMETS}")]


def _tree_hits(lab: Lab, page: int) -> list[int]:
    spec = CacheSpec(page, _ROOM, CACHE_KINDS["radix"])
    server = SimulatedServer[Sequence](spec, on_admit=lambda _: None)
    sequences = [Sequence(0, KeyChain(_ROOT, page, ids), len(ids)) for ids in _prompts(lab)]
    for sequence in sequences:
        server.begin(sequence)
        server.end(sequence, sequence.num_tokens)
    return [sequence.cached_tokens for sequence in sequences]


@lesson.step(
    "vLLM keeps a table from keys to blocks. SGLang keeps a radix tree: each node is a run of tokens, and it forks "
    "where prompts part. We send three prompts through both, with 16 tokens to a block.",
    "Which of the two hits more?",
)
def same_hits(lab: Lab) -> Result:
    table_hits = lab.kept["hits"] = [lab.run(ids).cached_tokens for ids in _prompts(lab)]
    tree_hits = _tree_hits(lab, lab.block_size)
    table = [_HEADING, ["block table", *map(str, table_hits)], ["radix tree", *map(str, tree_hits)]]
    text = "They hit the same. Each key names its parent, so the table is a tree too."
    return Result(text, {"equal": table_hits == tree_hits, "hits": sum(table_hits)}, table)


@lesson.step("We look the third prompt up once more in each.", "How many steps does each lookup take?")
def cost(lab: Lab) -> Result:
    ids, tree, size = _prompts(lab)[-1], PrefixIndex(), lab.block_size
    for number, earlier in enumerate(_prompts(lab)):
        tree.add(_ROOT, number, pack(earlier))
    root, packed = root_key(lab.engine.info.model), pack(ids[:-1])
    lookups: dict[str, Callable[[], int]] = {
        "block table": lambda: lab.engine.pool.lookup(Sequence(0, KeyChain(root, size, ids), len(ids))).num_keyed,
        "radix tree": lambda: len(list(tree.walk(_ROOT, packed))),
    }
    blocks, nodes = (lookup() for lookup in lookups.values())
    micros = [min(timeit.repeat(lookup, number=100)) * 1e4 for lookup in lookups.values()]
    steps = (f"{blocks} hashes, one for each block", f"{nodes} nodes, comparing their tokens")
    rows = [[name, did, f"{time:.0f} µs"] for name, did, time in zip(lookups, steps, micros, strict=True)]
    text = (
        "The table's steps follow the prompt's length, and the tree's the places where an earlier prompt forked or "
        "ended. Both are tiny beside computing the prompt."
    )
    return Result(text, {"blocks": blocks, "nodes": nodes}, [["", "steps", "time"], *rows])


@lesson.step(
    "A tree can fork at any token. We give it blocks of one token, which SGLang calls pages, and has by default.",
    "How much more does it hit?",
)
def to_the_token(lab: Lab) -> Result:
    coarse, fine = lab.kept["hits"], _tree_hits(lab, 1)
    table = [_HEADING, ["blocks of 16", *map(str, coarse)], ["pages of 1", *map(str, fine)]]
    gains = [b - a for a, b in zip(coarse, fine, strict=True)]
    text = (
        f"{sum(gains)} tokens in all: always less than one block for each prompt. What you put first matters far more."
    )
    return Result(text, {"largest_gain": max(gains), "least_gain": min(gains)}, table)
