"""In a shared cache, first-token time tells one tenant what another sent. Both tenants are made up."""

import random

from msgspec.structs import replace

from inspector.lessons.lab import Lab
from inspector.lessons.lesson import Lesson, Result
from inspector.lessons.picture import CHAINED, picture_of
from inspector.lessons.texts import TIDES
from inspector.runtime.wording import milliseconds

lesson = Lesson(
    "tenants",
    "What a shared cache gives away",
    "Press r to resend a prompt. Then press e, tab to its tenant, change it, and press enter. Compare the times to "
    "the first token (TTFT).",
    num_blocks=96,
    computed_on_a_hit=2,
)
_TOWNS = ("Arden", "Brook", "Cliff", "Dale", "Elm", "Ford", "Glen", "Heath")


def _plan(lab: Lab, town: str) -> list[int]:
    """It ends just after a full block, so that a hit has little to compute."""
    tokens = lab.text(lab.lengthened(f"{town} is where we will open our next branch. {TIDES}"))
    return tokens[: (len(tokens) - 2) // lab.block_size * lab.block_size + 2]


def _guess(lab: Lab, acme: str | None, globex: str | None) -> Result:
    """Acme sends its plans for half of the towns. Globex sends all of them, and has only a clock."""
    secret = set(random.Random(7).sample(_TOWNS, len(_TOWNS) // 2))
    # Globex first times plans of its own, twice each. Other work only adds time, so the quickest run counts.
    trials = [[lab.run(_plan(lab, town), globex).ttft_ms for _ in range(2)] for town in ("Nowhere", "Anywhere")]
    miss, hit = map(min, *trials)
    plans, probes = {}, {}
    # A town at a time, so that the pool need not hold all of the plans, which are long on a fast device.
    for town in _TOWNS:
        if town in secret:
            plans[town] = lab.run(_plan(lab, town), acme)
        probes[town] = lab.run(_plan(lab, town), globex)
    guesses = {town: run.ttft_ms < (miss + hit) / 2 for town, run in probes.items()}
    right = sum(guesses[town] == (town in secret) for town in _TOWNS)
    # The time comes from the tokens computed, which a busy machine cannot blur.
    by_work = sum((run.cached_tokens > 0) == (town in secret) for town, run in probes.items())
    table = [
        ["", *_TOWNS],
        ["TTFT", *(milliseconds(run.ttft_ms) for run in probes.values())],
        ["guess", *("sent" if guesses[town] else "-" for town in _TOWNS)],
        ["truth", *("sent" if town in secret else "-" for town in _TOWNS)],
    ]
    text = f"{right} of {len(_TOWNS)} guesses were right; a coin would get about {len(_TOWNS) // 2}."
    town = max(secret)
    chains = lab.chain(f"Acme's plan for {town}", plans[town]), lab.chain("Globex sends the same text", probes[town])
    caption = "each chain starts from its tenant's salt" if acme else CHAINED
    picture = picture_of("One of the eight guesses", *chains, caption=caption)
    return Result(text, {"right": right, "right_by_tokens": by_work}, picture, table, probes[town].id)


@lesson.step(
    "Two made-up companies share this cache. Acme sends its plans for four of eight towns. Globex never sees them, "
    "but sends the same text for all eight, and times each first token. Where that is quick, it guesses that Acme "
    "sent that plan.",
    "How many of its eight guesses are right?",
)
def shared(lab: Lab) -> Result:
    result = _guess(lab, None, None)
    moral = " A hit is quick, and anyone can measure that."
    if result.figures["right"] < result.figures["right_by_tokens"]:
        moral += " Other work on this machine blurred some of the times."
    return replace(result, text=result.text + (lab.timing_caveat or moral))


@lesson.step(
    "Now each company is a tenant with its own salt (cache_salt): a secret that enters the first key, and so every "
    "key. This is called isolation. They do the same again.",
    "How many guesses are right, and what does it cost?",
)
def partitioned(lab: Lab) -> Result:
    lab.clear()
    result = _guess(lab, "acme", "globex")
    return replace(result, text=f"{result.text} The price is that each tenant computes a common prefix for itself.")
