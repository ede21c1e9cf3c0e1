"""The same prompts in a radix tree and in the block table."""

from collections.abc import Iterable

from msgspec.structs import replace

from engine.cache.keys import KeyChain, root_key
from engine.cache.kinds import CACHE_KINDS
from engine.cache.radix import RadixCache
from engine.cache.spec import CacheSpec
from engine.sequence import Sequence
from inspector.lessons.lab import Lab
from inspector.lessons.lesson import Lesson, Result
from inspector.lessons.picture import Box, Chain, Look, Picture, branched, picture_of
from inspector.lessons.texts import BEES, BREAD, COMETS, LIBRARY, QUESTIONS
from inspector.predict.blocks.server import SimulatedServer
from inspector.runtime.wording import count, listed

lesson = Lesson(
    "radix",
    "Another way to find a prefix",
    "Press e, change the end of the prompt, and send it with ctrl+s. Then press t, and see the tree fork.",
)
_HEADING = ["tokens hit", "#1", "#2", "#3"]
_ROOT = root_key("lesson")
# Blocks enough that nothing is evicted.
_ROOM = 10_000


def _prompts(lab: Lab) -> list[list[int]]:
    asked = [f"{question} {more}" for question, more in zip(QUESTIONS, (BREAD, BEES), strict=False)]
    return [lab.chat(LIBRARY, question) for question in (asked[0], f"{asked[0]} {COMETS}", asked[1])]


def _in_a_tree(lab: Lab, page: int) -> tuple[list[int], list[Chain]]:
    """Each prompt's hit in SGLang's cache, and the nodes on its path once all are in."""
    spec = CacheSpec(page, _ROOM, CACHE_KINDS["radix"])
    server = SimulatedServer[Sequence](spec, on_admit=lambda _: None)
    sequences = [Sequence(0, KeyChain(_ROOT, page, ids), len(ids)) for ids in _prompts(lab)]
    for sequence in sequences:
        server.begin(sequence)
        server.end(sequence, sequence.num_tokens)
    assert isinstance(server.cache, RadixCache)
    hits, paths = [sequence.cached_tokens for sequence in sequences], []
    for number, sequence in enumerate(sequences, 1):
        node, start, boxes, keys = server.cache.root, 0, [], sequence.chain.keys
        while start < len(keys):
            node = node.children[keys[start]]
            end = start + len(node.keys)
            users = [f"#{n}" for n, other in enumerate(sequences, 1) if other.chain.keys[start:end] == node.keys]
            look, outcome = (Look.HIT, f"hit by {listed(users[1:])}") if users[1:] else (Look.COMPUTED, "computed")
            tokens = sequence.chain.token_ids[start * page : end * page]
            boxes.append(lab.box(count(len(tokens), "token"), tokens, look, outcome))
            start = end
        paths.append(Chain(f"#{number}", "", boxes))
    return hits, paths


def _steps(boxes: Iterable[Box]) -> list[Box]:
    return [replace(box, look=Look.HIT, outcome=f"step {number}") for number, box in enumerate(boxes, 1)]


def _tree(paths: list[Chain], page: int) -> Picture:
    return Picture(f"The radix tree, with blocks of {count(page, 'token')}", branched(paths), "each box is a node")


@lesson.step(
    "vLLM keeps a table from keys to blocks. SGLang keeps a radix tree: each node is a run of tokens, and it forks "
    "where prompts part. We send three prompts through both, with 16 tokens to a block. All have one system prompt, "
    "and #2 is #1 with more at its end.",
    "Which of the two hits more?",
)
def same_hits(lab: Lab) -> Result:
    runs = [lab.run(ids) for ids in _prompts(lab)]
    table_hits, (tree_hits, paths) = [run.cached_tokens for run in runs], _in_a_tree(lab, lab.block_size)
    table = [_HEADING, ["block table", *map(str, table_hits)], ["radix tree", *map(str, tree_hits)]]
    text = "They hit the same. Each key names its parent, so the table is a tree too."
    whole = [replace(path, boxes=[replace(box, name="") for box in path.boxes]) for path in paths]
    before = Picture("Three prompts", whole, "", asks_about=len(whole)).unanswered()
    figures = {"equal": table_hits == tree_hits, "hits": sum(table_hits)}
    return Result(text, figures, _tree(paths, lab.block_size), table, before=before)


@lesson.step("We look #2 up once more in each.", "How many steps does each lookup take?")
def cost(lab: Lab) -> Result:
    run, (_, paths) = lab.run(_prompts(lab)[1]), _in_a_tree(lab, lab.block_size)
    blocks, nodes = run.cached_tokens // lab.block_size, len(paths[1].boxes)
    table = lab.chain("In the table", run)
    in_table = replace(table, summary=f"{blocks} steps, one for each block's key", boxes=_steps(table.boxes[:blocks]))
    in_tree = Chain("In the tree", f"{nodes} steps, one for each node", _steps(paths[1].boxes))
    text = (
        f"{blocks} in the table, and {nodes} in the tree. The table's steps follow the prompt's length, and the tree's "
        "the places where an earlier prompt forked or ended. Both are tiny beside computing the prompt."
    )
    picture = Picture("Looking #2 up", [*picture_of("", in_table).chains, *branched([in_tree])], "")
    return Result(text, {"blocks": blocks, "nodes": nodes}, picture, before=_tree(paths, lab.block_size))


@lesson.step(
    "A tree can fork at any token. We give it blocks of one token, which SGLang calls pages, and has by default.",
    "How much more does it hit?",
)
def to_the_token(lab: Lab) -> Result:
    (coarse, coarse_paths), (fine, paths) = _in_a_tree(lab, lab.block_size), _in_a_tree(lab, 1)
    table = [_HEADING, ["blocks of 16", *map(str, coarse)], ["blocks of 1", *map(str, fine)]]
    gains = [b - a for a, b in zip(coarse, fine, strict=True)]
    text = (
        f"{sum(gains)} tokens in all: always less than one block for each prompt. What you put first matters far more."
    )
    figures = {"largest_gain": max(gains), "least_gain": min(gains)}
    return Result(text, figures, _tree(paths, 1), table, before=_tree(coarse_paths, lab.block_size))
