"""The engine: takes requests, steps the model, and reports everything as events."""

import random
import time
from collections.abc import Callable
from typing import Protocol

from engine import events as ev
from engine.cache.keys import KeyChain, pack, root_key
from engine.cache.pool import BlockPool
from engine.cache.spec import CacheSpec
from engine.commands import Submit
from engine.config import BUSY_BATCH_TOKENS, EngineConfig
from engine.errors import RequestError, WorkError, first_line, is_out_of_memory
from engine.generation import Generation
from engine.scheduler import Chunk, Limits, Scheduler
from engine.text.reply import ReplyStream
from engine.text.tokenizer import Tokenizer


class Runner(Protocol):
    """What the engine needs of a model. A protocol, so that this module imports no torch."""

    info: ev.Ready
    vocab_size: int
    eos_token_ids: frozenset[int]

    def run(self, chunks: list[Chunk[Generation]]) -> list[int]:
        """Compute the chunks' KV, and return the next token of each one that samples."""


def _packed(token_ids: tuple[int, ...]) -> bytes:
    try:
        return pack(token_ids)
    except OverflowError:
        # The request is refused next, with the id that is at fault.
        return b""


class Engine:
    def __init__(
        self, config: EngineConfig, runner: Runner, tokenizer: Tokenizer, publish: Callable[[ev.Batch], None]
    ) -> None:
        self.info = runner.info
        self._runner = runner
        self._tokenizer = tokenizer
        self._publish = publish
        self._pending: list[ev.Event] = [self.info]
        self._emit = self._pending.append
        self._steps = 0
        # Why the model cannot be used any more.
        self._failure: str | None = None
        self._sequences: dict[int, Generation] = {}
        self.pool = BlockPool(CacheSpec(self.info.block_size, self.info.num_blocks), self._emit)
        limits = Limits(config.max_running, config.max_batch_tokens, min(config.max_batch_tokens, BUSY_BATCH_TOKENS))
        self._scheduler = Scheduler[Generation](self.pool, limits, self._emit, self._admitted)
        self._eos_token_ids = runner.eos_token_ids | tokenizer.eos_token_ids
        self.flush()

    @property
    def busy(self) -> bool:
        return bool(self._sequences)

    @property
    def only_decoding(self) -> bool:
        """Whether every request has had its first token."""
        return all(sequence.output for sequence in self._sequences.values())

    def submit(self, request: Submit, arrived: float | None = None) -> None:
        """Queue a request, or refuse it with an event. `arrived` is on the monotonic clock."""
        if request.request in self._sequences:
            raise ValueError(f"Request {request.request} is still in the engine.")
        queued = ev.RequestQueued(request.request, _packed(request.token_ids), request.salt or None, request.namespace)
        self._emit(queued)
        try:
            self._check(request)
        except RequestError as error:
            self._emit(ev.RequestFinished(request.request, "refused", str(error)))
            return
        sequence = Generation(
            request.request,
            self.chain_of(request),
            len(request.token_ids),
            queued=queued,
            sampling=request.sampling,
            reply=ReplyStream(self._tokenizer, request.sampling.stop),
            rng=random.Random(request.sampling.seed),
            arrived=time.monotonic() if arrived is None else arrived,
        )
        self._sequences[sequence.id] = sequence
        self._scheduler.add(sequence)

    def chain_of(self, request: Submit) -> KeyChain:
        root = root_key(self.info.model, request.namespace, request.salt)
        return KeyChain(root, self.info.block_size, request.token_ids)

    def cancel(self, request: int) -> None:
        """Does nothing for a request that has ended: a cancel can cross its last token."""
        if sequence := self._sequences.get(request):
            self._finish(sequence, "cancelled")

    def step(self) -> None:
        """Raises WorkError once the model has failed for good."""
        if self._failure:
            raise WorkError(self._failure)
        chunks = self._scheduler.schedule()
        if chunks:
            self._steps += 1
            # Before the forward pass, so that a viewer sees the match while the prefill runs.
            self.flush()
            self._compute(chunks)
        self.flush()

    def flush(self, *, even_if_empty: bool = False) -> None:
        if self._pending or even_if_empty:
            self._publish(ev.Batch(time.time(), self._steps, tuple(self._pending)))
            self._pending.clear()

    def publish_snapshot(self) -> None:
        self.flush()
        requests = tuple(
            ev.ActiveRequest(s.queued, s.admitted, tuple(s.table.blocks if s.table else ()), tuple(s.output))
            for s in self._sequences.values()
        )
        pool = self.pool
        self._emit(ev.Snapshot(self.info, pool.contents(), tuple(pool.free_order()), requests, pool.evictions))
        self.flush()

    def _check(self, request: Submit) -> None:
        request.sampling.check()
        tokens, vocab_size = request.token_ids, self._runner.vocab_size
        if not tokens:
            raise RequestError("The prompt is empty.")
        if len(tokens) > self.info.context_length:
            raise RequestError(
                f"The prompt has {len(tokens):,} tokens, past the model's context of "
                f"{self.info.context_length:,}. Shorten it, or pass a --model with a longer context."
            )
        self.pool.spec.check_fits(len(tokens))
        unknown = next((token for token in tokens if not 0 <= token < vocab_size), None)
        if unknown is not None:
            raise RequestError(
                f"Token id {unknown} is outside the model's vocabulary of {vocab_size:,}. "
                "Pass the --model that the ids came from."
            )

    def _admitted(self, sequence: Generation) -> None:
        admitted = ev.RequestAdmitted(sequence.id, sequence.num_computed, (time.monotonic() - sequence.arrived) * 1000)
        sequence.admitted = sequence.admitted or admitted
        self._emit(admitted)

    def _compute(self, chunks: list[Chunk[Generation]]) -> None:
        try:
            tokens = self._runner.run(chunks)
        except RequestError as error:
            self._fail_step(chunks, str(error))
            return
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise self._stop(error) from error
            self._fail_step(chunks, f"The model's step failed: {first_line(error)}")
            return
        sampled = [chunk.sequence for chunk in chunks if chunk.samples]
        for sequence, token in zip(sampled, tokens, strict=True):
            self._append(sequence, token)

    def _fail_step(self, chunks: list[Chunk[Generation]], message: str) -> None:
        # All keys go before any block is released: a chunk may have hit what another was to compute.
        for chunk in chunks:
            self.pool.discard(chunk.table, chunk.start)
        for chunk in chunks:
            self._finish(chunk.sequence, "error", message)

    def _stop(self, error: Exception) -> WorkError:
        """After most CUDA errors, each later call in the process fails too, and the pool's contents are unknown."""
        self._failure = (
            f"The model failed on {self.info.device}, and the engine has stopped: {first_line(error).rstrip('.')}. "
            "Start the program again. If it fails again, try another --device or --dtype."
        )
        for sequence in list(self._sequences.values()):
            self._finish(sequence, "error", self._failure)
        self.flush()
        return WorkError(self._failure)

    def _append(self, sequence: Generation, token: int) -> None:
        sampling, info = sequence.sampling, self.info
        sequence.extend((token,))
        stop_token = token in sampling.stop_token_ids or (token in self._eos_token_ids and not sampling.ignore_eos)
        text = "" if stop_token else sequence.reply.add(token)
        reason: ev.FinishReason | None = None
        message = ""
        if stop_token or sequence.reply.stopped:
            reason = "stop"
        elif len(sequence.output) + 1 >= sampling.max_tokens:
            reason = "length"
        elif sequence.num_tokens > info.context_length:
            reason, message = "length", "The reply reached the end of the model's context."
        elif sequence.num_tokens > info.num_blocks * info.block_size:
            reason, message = "length", "The reply filled the whole pool. Raise --num-blocks."
        if reason:
            text += sequence.reply.finish()
        generated = ev.TokenGenerated(sequence.id, token, text, (time.monotonic() - sequence.arrived) * 1000)
        sequence.output.append(generated)
        self._emit(generated)
        if reason:
            self._finish(sequence, reason, message)

    def _finish(self, sequence: Generation, reason: ev.FinishReason, message: str = "") -> None:
        self._scheduler.remove(sequence)
        del self._sequences[sequence.id]
        self._emit(ev.RequestFinished(sequence.id, reason, message))
