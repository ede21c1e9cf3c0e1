"""Writes the two samples of hosted traffic. Their usage is made up by the rules, at four characters a token."""

import json
import lzma
import random
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from itertools import product
from pathlib import Path
from typing import Any

Json = dict[str, Any]

MONDAY = datetime(2026, 3, 2, tzinfo=UTC)
DEPLOY = MONDAY + timedelta(days=3, hours=14)
THINGS = ("a season ticket", "a bicycle", "a cabin", "a group booking", "a pet", "a camper van", "a gift card")
WISHES = ("book", "change", "cancel", "get a refund for", "add", "get a receipt for", "insure", "transfer")
PIERS = ("North Pier", "Old Harbour", "Gull Point", "the Sound terminal")


def rules(job: str) -> str:
    rng = random.Random(job)
    lines = (
        f"{number}. To {wish} {thing}, the traveller goes to {rng.choice(PIERS)} with the booking code, at least "
        f"{rng.randint(2, 48)} hours before departure. The fee is {rng.randint(0, 40)} euros."
        for number, (wish, thing) in enumerate(product(WISHES, THINGS), 1)
    )
    return f"You {job} for a ferry line. Go by these rules alone.\n" + "\n".join(lines)


def question(rng: random.Random) -> str:
    return f"How do I {rng.choice(WISHES)} {rng.choice(THINGS)}? My code is {rng.randrange(10**5, 10**6)}."


def claude(system: list[Json], asked: list[Json], read: int, written: int) -> Json:
    request = {
        "model": "claude-sonnet-4-6",
        "max_tokens": 300,
        "system": system,
        "messages": [{"role": "user", "content": asked}],
    }
    tokens = sum(len(block["text"]) // 4 for block in (*system, *asked)) + 3
    usage = {
        "input_tokens": tokens - read - written,
        "cache_read_input_tokens": read,
        "cache_creation_input_tokens": written,
    }
    return {"request": request, "response": {"type": "message", "usage": usage}}


def block(text: str, *, marked: bool = False) -> Json:
    return {"type": "text", "text": text} | ({"cache_control": {"type": "ephemeral"}} if marked else {})


def week() -> Iterator[Json]:
    """Two models answer every four minutes from 10:00 to 17:00. A release on Thursday gives one of them a clock."""
    rng, support, triage = random.Random(0), rules("answer travellers"), rules("sort incoming mail into queues")
    for day, step in product(range(7), range(105)):
        time = MONDAY + timedelta(days=day, hours=10, minutes=4 * step)
        common = {"timestamp": time.isoformat(), "release": "2.14.0" if time >= DEPLOY else "2.13.2"}
        system = f"Current time: {time:%Y-%m-%d %H:%M}\n{support}" if time >= DEPLOY else support
        size = len(system) // 4
        read = size if step and time < DEPLOY else 0
        yield common | claude([block(system, marked=True)], [block(question(rng))], read, size - read)
        messages = [{"role": "system", "content": triage}, {"role": "user", "content": question(rng)}]
        cached = len(triage) // 4 // 128 * 128 if step else 0
        usage = {
            "prompt_tokens": sum(len(one["content"]) // 4 for one in messages) + 7,
            "prompt_tokens_details": {"cached_tokens": cached},
        }
        yield common | {
            "request": {"model": "gpt-4.1-mini", "messages": messages},
            "response": {"service_tier": "default", "usage": usage},
        }


def misplaced_mark() -> Iterator[Json]:
    """The only mark is on the question, so each call pays to write what none will read."""
    rng, system = random.Random(1), rules("answer travellers")
    for step in range(20):
        asked = question(rng)
        call = claude([block(system)], [block(asked, marked=True)], 0, len(system) // 4 + len(asked) // 4)
        yield {"timestamp": (MONDAY + timedelta(hours=9, seconds=45 * step)).isoformat()} | call


if __name__ == "__main__":
    for name, records in (("week", week()), ("misplaced_mark", misplaced_mark())):
        text = "".join(json.dumps(record) + "\n" for record in records)
        Path(__file__).with_name(f"{name}.jsonl.xz").write_bytes(lzma.compress(text.encode()))
