"""How `analyze` grows with a log's length, its turns, its block size and the cores."""

import gc
import tempfile
import time
from functools import partial
from pathlib import Path

import click
from costs import analyze, compare, cost
from traffic import (
    Prose,
    agent_log,
    chat_log,
    clock_first,
    hosted_log,
    of_tenants,
    on_replicas,
    tool_log,
    transcript,
    write,
)

from inspector.analysis.budget import Budget
from inspector.analysis.run import analyze_log
from inspector.config.settings import Settings
from inspector.runtime.workers import Workers


def stages(path: Path, requests: int) -> None:
    """The main process's own CPU time is what no number of workers takes away."""
    # As the command does.
    gc.set_threshold(1_000_000, 100)
    settings, marks = Settings(), dict[str, tuple[float, float]]()

    def note(text: str) -> None:
        marks.setdefault(text.partition(":")[0], (time.perf_counter(), time.process_time()))

    with Workers(2) as workers:
        analyze_log([str(path)], settings, Budget(workers, note))
        note("")
    for (name, start), end in zip(marks.items(), list(marks.values())[1:], strict=False):
        wall, own = (1e6 * (after - before) / requests for before, after in zip(start, end, strict=True))
        print(f"  {name}: {wall:.0f} µs a request, with {own:.0f} µs of the main process's CPU time")


def fleet(title: str, rounds: int, path: Path, *options: object) -> None:
    """Caches that share nothing, on one process, on two, and on two workers of a Dask cluster."""
    import distributed

    caches = partial(analyze, path, *options)
    compare(f"{title}, --jobs 1 against 2", "wall", rounds, caches("--jobs", 1), caches("--jobs", 2))
    local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "local_directory": path.with_name("dask")}
    with distributed.LocalCluster(n_workers=2, threads_per_worker=1, **local) as cluster:
        on_dask = caches("--cluster", cluster.scheduler_address)
        compare("The same, --jobs 1 against Dask", "wall", rounds, caches("--jobs", 1), on_dask)


def beside(other: str | None, title: str, rounds: int, log: Path) -> None:
    if other:
        compare(title, "wall", rounds, analyze(log), partial(cost, other, "analyze", log))
    else:
        print(f"{title}: {analyze(log)()}")


@click.command()
@click.option("--rounds", default=3)
@click.option("--million", is_flag=True, help="Also a million requests. It takes 20 minutes, and 8 GB of disk.")
@click.option("--other", metavar="COMMAND", help="Another installation's prefix-inspect, to set the rate against.")
def main(rounds: int, million: bool, other: str | None) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder, pool = Path(scratch), ("--num-blocks", 20_000)
        chats = {n: write(folder / f"{n}.jsonl", chat_log(Prose(), n)) for n in (6000, 16_000, 60_000)}
        compare("60,000 chats, against 6,000", "wall", 1, analyze(chats[60_000], *pool), analyze(chats[6000], *pool))
        for name, log in ("chat", chats[16_000]), ("agent", write(folder / "agent.jsonl", agent_log(Prose(), 1600))):
            alone, both = analyze(log, "--jobs", 1), analyze(log, "--jobs", 2)
            compare(f"--jobs 1, against 2, on 16,000 {name} requests", "wall", rounds, alone, both)
        long, short = (analyze(write(folder / f"turns{n}.jsonl", transcript(Prose(), n))) for n in (1200, 120))
        compare("1,200 turns, against 120", "wall", rounds, long, short)
        radix = analyze(chats[6000], "--cache", "radix", "--block-size", 1)
        compare("radix with blocks of 1, against the default", "wall", rounds, radix, analyze(chats[6000]))
        print("The stages of 60,000 chats, with --jobs 2:")
        stages(chats[60_000], 60_000)
        replicas = write(folder / "fleet.jsonl", on_replicas(chat_log(Prose(), 60_000), 4))
        fleet("Four replicas that evict", rounds, replicas, "--replica-field", "replica", *pool)
        tenants = write(folder / "tenants.jsonl", of_tenants(hosted_log(Prose(), 30_000), 4))
        fleet("Four tenants of a hosted cache", rounds, tenants, "--tenant-field", "workspace")
        for name, calls, for_claude in ("a server", 12_000, False), ("Claude", 5000, True):
            log = write(folder / "tools.jsonl", tool_log(Prose(), calls, for_claude=for_claude))
            beside(other, f"{calls:,} calls of agents to {name}", rounds, log)
        faulty = write(folder / "clock.jsonl", clock_first(chat_log(Prose(), 60_000)))
        for name, log in ("healthy", chats[60_000]), ("clock first", faulty):
            beside(other, f"60,000 chats, {name}", rounds, log)
        for name, change in [("healthy", iter), ("clock first", clock_first)] if million else ():
            log = write(folder / "million.jsonl", change(chat_log(Prose(), 1_000_000)))
            beside(other, f"A million chats, {name}", 1, log)


if __name__ == "__main__":
    main()
