"""In a shared cache, first-token time tells one tenant what another sent. Both tenants are made up."""

import random

from msgspec.structs import replace

from inspector.lessons.lab import Lab
from inspector.lessons.lesson import Lesson, Result
from inspector.lessons.texts import TIDES
from inspector.wording import milliseconds

lesson = Lesson(
    "tenants",
    "What a shared cache gives away",
    "Press r to resend a prompt. Then press e, change its tenant, and send that. Compare the first-token times.",
    num_blocks=96,
)
_TOWNS = ("Arden", "Brook", "Cliff", "Dale", "Elm", "Ford", "Glen", "Heath")


def _plan(lab: Lab, town: str) -> list[int]:
    return lab.text(f"{town} is where we will open our next branch. {TIDES}", 6.1)


def _guess(lab: Lab, acme: str | None, globex: str | None) -> Result:
    """Acme sends its plans for half of the towns. Globex sends all of them, and has only a clock."""
    secret = set(random.Random(7).sample(_TOWNS, len(_TOWNS) // 2))
    for town in sorted(secret):
        lab.run(_plan(lab, town), acme)
    miss, hit = (lab.run(_plan(lab, "Nowhere"), globex) for _ in range(2))
    probes = {town: lab.run(_plan(lab, town), globex) for town in _TOWNS}
    guesses = {town: run.ttft_ms < (miss.ttft_ms + hit.ttft_ms) / 2 for town, run in probes.items()}
    right = sum(guesses[town] == (town in secret) for town in _TOWNS)
    # The time comes from the tokens computed, which a busy machine cannot blur.
    by_work = sum((run.computed_tokens < miss.computed_tokens) == (town in secret) for town, run in probes.items())
    table = [
        ["", *_TOWNS],
        ["time", *(milliseconds(run.ttft_ms) for run in probes.values())],
        ["guess", *("sent" if guesses[town] else "-" for town in _TOWNS)],
        ["truth", *("sent" if town in secret else "-" for town in _TOWNS)],
    ]
    text = f"{right} of {len(_TOWNS)} guesses were right; a coin would get about {len(_TOWNS) // 2}."
    return Result(text, {"right": right, "right_by_tokens": by_work}, table, probes[max(secret)].id)


@lesson.step(
    "Two made-up companies share this cache, both as the tenant public. Acme sends its plans for four of eight "
    "towns. Globex never sees them, "
    "but sends the same text for all eight, and times each first token. A quick one, it guesses, was cached.",
    "How many of its eight guesses are right?",
)
def shared(lab: Lab) -> Result:
    result = _guess(lab, None, None)
    return replace(result, text=f"{result.text} A hit is quick, and anyone can measure that.")


@lesson.step(
    "Now each company has its own salt: a secret that enters the first key and so every key. They do the same again.",
    "How many guesses are right, and what does it cost?",
)
def partitioned(lab: Lab) -> Result:
    lab.clear()
    result = _guess(lab, "acme", "globex")
    return replace(result, text=f"{result.text} The price is that each tenant computes a common prefix for itself.")
