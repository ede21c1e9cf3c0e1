"""Runs prompts through the real model, one at a time, and measures their first-token times."""

import math
from collections.abc import Callable, Iterator, Sequence

from msgspec.structs import replace

from engine import events as ev
from engine.cache.keys import blocks_for
from engine.cache.spec import CacheSpec
from engine.commands import Start
from engine.config import EngineConfig, SamplingParams
from engine.errors import RequestError, UserError
from engine.process.parent import EngineProcess
from inspector.analysis.budget import Budget
from inspector.analysis.result import Analysis
from inspector.analysis.run import analyze_outcomes, with_keys
from inspector.config.choice import Choice, pricing_for
from inspector.config.inputs import engine_config, text_options
from inspector.config.settings import Settings
from inspector.diagnosis.miss_report import Eviction
from inspector.logs.log import Log
from inspector.logs.request import Caveat, Skipped
from inspector.predict.blocks.deployment import Deployment
from inspector.predict.keys import KeyedRequest
from inspector.predict.protocol import Admitted, BlocksChanged, Finished, Outcome
from inspector.prompts.encoder import Encoder
from inspector.prompts.prices import Counts
from inspector.prompts.tokenized import TokenizedRequest
from inspector.runtime.wording import WHOLE_WINDOWS, loading_text

_OWN_REPLIES = Caveat("--engine generates its own replies, so the logged ones are not cached.", estimate=False)


def analyze_on_engine(log: Log, settings: Settings, max_tokens: int, budget: Budget) -> Analysis:
    """Unless the user sized the pool, it is sized from the log."""
    log.check_has_prompts("Leave out --engine for a report from its usage.")
    log, config, progress = log.in_memory(), engine_config(settings, log), budget.progress
    encoder = Encoder(text_options(settings), log, use_server_ids=False)
    for request in log.requests:
        if request.output:
            encoder.notes.add(_OWN_REPLIES, request.place)
    with EngineProcess() as process:
        encoder.load()
        prompts = list(encoder.encode_all(replace(request, output=None, duration=None) for request in log.requests))
        if config.fit_memory:
            context = encoder.tokenizer.spec.context_length or math.inf
            usable = [p for p in prompts if isinstance(p, TokenizedRequest) and p.num_tokens <= context]
            config = replace(config, num_blocks=blocks_to_keep_all(usable, config.block_size, max_tokens))
        run = MeasuredRun(process, config, max_tokens, lambda event: progress(loading_text(event)))
        deployment = Deployment(CacheSpec(config.block_size, run.info.num_blocks))
        outcomes: list[Outcome] = []
        skipped: list[Skipped] = []
        # The engine refuses what does not fit, and says whether its pool or its context is too small.
        for done, keyed in enumerate(with_keys(prompts, deployment.with_blocks(None), skipped), 1):
            progress(f"Running {done:,} of {len(prompts):,}")
            try:
                outcomes += run.serve(keyed)
            except RequestError as error:
                skipped.append(Skipped(keyed.prompt.request.place, str(error), keyed.prompt.index))
    caveats = [Caveat(WHOLE_WINDOWS, estimate=False)] if run.info.has_windows else []
    pricing = pricing_for(settings, deployment, list(log.representatives))
    choice = Choice(log, deployment, encoder, pricing, caveats, settings.group_by)
    analysis = analyze_outcomes(choice, outcomes, skipped, budget, is_replayed=False)
    warnings = list(analysis.warnings)
    if config.fit_memory and analysis.evicted_blocks:
        warnings.append(
            f"Memory allowed a pool of {run.info.num_blocks:,} blocks, and this log needs {config.num_blocks:,} to "
            "keep everything, so the rate may be below an unlimited cache's."
        )
    return replace(analysis, warnings=warnings, engine=run.info, failure=run.failure)


def blocks_to_keep_all(prompts: Sequence[TokenizedRequest], block_size: int, max_tokens: int) -> int:
    """A pool this large never evicts while it serves these prompts."""
    keys: set[bytes] = set()
    # The block that is being filled.
    extra = 1
    for prompt in prompts:
        chain = prompt.chain(block_size)
        # A prompt that ends on a block edge computes its last block again, as a second copy.
        if prompt.num_tokens % block_size == 0 and chain.keys[-1] in keys:
            extra += 1
        extra += blocks_for(max_tokens - 1, block_size)
        keys.update(chain.keys)
    return len(keys) + extra


class MeasuredRun:
    def __init__(
        self,
        process: EngineProcess,
        config: EngineConfig,
        max_tokens: int,
        on_loading: Callable[[ev.Loading], None],
    ) -> None:
        self.failure: str | None = None
        self._process = process
        self._sampling = SamplingParams(max_tokens=max_tokens)
        self._events = self._receive()
        # By block, its request's key for it. The engine's own keys differ for a trace, or for a log's other models.
        self._key_of: dict[int, int] = {}
        self._served = 0
        process.send(Start(config))
        while not isinstance(event := next(self._events), ev.Ready):
            if isinstance(event, ev.Loading):
                on_loading(event)
        self.info = event

    def serve(self, keyed: KeyedRequest) -> list[Outcome]:
        """Once the engine has ended, each request is refused, so that what was measured is still reported."""
        if self.failure:
            raise RequestError("Not run, as the engine had ended.")
        try:
            return self._serve(keyed)
        except RequestError:
            raise
        except UserError as error:
            self.failure = f"At {keyed.prompt.request.place}: {error}"
            raise RequestError(str(error)) from error

    def _serve(self, keyed: KeyedRequest) -> list[Outcome]:
        self._process.send(keyed.prompt.submit(self._sampling, self.info.model))
        cached_tokens, ttft_ms, evicted, keys = 0, None, list[int](), keyed.keys(self.info.block_size)
        while not isinstance(event := next(self._events), ev.RequestFinished):
            match event:
                case ev.RequestAdmitted():
                    cached_tokens = event.cached_tokens
                case ev.TokenGenerated() if ttft_ms is None:
                    ttft_ms = event.elapsed_ms
                case ev.BlocksStored():
                    # The blocks of the engine's own reply get keys that no prompt has.
                    self._key_of |= {
                        c.block: keys[c.position] if c.position < len(keys) else -1 - c.block for c in event.blocks
                    }
                case ev.BlocksEvicted():
                    evicted += map(self._key_of.pop, event.blocks)
        if ttft_ms is None:
            raise RequestError(event.message)
        arrival, self._served = self._served, self._served + 1
        return [
            Admitted(keyed, Counts(keyed.prompt.num_tokens, cached_tokens), arrival, keys=keys, ttft_ms=ttft_ms),
            BlocksChanged(evicted, Eviction(keyed.prompt.index)),
            Finished(keyed, arrival),
        ]

    def _receive(self) -> Iterator[ev.Event]:
        while True:
            for batch in self._process.receive(timeout=0.2):
                for event in batch.events:
                    if isinstance(event, ev.Failed):
                        raise UserError(event.message)
                    yield event
