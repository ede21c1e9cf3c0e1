"""Two prompts with one prefix have the same keys and values there."""

from inspector.diagnosis.excerpt import shared_items
from inspector.lessons.lab import Lab
from inspector.lessons.lesson import Lesson, Result, Subject
from inspector.lessons.measures import gap, number, outputs_table, runs_table
from inspector.lessons.picture import picture_of
from inspector.lessons.texts import LIBRARY, QUESTIONS

lesson = Lesson(
    "shared-prefix",
    "What a hit saves",
    "Press e to edit prompt 3, change its question, and send it with ctrl+s. Then do the same with the first word of "
    "its system prompt.",
    Subject.PICTURE,
)


@lesson.step(
    "From here on a block has 16 tokens. Two prompts have the same system prompt, and different questions. We "
    "compute each in full, on an empty cache, and compare their KV number by number.",
    "How much does their KV differ over the system prompt?",
)
def compute_both(lab: Lab) -> Result:
    remark = "I am new in this town, and have not been in before."
    prompts = [lab.chat(LIBRARY, f"{question} {remark}") for question in QUESTIONS[:2]]
    # The second prompt goes first, so that the cache is left with the first one's blocks alone.
    second = lab.run(prompts[1], max_tokens=8)
    lab.clear()
    first = lab.run(prompts[0])
    shared = shared_items(*prompts) // lab.block_size
    same = gap(first.kv[:, :, :shared], second.kv[:, :, :shared])
    after = gap(first.kv[:, :, shared], second.kv[:, :, shared])
    lab.kept |= {"prompt": prompts[1], "cold": second, "first": first}
    table = [
        ["blocks", "largest difference"],
        [f"0 to {shared - 1}: the shared prefix", number(same)],
        [f"{shared}: the questions begin", number(after)],
    ]
    text = "What comes later cannot change what came before. So computing that prefix twice was wasted work."
    chains = lab.chain("Prompt A", first), lab.chain("Prompt B", second)
    picture = picture_of("One system prompt, two questions", *chains)
    return Result(text, {"shared_gap": same, "later_gap": after}, table, second.id, picture=picture)


@lesson.step(
    "Now prompt A's blocks are in the cache, and we send prompt B again.",
    "How many of its tokens are computed now, and how much sooner does the reply begin?",
)
def hit(lab: Lab) -> Result:
    cold, warm = lab.kept["cold"], lab.run(lab.kept["prompt"], max_tokens=8)
    lab.kept["warm"] = warm
    text = (
        f"Only {warm.computed_tokens} of {warm.num_tokens} were computed, and the first token took "
        f"{warm.ttft_ms / cold.ttft_ms:.0%} of the time."
    )
    figures = {"cold_tokens": cold.computed_tokens, "warm_tokens": warm.computed_tokens}
    picture = picture_of("A hit", lab.chain("Prompt A", lab.kept["first"]), lab.chain("Prompt B", warm))
    table = runs_table("prompt B", {"empty cache": cold, "after A": warm})
    return Result(text, figures, table, warm.id, picture=picture)


@lesson.step("The model gives each possible next token a score, its logit.", "Did the hit change any of those scores?")
def same_answer(lab: Lab) -> Result:
    cold, warm = lab.kept["cold"], lab.kept["warm"]
    off = gap(cold.logits, warm.logits)
    text = f"The largest difference is {number(off)}. Rounding aside, a prefix cache saves time, and costs no quality."
    runs = {"empty cache": cold, "after A": warm}
    chains = (lab.chain(f"Prompt B, {name}", run) for name, run in runs.items())
    picture = picture_of("The same prompt, computed and hit", *chains, asks_about=0)
    return Result(text, {"logit_gap": off}, outputs_table(lab, runs), warm.id, picture=picture)
