"""Temperature and seed leave KV untouched."""

from collections.abc import Sequence

from msgspec.structs import replace

from inspector.lessons.lab import Lab, Run
from inspector.lessons.lesson import Lesson, Result
from inspector.lessons.measures import gap, number
from inspector.lessons.picture import Chain, Look, Picture, key_text
from inspector.lessons.texts import QUESTIONS

lesson = Lesson(
    "sampling",
    "What does not belong in a key",
    "Press e, tab to the tenant, type a name, and press enter. A tenant does belong in the key: the lesson "
    "`tenants` shows why.",
)
_SYSTEM = "You are the help desk of a library. The reading room is upstairs."
# Temperature and seed.
_SETTINGS = ((0, 0), (0.7, 1), (1.5, 3))


def _ask(lab: Lab, setting: tuple[float, int], salt: str | None = None) -> tuple[Run, Chain]:
    temperature, seed = setting
    run = lab.run(lab.chat(_SYSTEM, QUESTIONS[2]), salt, temperature=temperature, seed=seed, max_tokens=5)
    look, outcome = (Look.HIT, "hit") if run.cached_tokens else (Look.COMPUTED, "computed")
    prompt = lab.box("the prompt", run.tokens, look, f"{outcome}: {key_text(run.keys[0])}")
    reply = lab.box("its reply", lab.text(run.reply), Look.REPLY, "")
    return run, Chain(f"temperature {temperature}", "", [prompt, reply])


def _picture(title: str, chains: Sequence[Chain]) -> Picture:
    return Picture(title, chains, "the digits are the key of the prompt's first block", asks_about=len(chains))


@lesson.step(
    "Temperature and seed decide how the next token is drawn. We compute one prompt twice, each time on an empty "
    "cache: at temperature 0, and at 1.5.",
    "How much does the prompt's KV differ between the two?",
)
def same_kv(lab: Lab) -> Result:
    greedy, greedy_chain = _ask(lab, _SETTINGS[0])
    greedy_kv = lab.kv(greedy)
    lab.clear()
    hot, hot_chain = _ask(lab, _SETTINGS[-1])
    off = gap(greedy_kv, lab.kv(hot))
    text = (
        f"The largest difference is {number(off)}, though the replies differ. Sampling happens after the logits, when "
        "the prompt's KV is already written."
    )
    picture = _picture("One prompt, two temperatures", [greedy_chain, hot_chain])
    return Result(text, {"kv_gap": off, "same_reply": greedy.reply == hot.reply}, picture, prompt=hot.id)


@lesson.step(
    "Suppose that a cache put temperature and seed in its keys, to be safe. We do that on purpose, and send the "
    "prompt to an empty cache at three temperatures, each with a fixed seed.",
    "How many of the three hit?",
)
def keyed(lab: Lab) -> Result:
    lab.clear()
    runs, chains = zip(*(_ask(lab, setting, "{}/{}".format(*setting)) for setting in _SETTINGS), strict=True)
    picture = _picture("With sampling in the keys", chains)
    lab.kept["runs"] = runs
    hits = sum(run.cached_tokens > 0 for run in runs)
    text = f"{hits} of the 3. Each has keys of its own, so the pool holds three copies of the same KV."
    return Result(text, {"hits": hits}, picture, prompt=runs[-1].id)


@lesson.step(
    "Now the same three, with sampling left out of the keys, as every server does it. The later two will hit KV that "
    "was computed at temperature 0.",
    "Do the replies change?",
)
def unkeyed(lab: Lab) -> Result:
    runs, chains = zip(*(_ask(lab, setting) for setting in _SETTINGS), strict=True)
    pairs = list(zip(lab.kept["runs"], runs, strict=True))
    same, hits = sum(a.reply == b.reply for a, b in pairs), sum(run.cached_tokens > 0 for run in runs)
    earlier = (lab.box("step 2's reply", lab.text(old.reply), outcome="") for old, _ in pairs)
    rows = [replace(chain, boxes=[*chain.boxes, box]) for chain, box in zip(chains, earlier, strict=True)]
    text = f"{same} of the 3 replies are as before, and {hits} prompts hit. A key needs only what changes the KV."
    picture = _picture("With sampling left out of the keys", rows)
    return Result(text, {"hits": hits, "same_replies": same}, picture, prompt=runs[-1].id)
