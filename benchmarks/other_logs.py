"""`analyze` on coding agents' sessions, on llama.cpp's cache, and on long hosted logs."""

import compileall
import json
import tempfile
import time
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

import click
from costs import Cost, analyze, compare
from traffic import ClaudeCode, Prose, Record, chat_log, hosted_log, write


def parsing_alone(folder: Path) -> Cost:
    wall, cpu = time.perf_counter(), time.process_time()
    for path in folder.rglob("*.jsonl"):
        with path.open(encoding="utf-8") as file:
            for line in file:
                json.loads(line)
    return Cost(time.perf_counter() - wall, time.process_time() - cpu, 0)


def tenfold(folder: Path, make: Callable[[int], Iterable[Record]], requests: int) -> list[Path]:
    """The longer log first."""
    return [write(folder / f"{name}.jsonl", make(n)) for name, n in (("long", 10 * requests), ("short", requests))]


@click.command()
@click.option("--rounds", default=3)
@click.option("--calls", default=21_000, help="Of the shorter hosted log. By default, both are streamed.")
def main(rounds: int, calls: int) -> None:
    prose = Prose()
    # As an installed wheel is, even where Python is told to write no bytecode.
    for package in ("engine", "inspector"):
        compileall.compile_dir(Path(__file__).parent.parent / package, quiet=1)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        sessions = ClaudeCode(prose).write(folder / "sessions", 80)
        title = "80 MB of Claude Code sessions, against json.loads"
        compare(title, "cpu", 3 * rounds, analyze(sessions), partial(parsing_alone, sessions))

        logs = tenfold(folder, partial(chat_log, prose), 1000)
        for ram in (8192, -1):
            long, short = (analyze(log, "--cache", "llama.cpp", "--cache-ram", ram, "--jobs", 1) for log in logs)
            compare(f"llama.cpp with --cache-ram {ram}, 10,000 requests against 1,000", "cpu", rounds, long, short)

        for name, has_prompts in (("usage", False), ("hosted", True)):
            logs = tenfold(folder, partial(hosted_log, prose, has_prompts=has_prompts), calls)
            more, less = (analyze(log, "--jobs", 1)() for log in logs)
            print(
                f"A {name} log of {10 * calls:,}, against {calls:,}: {more.megabytes / less.megabytes:.2f}x the memory"
            )
            print(f"  ours: {more}\n  against: {less}")


if __name__ == "__main__":
    main()
