"""Damaged logs and event frames. Each must give a result or a clear error.

The tests run a few seeds. For many, under caps on time and memory: python -m tests.fuzz logs|events SECONDS [SEED]
"""

import contextlib
import copy
import gzip
import itertools
import json
import random
import resource
import signal
import sys
import tempfile
import time
import traceback
from functools import cache
from pathlib import Path
from unittest.mock import patch

import msgpack

from engine.codec import encode_batch
from engine.config import EngineConfig
from engine.process.stream import TOPIC
from engine.text.store import load_tokenizer
from inspector.logs.samples import samples
from inspector.prompts.encoder import Encoder, TextOptions
from inspector.report.fleet_json import summary
from inspector.sources.attach.stream import Stream
from inspector.sources.fleet import Fleet
from inspector.view import prefix_tree
from tests.harness import DATA, AuditRunner, Harness, cli, read_lines
from tests.inspector.logs.exports import EXPORTS
from tests.inspector.test_usage import STEPS, claude_code, rollout
from tests.servers import STREAMS, capture
from tests.traffic import Writer, assistant, chat, system, user

loaded_once = cache(load_tokenizer)
MOST_SECONDS, MOST_BYTES = 20, 4 << 30
ODD = [
    *(None, True, False, 0, -1, 1, 7, 2**31, 2**32, 2**63 - 1, -(2**63), 0.5, 1e300, float("nan"), float("inf")),
    *("", " ", "7", "user", "\0", "{", "[1,", '{"a": 1}', "data: {}", "é" * 300, "2026-13-45", "9999-12-31T23:59:59Z"),
    *([], [[]], [None], [1, "a"], [{}], {}, {"type": "text"}, {"role": "user"}, {"": {"": []}}),
]


def places(value):
    for key in value if isinstance(value, dict) else range(min(len(value), 6)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


def mutated(value, rng, odd):
    """A few of its parts are dropped, repeated, swapped, wrapped, or replaced with something odd."""
    root = [copy.deepcopy(value)]
    for _ in range(rng.choice([1, 1, 2, 5])):
        every = list(places(root))
        (owner, key), (donor, name) = rng.choice(every), rng.choice(every)
        match rng.randrange(6):
            case 0 if owner is not root:
                del owner[key]
            case 1:
                owner[name if isinstance(owner, dict) and isinstance(donor, dict) else key] = copy.deepcopy(donor[name])
            case 2:
                owner[key] = [owner[key], copy.deepcopy(owner[key])]
            case 3 if type(owner[key]) is int and abs(owner[key]) < 2**62:
                owner[key] += rng.choice([-1, 1, 16])
            case _:
                owner[key] = copy.deepcopy(rng.choice(odd))
    return root[0]


def scrambled(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 3, 20])):
        at = rng.randrange(len(data) + 1)
        again = data[max(at - rng.randrange(40), 0) : at] * rng.choice([1, 300])
        data[at : at + rng.choice([0, 1, 30])] = rng.choice([b"", rng.randbytes(1), b'"', b"\n", b"\\ud800", again])
    return bytes(data)


@cache
def records():
    text, tool = Writer().text(8), {"name": "f", "description": "d", "input_schema": {"type": "object"}}
    use = {"type": "tool_use", "id": "1", "name": "f", "input": {"a": 1}}
    result = {"type": "tool_result", "tool_use_id": "1", "content": [{"type": "text", "text": text}]}
    call = {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"}
    image = {"type": "image_url", "image_url": {"url": "x"}}
    usage = {"prompt_tokens": 9, "prompt_tokens_details": {"cached_tokens": 0}}
    turns = [{"from": "human", "value": text}, {"from": "function_call", "value": '{"name": "f", "arguments": {}}'}]
    made = [
        {"prompt": text, "output": "a", "timestamp": 1.7e9, "cache_salt": "s", "user": "u", "lora_name": "l"},
        {"prompt_token_ids": list(range(40)), "output_token_ids": [1, 2]},
        {"hash_ids": [1, 2, 3], "input_length": 1400, "timestamp": 5},
        {"custom_id": "1", "url": "/v1/chat/completions", "body": chat(system(text), user([image]), max_tokens=3)},
        chat(user(text), assistant([use]), user([result]), system=[{"type": "text", "text": text}], tools=[tool]),
        {"instructions": text, "input": [user("a"), call, {"type": "function_call_output", "output": "b"}]},
        {"conversations": turns, "tools": json.dumps([tool])},
        {
            "request": chat(user(text)),
            "response": [{"choices": [{"index": 0, "delta": assistant("a")}], "usage": usage}],
        },
        {"turns": [text, "b"]},
    ]
    logs = [read_lines(path)[-3:] for path in (*samples().values(), DATA / "vllm_exchanges.jsonl")]
    made += [json.loads(json.dumps(export)) for export in EXPORTS.values() if not isinstance(export, str)]
    return [*logs, *([record] * 3 for record in made), claude_code(*STEPS[:4]), rollout((50, 0), (60, 32))]


LINES = [
    'title\n\nprompt;timestamp;cache_salt\n"a ""b""\nc";2026-01-01;x\nd;5;\n',
    "INFO 01-02 03:04:05 logger.py:37] Received request a-1: prompt: 'a\\n\"b', params: SamplingParams(n=1, "
    "max_tokens=4), prompt_token_ids: [1, 2, 3], lora_request: None, prompt_adapter_request: None.\n" * 3,
    "one prompt\nand another\n",
    EXPORTS["cassette"],
    *(
        "".join(gzip.decompress(log.read_bytes()).decode().splitlines(True)[:6])
        for log in sorted(DATA.glob("servers/*.log.gz"))
    ),
]


def fuzz_log(seed, folder):
    """Returns whether it gave a result."""
    rng, path = random.Random(seed), Path(folder, "log")
    log = [mutated(record, rng, [*ODD, "\ud800"]) if rng.random() < 0.7 else record for record in rng.choice(records())]
    text = rng.choice([*["\n".join(map(json.dumps, log))] * 5, json.dumps(log, indent=1), rng.choice(LINES)])
    data = rng.choice([*[text.encode()] * 8, text.encode("utf-16"), gzip.compress(text.encode(), mtime=0)])
    path.write_bytes(scrambled(data, rng) if text in LINES or rng.random() < 0.3 else data)
    outputs = ["--html", Path(folder, "html"), "--write-fixed", Path(folder, "fixed")]
    options = rng.choice(
        [["--json"], ["--all"], outputs, ["--tenant-field", "user"], ["--replicas", 2, "--cache", "radix"]]
    )
    with patch("engine.text.store.load_tokenizer", loaded_once):
        result = cli("analyze", path, *options, *rng.choice([[], ["--num-blocks", 30], ["--block-size", 1024]]))
    assert result.exit_code == 0 or (result.exit_code, result.stderr[:7]) == (2, "Error: "), result.stderr
    return not result.exit_code


@cache
def streams():
    config, ours = EngineConfig(block_size=2, num_blocks=9), []
    harness = Harness(config, AuditRunner(config), loaded_once(config.model))
    harness.engine._publish = lambda batch: ours.append([TOPIC, len(ours).to_bytes(8, "big"), encode_batch(batch)])
    harness.engine.publish_snapshot()
    for at in range(8):
        harness.submit([1, 2, at % 3, 4, at], max_tokens=3)
        harness.engine.step()
    harness.drain()
    return [ours] * 4 + [capture(path.stem)[:25] for path in sorted(STREAMS.glob("*.msgpack"))]


def fuzz_events(seed, _folder=None):
    """Returns whether every frame was taken as well-formed."""
    rng, fleet = random.Random(seed), Fleet(Encoder(TextOptions()), decodes=False)
    stream = Stream(fleet, fleet.open("fuzz"))
    for topic, number, payload in rng.choice(streams()):
        if (roll := rng.random()) < 0.12:
            payload = msgpack.packb(mutated(msgpack.unpackb(payload), rng, [*ODD, b"", b"abcd", bytes(16)]))
        stream.take([topic, number, scrambled(payload, rng) if roll > 0.98 else payload])
    for session in fleet.sessions:
        past = session.timeline.at(rng.randint(0, session.timeline.end))
        list(prefix_tree.build(past.pool.blocks))
        past.pool.eviction_order()
    return not json.loads(json.dumps(summary(fleet), allow_nan=False))["malformed"]


class TooSlow(BaseException):
    pass


def main(target, seconds, first=0):
    def too_slow(*_):
        raise TooSlow

    resource.setrlimit(resource.RLIMIT_DATA, (MOST_BYTES, MOST_BYTES))
    signal.signal(signal.SIGALRM, too_slow)
    run, end, failures = {"logs": fuzz_log, "events": fuzz_events}[target], time.monotonic() + float(seconds), {}
    with tempfile.TemporaryDirectory() as folder, contextlib.suppress(KeyboardInterrupt):
        for seed in itertools.takewhile(lambda _: time.monotonic() < end, itertools.count(int(first))):
            signal.alarm(MOST_SECONDS)
            try:
                run(seed, folder)
            except (Exception, TooSlow) as error:
                # A crash of the command comes as its printed traceback, which ends with the place.
                place = "".join(traceback.format_exception(error)).rpartition("  File ")[2].partition("\n")[0]
                if failures.setdefault((place, str(error).rstrip()[-20:]), seed) == seed:
                    print(f"seed {seed}:", *traceback.format_exception(error, limit=-3), sep="\n")
    print(f"seeds {first} to {seed}: failures in {len(failures)} places")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
