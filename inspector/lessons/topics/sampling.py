"""Temperature and seed leave KV untouched."""

from inspector.lessons.lab import Lab, Run
from inspector.lessons.lesson import Lesson, Result, Subject
from inspector.lessons.measures import gap, hit_rate, number
from inspector.lessons.texts import LIBRARY, QUESTIONS
from inspector.runtime.wording import milliseconds

lesson = Lesson(
    "sampling",
    "What does not belong in a key",
    "Press e, tab to the tenant, type a name, and press enter. A tenant does belong in the key; the next lesson "
    "shows why.",
    Subject.PROMPTS,
)
_SETTINGS = ((0.0, 0), (0.7, 1), (0.7, 2), (1.5, 3))


def _ask(lab: Lab, temperature: float, seed: int, salt: str | None, tokens: int = 1) -> Run:
    return lab.run(lab.chat(LIBRARY, QUESTIONS[2]), salt, temperature=temperature, seed=seed, max_tokens=tokens)


@lesson.step(
    "Temperature and seed decide how the next token is drawn. We compute one prompt twice, at temperature 0 and at "
    "1.5. Each goes to a tenant of its own, so that neither hits.",
    "How much does the prompt's KV differ between the two?",
)
def same_kv(lab: Lab) -> Result:
    greedy, hot = _ask(lab, *_SETTINGS[0], "one", 8), _ask(lab, *_SETTINGS[-1], "two", 8)
    off = gap(greedy.kv, hot.kv)
    table = [["temperature", "reply"], ["0", greedy.reply], ["1.5", hot.reply]]
    text = (
        f"The largest difference is {number(off)}. Sampling happens after the logits, when the KV is already written."
    )
    return Result(text, {"kv_gap": off, "same_reply": greedy.reply == hot.reply}, table, hot.id)


@lesson.step(
    "Suppose that a cache put temperature and seed in its keys, to be safe. We do that on purpose, and send the "
    "prompt with four settings. Here the tenant column holds what is added to the keys: temperature/seed.",
    "What is the hit rate?",
)
def keyed(lab: Lab) -> Result:
    runs = lab.kept["keyed"] = [_ask(lab, *setting, "{}/{}".format(*setting)) for setting in _SETTINGS]
    text = f"A hit rate of {hit_rate(runs):.0%}, and four copies of the same KV in the pool."
    return Result(text, {"hit_rate": hit_rate(runs)}, prompt=runs[-1].id)


@lesson.step(
    "Now the same four, with sampling left out of the keys, as every server does it.", "Do the replies change?"
)
def unkeyed(lab: Lab) -> Result:
    runs, keyed = [_ask(lab, *setting, None) for setting in _SETTINGS], lab.kept["keyed"]
    same = sum(a.reply == b.reply for a, b in zip(runs, keyed, strict=True))
    spent = [milliseconds(sum(run.ttft_ms for run in group)) for group in (runs, keyed)]
    text = (
        f"{same} of 4 drew the same token as before. The hit rate is {hit_rate(runs):.0%}, and they took {spent[0]} "
        f"in place of {spent[1]}."
    )
    return Result(text, {"hit_rate": hit_rate(runs), "same_replies": same}, prompt=runs[-1].id)
