"""Damaged logs, event frames, recordings and model configs. Each must give a result or a clear error.

The tests run a few seeds. For many, under caps on time and memory:

    python -m tests.fuzz logs|events|recordings|configs SECONDS [SEED]
"""

import bz2
import contextlib
import copy
import csv
import gzip
import importlib
import io
import itertools
import json
import lzma
import os
import random
import resource
import signal
import sys
import tempfile
import time
import traceback
from functools import cache, partial
from pathlib import Path
from unittest.mock import patch

import msgpack
import pyarrow
import yaml
from pyarrow import parquet

from engine.cache.groups import FULL
from engine.codec import encode_batch
from engine.config import EngineConfig
from engine.defaults import DEFAULT_MODEL
from engine.errors import UserError
from engine.helper import ask_helper
from engine.kv_shape import Attention, KvShape, SavedShape
from engine.process.stream import TOPIC
from engine.text.store import load_tokenizer
from inspector.config.server_choice import choose_server
from inspector.config.settings import Settings
from inspector.logs.files.json_records import parse
from inspector.logs.format_names import TITLES
from inspector.logs.reader import read_logs
from inspector.prompts.encoder import Encoder, TextOptions
from inspector.report.monitor_json import summary
from inspector.sources.attach.stream import Stream
from inspector.sources.backends import CacheOnly
from inspector.sources.monitor import Monitor
from inspector.sources.recorder import Recorder
from inspector.sources.sender import Sender
from inspector.view import prefix_tree
from tests.harness import DATA, AuditRunner, Harness, cli, write_lines
from tests.inspector.logs import seeds
from tests.servers import STREAMS, capture

loaded_once = cache(load_tokenizer)
MOST_SECONDS, MOST_BYTES = 20, 4 << 30
ODD = [
    *(None, True, False, 0, -1, 1, 7, 2**31, 2**32, 2**53 - 1, 2**63 - 1, -(2**63), 0.5, 1e300),
    *(float("nan"), float("inf"), "", " ", "7", "user", "\0", "{", "[1,", '{"a": 1}', "data: {}", "é" * 300),
    *("2026-13-45", "9999-12-31T23:59:59Z", "[/a]", '{"a":' * 600 + "1" + "}" * 600, "\x1b[2J"),
    *([], [[]], [None], [1, "a"], [{}], {}, {"type": "text"}, {"role": "user"}, {"": {"": []}}),
]
ODD_IN_JSON, ODD_IN_MSGPACK = [*ODD, "\ud800", 10**400], [*ODD, b"", b"abcd", bytes(16)]


def places(value):
    for key in value if isinstance(value, dict) else range(min(len(value), 6)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


def mutated(value, rng, odd, foreign=()):
    """A few of its parts are dropped, repeated, swapped, wrapped, or replaced with something odd.

    `foreign` has pairs of a key and a value from other records, which may be added to it.
    """
    root = [copy.deepcopy(value)]
    for _ in range(rng.choice([1, 1, 2, 5])):
        every = list(places(root))
        numbers = [(owner, key) for owner, key in every if type(owner[key]) in (int, float)]
        (owner, key), (donor, name) = rng.choice(every), rng.choice(every)
        match rng.randrange(10):
            case 0 if owner is not root:
                del owner[key]
            case 1:
                owner[name if isinstance(owner, dict) and isinstance(donor, dict) else key] = copy.deepcopy(donor[name])
            case 2:
                owner[key] = [owner[key], copy.deepcopy(owner[key])]
            case 3 if type(owner[key]) is int and abs(owner[key]) < 2**62:
                owner[key] += rng.choice([-1, 1, 16])
            case 4 if numbers:
                owner, key = rng.choice(numbers)
                owner[key] = rng.choice([one for one in odd if type(one) in (int, float)])
            case 5 if isinstance(owner, dict) and isinstance(key, str):
                owner[key.upper()] = copy.deepcopy(rng.choice(odd))
            case 6 | 7 if isinstance(owner, dict) and foreign:
                name, item = rng.choice(foreign)
                owner[name] = copy.deepcopy(rng.choice([item, rng.choice(odd)]))
            case _:
                owner[key] = mutated_inside(owner[key], rng, odd) or copy.deepcopy(rng.choice(odd))
    return root[0]


def mutated_inside(value, rng, odd):
    """For JSON that is held in a string. None for any other value."""
    with contextlib.suppress(ValueError, TypeError):
        if isinstance(value, str) and value.startswith(("{", "[")):
            return json.dumps(mutated(parse(value), rng, odd))
    return None


def scrambled(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 3, 20])):
        at = rng.randrange(len(data) + 1)
        again = data[max(at - rng.randrange(40), 0) : at] * rng.choice([1, 300])
        data[at : at + rng.choice([0, 1, 30])] = rng.choice(
            [b"", rng.randbytes(1), b'"', b"\n", b"\\ud800", b" !!int ", again]
        )
    return bytes(data)


def as_lines(log):
    return "".join(json.dumps(record) + "\n" for record in log)


def as_table(log):
    rows, out = [record for record in log if isinstance(record, dict)], io.StringIO()
    writer = csv.DictWriter(out, list(dict.fromkeys(itertools.chain(*rows))))
    writer.writeheader()
    writer.writerows({key: v if isinstance(v, str) else json.dumps(v) for key, v in row.items()} for row in rows)
    return out.getvalue()


def as_parquet(log):
    """A column has one type, so a log whose records disagree is saved as its first record, or as JSON."""
    for rows in (log, log[:1]):
        with contextlib.suppress(pyarrow.ArrowException, AttributeError, TypeError, ValueError, OverflowError):
            parquet.write_table(pyarrow.Table.from_pylist(rows), out := io.BytesIO())
            return out.getvalue()
    return as_lines(log)


CONTAINERS = [*[as_lines] * 8, partial(json.dumps, indent=1), as_table, as_parquet]
COMPRESSIONS = [
    partial(gzip.compress, mtime=0),
    bz2.compress,
    partial(lzma.compress, preset=0),
    partial(pyarrow.compress, codec="zstd", asbytes=True),
    lambda data: bytes(99) + data,
]
# One of each list is passed. A pair that does not go together is refused, which is a clear error too.
READING = [*[""] * 30, "--tenant-field user", "--field request", "--field event.payload", "--format {format}"]
CACHES = [
    *("", "", "", "", "--num-blocks 30", "--block-size 1024", "--replicas 2 --cache radix --router prefix"),
    *("--cache anthropic", "--cache openai", "--cache deepseek", "--cache llama.cpp --slots 2 --cache-reuse 4"),
    *("--step-ms 20", "--step-ms 5 --num-blocks 40 --replicas 2 --router sticky"),
    *("--kv-groups window:32,full", "--kv-groups mamba,full --block-size 64 --num-blocks 60"),
]
REPORTS = [
    *("--json", "--json --prices 3,0.3", "--json --group-by session", "--group-by app --prices 3,0.3,3.75"),
    *(
        "--all",
        "--redact --group-by model",
        "--group-by timestamp",
        "--per-request {out}/lines --html {out}/page",
        "--write-fixed {out}/fixed",
    ),
]
# With these limits, a few records are read and replayed in the way of a million.
AS_A_LONG_LOG = {
    "inspector.analysis.budget.MOST_REQUESTS": 1,
    "inspector.analysis.budget._MOST_OF_A_TRACE": 1,
    "inspector.logs.files.pieces.PIECE_CHARS": 100,
    "inspector.runtime.spool._PACK_ITEMS": 2,
    "inspector.runtime.scratch._IN_MEMORY": 100,
}


# llama-server's RAM cache needs a model's sizes, and reading a config takes seconds.
SMALL_MODEL = {"engine.kv_shape.saved_answer": lambda *_: SavedShape(KvShape((Attention(FULL, 3, 64),)), sources={})}


@cache
def logged_fields():
    """Each key that the seeds have, with one of its values."""
    return list({key: owner[key] for log in seeds.logs() for owner, key in places(log) if type(key) is str}.items())


def damaged_log(rng):
    if rng.random() < 0.15:
        data = scrambled(rng.choice(seeds.texts()).encode(), rng)
    else:
        healthy = rng.choice(seeds.logs())
        log = [mutated(one, rng, ODD_IN_JSON, logged_fields()) if rng.random() < 0.6 else one for one in healthy]
        data = (yaml.safe_dump_all if "interactions" in healthy[0] else rng.choice(CONTAINERS))(log)
        if isinstance(data, str):
            data = data.encode("utf-16" if rng.random() < 0.05 else "utf-8", "surrogatepass")
    data = rng.choice(COMPRESSIONS)(data) if rng.random() < 0.15 else data
    return scrambled(data, rng) if rng.random() < 0.15 else data


def answered_here(module, model):
    """In place of a helper process, which takes seconds to start. A name that was made up never goes to the hub."""
    if model == DEFAULT_MODEL:
        return ask_helper(module, model)
    if not (os.path.isabs(model) and os.path.isdir(model)):  # noqa: PTH112, PTH117 - these take any string
        raise UserError("There is no such model.")
    return importlib.import_module(module)._resolve(model)


def gives_a_result(*arguments, patches=None):
    """Fails unless the command gives a result or a clear error."""
    usual = {"engine.text.store.load_tokenizer": loaded_once, "engine.saved.ask_helper": answered_here}
    with contextlib.ExitStack() as stack:
        for name, value in (usual | (patches or {})).items():
            stack.enter_context(patch(name, value))
        result = cli(*arguments)
    is_refused = result.exit_code == 2 and result.stderr.rstrip().rpartition("\n")[2].startswith("Error: ")
    assert result.exit_code == 0 or is_refused, f"{arguments}\n{result.stderr}"
    # The command words a MemoryError clearly, but no input this small may cause one.
    assert "not enough memory" not in result.stderr, f"{arguments} ran out of memory"
    if "--json" in arguments and not is_refused:
        json.dumps(json.loads(result.stdout), allow_nan=False)
    return not is_refused


def fuzz_log(seed, folder):
    rng, logs = random.Random(seed), Path(tempfile.mkdtemp(dir=folder))
    names = rng.choice([*[["log"]] * 9, ["log", "more.jsonl", "other.csv"]])
    for name in names:
        (logs / name).write_bytes(damaged_log(rng))
    words = " ".join(map(rng.choice, (READING, CACHES, REPORTS))).split()
    options = [word.format(out=folder, format=rng.choice(list(TITLES))) for word in words]
    patches = SMALL_MODEL | (AS_A_LONG_LOG if rng.random() < 0.25 else {})
    return gives_a_result("analyze", logs if len(names) > 1 else logs / "log", *options, patches=patches)


@cache
def recordings():
    """Each as its list of records."""
    made = [(DATA / "recording_v1.rec").read_bytes(), min(STREAMS.glob("*.msgpack")).read_bytes()]
    trace = [{"input_length": 1400, "hash_ids": [1, at, 3]} for at in range(4)]
    proxied = next(log for log in seeds.logs() if "server" in log[0])
    for records, options in [
        (trace, {"num_blocks": 4}),
        (proxied, {"num_blocks": 30, "cache": "radix"}),
        (proxied, {"num_blocks": 60, "kv_groups": "window:32,full"}),
        (proxied, {"cache": "llama.cpp", "slots": 2, "cache_ram": 0}),
    ]:
        with tempfile.TemporaryDirectory() as folder:
            log = read_logs([str(write_lines(Path(folder, "log"), records))])
            backend = CacheOnly(EngineConfig(), choose_server(Settings(**options), log)[0], log.trace_block_size)
            sender = Sender(backend, Encoder(TextOptions(), log), log, max_tokens=1, interval=0)
            sender.monitor.recorder = Recorder(str(Path(folder, "rec")))
            sender.start()
            while sender.monitor.pump():
                pass
            sender.monitor.close()
            made.append(Path(folder, "rec").read_bytes())
    first, *others = (list(msgpack.Unpacker(io.BytesIO(data)))[:40] for data in made)
    # The first one's tokenizer is small, and so quick to load.
    return [first, *([first[1] if "spec" in record else record for record in records] for records in others)]


def damaged_record(record, rng):
    """A recording's record holds a batch of events, or a request, in bytes."""
    if "batch" in record and record["batch"] and rng.random() < 0.7:
        return record | {"batch": msgpack.packb(mutated(msgpack.unpackb(record["batch"]), rng, ODD_IN_MSGPACK))}
    if "record" in record and rng.random() < 0.5:
        return record | {"record": mutated_inside(record["record"].decode(), rng, ODD_IN_JSON).encode()}
    return mutated(record, rng, ODD_IN_MSGPACK)


def fuzz_recording(seed, folder):
    rng, path = random.Random(seed), Path(folder, "recording")
    records = [damaged_record(one, rng) if rng.random() < 0.12 else one for one in rng.choice(recordings())]
    data = b"".join(map(msgpack.packb, records))
    path.write_bytes(scrambled(data, rng) if rng.random() < 0.15 else data)
    return gives_a_result("replay", path, "--json", "--per-request", Path(folder, "lines"))


def fuzz_config(seed, folder):
    rng, model = random.Random(seed), Path(tempfile.mkdtemp(dir=folder))
    data = json.dumps(mutated(rng.choice(seeds.CONFIGS), rng, ODD_IN_JSON)).encode()
    (model / "config.json").write_bytes(scrambled(data, rng) if rng.random() < 0.1 else data)
    sizes = ["", "--cache-memory 1MiB", "--cache-memory 9GiB --kv-cache-dtype fp8", "--tensor-parallel-size 8"]
    options = rng.choice([*sizes, "--cache llama.cpp", "--cache radix --cache-memory 1GiB"]).split()
    options += rng.choice([[], ["--json"]])
    options += ["--model", model, "--tokenizer", DEFAULT_MODEL]
    # What is learnt of a made-up model stays out of the user's cache.
    return gives_a_result("analyze", "sample:tenants", *options, patches={"engine.saved._write": lambda *_: None})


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
    rng, monitor = random.Random(seed), Monitor(Encoder(TextOptions()), decodes=False)
    stream = Stream(monitor, monitor.open("fuzz"))
    for topic, number, payload in rng.choice(streams()):
        if (roll := rng.random()) < 0.12:
            payload = msgpack.packb(mutated(msgpack.unpackb(payload), rng, ODD_IN_MSGPACK))
        stream.take([topic, number, scrambled(payload, rng) if roll > 0.98 else payload])
    for watched in monitor.caches:
        past = watched.timeline.at(rng.randint(0, watched.timeline.end))
        list(prefix_tree.build(past.pool.blocks))
        past.pool.eviction_order()
    return not json.loads(json.dumps(summary(monitor), allow_nan=False))["malformed"]


TARGETS = {"logs": fuzz_log, "events": fuzz_events, "recordings": fuzz_recording, "configs": fuzz_config}


class TooSlow(BaseException):
    pass


def main(target, seconds, first=0):
    def too_slow(*_):
        raise TooSlow

    resource.setrlimit(resource.RLIMIT_DATA, (MOST_BYTES, MOST_BYTES))
    signal.signal(signal.SIGALRM, too_slow)
    run, end, failures, results = TARGETS[target], time.monotonic() + float(seconds), {}, 0
    with tempfile.TemporaryDirectory() as folder, contextlib.suppress(KeyboardInterrupt):
        # The first time, this takes longer than a seed may.
        loaded_once(DEFAULT_MODEL)
        for seed in itertools.takewhile(lambda _: time.monotonic() < end, itertools.count(int(first))):
            signal.alarm(MOST_SECONDS)
            try:
                results += run(seed, folder)
            except (Exception, TooSlow) as error:
                # A crash of the command comes as its printed traceback, which ends with the place.
                place = "".join(traceback.format_exception(error)).rpartition("  File ")[2].partition("\n")[0]
                if failures.setdefault((place, str(error).rstrip()[-20:]), seed) == seed:
                    print(f"seed {seed}:", *traceback.format_exception(error, limit=-8), sep="", flush=True)
        signal.alarm(0)
    print(f"seeds {first} to {seed}: {results} gave a result; failures in {len(failures)} places")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
