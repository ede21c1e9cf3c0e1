"""Two prompts with one prefix have the same keys and values there."""

import math

from msgspec.structs import replace

from inspector.diagnosis.excerpt import shared_items
from inspector.lessons.lab import Lab
from inspector.lessons.lesson import Lesson, Result
from inspector.lessons.measures import ROUNDING, gap, number, outputs_table
from inspector.lessons.picture import Look, picture_of
from inspector.lessons.texts import LIBRARY, QUESTIONS
from inspector.runtime.wording import milliseconds

lesson = Lesson(
    "shared-prefix",
    "What a hit saves",
    "Press e to edit prompt 3, change its question, and send it with ctrl+s. Then do the same with the first word of "
    "its system prompt.",
    computed_on_a_hit=32,
)
_BAR_WIDTH = 24


@lesson.step(
    "From here on a block has 16 tokens. Two prompts have the same system prompt, and different questions. We "
    "compute each in full, on an empty cache, and compare their KV number by number.",
    "How much does their KV differ over the system prompt?",
)
def compute_both(lab: Lab) -> Result:
    remark = "I am new in this town, and have not been in before."
    prompts = [lab.chat(lab.lengthened(LIBRARY), f"{question} {remark}") for question in QUESTIONS[:2]]
    # The second prompt goes first, so that the cache is left with the first one's blocks alone.
    second = lab.run(prompts[1], max_tokens=5)
    second_kv = lab.kv(second)
    lab.clear()
    first = lab.run(prompts[0])
    first_kv = lab.kv(first)
    gaps = [gap(first_kv[:, :, at], second_kv[:, :, at]) for at in range(min(len(first.blocks), len(second.blocks)))]
    shared = shared_items(*prompts) // lab.block_size
    same, after = max(gaps[:shared]), gaps[shared]
    lab.kept |= {"prompt": prompts[1], "cold": second, "first": first}
    table = [
        ["blocks", "largest difference"],
        [f"0 to {shared - 1}: the shared prefix", number(same)],
        [f"{shared}: the questions begin", number(after)],
    ]
    text = "What comes later cannot change what came before. So computing that prefix twice was wasted work."
    chain = lab.chain("Prompt B", second)
    boxes = list(chain.boxes)
    for at, off in enumerate(gaps):
        look, outcome = (Look.HIT, "as in A") if off < ROUNDING else (Look.COMPUTED, "differs")
        boxes[at] = replace(boxes[at], look=look, outcome=outcome)
    picture = picture_of("One system prompt, two questions", lab.chain("Prompt A", first), replace(chain, boxes=boxes))
    return Result(text, {"shared_gap": same, "later_gap": after}, picture, table, second.id)


@lesson.step(
    "Now prompt A's blocks are in the cache, and we send prompt B again.",
    "How many of its tokens are computed now, and how much sooner does the reply begin?",
)
def hit(lab: Lab) -> Result:
    cold, warm = lab.kept["cold"], lab.run(lab.kept["prompt"], max_tokens=5)
    lab.kept["warm"] = warm
    text = (
        f"Only {warm.computed_tokens} of {warm.num_tokens:,} were computed, and the first token took "
        f"{warm.ttft_ms / cold.ttft_ms:.0%} of the time.{lab.timing_caveat}"
    )
    figures = {"cold_tokens": cold.computed_tokens, "warm_tokens": warm.computed_tokens}
    picture = picture_of("A hit", lab.chain("Prompt A", lab.kept["first"]), lab.chain("Prompt B", warm))
    table, slowest = [["prompt B", "first token", ""]], max(cold.ttft_ms, warm.ttft_ms)
    for name, run in {"empty cache": cold, "after A": warm}.items():
        table.append([name, milliseconds(run.ttft_ms), "▒" * math.ceil(_BAR_WIDTH * run.ttft_ms / slowest)])
    return Result(text, figures, picture, table, warm.id)


@lesson.step("The model gives each possible next token a score, its logit.", "Did the hit change any of those scores?")
def same_answer(lab: Lab) -> Result:
    cold, warm = lab.kept["cold"], lab.kept["warm"]
    off = gap(cold.logits, warm.logits)
    text = f"The largest difference is {number(off)}. Rounding aside, a prefix cache saves time, and costs no quality."
    runs = {"empty cache": cold, "after A": warm}
    chains = (lab.chain(f"Prompt B, {name}", run) for name, run in runs.items())
    picture = picture_of("The same prompt, computed and hit", *chains, asks_about=0)
    return Result(text, {"logit_gap": off}, picture, outputs_table(lab, runs), warm.id)
