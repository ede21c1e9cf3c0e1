"""Each key includes its parent's."""

from inspector.lessons.lab import Lab
from inspector.lessons.lesson import Lesson, Result
from inspector.lessons.texts import TIDES
from inspector.wording import count

lesson = Lesson(
    "chained-hash",
    "How a block is found again",
    "Select a prompt and press e. Change a word near its end, then one near its start, and watch the preview.",
)


@lesson.step(
    "A block is found by its key, which is no attention key, but a hash of its 16 tokens and of its parent's "
    "key. So a key names everything up to its block. "
    "We send a prompt of four and a half blocks.",
    "How many blocks get a key?",
)
def keys(lab: Lab) -> Result:
    run = lab.kept["first"] = lab.run(lab.text(TIDES, 4.5))
    text = f"{len(run.keys)}. Only full blocks are cached: the half block (░) was computed, used and thrown away."
    table = [["block", *map(str, range(len(run.keys)))], ["key", *(key.hex()[:8] for key in run.keys)]]
    return Result(text, {"keys": len(run.keys)}, table, run.id, run.blocks[1])


@lesson.step("We change one token in block 1, and leave the other 71 as they were.", "Which keys change?")
def one_token(lab: Lab) -> Result:
    tokens, first = lab.text(TIDES, 4.5), lab.kept["first"]
    tokens[lab.block_size + 2] = lab.text(" far")[0]
    run = lab.run(tokens)
    changed = [a != b for a, b in zip(first.keys, run.keys, strict=True)]
    table = [
        ["block", *map(str, range(len(changed)))],
        ["before", *(key.hex()[:8] for key in first.keys)],
        ["after", *(key.hex()[:8] if other else "the same" for key, other in zip(run.keys, changed, strict=True))],
    ]
    text = (
        f"{sum(changed)} of {len(changed)}, so only {count(run.cached_tokens // lab.block_size, 'block')} hit. "
        "The last "
        "two have the same tokens as before, but their KV saw the changed one."
    )
    return Result(text, {"changed": sum(changed), "first_changed": changed.index(True)}, table, run.id)


@lesson.step(
    "Now we send exactly the first four blocks of the first prompt. All 64 of those tokens are cached.",
    "How many of them hit?",
)
def last_token(lab: Lab) -> Result:
    run = lab.run(lab.text(TIDES, 4))
    text = (
        f"{run.cached_tokens}. The cache holds KV, and not logits. To choose the next token, the last one must be "
        "computed, and its whole block with it."
    )
    return Result(text, {"cached_tokens": run.cached_tokens}, prompt=run.id)
