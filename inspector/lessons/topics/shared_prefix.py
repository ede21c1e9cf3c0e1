"""Two prompts with one prefix have the same keys and values there."""

from inspector.lessons.lab import Lab
from inspector.lessons.lesson import Lesson, Result
from inspector.lessons.measures import gap, number, outputs_table, runs_table
from inspector.lessons.texts import LIBRARY, QUESTIONS

lesson = Lesson(
    "shared-prefix",
    "Why a prefix can be cached at all",
    "Select prompt 3, press e, and change its question. Then change the first word of its system message.",
)


@lesson.step(
    "For each token, a model computes attention keys and values (KV) in every layer. Under the causal mask a "
    "token sees only "
    "those before it. Two prompts have one system prompt and two questions. We compute each whole: the second "
    "goes to a separate part of the cache, named apart.",
    "How far apart is their KV over the system prompt?",
)
def compute_both(lab: Lab) -> Result:
    prompts = [
        lab.chat(LIBRARY, f"{question} I am new in this town, and have not been in before.")
        for question in QUESTIONS[:2]
    ]
    # Two partitions, so that neither can hit the other.
    first, second = lab.run(prompts[0]), lab.run(prompts[1], "apart", max_tokens=8)
    shared = next(at for at, (a, b) in enumerate(zip(*prompts, strict=False)) if a != b) // lab.block_size
    same, after = (
        gap(first.kv[:, :, :shared], second.kv[:, :, :shared]),
        gap(first.kv[:, :, shared], second.kv[:, :, shared]),
    )
    lab.kept |= {"prompt": prompts[1], "cold": second}
    table = [
        ["blocks", "largest difference"],
        [f"0 to {shared - 1}: the shared prefix", number(same)],
        [f"{shared}: the questions begin", number(after)],
    ]
    text = "What comes later cannot change what came before. So the second prompt's work on that prefix was wasted."
    return Result(text, {"shared_gap": same, "later_gap": after}, table, second.id)


@lesson.step(
    "The cache keeps KV in blocks of 16 tokens. We send the second prompt again, where it can use the first one's.",
    "How many of its tokens are computed now, and how much sooner does the reply begin?",
)
def hit(lab: Lab) -> Result:
    cold, warm = lab.kept["cold"], lab.run(lab.kept["prompt"], max_tokens=8)
    lab.kept["warm"] = warm
    text = (
        f"Only {warm.computed_tokens} of {warm.num_tokens} were computed, and the first token took "
        f"{warm.ttft_ms / cold.ttft_ms:.0%} of the time. The green blocks are the hit."
    )
    figures = {"cold_tokens": cold.computed_tokens, "warm_tokens": warm.computed_tokens}
    return Result(text, figures, runs_table("", {"cold": cold, "warm": warm}), warm.id)


@lesson.step("The model gives each possible next token a score, its logit.", "Did the hit change any of those scores?")
def same_answer(lab: Lab) -> Result:
    cold, warm = lab.kept["cold"], lab.kept["warm"]
    off = gap(cold.logits, warm.logits)
    text = f"The largest difference is {number(off)}. Rounding aside, a prefix cache saves time, and costs no quality."
    return Result(text, {"logit_gap": off}, outputs_table(lab, {"cold": cold, "warm": warm}), warm.id)
