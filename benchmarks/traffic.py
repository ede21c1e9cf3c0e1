"""The generated logs that the benchmarks read."""

import json
import random
import uuid
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from engine.defaults import DEFAULT_MODEL
from engine.text.store import load_tokenizer

Chat = list[dict[str, str]]
Record = dict[str, Any]
CLAUDE = "claude-sonnet-4-5-20250929"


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


def tool_log(prose: Prose, requests: int, *, for_claude: bool = False) -> Iterator[Record]:
    """Forty live agents with 12 tools, each of which makes 20 to 70 calls. Every record has its whole history."""
    schema = {"type": "object", "properties": {name: {"type": "string", "description": prose(12)} for name in "abc"}}
    tools = [{"name": f"tool_{at}", "description": prose(40), "parameters": schema} for at in range(12)]
    system, rng, talks = prose(600), prose.rng, [(list[Record](), 0)] * 40
    for number in range(requests):
        talk, calls = talks[at := rng.randrange(len(talks))]
        if len(talk) > 2 * calls or not talk:
            talk, _ = talks[at] = [message("user", prose(25))], rng.randint(20, 70)
        record: Record = {"timestamp": 1_790_000_000 + number / 3, "tools": tools}
        said, call, arguments, result = prose(16), f"call_{number}", {"a": prose(3)}, prose(60)
        if for_claude:
            yield record | {"model": CLAUDE, "system": system, "messages": talk, "cache_control": {"type": "ephemeral"}}
            use = {"type": "tool_use", "id": call, "name": "tool_0", "input": arguments}
            talk.append({"role": "assistant", "content": [{"type": "text", "text": said}, use]})
            talk.append({"role": "user", "content": [{"type": "tool_result", "tool_use_id": call, "content": result}]})
        else:
            yield record | {"messages": [message("system", system), *talk]}
            function = {"name": "tool_0", "arguments": json.dumps(arguments)}
            talk.append({"role": "assistant", "content": said, "tool_calls": [{"id": call, "function": function}]})
            talk.append({"role": "tool", "tool_call_id": call, "content": result})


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


def on_replicas(records: Iterable[Record], replicas: int) -> Iterator[Record]:
    """Each conversation stays on one."""
    for record in records:
        yield record | {"replica": f"pod-{sum(record['messages'][1]['content'].encode()) % replicas}"}


def of_tenants(records: Iterable[Record], tenants: int) -> Iterator[Record]:
    """For a `hosted_log`. Each conversation is one tenant's."""
    return (record | {"workspace": f"team-{int(record['session_id'][5:]) % tenants}"} for record in records)


def with_arrivals(records: Iterable[Record]) -> Iterator[Record]:
    """Five requests a second, with replies of 300 tokens. At 20 ms a step, about 30 run at once."""
    return (record | {"timestamp": at / 5, "output_length": 300} for at, record in enumerate(records))


def hosted_log(prose: Prose, requests: int, *, has_prompts: bool = True) -> Iterator[Record]:
    """Calls to Claude with their usage: twelve a second, from 500 live chats that mark their ends."""
    systems, rng, mark = [prose(900) for _ in range(8)], prose.rng, {"cache_control": {"type": "ephemeral"}}
    talks: list[tuple[int, Chat, int]] = [(0, [], 0)] * 500
    for number in range(requests):
        chat, talk, turns = talks[at := rng.randrange(len(talks))]
        if len(talk) >= 2 * turns:
            chat, talk, turns = talks[at] = number, [], rng.randint(1, 8)
        talk.append(message("user", prose(25)))
        size = 1200 + 55 * len(talk)
        read = size - 110 if len(talk) > 1 else 1200
        usage = {"input_tokens": 3, "cache_read_input_tokens": read, "cache_creation_input_tokens": size - read}
        reply = {"id": f"msg_{number}", "type": "message", "model": CLAUDE, "usage": usage | {"output_tokens": 80}}
        record = {"timestamp": 1_790_000_000 + number / 12, "session_id": f"chat-{chat}", "response": reply}
        system = [{"type": "text", "text": systems[chat % 8], **mark}]
        body = {"model": CLAUDE, "max_tokens": 500, "system": system, "messages": talk, **mark}
        yield record | {"request": body} if has_prompts else record
        talk.append(message("assistant", prose(60)))


class ClaudeCode:
    """Its sessions, in the proportions of 60 public ones: 4,500 calls in 80 MB, and one call in nine a sub-agent's."""

    def __init__(self, prose: Prose) -> None:
        self._prose, self._rng, self._time = prose, prose.rng, 1_790_000_000.0
        self._code = [f'    {prose(3)} = call("{prose(2)}", {{"at": [{at}]}})' for at in range(20_000)]

    def write(self, folder: Path, megabytes: int) -> Path:
        size = 0
        while size < megabytes * 1e6:
            session = self._id()
            (agents := folder / session / "subagents").mkdir(parents=True)
            paths = [write(folder / f"{session}.jsonl", self._lines(session, self._rng.randint(10, 125)))]
            agent = self._id()[:8]
            paths.append(write(agents / f"agent-{agent}.jsonl", self._lines(session, 8, agent)))
            size += sum(path.stat().st_size for path in paths)
        return folder

    def _id(self) -> str:
        return str(uuid.UUID(int=self._rng.getrandbits(128)))

    def _lines(self, session: str, calls: int, agent: str | None = None) -> Iterator[Record]:
        common = {"isSidechain": bool(agent), "userType": "external", "cwd": "/home/dev/shop", "sessionId": session}
        common |= {"version": "2.1.200", "gitBranch": "main"} | ({"agentId": agent} if agent else {})
        parent, size = None, 18_000
        for _ in range(calls):
            is_late, added = self._rng.random() < 0.02, self._rng.randint(200, 2500)
            self._time += 900 if is_late else 10
            read, size = 0 if is_late else size, size + added
            for line in self._turn(read, size - read):
                time = datetime.fromtimestamp(self._time, UTC).isoformat(timespec="milliseconds")[:-6] + "Z"
                yield {"parentUuid": parent, **common, **line, "uuid": (parent := self._id()), "timestamp": time}

    def _turn(self, read: int, written: int) -> Iterator[Record]:
        """A line for each block of a reply, one for a hook, and the tool's result, which is logged twice."""
        prose, rng, tool = self._prose, self._rng, f"toolu_{self._id()}"
        usage = {"input_tokens": 3, "cache_creation_input_tokens": written, "cache_read_input_tokens": read}
        lifetimes = {"ephemeral_5m_input_tokens": written, "ephemeral_1h_input_tokens": 0}
        reply = {"model": CLAUDE, "id": f"msg_{self._id()}", "type": "message", "role": "assistant"}
        rest = {"stop_reason": None, "usage": usage | {"cache_creation": lifetimes, "output_tokens": 200}}
        blocks = [
            {"type": "thinking", "thinking": prose(80), "signature": rng.randbytes(400).hex()},
            {"type": "text", "text": prose(30)},
            {"type": "tool_use", "id": tool, "name": "Read", "input": {"file_path": "/home/dev/shop/cart.py"}},
        ]
        for block in blocks[rng.randrange(3) :]:
            yield {"type": "assistant", "requestId": f"req_{tool}", "message": {**reply, "content": [block], **rest}}
        yield {"type": "progress", "data": {"type": "hook_progress", "hookEvent": "PreToolUse"}, "toolUseID": tool}
        lines = rng.choices(self._code, k=min(round(rng.lognormvariate(3.7, 1.3)), 2000))
        numbered = "\n".join(f"{at:6}→{line}" for at, line in enumerate(lines, 1))
        content = [{"tool_use_id": tool, "type": "tool_result", "content": numbered}]
        result = {"type": "text", "file": {"filePath": "/home/dev/shop/cart.py", "content": "\n".join(lines)}}
        yield {"type": "user", "message": {"role": "user", "content": content}, "toolUseResult": result}


def write(path: Path, records: Iterable[Record]) -> Path:
    with path.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(record, ensure_ascii=False) + "\n" for record in records)
    return path
