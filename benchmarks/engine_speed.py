"""The engine against stock transformers on the same weights, in turns: logits, first tokens, and decoding.

With --shape, the weights are random and no network is needed. It exits with 1 if a check fails.
"""

import copy
import itertools
import random
import sys
import tempfile
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from statistics import median

import click
import tokenizers
import torch
import transformers

from engine import events as ev
from engine.cache.keys import blocks_for
from engine.commands import Submit
from engine.config import EngineConfig, SamplingParams
from engine.core import Engine
from engine.defaults import ATTENTIONS, DEFAULT_MODEL, DTYPES
from engine.errors import UserError, first_line
from engine.hub import fetch_weights
from engine.model.attention import ATTENTION_NAME
from engine.model.device import pick_device, pick_dtype, release_memory
from engine.model.flex import check_flex
from engine.model.inputs import Inputs
from engine.model.kernels import Span
from engine.model.runner import ModelRunner
from engine.process.stream import Publisher, Subscriber
from engine.text.tokenizer import Tokenizer, TokenizerSpec
from engine.timing import prefix_for_clear_hit

# Hidden size, MLP size, layers, heads, KV heads and vocabulary of a Llama. 135m is the default model's shape.
SHAPES = {
    "tiny": (64, 128, 2, 4, 2, 512),
    "135m": (576, 1536, 30, 9, 3, 49_152),
    "1b": (2048, 8192, 16, 32, 8, 128_256),
    "8b": (4096, 14_336, 32, 32, 8, 128_256),
}
PREFIX, NEW, STEPS = 1024, 32, 12
# A figure gets no more rounds after this long, so that a slow device ends in time too.
FIGURE_SECONDS = 20
# Of the logits' spread. In 16 bits the order of sums alone moves them this much.
TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 0.25, torch.float16: 0.05}


def load(shape: str | None, device: torch.device, kind: torch.dtype) -> transformers.PreTrainedModel:
    auto = transformers.AutoModelForCausalLM
    if shape is None:
        return auto.from_pretrained(fetch_weights(DEFAULT_MODEL, lambda *_: None), dtype=kind).to(device).eval()
    names = (
        "hidden_size",
        "intermediate_size",
        "num_hidden_layers",
        "num_attention_heads",
        "num_key_value_heads",
        "vocab_size",
    )
    config = transformers.LlamaConfig(**dict(zip(names, SHAPES[shape], strict=True)), max_position_embeddings=131_072)
    torch.manual_seed(0)
    with torch.device(device):
        return auto.from_config(config, dtype=kind).eval()


class Bench:
    clock: Callable[[], float] = time.perf_counter

    def __init__(
        self, model: transformers.PreTrainedModel, rounds: int, cached: int, batch: int, attention: str
    ) -> None:
        self.stock, self.rounds, self.rng, self.ids = model, rounds, random.Random(0), itertools.count(1)
        self.cached, self.batch = cached, batch
        self.config = EngineConfig(num_blocks=cached // 16 + 2 * batch + 300, max_running=batch, attention=attention)
        if attention == "flex":
            check_flex(model.device, self.config.block_size)
        # The runner changes its model's modules, so it gets its own, on the same weights.
        ours = copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})
        ours.set_attn_implementation(ATTENTION_NAME)
        self.runner = ModelRunner(ours, self.config)
        self.runner.start()
        words = {str(token): token for token in range(self.runner.vocab_size)}
        backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "0"))
        self.tokenizer = Tokenizer("none", TokenizerSpec(backend.to_str(), {}, {}, None))
        self.publish: Callable[[ev.Batch], None] | None = None
        self.engine = Engine(
            self.config, self.runner, self.tokenizer, lambda batch: self.publish and self.publish(batch)
        )
        self.prefix = self.tokens(PREFIX)

    def tokens(self, count: int) -> list[int]:
        return self.rng.choices(range(3, min(self.runner.vocab_size, 30_000)), k=count)

    def timed(self, work: Callable[[], object]) -> float:
        started = self.clock()
        work()
        if self.stock.device.type != "cpu":
            torch.accelerator.synchronize()
        return self.clock() - started

    def in_turns(self, *measures: Callable[[], float], more: int = 1) -> list[float]:
        """After one round to warm up. What is quick gets `more` times the rounds.

        The first measure's median, and each other's by its median ratio to the first: a shared machine's speed drifts.
        """
        rounds, deadline = list[list[float]](), time.monotonic() + FIGURE_SECONDS
        while len(rounds) <= self.rounds * more and (len(rounds) < 2 or time.monotonic() < deadline):
            rounds.append([measure() for measure in measures])
        del rounds[0]
        first = median(times[0] for times in rounds)
        return [first * median(times[at] / times[0] for times in rounds) for at in range(len(measures))]

    def forward(self, rows: list[list[int]], cache: object = None) -> transformers.utils.ModelOutput:
        with torch.inference_mode():
            return self.stock(torch.tensor(rows, device=self.stock.device), past_key_values=cache, logits_to_keep=1)

    def start(self, prompts: list[list[int]], tokens: int) -> None:
        for prompt in prompts:
            self.engine.submit(Submit(next(self.ids), tuple(prompt), None, SamplingParams(tokens, ignore_eos=True)))

    def drain(self) -> None:
        while self.engine.busy:
            self.engine.step()

    def first_token(self, prompt: list[int]) -> float:
        self.start([prompt], 1)
        return self.timed(self.drain)

    def stock_first_token(self) -> float:
        return self.timed(lambda: self.forward([self.tokens(PREFIX + NEW)]).logits.argmax(-1).tolist())

    def decode(self, prompts: list[list[int]]) -> float:
        # Cached first, so that all are admitted in one step and decode side by side.
        self.first_token(prompts[0])
        self.start(prompts, STEPS + 1)
        while not self.engine.only_decoding:
            self.engine.step()
        return self.timed(self.drain)

    def stock_decode(self, cache: object, batch: int) -> float:
        """A bare loop over the model, which is faster than `generate`."""

        def loop() -> None:
            rows = [[token] for token in self.tokens(batch)]
            for _ in range(STEPS):
                rows = self.forward(rows, own).logits.argmax(-1).tolist()

        own = copy.deepcopy(cache)
        own.batch_repeat_interleave(batch)
        return self.timed(loop)

    def continuous_decode(self) -> float:
        """From the moment that every sequence has its first token."""
        generation = transformers.GenerationConfig(max_new_tokens=STEPS + 1, do_sample=False, eos_token_id=-1)
        paging = transformers.ContinuousBatchingConfig(num_blocks=56 + self.batch, max_batch_tokens=2048)
        with self.stock.continuous_batching_context_manager(generation, continuous_batching_config=paging) as manager:
            manager.get_result(manager.add_request([*self.prefix, 5], max_new_tokens=2), 60)

            def measure() -> float:
                manager.add_requests([self.prefix + self.tokens(4) for _ in range(self.batch)], record_timestamps=True)
                stamps = [manager.get_result(timeout=60).timestamps for _ in range(self.batch)]
                return max(own[-1] for own in stamps) - max(own[0] for own in stamps)

            [seconds] = self.in_turns(measure)
        return seconds

    def planning(self, shared: int, own: int) -> float:
        """Of a decoding step, with its indexes and masks on the device. It reads no KV, so the pool has no layer."""
        free = self.rng.sample(range(10_000), 10_000)
        kv = self.runner.kv.new_zeros(0, 2, len(free), *self.runner.kv.shape[3:])
        prefix = [free.pop() for _ in range(shared // 16)]
        ends = [shared + own - self.rng.randrange(32) for _ in range(64)]
        tables = [prefix + [free.pop() for _ in range(blocks_for(end - shared, 16))] for end in ends]
        spans = [Span(row, tables[row], end - 1, end) for row, end in enumerate(ends)]
        planner, inputs, rows = self.runner._planner._replace(max_running=64), Inputs(kv.device), list(range(64))

        def plan() -> None:
            inputs.begin()
            [parts] = planner.plan(rows, ends, rows, spans, kv, inputs).attentions.values()
            inputs.send()
            for part in parts:
                part.bind(inputs.buffer, kv)

        return self.timed(plan)

    def logits_error(self) -> float:
        """Cold, warm, packed and decoding, as a share of the logits' spread."""
        rows, forward = [], self.runner.forward

        def watched(chunks: list, draws: list) -> torch.Tensor:
            logits = forward(chunks, draws)
            sampled = (list(chunk.sequence.chain.token_ids) for chunk in chunks if chunk.samples)
            rows.extend(zip(sampled, logits.float(), strict=True))
            return logits

        shared, self.runner.forward = self.tokens(100), watched
        for prompts in ([shared], [shared + self.tokens(7), shared + self.tokens(3), self.tokens(20)]):
            self.start(prompts, 2)
            self.drain()
        del self.runner.forward
        pairs = [(ours, self.forward([tokens]).logits[0, -1].float()) for tokens, ours in rows]
        return max(float((ours - theirs).abs().max() / (theirs.max() - theirs.min())) for ours, theirs in pairs)

    @contextmanager
    def events_on(self) -> Iterator[None]:
        """Within it, each batch is encoded and sent to a subscriber, which decodes it on a thread of this process."""
        heard, stop = list[ev.Batch](), threading.Event()

        def listen() -> None:
            while not stop.is_set() or not heard:
                heard.extend(subscriber.receive(0.05))

        with tempfile.TemporaryDirectory() as folder:
            publisher, subscriber = Publisher(f"ipc://{folder}/e"), Subscriber(f"ipc://{folder}/e")
            publisher.someone_subscribed(timeout=5)
            reader, self.publish = threading.Thread(target=listen), publisher.publish
            reader.start()
            yield
            self.publish = None
            stop.set()
            reader.join()
            subscriber.close()
            publisher.close()


def show(what: str, ratio: float, **seconds: float) -> None:
    print(f"  {what}: {ratio:.3g}x ({', '.join(f'{name} {s * 1000:,.1f} ms' for name, s in seconds.items())})")


def check(passed: bool, what: str) -> bool:
    print(f"  {'passed' if passed else 'FAILED'}: {what}")
    return passed


def report_first_tokens(bench: Bench) -> bool:
    """Returns whether a hit is faster at the prefix that a demo would choose."""

    def miss(prefix: list[int]) -> float:
        bench.engine.pool.clear()
        return bench.first_token(prefix + bench.tokens(NEW))

    def hit(prefix: list[int]) -> float:
        return bench.first_token(prefix + bench.tokens(NEW))

    info = bench.runner.info
    print(
        f"  warm-up: {info.step_overhead_ms:,.1f} ms a step, and {info.prefill_tokens_per_second:,.0f} tokens a second"
    )
    ours, stock = bench.in_turns(partial(miss, bench.prefix), bench.stock_first_token)
    show(f"cold prefill of {PREFIX + NEW}, speed", stock / ours, ours=ours, stock=stock)
    warm, floor = bench.in_turns(partial(hit, bench.tokens(bench.cached)), partial(hit, []), more=5)
    show(f"first token with {bench.cached} cached and {NEW} new, time", warm / floor, ours=warm, floor=floor)
    prefix = bench.tokens(min(prefix_for_clear_hit(info, NEW) or sys.maxsize, info.num_blocks * 16 - NEW))
    slow, quick = bench.in_turns(partial(miss, prefix), partial(hit, prefix))
    show(f"a miss against a hit at a demo's prefix of {len(prefix)}, time", slow / quick, miss=slow, hit=quick)
    return check(slow > 2 * quick, "the hit takes under half the time of the miss")


def report_decoding(bench: Bench, continuous: bool) -> None:
    def sharing() -> float:
        return bench.decode([bench.prefix + bench.tokens(4) for _ in range(bench.batch)])

    def with_events() -> float:
        with bench.events_on():
            return sharing()

    short, long = (bench.forward([tokens]).past_key_values for tokens in (bench.tokens(NEW), bench.prefix))
    for count in (1, bench.batch):
        ours, stock = bench.in_turns(
            lambda count=count: bench.decode([bench.tokens(NEW) for _ in range(count)]),
            partial(bench.stock_decode, short, count),
            more=4,
        )
        show(f"{STEPS} decoding steps of {count} with short prompts, speed", stock / ours, ours=ours, stock=stock)
    ours, stock = bench.in_turns(sharing, partial(bench.stock_decode, long, bench.batch), more=4)
    peers = {"stock": stock}
    if continuous:
        try:
            peers["continuous"] = bench.continuous_decode()
        except Exception as error:  # not the engine's failure, whatever it is
            print(f"  transformers' continuous batching did not run: {first_line(error)}")
    show(f"the same of {bench.batch} that share {PREFIX}, speed", min(peers.values()) / ours, ours=ours, **peers)
    on, off = bench.in_turns(with_events, sharing, more=3)
    show("the same with events and a subscriber, time", on / off, on=on, off=off)
    for shared, own in ((8192, 40), (0, 2048)):
        seconds = median(bench.planning(shared, own) for _ in range(10 * bench.rounds))
        print(f"  planning a step of 64 with {shared} shared tokens and {own} of their own: {seconds * 1000:.2f} ms")


def report(bench: Bench, continuous: bool) -> bool:
    """Returns whether every check passed."""
    error = bench.logits_error()
    passed = check(error < TOLERANCE[bench.stock.dtype], f"the logits are stock's, to {error:.1e} of their spread")
    # Flex only changes decoding.
    if bench.config.attention != "flex":
        passed &= report_first_tokens(bench)
    report_decoding(bench, continuous and bench.config.attention != "flex")
    return passed


@click.command(help=__doc__)
@click.option("--device", "device_name", default="auto")
@click.option("--shape", type=click.Choice(list(SHAPES)), help="Random weights.  [default: the default model's own]")
@click.option("--dtype", "dtypes", type=click.Choice(DTYPES), multiple=True, default=["auto"])
@click.option("--attention", "attentions", type=click.Choice(ATTENTIONS), multiple=True, default=ATTENTIONS[:1])
@click.option("--cached", type=int, help="Tokens that the warm first token hits.  [default: 1024, or 8192 on a GPU]")
@click.option("--batch", type=click.IntRange(4), help="Sequences that decode at once.  [default: 8, or 64 on a GPU]")
@click.option("--rounds", default=7)
@click.option("--continuous/--no-continuous", default=True, help="Also time transformers' continuous batching.")
@click.option("--cpu-time", is_flag=True, help="Use one thread and count its CPU time, for a machine that is shared.")
def main(
    device_name: str,
    shape: str | None,
    dtypes: tuple[str, ...],
    attentions: tuple[str, ...],
    cached: int | None,
    batch: int | None,
    rounds: int,
    continuous: bool,
    cpu_time: bool,
) -> None:
    if cpu_time:
        torch.set_num_threads(1)
        # Continuous batching tells only the time of day.
        Bench.clock, continuous = time.process_time, False
    warnings.simplefilter("ignore", FutureWarning)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        device = pick_device(device_name)
    except UserError as error:
        raise click.UsageError(str(error)) from error
    name = (
        torch.cuda.get_device_name(device) if device.type == "cuda" else f"{device}, {torch.get_num_threads()} threads"
    )
    usual_cached, usual_batch = (PREFIX, 8) if device.type == "cpu" else (8192, 64)
    passed = True
    for dtype, attention in itertools.product((pick_dtype(dtype, device) for dtype in dtypes), attentions):
        print(
            f"{shape or DEFAULT_MODEL} in {dtype} on {name}, with torch {torch.__version__} and {attention} attention"
        )
        try:
            sizes = (rounds, cached or usual_cached, batch or usual_batch)
            passed &= report(Bench(load(shape, device, dtype), *sizes, attention), continuous)
        except (UserError, RuntimeError) as error:
            passed = check(False, first_line(error))
        # A bench's parts refer to each other, and the next weights need the room.
        release_memory(device)
    print("Every check passed." if passed else "A check FAILED.")
    sys.exit(not passed)


if __name__ == "__main__":
    main()
