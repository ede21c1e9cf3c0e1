"""The generated logs that the benchmarks read."""

import json
import random
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from engine.defaults import DEFAULT_MODEL
from engine.text.store import load_tokenizer

Chat = list[dict[str, str]]
Record = dict[str, Any]


class Prose:
    def __init__(self) -> None:
        vocabulary = json.loads(load_tokenizer(DEFAULT_MODEL).spec.backend)["model"]["vocab"]
        words = [word[1:] for word in vocabulary if word[0] == "Ġ" and word[1:].isalpha() and word[1:].isascii()][:8000]
        # One word in five takes several tokens, as names and terms do.
        self._words = words * 4 + [word[::-1] for word in words]
        self.rng = random.Random(0)

    def __call__(self, words: int) -> str:
        picks = self.rng.choices(self._words, k=words)
        return " ".join(" ".join(picks[at : at + 16]).capitalize() + "." for at in range(0, words, 16))


def message(role: str, content: str) -> dict[str, str]:
    return {"role": role, "content": content}


def agent_log(prose: Prose, conversations: int) -> Iterator[Record]:
    """Conversations of 10 turns, behind 4 system prompts of 1,000 words, with 80 words a message."""
    systems = [prose(1000) for _ in range(4)]
    talks = [[message("system", systems[at % 4])] for at in range(conversations)]
    for _ in range(10):
        for talk in talks:
            talk.append(message("user", prose(80)))
            yield {"messages": talk}
            talk.append(message("assistant", prose(80)))


def chat_log(prose: Prose, requests: int) -> Iterator[Record]:
    """Twelve requests a second, from 500 live chats of 1 to 8 turns, behind 8 system prompts of 250 words."""
    systems, rng = [prose(250) for _ in range(8)], prose.rng
    talks: list[tuple[Chat, int]] = [([], 0)] * 500
    for number in range(requests):
        talk, turns = talks[at := rng.randrange(len(talks))]
        if len(talk) > 2 * turns or not talk:
            talk, _ = talks[at] = [message("system", rng.choice(systems))], rng.randint(1, 8)
        talk.append(message("user", prose(25)))
        yield {"timestamp": 1_790_000_000 + number / 12, "messages": talk}
        talk.append(message("assistant", prose(60)))


def transcript(prose: Prose, turns: int) -> Iterator[Record]:
    said = (message(role, prose(40)) for _ in range(turns) for role in ("user", "assistant"))
    yield {"messages": [message("system", prose(250)), *said]}


def no_reuse(prose: Prose) -> Iterator[Record]:
    return ({"messages": [message("system", prose(1000)), message("user", prose(800))]} for _ in range(1000))


def clock_first(records: Iterable[Record]) -> Iterator[Record]:
    for at, record in enumerate(records):
        system, *rest = record["messages"]
        clock = f"Time: {at // 3600 % 24:02}:{at // 60 % 60:02}:{at % 60:02}"
        yield record | {"messages": [message("system", f"{clock}\n{system['content']}"), *rest]}


def with_arrivals(records: Iterable[Record]) -> Iterator[Record]:
    """Five requests a second, with replies of 300 tokens. At 20 ms a step, about 30 run at once."""
    return (record | {"timestamp": at / 5, "output_length": 300} for at, record in enumerate(records))


def write(path: Path, records: Iterable[Record]) -> Path:
    with path.open("w") as file:
        file.writelines(json.dumps(record) + "\n" for record in records)
    return path
