"""What KV is, why a prefix's can be reused, and what a block is. The picture gains one part in each step."""

from itertools import product

from inspector.lessons.lab import Lab
from inspector.lessons.lesson import Lesson, Result
from inspector.lessons.measures import ROUNDING, gap
from inspector.lessons.picture import Chain, Look, picture_of
from inspector.runtime.wording import count

lesson = Lesson(
    "basics",
    "Tokens, KV, blocks and keys",
    "Press e to edit the last prompt. Change one word, predict which blocks still hit, and send it with ctrl+s.",
    num_blocks=192,
    # So that every token fits in the picture.
    block_size=4,
    ends_on_picture=True,
)
_FIRST = "The cat sat on the mat and then it went to sleep all day"
_SECOND = "The cat sat on the mat and then it tried to sleep all day"
_TOKENS = "here, each word is one token"
_KV = (("token", "a word, or a part of one"), ("KV", "what the model computes for a token, and later tokens read"))
_BLOCKS = (
    ("block", f"{lesson.block_size} tokens in a row, with their KV"),
    ("key", "the hash under which the cache stores a block, and finds it again"),
    ("root", "where every chain of keys starts: it stands for the model"),
)
_HITS = (("hit", "its key matched one in the cache, so its KV is reused"),)


@lesson.step(
    "A model reads a prompt as tokens: words, or parts of words. For each token, every layer computes two vectors, "
    "which later tokens read. Together they are that token's KV (attention's keys and values). The reply cannot "
    "begin until the whole prompt has its KV.",
    "How much memory does the KV of one token take, in this small model?",
)
def kv(lab: Lab) -> Result:
    run = lab.run(lab.text(_FIRST))
    lab.kept["kv"] = lab.kv(run)
    # The first token of the first block, in every layer.
    token = lab.kept["kv"][:, :, 0, 0]
    layers, size = len(token), token.nbytes
    text = (
        f"{size / 1000:.0f} kB: {layers} layers, each with 2 vectors of {token[0, 0].size} numbers. A prefix cache "
        "keeps KV after a request has ended, so that a later one need not compute it again."
    )
    box = lab.box("the prompt", run.tokens, Look.COMPUTED, f"computed: {size / 1000:.0f} kB a token")
    chain = Chain("Prompt A", count(run.num_tokens, "token"), [box])
    picture = picture_of("Tokens and KV", chain, caption=_TOKENS, labels=_KV)
    return Result(text, {"token_bytes": size}, prompt=run.id, picture=picture)


@lesson.step(
    "A token's KV depends on that token and on all those before it, but on none after it. Prompt A is "
    f'"{_FIRST}", and each word is one token. Prompt B has "tried" instead of "went". We compute both in full, with no '
    "cache, and compare their KV token by token.",
    "For which tokens is the KV the same in both prompts?",
)
def prefix(lab: Lab) -> Result:
    lab.clear()
    second = lab.run(lab.text(_SECOND))
    a, b = lab.kept["kv"], lab.kv(second)
    places = product(range(len(second.blocks)), range(lab.block_size))
    differs = [gap(a[:, :, block, at], b[:, :, block, at]) > ROUNDING for block, at in places]
    same, whole, parted = differs.count(False), [], []
    for name, tokens in {"Prompt A": lab.text(_FIRST), "Prompt B": second.tokens}.items():
        shared = lab.box("before the change", tokens[:same], Look.HIT, "the same in A and B")
        parted.append(
            Chain(name, "", [shared, lab.box("from the change on", tokens[same:], Look.COMPUTED, "different")])
        )
        whole.append(Chain(name, "", [lab.box("the prompt", tokens)]))
    text = (
        f"For the {same} tokens before the change: the shared prefix. The same words after the change have other KV, "
        "as they read the changed word. So only a prefix can be reused."
    )
    before, picture = (picture_of("Two prompts' KV", *chains, caption=_TOKENS) for chains in (whole, parted))
    figures = {"same": same, "rest_differs": all(differs[same:])}
    return Result(text, figures, picture, prompt=second.id, before=before)


@lesson.step(
    f"The cache keeps KV in blocks of a fixed number of tokens: {lesson.block_size} here, and 16 or more on a real "
    "server. Each full block is stored under a key (no relation to attention's): a hash of its tokens and of the key "
    "before it. We send prompt A to an empty cache.",
    "How many of its tokens are cached afterwards?",
)
def blocks(lab: Lab) -> Result:
    lab.clear()
    run = lab.kept["first"] = lab.run(lab.text(_FIRST))
    stored = len(run.keys) * lab.block_size
    text = (
        f"{stored} of {run.num_tokens}, in {count(len(run.keys), 'block')}. The partial block at the end gets no key. "
        "The keys form a chain, so each one stands for the whole prompt up to the end of its block."
    )
    picture = picture_of("Blocks and their chained keys", lab.chain("Prompt A", run), labels=(*_KV, *_BLOCKS))
    return Result(text, {"stored": stored, "tokens": run.num_tokens}, prompt=run.id, picture=picture)


@lesson.step(
    "Now prompt B comes. The server hashes its blocks in the same way, and looks each key up, from the first on. A "
    "block that it finds is a hit: its KV is reused. From the first miss on, everything is computed.",
    "How many of prompt B's tokens hit?",
)
def hit(lab: Lab) -> Result:
    run = lab.run(lab.text(_SECOND))
    text = (
        f"{run.cached_tokens} of {run.num_tokens}, a hit rate of {run.cached_tokens / run.num_tokens:.0%}. A block "
        "hits whole or not at all, so the block with the changed word is computed from its start, under a new key."
    )
    chains = lab.chain("Prompt A", lab.kept["first"]), lab.chain("Prompt B", run)
    picture = picture_of("A hit", *chains, labels=_HITS)
    return Result(text, {"cached_tokens": run.cached_tokens}, prompt=run.id, picture=picture)
