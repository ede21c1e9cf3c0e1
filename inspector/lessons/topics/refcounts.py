"""Requests in flight share blocks, and a held block cannot be evicted."""

from engine.cache.keys import blocks_for
from inspector.lessons.lab import Lab
from inspector.lessons.lesson import Lesson, Result
from inspector.lessons.picture import Box, Chain, Look, Picture, branched
from inspector.lessons.texts import BEES, BREAD, LIBRARY, QUESTIONS, TIDES
from inspector.runtime.wording import block_ranges, count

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


def _stretch(lab: Lab, request: int, positions: slice) -> Box:
    """Some of a request's blocks, as they are now."""
    prompt, size = lab.prompt(request), lab.block_size
    blocks, resident = prompt.table[positions], lab.view.resident(prompt).values()
    tokens = prompt.token_ids[positions.start * size : positions.stop and positions.stop * size]
    if not blocks:
        name = f"needs {blocks_for(len(tokens), size)} blocks"
        return lab.box(name, tokens, Look.UNCACHED, f"waits: {lab.view.pool.num_free} are free")
    if not (kept := [block for block in blocks if block in resident]):
        look, outcome = Look.BAD, "evicted"
    elif refcount := lab.refcount(kept[0]):
        look, outcome = Look.HIT if refcount > 1 else Look.COMPUTED, f"refcount {refcount}"
    else:
        look, outcome = Look.CACHED, f"refcount 0, {len(kept)} cached"
    return lab.box(block_ranges(blocks), tokens, look, outcome)


def _picture(lab: Lab, late: int | None = None) -> Picture:
    chains = [
        Chain(f"#{request}", "", [_stretch(lab, request, part) for part in (slice(0, _SHARED), slice(_SHARED, None))])
        for request in lab.kept["requests"]
    ]
    if late:
        chains.append(Chain(f"#{late}", "", [_stretch(lab, late, slice(0, None))]))
    return Picture(_TITLE, branched(chains), _CAPTION)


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
    while lab.engine.busy:
        lab.step()
    text = (
        f"The refcount fell {' → '.join(map(str, dict.fromkeys(counts)))}. At 0 a block stays cached (▪), but may be "
        f"evicted. Only then could the waiting prompt run, and it evicted {count(lab.view.pool.evictions, 'block')}."
    )
    figures = {"last_refcount": counts[-1], "still_cached": still_cached, "evictions": lab.view.pool.evictions}
    return Result(text, figures, _picture(lab, late), prompt=late, before=before)
