"""A small pool under pressure."""

from inspector.lessons.lab import Lab
from inspector.lessons.lesson import Lesson, Result, Subject
from inspector.lessons.texts import BEES, BREAD, COMETS, LIBRARY, TIDES
from inspector.runtime.wording import count

lesson = Lesson(
    "eviction",
    "What is evicted when the pool is full",
    "Select a prompt with ↑ ↓ and resend it with r. Predict each eviction from the eviction order. When a prompt "
    "misses an evicted block, b rewinds to that eviction.",
    Subject.EVICTION_ORDER,
    num_blocks=10,
)


def _kept(lab: Lab, request: int) -> list[int]:
    return list(lab.view.resident(lab.prompt(request)))


@lesson.step(
    "The pool is all the memory for KV: here, 10 blocks. We send three prompts, on tides, bread and bees, and each "
    "leaves three blocks cached. When room is needed, cached blocks are evicted, the least recently used (LRU) first.",
    "Which prompt loses a block first, and is it that prompt's first block or its last?",
)
def fill(lab: Lab) -> Result:
    tides, *_ = lab.kept["runs"] = [lab.run(lab.text(text + text, 3.1)) for text in (TIDES, BREAD, BEES)]
    first = lab.view.pool.eviction_order()[0]
    position = tides.blocks.index(first)
    text = (
        f"The oldest prompt loses its last block, b{first} in the pool. A prompt is evicted from its end, because its "
        "first blocks can hit without the later ones, but never the other way round."
    )
    return Result(text, {"position": position}, prompt=tides.id)


@lesson.step(
    "A short prompt about comets arrives. It needs three blocks in all, and one is free.",
    "What is left of #1, the prompt about tides?",
)
def pressure(lab: Lab) -> Result:
    lab.run(lab.text(COMETS, 2.1))
    tides = lab.kept["runs"][0]
    left = _kept(lab, tides.id)
    text = (
        f"{count(len(left), 'block')} of 3, at its start. Sent again, it would still hit {len(left) * lab.block_size} "
        "tokens."
    )
    return Result(text, {"left": len(left), "head_kept": left == [0]}, prompt=tides.id)


@lesson.step(
    "Bread is older than bees, so it is nearer the front of the eviction order. We send bread again, and then a new "
    "prompt that needs five blocks.",
    "Which of the two is evicted, bread or bees?",
)
def rescue(lab: Lab) -> Result:
    _, bread, bees = lab.kept["runs"]
    again = lab.run(lab.text(BREAD + BREAD, 3.1))
    lab.run(lab.text(LIBRARY, 4.1))
    left = {"bread": len(_kept(lab, bread.id)), "bees": len(_kept(lab, bees.id))}
    text = (
        f"Bread keeps {left['bread']} blocks, and bees {left['bees']}. The hit moved bread to the back of the order. "
        "That is why a busy system prompt stays cached."
    )
    return Result(text, dict(left), prompt=again.id)
