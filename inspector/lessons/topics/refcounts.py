"""Requests in flight share blocks, and a held block cannot be evicted."""

from inspector.lessons.lab import Lab
from inspector.lessons.lesson import Lesson, Result, Subject
from inspector.lessons.texts import BEES, BREAD, LIBRARY, QUESTIONS, TIDES
from inspector.runtime.wording import count

lesson = Lesson(
    "refcounts",
    "How requests share blocks",
    "Select prompt 1 with ↑, and press r three times quickly to resend it. Watch the refcounts rise and fall.",
    Subject.BLOCK_MAP,
    num_blocks=14,
)


def _ask(lab: Lab, question: str, tokens: int) -> int:
    return lab.start(lab.chat(LIBRARY, question), max_tokens=tokens, ignore_eos=True)


@lesson.step(
    "A block's refcount is the number of running requests that use it: the digit in the Blocks panel. One request "
    "starts, and while it is still replying two more come with the same system prompt.",
    "How many blocks do the three need together, and what is the first block's refcount?",
)
def share(lab: Lab) -> Result:
    requests = []
    for question, tokens in zip(QUESTIONS, (12, 12, 16), strict=False):
        requests.append(_ask(lab, question, tokens))
        lab.step(2)
    first, alone = lab.prompt(requests[0]).table[0], sum(len(lab.prompt(request).table) for request in requests)
    lab.kept |= {"requests": requests, "first": first}
    text = (
        f"They use {lab.view.pool.in_use} blocks, where without sharing they would need {alone}. The system prompt is "
        f"there once, with a refcount of {lab.refcount(first)}. Nothing was copied."
    )
    return Result(text, {"refcount": lab.refcount(first), "in_use": lab.view.pool.in_use, "alone": alone}, block=first)


@lesson.step(
    "The pool, which is all the memory for KV, has 14 blocks. A prompt on another subject comes, and needs more than "
    "are free.",
    "Does it evict the others' blocks?",
)
def held(lab: Lab) -> Result:
    late = lab.kept["late"] = lab.start(lab.text(f"{TIDES} {BREAD} {BEES}", 10.5))
    lab.step(3)
    waits, evicted = lab.prompt(late).status == "queued", lab.view.pool.evictions
    text = (
        f"It is {lab.prompt(late).status}, and {evicted} blocks were evicted. A running request still reads its "
        "blocks, so they cannot be evicted."
    )
    return Result(text, {"waits": waits, "evictions": evicted}, prompt=late)


@lesson.step(
    "The three replies end, one after another.", "What happens to the shared blocks, and to the waiting prompt?"
)
def fall(lab: Lab) -> Result:
    counts = [lab.refcount(lab.kept["first"])]
    while any(lab.prompt(request).active for request in lab.kept["requests"]):
        lab.step()
        counts.append(lab.refcount(lab.kept["first"]))
    still_cached = lab.view.pool.blocks[lab.kept["first"]].content is not None
    while lab.engine.busy:
        lab.step()
    text = (
        f"The refcount fell {' → '.join(map(str, dict.fromkeys(counts)))}. At 0 a block stays cached (▪), but may be "
        f"evicted. Only then could the waiting prompt run, and it evicted {count(lab.view.pool.evictions, 'block')}."
    )
    figures = {"last_refcount": counts[-1], "still_cached": still_cached, "evictions": lab.view.pool.evictions}
    return Result(text, figures, prompt=lab.kept["late"])
