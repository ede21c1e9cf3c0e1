"""An engine in the test's own process, seen through its encoded events."""

import gzip
import json
import lzma
from pathlib import Path

from click.testing import CliRunner

from engine import events as ev
from engine.cache.kinds import CACHE_KINDS
from engine.codec import decode_batch, encode_batch
from engine.commands import Submit
from engine.config import SamplingParams
from engine.core import Engine
from inspector.cli.main import main
from inspector.view.timeline import Timeline

DATA = Path(__file__).parent / "data"
BLOCK_KINDS = {name: kind for name, kind in CACHE_KINDS.items() if not kind.has_slots}


class Followed:
    """A prompt as the view has it whenever it is read."""

    def __init__(self, view, request):
        self.view, self.request = view, request

    def __getattr__(self, name):
        return getattr(self.view.prompts[self.request], name)


class Harness:
    def __init__(self, config, runner, tokenizer, timeline=None):
        self.events = []
        self.timeline = timeline or Timeline()
        self.view = self.timeline.live
        self.engine = Engine(config, runner, tokenizer, self.receive)
        self.last_id = 0

    def receive(self, batch):
        batch = decode_batch(encode_batch(batch))
        self.events += batch.events
        self.timeline.add(batch)

    def submit(self, tokens, salt=None, **sampling):
        self.last_id += 1
        params = SamplingParams(**{"max_tokens": 1, "ignore_eos": True, **sampling})
        self.engine.submit(Submit(self.last_id, tuple(tokens), salt, params))
        self.engine.flush()
        return Followed(self.view, self.last_id)

    def drain(self):
        for _ in range(5000):
            if not self.engine.busy:
                return
            self.engine.step()
        raise AssertionError("the engine makes no progress")

    def run(self, tokens, salt=None, **sampling):
        prompt = self.submit(tokens, salt, **sampling)
        self.drain()
        return prompt

    def of_kind(self, kind):
        return [event for event in self.events if isinstance(event, kind)]


class AuditRunner:
    """In place of KV, each slot holds the tenant and prefix that it was computed for. Every read is checked."""

    vocab_size = 50_000
    eos_token_ids = frozenset()

    def __init__(self, config, context_length=10_000, script=()):
        self.info = ev.Ready("audit", "none", "none", config.block_size, config.num_blocks, context_length)
        self.slots = {}
        self.computed = 0
        self.fail_next = False
        self.script = list(script)

    def run(self, chunks):
        if self.fail_next:
            self.fail_next = False
            raise RuntimeError("out of memory")
        for chunk in chunks:
            self.slots.update(self._expected(chunk, chunk.start))
            self.computed += chunk.end - chunk.start
        for chunk in chunks:
            assert all(self.slots.get(slot) == prefix for slot, prefix in self._expected(chunk, 0))
        return [self._next(chunk.sequence.chain.token_ids) for chunk in chunks if chunk.samples]

    def _next(self, tokens):
        return self.script.pop(0) if self.script else 100 + sum(tokens) % 2

    def _expected(self, chunk, start):
        size, sequence = self.info.block_size, chunk.sequence
        for at in range(start, chunk.end):
            yield (
                (chunk.table.blocks[at // size], at % size),
                (sequence.queued.salt, sequence.chain.token_ids[: at + 1]),
            )


def cli(*arguments, **options):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False, **options)


def report(*arguments, **options):
    result = cli("analyze", *arguments, "--json", **options)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def per_request(folder, *arguments):
    report(*arguments, "--per-request", folder / "out.jsonl")
    return read_lines(folder / "out.jsonl")


def read_lines(path):
    data = Path(path).read_bytes()
    unpack = {".xz": lzma.decompress, ".gz": gzip.decompress}.get(Path(path).suffix, bytes)
    return [json.loads(line) for line in unpack(data).splitlines()]


def write_lines(path, records):
    lines = (record if isinstance(record, str) else json.dumps(record) for record in records)
    path.write_text("".join(line + "\n" for line in lines), encoding="utf-8")
    return path
