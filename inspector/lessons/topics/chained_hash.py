"""Each key includes its parent's."""

from inspector.lessons.lab import Lab
from inspector.lessons.lesson import Lesson, Result
from inspector.lessons.picture import picture_of
from inspector.lessons.texts import TIDES
from inspector.runtime.wording import count

lesson = Lesson(
    "chained-hash",
    "How a block is found again",
    "Press e to edit the last prompt. Change a word near its end, then one near its start, and watch which blocks "
    "would still hit. ctrl+s sends it.",
    ends_on_picture=True,
)


@lesson.step(
    "A block is found by its key: a hash of its 16 tokens and of the key before it, its parent. The first block's "
    "parent is the root, which stands for the model. We send a prompt of four and a half blocks.",
    "How many blocks get a key?",
)
def keys(lab: Lab) -> Result:
    run = lab.kept["first"] = lab.run(lab.text(TIDES, 4.5))
    text = f"{len(run.keys)} blocks. Only full blocks are cached: the partial block was computed, used and thrown away."
    picture = picture_of("A chain of keys", lab.chain("The prompt", run))
    return Result(text, {"keys": len(run.keys)}, prompt=run.id, picture=picture)


@lesson.step("We change one token in block 1, and leave the other 71 as they were.", "Which keys change?")
def one_token(lab: Lab) -> Result:
    tokens, first = lab.text(TIDES, 4.5), lab.kept["first"]
    tokens[lab.block_size + 2] = lab.text(" far")[0]
    run = lab.run(tokens)
    changed = [a != b for a, b in zip(first.keys, run.keys, strict=True)]
    picture = picture_of("A chain of keys", lab.chain("Before", first), lab.chain("With one token changed", run))
    text = (
        f"{sum(changed)} of {len(changed)}, so only {count(run.cached_tokens // lab.block_size, 'block')} hit. The "
        "later blocks have the same tokens as before, but their KV depends on the changed one, and so do their keys."
    )
    return Result(text, {"changed": sum(changed), "first_changed": changed.index(True)}, prompt=run.id, picture=picture)


@lesson.step(
    "Now we send exactly the first four blocks of the first prompt. All 64 of those tokens are cached.",
    "How many of them hit?",
)
def last_token(lab: Lab) -> Result:
    run = lab.run(lab.text(TIDES, 4))
    text = (
        f"{run.cached_tokens} tokens. The cache holds KV, and not the scores (logits) from which the reply's first "
        "token is drawn. To get those, the prompt's last token must be computed, and its whole block with it."
    )
    chains = lab.chain("The first prompt", lab.kept["first"]), lab.chain("Its first four blocks", run)
    picture = picture_of("A chain of keys", *chains)
    return Result(text, {"cached_tokens": run.cached_tokens}, prompt=run.id, picture=picture)
