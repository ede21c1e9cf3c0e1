"""A small pool under pressure."""

from msgspec.structs import replace

from inspector.lessons.lab import Lab, Run
from inspector.lessons.lesson import Lesson, Result
from inspector.lessons.picture import Chain, Look, Picture
from inspector.lessons.texts import BEES, BREAD, COMETS, LIBRARY, TIDES
from inspector.runtime.wording import count

lesson = Lesson(
    "eviction",
    "What is evicted when the pool is full",
    "Select a prompt with ↑ ↓ and resend it with r. Predict each eviction from the eviction order. When a prompt "
    "misses an evicted block, b rewinds to that eviction.",
    num_blocks=10,
    shows_pool=True,
)


def _send(lab: Lab, name: str, text: str, blocks: int) -> Run:
    """A prompt that leaves this many blocks cached, and needs one more while it runs."""
    run = lab.kept[name] = lab.run(lab.text(f"{text} {text}", blocks + 0.1))
    return run


def _kept(lab: Lab, run: Run) -> list[int]:
    return list(lab.view.resident(lab.prompt(run.id)))


def _picture(lab: Lab, *names: str, asks_about: int = 1) -> Picture:
    """Only the last prompt's partial block is drawn, as the next prompt has taken each of the others."""
    order, chains, size = list(lab.view.pool.eviction_order()), [], lab.block_size
    for name in names:
        run, boxes = lab.kept[name], []
        for at, block in enumerate(lab.prompt(run.id).table if name == names[-1] else run.blocks):
            if at in _kept(lab, run):
                label, look, outcome = f"b{block}", Look.CACHED, f"LRU {order.index(block) + 1}"
            elif at < len(run.blocks):
                label, look, outcome = f"was b{block}", Look.BAD, "evicted"
            else:
                label, look, outcome = f"b{block}", Look.UNCACHED, "partial"
            boxes.append(lab.box(label, run.tokens[at * size :][:size], look, outcome))
        chains.append(Chain(name, "", boxes))
    caption = "LRU 1 is evicted next; a partial block is freed, not cached"
    return Picture("Each prompt's blocks, least recently used first", chains, caption, asks_about=asks_about)


@lesson.step(
    "The pool is all the memory for KV: here, 10 blocks. We send three prompts, on tides, bread and bees, and each "
    "leaves three full blocks cached. When room is needed, cached blocks are evicted, the least recently used (LRU) "
    "first.",
    "Which prompt loses a block first, and is it that prompt's first block or its last?",
)
def fill(lab: Lab) -> Result:
    tides, *_ = [_send(lab, name, text, 3) for name, text in (("tides", TIDES), ("bread", BREAD), ("bees", BEES))]
    first = lab.view.pool.eviction_order()[0]
    position = tides.blocks.index(first)
    text = (
        f"Tides, the oldest, loses its last block, b{first}. A prompt is evicted from its end, because its "
        "first blocks can hit without the later ones, but never the other way round."
    )
    return Result(text, {"position": position}, _picture(lab, "tides", "bread", "bees", asks_about=3), prompt=tides.id)


@lesson.step(
    "A short prompt about comets arrives. It needs three blocks, the last of them partial, and one is free.",
    "What is left of tides?",
)
def pressure(lab: Lab) -> Result:
    before, tides = _picture(lab, "tides", "bread", "bees"), lab.kept["tides"]
    _send(lab, "comets", COMETS, 2)
    left, picture = _kept(lab, tides), _picture(lab, "tides", "bread", "bees", "comets")
    text = (
        f"{count(len(left), 'block')} of 3, at its start: comets took the free block, and evicted {3 - len(left)}. "
        f"Sent again, tides would still hit {len(left) * lab.block_size} tokens."
    )
    return Result(text, {"left": len(left), "head_kept": left == [0]}, picture, prompt=tides.id, before=before)


@lesson.step(
    "Bread is older than bees, so it is nearer the front of the eviction order. We send bread again, and then a "
    "prompt about a library that needs five blocks, the last of them partial.",
    "Which of the two is evicted, bread or bees?",
)
def rescue(lab: Lab) -> Result:
    # The pictures leave out what an earlier step evicted.
    tides, earlier = lab.kept["tides"], lab.view.pool.evictions
    lab.kept["tides"] = replace(tides, blocks=tides.blocks[: len(_kept(lab, tides))])
    before = _picture(lab, "tides", "bread", "bees", "comets")
    again = _send(lab, "bread", BREAD, 3)
    _send(lab, "library", LIBRARY, 4)
    left = {name: len(_kept(lab, lab.kept[name])) for name in ("bread", "bees")}
    text = (
        f"Library evicted {lab.view.pool.evictions - earlier} blocks. Bread keeps {left['bread']}, and bees "
        f"{left['bees']}: the hit moved bread to the back of the order. That is why a busy system prompt stays cached."
    )
    picture = _picture(lab, "tides", "bees", "comets", "bread", "library")
    return Result(text, dict(left), picture, prompt=again.id, before=before)
