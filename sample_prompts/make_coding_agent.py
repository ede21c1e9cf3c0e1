"""Writes a coding agent's session with Claude. Its usage is made up by the rules, at four characters a token.

A sub-agent runs, the user leaves for longer than an entry lives, and later a tool's description changes.
"""

import json
import lzma
import random
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from itertools import accumulate, product
from pathlib import Path
from typing import Any

Json = dict[str, Any]

MARK = {"cache_control": {"type": "ephemeral"}}
LIFETIME = timedelta(minutes=5)
NOUNS = ("booking", "cabin", "fare", "refund", "sailing", "ticket", "voucher", "vehicle")
VERBS = ("load", "check", "price", "store", "cancel", "merge", "round", "export")
HABITS = ("read its tests first", "keep its signature", "log no card numbers", "count in cents", "add a test")
TOOLS = {
    "Read": ("Read a file of the project.", "path"),
    "Grep": ("Search the project's files for a pattern.", "pattern"),
    "Edit": ("Apply a patch to a file.", "path"),
    "Bash": ("Run a shell command.", "command"),
    "Task": ("Give a search to a sub-agent, and get its summary.", "prompt"),
    "Issues": ("Look up an issue. Projects: ferry-api.", "number"),
}
rng = random.Random(0)


def tool(name: str, description: str, argument: str) -> Json:
    cases = " ".join(f"For {name} on a {noun} file, {rng.choice(HABITS)}." for noun in NOUNS * 4)
    schema = {"type": "object", "properties": {argument: {"type": "string"}}, "required": [argument]}
    return {"name": name, "description": f"{description} {cases}", "input_schema": schema}


def guide(job: str) -> str:
    lines = (f"- Before you change {verb}_{noun}, {rng.choice(HABITS)}." for verb, noun in product(VERBS, NOUNS * 4))
    return f"You are {job} in the ferry-api repository. Follow the team's guide.\n" + "\n".join(lines)


def result_of(name: str, value: str) -> str:
    if name == "Read":
        functions = (
            f"def {rng.choice(VERBS)}_{(noun := rng.choice(NOUNS))}_{rng.randrange(1000)}({noun}):\n"
            f"    return {noun}.{rng.choice(NOUNS)}_cents * {rng.randint(2, 99)} // 100\n"
            for _ in range(rng.randint(90, 160))
        )
        return f'"""The module {value}."""\n' + "\n".join(functions)
    if name == "Grep":
        return "\n".join(f"src/{rng.choice(NOUNS)}.py:{rng.randrange(900)}: {value}(total)" for _ in range(40))
    return {
        "Edit": f"Patched {value}.",
        "Bash": f"{rng.randint(40, 90)} passed in {rng.randint(2, 9)} s",
        "Task": "Vouchers and fares round the same way, in src/voucher.py and src/fare.py.",
        "Issues": "Refunds of shared cabins are a cent short.",
    }[name]


class Session:
    """The clock, and the provider's entries with the time of their last use."""

    def __init__(self) -> None:
        self.now, self.entries, self.records = datetime(2026, 3, 2, 9, tzinfo=UTC), dict[str, datetime](), list[Json]()

    def usage(self, blocks: list[Json], marked: tuple[int, ...]) -> Json:
        prefixes = list(accumulate(map(json.dumps, blocks)))
        live = [
            prefix for prefix in prefixes if self.now - self.entries.get(prefix, self.now - 2 * LIFETIME) <= LIFETIME
        ]
        self.entries |= dict.fromkeys([*live[-1:], *(prefixes[at] for at in marked)], self.now)
        read = len(live[-1]) // 4 if live else 0
        written = len(prefixes[-1]) // 4 - read
        return {"input_tokens": 3, "cache_read_input_tokens": read, "cache_creation_input_tokens": written}


class Agent:
    def __init__(self, session: Session, model: str, job: str, tools: list[Json]) -> None:
        self.session, self.model, self.tools = session, model, tools
        self.system, self.messages = {"type": "text", "text": guide(job)}, list[Json]()

    def say(self, role: str, block: Json | str) -> None:
        self.messages.append(
            {"role": role, "content": [{"type": "text", "text": block} if isinstance(block, str) else block]}
        )

    def call(self, reply: Json) -> None:
        session, (*earlier, last) = self.session, self.messages
        session.now += timedelta(seconds=rng.randint(6, 25))
        request = {
            "model": self.model,
            "max_tokens": 4096,
            "tools": list(self.tools),
            "system": [self.system | MARK],
            "messages": [*earlier, last | {"content": [last["content"][0] | MARK]}],
        }
        usage = session.usage([*self.tools, self.system, *self.messages], (len(self.tools), -1))
        response = {"type": "message", "role": "assistant", "content": [reply], "usage": usage}
        when = {"timestamp": session.now.isoformat(), "session_id": "fix-refunds"}
        session.records.append(when | {"request": request, "response": response})
        self.say("assistant", reply)

    def use(self, *steps: str) -> None:
        """Each step is a tool's name and its argument."""
        for name, _, value in (step.partition(" ") for step in steps):
            number = f"toolu_{len(self.session.records):03}"
            self.call({"type": "tool_use", "id": number, "name": name, "input": {TOOLS[name][1]: value}})
            self.say("user", {"type": "tool_result", "tool_use_id": number, "content": result_of(name, value)})

    def turn(self, asked: str, *steps: str, answer: str) -> None:
        self.say("user", asked)
        self.use(*steps)
        self.call({"type": "text", "text": answer})


def records() -> Iterator[Json]:
    session, tools = Session(), [tool(name, *rest) for name, rest in TOOLS.items()]
    main = Agent(session, "claude-sonnet-4-6", "a coding agent", tools)
    helper = Agent(
        session,
        "claude-sonnet-4-6",
        "a sub-agent that only searches",
        [tool(name, *TOOLS[name]) for name in ("Grep", "Read")],
    )
    main.say("user", "Fix the ticket about refunds.")
    main.use("Issues 412", "Grep round_refund", "Read src/refund.py", "Read src/cabin.py", "Task Find all rounding")
    helper.turn("Find all rounding.", "Grep round_", "Read src/voucher.py", "Read src/fare.py", answer="In two files.")
    main.use("Read tests/test_refund.py", "Edit src/refund.py", "Bash pytest tests/test_refund.py")
    main.call({"type": "text", "text": "Refunds now round once, on the total."})
    session.now += timedelta(minutes=12)
    main.turn(
        "Back from coffee. Do vouchers too.",
        "Read src/voucher.py",
        "Edit src/voucher.py",
        "Bash pytest",
        answer="Done.",
    )
    # A tool's server has reconnected, and lists one more project.
    tools[-1] = tools[-1] | {"description": tools[-1]["description"].replace("ferry-api.", "ferry-api, ferry-web.")}
    main.turn(
        "Now the fares.",
        "Read src/fare.py",
        "Edit src/fare.py",
        "Bash pytest",
        "Bash git commit -a",
        answer="Committed.",
    )
    yield from session.records


if __name__ == "__main__":
    text = "".join(json.dumps(record) + "\n" for record in records())
    Path(__file__).with_name("coding_agent.jsonl.xz").write_bytes(lzma.compress(text.encode()))
