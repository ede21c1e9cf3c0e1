"""`analyze` against the tokenizer alone, and against its peers, side by side in one run.

Peers are not dependencies: install `kvlint` and `kvcache-simulator` in an environment of their own, and pass its
folder as --peers. The Mooncake trace is looked for in the folder that PREFIX_INSPECT_DATA names.
"""

import compileall
import gzip
import os
import tempfile
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

import click
from costs import OURS, Cost, analyze, compare, cost
from dashboard import Terminal
from traffic import Prose, agent_log, clock_first, no_reuse, with_arrivals, write

from engine.defaults import DEFAULT_MODEL
from inspector.analysis.run import with_keys
from inspector.config.inputs import read_log
from inspector.config.server_choice import choose_server
from inspector.config.settings import Settings
from inspector.logs.reader import read_logs
from inspector.logs.samples import sample_path
from inspector.predict.replay import replay
from inspector.prompts.encoder import Encoder, TextOptions

# About half of what the agent log fills, so that blocks are evicted.
BUSY_BLOCKS = 20_000


def first_frame() -> float:
    started, terminal = time.monotonic(), Terminal(OURS, 140, 40)
    terminal.read(10, b"Eviction order")
    seconds = time.monotonic() - started
    terminal.process.terminate()
    terminal.press(b"", rb"\x1b\[\?1049l")
    terminal.process.wait()
    return seconds


def tokenizer_alone(path: Path) -> Callable[[], Cost]:
    """Only the tokenizing, of every prompt whole."""
    encoder = Encoder(TextOptions())
    texts = [encoder.templates.choose(r.prompt)[0].render(r.prompt) for r in read_logs([str(path)]).requests]

    def measure() -> Cost:
        wall, cpu = time.perf_counter(), time.process_time()
        for at in range(0, len(texts), 64):
            encoder.tokenizer.encode_batch(texts[at : at + 64], add_special_tokens=False)
        return Cost(time.perf_counter() - wall, time.process_time() - cpu, 0)

    return measure


def replay_alone(path: Path, step_ms: float | None) -> Callable[[], Cost]:
    """One replay, of requests that are already tokenized and hashed."""
    settings = Settings(num_blocks=BUSY_BLOCKS, step_ms=step_ms)
    log = read_log([str(path)], settings).in_memory()
    deployment = choose_server(settings, log)[0]
    jobs = list(with_keys(Encoder(TextOptions(), log).encode_all(log.requests), deployment, []))

    def measure() -> Cost:
        wall, cpu = time.perf_counter(), time.process_time()
        deque(replay(jobs, deployment), maxlen=0)
        return Cost(time.perf_counter() - wall, time.process_time() - cpu, 0)

    return measure


@click.command()
@click.option("--peers", type=click.Path(exists=True, path_type=Path), help="An environment with the peers.")
@click.option("--rounds", default=3)
def main(peers: Path | None, rounds: int) -> None:
    prose = Prose()
    # As an installed wheel is, even where Python is told to write no bytecode.
    for package in ("engine", "inspector"):
        compileall.compile_dir(Path(__file__).parent.parent / package, quiet=1)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        logs = {
            "agent": agent_log(prose, 200),
            "no reuse": no_reuse(prose),
            "clock first": clock_first(agent_log(prose, 100)),
        }
        for name, chats in logs.items():
            path = write(folder / f"{name}.jsonl", chats)
            compare(f"{name}, against the tokenizer alone", "cpu", rounds, analyze(path), tokenizer_alone(path))
        agent, pool = folder / "agent.jsonl", ("--num-blocks", BUSY_BLOCKS)
        busy = write(folder / "busy.jsonl", with_arrivals(agent_log(prose, 200)))
        title = "a busy server, against one request at a time"
        compare(f"{title}: one replay", "cpu", 3 * rounds, replay_alone(busy, 20), replay_alone(busy, None))
        compare(f"{title}: the command", "cpu", rounds, analyze(busy, *pool, "--step-ms", 20), analyze(busy, *pool))
        if peers and (peers / "bin/kvlint").exists():
            kvlint = partial(cost, peers / "bin/kvlint", "lint", agent, "--model", DEFAULT_MODEL)
            compare("agent, against kvlint", "wall", 1, analyze(agent), kvlint)
        if peers and (data := os.environ.get("PREFIX_INSPECT_DATA")):
            trace = folder / "mooncake.jsonl"
            trace.write_bytes(gzip.decompress(Path(data, "mooncake_conversation_trace.jsonl.gz").read_bytes()))
            options = ("--model", "qwen3-32b", "--block-size", 512, "--no-progress", "--trace", trace)
            simulator = partial(cost, peers / "bin/kvcache-simulator", "run", *options)
            compare("Mooncake, against kvcache-simulator", "wall", 3 * rounds, analyze(trace), simulator)
    starts = {
        "--help": lambda: cost(*OURS, "--help").wall,
        "analyze on a sample": lambda: analyze(sample_path("clock_first"))().wall,
        "the dashboard's first frame": first_frame,
    }
    for name, measure in starts.items():
        print(f"{name}: {median(measure() for _ in range(3 * rounds)):.2f} s")


if __name__ == "__main__":
    main()
