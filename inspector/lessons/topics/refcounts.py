"""Requests in flight share blocks, and a held block cannot be evicted."""

from itertools import pairwise

from engine.cache.keys import blocks_for
from inspector.lessons.lab import Lab
from inspector.lessons.lesson import Lesson, Result
from inspector.lessons.picture import Box, Chain, Look, Picture, branched
from inspector.lessons.texts import BEES, BREAD, LIBRARY, QUESTIONS, TIDES
from inspector.runtime.wording import block_ranges

lesson = Lesson(
    "refcounts",
    "How requests share blocks",
    "Select prompt 1 with ↑, and press r three times quickly to resend it. Watch the refcounts rise and fall.",
    num_blocks=14,
    shows_pool=True,
)
# The full blocks of the system prompt.
_SHARED = 5
_TITLE = "The blocks that each request uses"
_CAPTION = "b0 to b13 are the pool's blocks"


def _box(lab: Lab, request: int, start: int, end: int, look: Look, outcome: str) -> Box:
    """The request's blocks from `start` to `end`."""
    prompt, size = lab.prompt(request), lab.block_size
    name = ("was " if look is Look.BAD else "") + block_ranges(prompt.table[start:end])
    return lab.box(name, prompt.token_ids[start * size : end * size], look, outcome)


def _picture(lab: Lab, late: int | None = None) -> Picture:
    """While the three requests run, and the late one waits."""
    chains = []
    for prompt in map(lab.prompt, lab.kept["requests"]):
        boxes = []
        for start, end in ((0, _SHARED), (_SHARED, len(prompt.table))):
            refcount = lab.refcount(prompt.table[start])
            look = Look.HIT if refcount > 1 else Look.COMPUTED
            boxes.append(_box(lab, prompt.id, start, end, look, f"refcount {refcount}"))
        chains.append(Chain(f"#{prompt.id}", "", boxes))
    if late:
        tokens, outcome = lab.prompt(late).token_ids, f"waits: {lab.view.pool.num_free} are free"
        box = lab.box(f"needs {blocks_for(len(tokens), lab.block_size)} blocks", tokens, Look.UNCACHED, outcome)
        chains.append(Chain(f"#{late}", "", [box]))
    return Picture(_TITLE, branched(chains), _CAPTION)


def _afterwards(lab: Lab, late: int, cached: dict[int, int], free: int) -> Picture:
    """Before the late request ran, each of the others had this many blocks `cached`, and this many were `free`."""
    chains, needed = [], len(lab.prompt(late).table)
    for request, end in cached.items():
        kept = len(lab.view.resident(lab.prompt(request)))
        boxes = [_box(lab, request, 0, kept, Look.CACHED, f"{kept} still cached")]
        boxes += (_box(lab, request, a, b, Look.BAD, f"evicted: {b - a}") for a, b in pairwise((kept, _SHARED, end)))
        chains.append(Chain(f"#{request}", "", boxes))
    taken = ((0, free, f"took {free} free"), (free, needed, f"took {needed - free} evicted"))
    boxes = [_box(lab, late, start, end, Look.COMPUTED, outcome) for start, end, outcome in taken]
    return Picture(_TITLE, branched([*chains, Chain(f"#{late}", "", boxes)]), "a partial block is freed, not cached")


@lesson.step(
    "A block's refcount is the number of running requests that use it. One request starts, and while it is still "
    "replying two more come with the same system prompt.",
    "How many blocks do the three need together, and what is the first block's refcount?",
)
def share(lab: Lab) -> Result:
    requests = lab.kept["requests"] = []
    for question, reply_tokens in zip(QUESTIONS, (12, 12, 16), strict=False):
        requests.append(lab.start(lab.chat(LIBRARY, question), max_tokens=reply_tokens, ignore_eos=True))
        lab.step(2)
    apart, cut = [], _SHARED * lab.block_size
    for prompt in map(lab.prompt, requests):
        system = lab.box(f"system prompt: {_SHARED} blocks", prompt.token_ids[:cut])
        rest = lab.box(f"question and reply: {len(prompt.table) - _SHARED}", prompt.token_ids[cut:])
        apart.append(Chain(f"#{prompt.id}", "", [system, rest]))
    first, alone = lab.prompt(requests[0]).table[0], sum(len(lab.prompt(request).table) for request in requests)
    lab.kept["first"] = first
    text = (
        f"They use {lab.view.pool.in_use} blocks, where without sharing they would need {alone}. The system prompt is "
        f"there once, with a refcount of {lab.refcount(first)}. Nothing was copied."
    )
    figures = {"refcount": lab.refcount(first), "in_use": lab.view.pool.in_use, "alone": alone}
    return Result(text, figures, _picture(lab), prompt=requests[-1], before=Picture(_TITLE, apart, ""))


@lesson.step(
    "The pool, which is all the memory for KV, has 14 blocks. A prompt on another subject comes, and needs more than "
    "are free.",
    "Does it evict the others' blocks?",
)
def held(lab: Lab) -> Result:
    late = lab.kept["late"] = lab.start(lab.text(f"{TIDES} {BREAD} {BEES}", 10.5))
    lab.step()
    waits, evicted = lab.prompt(late).status == "queued", lab.view.pool.evictions
    text = (
        f"It is {lab.prompt(late).status}, and {evicted} blocks were evicted. A running request still reads its "
        "blocks, so they cannot be evicted."
    )
    return Result(text, {"waits": waits, "evictions": evicted}, _picture(lab, late), prompt=late)


@lesson.step(
    "The three replies end, one after another.", "What happens to the shared blocks, and to the waiting prompt?"
)
def fall(lab: Lab) -> Result:
    first, late = lab.kept["first"], lab.kept["late"]
    before, counts = _picture(lab, late), [lab.refcount(first)]
    while any(lab.prompt(request).active for request in lab.kept["requests"]):
        lab.step()
        counts.append(lab.refcount(first))
    still_cached = lab.view.pool.blocks[first].content is not None
    cached = {request: len(lab.view.resident(lab.prompt(request))) for request in lab.kept["requests"]}
    free = lab.view.pool.num_free
    while lab.engine.busy:
        lab.step()
    text = (
        f"The refcount fell {' → '.join(map(str, dict.fromkeys(counts)))}. At 0 a block stays cached (▪), but may be "
        f"evicted. Only then could #{late} run: it took the {free} free blocks, and evicted {lab.view.pool.evictions}."
    )
    figures = {"last_refcount": counts[-1], "still_cached": still_cached, "evictions": lab.view.pool.evictions}
    return Result(text, figures, _afterwards(lab, late, cached, free), prompt=late, before=before)
