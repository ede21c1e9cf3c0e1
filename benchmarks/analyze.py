"""`analyze` against the tokenizer alone, and against its peers, side by side in one run.

Peers are not dependencies: install `kvlint` and `kvcache-simulator` in an environment of their own, and pass its
folder as --peers. The Mooncake trace is looked for in the folder that PREFIX_INSPECT_DATA names.
"""

import compileall
import gzip
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import astuple, dataclass
from functools import partial
from pathlib import Path
from statistics import median

import click
from dashboard import Terminal

from engine.defaults import DEFAULT_MODEL
from engine.text.store import load_tokenizer
from inspector.analysis.run import jobs_of
from inspector.logs.reader import read_logs
from inspector.logs.samples import sample_path
from inspector.prompts.encoder import Encoder, TextOptions
from inspector.server_choice import choose_server
from inspector.settings import Settings
from inspector.simulation.replay import replay

# About half of what the agent log fills, so that blocks are evicted.
BUSY_BLOCKS = 20_000
OURS = [str(Path(sys.executable).with_name("prefix-inspect"))]


class Prose:
    def __init__(self) -> None:
        vocabulary = json.loads(load_tokenizer(DEFAULT_MODEL).spec.backend)["model"]["vocab"]
        self._words = [word[1:] for word in vocabulary if word[0] == "Ġ" and word[1:].isalpha() and word[1:].isascii()][
            :8000
        ]
        self._rng = random.Random(0)

    def __call__(self, words: int) -> str:
        # One word in five takes several tokens, as names and terms do.
        picks = [w if self._rng.random() < 0.8 else w[::-1] for w in self._rng.choices(self._words, k=words)]
        return " ".join(" ".join(picks[at : at + 16]).capitalize() + "." for at in range(0, words, 16))


def message(role: str, content: str) -> dict[str, str]:
    return {"role": role, "content": content}


def agent_log(prose: Prose, conversations: int) -> Iterator[list[dict[str, str]]]:
    """Conversations of 10 turns, behind 4 system prompts of 1,000 words, with 80 words a message."""
    systems = [prose(1000) for _ in range(4)]
    talks = [[message("system", systems[at % 4])] for at in range(conversations)]
    for _ in range(10):
        for talk in talks:
            talk.append(message("user", prose(80)))
            yield talk
            talk.append(message("assistant", prose(80)))


def no_reuse(prose: Prose) -> Iterator[list[dict[str, str]]]:
    return ([message("system", prose(1000)), message("user", prose(800))] for _ in range(1000))


def clock_first(prose: Prose) -> Iterator[list[dict[str, str]]]:
    for at, (system, *rest) in enumerate(agent_log(prose, 100)):
        yield [message("system", f"Time: {at // 60:02}:{at % 60:02}:00\n{system['content']}"), *rest]


def write(path: Path, chats: Iterator[list[dict[str, str]]]) -> Path:
    with path.open("w") as file:
        file.writelines(json.dumps({"messages": chat}) + "\n" for chat in chats)
    return path


def with_arrivals(path: Path, log: Path) -> Path:
    """Five requests a second, with replies of 300 tokens. At 20 ms a step, about 30 run at once."""
    with path.open("w") as file:
        for at, line in enumerate(log.read_text().splitlines()):
            file.write(json.dumps({**json.loads(line), "timestamp": at / 5, "output_length": 300}) + "\n")
    return path


@dataclass(frozen=True)
class Cost:
    wall: float
    cpu: float
    megabytes: float

    def __str__(self) -> str:
        return f"{self.cpu:.1f} s of CPU, {self.wall:.1f} s of wall time, {self.megabytes:.0f} MB"


# A child's peak memory starts at its parent's, so a small process stands between.
_MEASURE = """
import os, subprocess, sys, time
started = time.perf_counter()
child = subprocess.Popen(sys.argv[1:], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
_, status, usage = os.wait4(child.pid, 0)
print(status >> 8, time.perf_counter() - started, usage.ru_utime + usage.ru_stime, usage.ru_maxrss)
"""


def cost(*command: object) -> Cost:
    status, wall, cpu, peak = subprocess.check_output([sys.executable, "-c", _MEASURE, *map(str, command)]).split()
    if int(status):
        raise SystemExit(f"{command} ended with {int(status)}")
    return Cost(float(wall), float(cpu), int(peak) / (1e6 if sys.platform == "darwin" else 1e3))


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


def analyze(path: Path, *options: object) -> Callable[[], Cost]:
    return partial(cost, *OURS, "analyze", path, *options)


def replay_alone(path: Path, step_ms: float | None) -> Callable[[], Cost]:
    """One replay, of requests that are already tokenized and hashed."""
    settings = Settings(num_blocks=BUSY_BLOCKS, step_ms=step_ms)
    log = settings.read([str(path)])
    deployment = choose_server(settings, log).deployment
    jobs = list(jobs_of(Encoder(TextOptions(), log).encode_all(log.requests), deployment, []))

    def measure() -> Cost:
        wall, cpu = time.perf_counter(), time.process_time()
        deque(replay(jobs, deployment), maxlen=0)
        return Cost(time.perf_counter() - wall, time.process_time() - cpu, 0)

    return measure


def compare(title: str, by: str, rounds: int, ours: Callable[[], Cost], theirs: Callable[[], Cost]) -> None:
    """In turns, as a shared machine's speed drifts."""
    pairs = [(ours(), theirs()) for _ in range(rounds)]
    ratios = sorted(getattr(a, by) / getattr(b, by) for a, b in pairs)
    print(f"{title}: {median(ratios):.2f}x the {by} time ({ratios[0]:.2f} to {ratios[-1]:.2f})")
    for name, costs in zip(("ours", "against"), zip(*pairs, strict=True), strict=True):
        print(f"  {name}: {Cost(*map(median, zip(*map(astuple, costs), strict=True)))}")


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
        logs = {"agent": agent_log(prose, 200), "no reuse": no_reuse(prose), "clock first": clock_first(prose)}
        for name, chats in logs.items():
            path = write(folder / f"{name}.jsonl", chats)
            compare(f"{name}, against the tokenizer alone", "cpu", rounds, analyze(path), tokenizer_alone(path))
        agent, large = folder / "agent.jsonl", write(folder / "large.jsonl", agent_log(prose, 2000))
        compare("ten times the agent log, against it", "cpu", 1, analyze(large), analyze(agent))
        large.write_bytes(agent.read_bytes() * 10)
        compare("the agent log ten times over, against it", "cpu", 1, analyze(large), analyze(agent))
        busy, pool = with_arrivals(folder / "busy.jsonl", agent), ("--num-blocks", BUSY_BLOCKS)
        title = "a busy server, against one request at a time"
        compare(f"{title}: one replay", "cpu", 3 * rounds, replay_alone(busy, 20), replay_alone(busy, None))
        compare(f"{title}: the command", "cpu", rounds, analyze(busy, *pool, "--step-ms", 20), analyze(busy, *pool))
        if peers:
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
