"""The engine against stock transformers on the same weights, in turns: logits, first tokens, and decoding.

With --shape, the weights are random and no network is needed. On a GPU:

    python benchmarks/engine_speed.py --device cuda --shape 8b --dtype float32 --dtype bfloat16 --cached 8192 --batch 64
"""

import copy
import gc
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
from typing import Any

import click
import tokenizers
import torch
import transformers

from engine import events as ev
from engine.cache.keys import blocks_for
from engine.commands import Submit
from engine.config import EngineConfig, SamplingParams
from engine.core import Engine
from engine.defaults import ATTENTIONS, DEFAULT_MODEL
from engine.hub import fetch_weights
from engine.model.attention import ATTENTION_NAME
from engine.model.decode import plan_decodes
from engine.model.few_rows import FewRowsLinear, swap_linears
from engine.model.flex import plan_flex
from engine.model.kernels import LayerKind, Span
from engine.model.plan import StepPlan
from engine.model.runner import ModelRunner
from engine.process.stream import Publisher, Subscriber
from engine.text.tokenizer import Tokenizer, TokenizerSpec

# Hidden size, MLP size, layers, heads, KV heads and vocabulary of a Llama.
SHAPES = {
    "tiny": (64, 128, 2, 4, 2, 512),
    "1b": (2048, 8192, 16, 32, 8, 128_256),
    "8b": (4096, 14_336, 32, 32, 8, 128_256),
}
PREFIX, NEW, STEPS = 1024, 32, 12
# Of the logits' spread. In 16 bits the order of sums alone moves them this much.
TOLERANCE = {"float32": 1e-3, "bfloat16": 0.25, "float16": 0.05}


def load(shape: str | None, device: str, dtype: str) -> transformers.PreTrainedModel:
    kind, auto = getattr(torch, dtype), transformers.AutoModelForCausalLM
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
    def __init__(
        self, model: transformers.PreTrainedModel, rounds: int, cached: int, batch: int, attention: str
    ) -> None:
        self.model, self.rounds, self.rng, self.ids = model, rounds, random.Random(0), itertools.count(1)
        self.cached, self.batch = cached, batch
        self.config = EngineConfig(num_blocks=cached // 16 + 2 * batch + 300, max_running=batch, attention=attention)
        model.set_attn_implementation(ATTENTION_NAME)
        self.runner = ModelRunner(model, self.config)
        self.runner.start()
        backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, "a"))
        self.tokenizer = Tokenizer("none", TokenizerSpec(backend.to_str(), {}, {}, None))
        self.publish: Callable[[ev.Batch], None] | None = None
        self.engine = Engine(
            self.config, self.runner, self.tokenizer, lambda batch: self.publish and self.publish(batch)
        )
        self.prefix = self.tokens(PREFIX)

    def tokens(self, count: int) -> list[int]:
        return self.rng.choices(range(3, min(self.runner.vocab_size, 30_000)), k=count)

    def timed(self, work: Callable[[], object]) -> float:
        started = time.perf_counter()
        work()
        if self.model.device.type != "cpu":
            torch.accelerator.synchronize()
        return time.perf_counter() - started

    def in_turns(self, *measures: Callable[[], float], more: int = 1) -> list[float]:
        """After one round to warm up. What is quick gets `more` times the rounds.

        The first measure's median, and each other's by its median ratio to the first: a shared machine's speed drifts.
        """
        rounds = [[measure() for measure in measures] for _ in range(self.rounds * more + 1)][1:]
        first = median(times[0] for times in rounds)
        return [first * median(times[at] / times[0] for times in rounds) for at in range(len(measures))]

    @contextmanager
    def stock(self) -> Iterator[None]:
        swapped = any(isinstance(module, FewRowsLinear) for module in self.model.modules())
        swap_linears(self.model, FewRowsLinear, torch.nn.Linear)
        self.model.set_attn_implementation("sdpa")
        with torch.no_grad():
            yield
        if swapped:
            swap_linears(self.model)
        self.model.set_attn_implementation(ATTENTION_NAME)

    def forward(self, rows: list[list[int]], cache: object = None) -> transformers.utils.ModelOutput:
        with torch.inference_mode():
            return self.model(torch.tensor(rows, device=self.model.device), past_key_values=cache, logits_to_keep=1)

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
        with self.stock():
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

        with self.stock():
            own = copy.deepcopy(cache)
            own.batch_repeat_interleave(batch)
            return self.timed(loop)

    def continuous_decode(self) -> float:
        """From the moment that every sequence has its first token."""
        generation = transformers.GenerationConfig(max_new_tokens=STEPS + 1, do_sample=False, eos_token_id=-1)
        paging = transformers.ContinuousBatchingConfig(num_blocks=56 + self.batch, max_batch_tokens=2048)
        with (
            self.stock(),
            self.model.continuous_batching_context_manager(generation, continuous_batching_config=paging) as manager,
        ):
            manager.get_result(manager.add_request([*self.prefix, 5], max_new_tokens=2), 600)

            def measure() -> float:
                manager.add_requests([self.prefix + self.tokens(4) for _ in range(self.batch)], record_timestamps=True)
                stamps = [manager.get_result(timeout=600).timestamps for _ in range(self.batch)]
                return max(own[-1] for own in stamps) - max(own[0] for own in stamps)

            [seconds] = self.in_turns(measure)
        return seconds

    def planning(self, shared: int, own: int) -> float:
        """Of a decoding step, with its indexes and masks on the device. It reads no KV, so the pool is tiny."""
        free = self.rng.sample(range(10_000), 10_000)
        kv, prefix = self.runner.kv.new_zeros(1, 2, len(free), 16, 1, 1), [free.pop() for _ in range(shared // 16)]
        ends = [shared + own - self.rng.randrange(32) for _ in range(64)]
        tables = [prefix + [free.pop() for _ in range(blocks_for(end - shared, 16))] for end in ends]
        spans = [Span(row, tables[row], end - 1, end) for row, end in enumerate(ends)]
        planner = partial(plan_flex, batch_size=64) if self.config.attention == "flex" else plan_decodes

        def plan() -> None:
            step = StepPlan(kv, spans, planner)
            step.clear_new_blocks()
            step.attentions(LayerKind(groups=4))

        return self.timed(plan)

    def logits_error(self) -> float:
        """Cold, warm, packed and decoding, as a share of the logits' spread."""
        rows, forward = [], self.runner.forward

        def watched(chunks: list) -> torch.Tensor:
            logits = forward(chunks)
            sampled = (list(chunk.sequence.chain.token_ids) for chunk in chunks if chunk.samples)
            rows.extend(zip(sampled, logits.float(), strict=True))
            return logits

        shared, self.runner.forward = self.tokens(100), watched
        for prompts in ([shared], [shared + self.tokens(7), shared + self.tokens(3), self.tokens(20), self.tokens(27)]):
            self.start(prompts, 2)
            self.drain()
        del self.runner.forward
        with self.stock():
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


def report(bench: Bench, continuous: bool) -> None:
    def sharing() -> list[list[int]]:
        return [bench.prefix + bench.tokens(4) for _ in range(bench.batch)]

    def cold() -> float:
        bench.engine.pool.clear()
        return bench.first_token(bench.prefix + bench.tokens(NEW))

    def show(what: str, ratio: float, **seconds: float) -> None:
        print(f"  {what}: {ratio:.3g}x ({', '.join(f'{name} {s * 1000:,.1f} ms' for name, s in seconds.items())})")

    ours, stock = bench.in_turns(cold, bench.stock_first_token)
    show(f"cold prefill of {PREFIX + NEW}, speed", stock / ours, ours=ours, stock=stock)
    warm, floor = bench.in_turns(
        *(lambda p=p: bench.first_token(p + bench.tokens(NEW)) for p in (bench.tokens(bench.cached), [])), more=5
    )
    show(f"first token with {bench.cached} cached and {NEW} new, time", warm / floor, ours=warm, floor=floor)
    with bench.stock():
        short, long = (bench.forward([tokens]).past_key_values for tokens in (bench.tokens(NEW), bench.prefix))
    ours, stock = bench.in_turns(
        lambda: bench.decode([bench.tokens(NEW)]), lambda: bench.stock_decode(short, 1), more=4
    )
    show(f"decoding one for {STEPS} steps, speed", stock / ours, ours=ours, stock=stock)
    ours, stock = bench.in_turns(lambda: bench.decode(sharing()), lambda: bench.stock_decode(long, bench.batch))
    peers = {"stock": stock, **({"continuous": bench.continuous_decode()} if continuous else {})}
    show(f"decoding {bench.batch} that share {PREFIX}, speed", min(peers.values()) / ours, ours=ours, **peers)

    for shared, own in ((8192, 40), (0, 2048)):
        seconds = median(bench.planning(shared, own) for _ in range(10 * bench.rounds))
        print(f"  planning a step of 64 with {shared} shared tokens and {own} of their own: {seconds * 1000:.2f} ms")

    def with_events() -> float:
        with bench.events_on():
            return bench.decode(sharing())

    on, off = bench.in_turns(with_events, lambda: bench.decode(sharing()), more=3)
    show("the same with events and a subscriber, time", on / off, on=on, off=off)


@click.command(help=__doc__)
@click.option("--device", default="cpu")
@click.option("--shape", type=click.Choice(list(SHAPES)), help="Random weights.  [default: the default model's own]")
@click.option("--dtype", "dtypes", type=click.Choice(list(TOLERANCE)), multiple=True, default=["float32"])
@click.option("--cached", default=PREFIX, help="Tokens that the warm first token finds in the cache.")
@click.option("--batch", type=click.IntRange(4), default=8, help="Sequences that decode on one prefix.")
@click.option("--attention", type=click.Choice(ATTENTIONS), default=ATTENTIONS[0])
@click.option("--rounds", default=7)
@click.option("--continuous/--no-continuous", default=True, help="Also time transformers' continuous batching.")
def main(device: str, shape: str | None, dtypes: tuple[str, ...], continuous: bool, **options: Any) -> None:
    warnings.simplefilter("ignore", FutureWarning)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    name = (
        torch.cuda.get_device_name(device)
        if device.startswith("cuda")
        else f"{device}, {torch.get_num_threads()} threads"
    )
    wrong = False
    for dtype in dtypes:
        bench = Bench(load(shape, device, dtype), **options)
        error = bench.logits_error()
        wrong |= not error < TOLERANCE[dtype]
        print(f"{shape or DEFAULT_MODEL} in {dtype} on {name}: logits are off by {error:.1e} of their spread")
        report(bench, continuous)
        # Its parts refer to each other, and the next weights need the room.
        del bench
        gc.collect()
    sys.exit("The logits differ from stock transformers'." if wrong else 0)


if __name__ == "__main__":
    main()
