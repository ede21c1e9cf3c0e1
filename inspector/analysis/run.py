"""An analysis from start to end: encode the log, serve each prompt, and sum up."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from engine import events as ev
from engine.cache.keys import KeyChain
from engine.cache.pool import BlockPool
from engine.config import EngineConfig
from engine.errors import RequestError, UserError
from inspector.analysis.leading_miss import LeadingBlocks
from inspector.analysis.replay import Served, chain_of, replay
from inspector.analysis.result import Analysis, Outcome
from inspector.analysis.shared_prefixes import PrefixCounter
from inspector.logs.encoder import Encoded, Encoder, TextOptions
from inspector.logs.request import Log, Skipped, Tokens
from inspector.wording import count, loading_text

Progress = Callable[[str], None]

_SHARED_PREFIXES = 5


def predict(
    log: Log, encoder: Encoder, block_size: int, num_blocks: int | None, progress: Progress = lambda _: None
) -> Analysis:
    """Replay the log on the block pool. Loads no weights."""
    pool = BlockPool(block_size, num_blocks)
    # A wrong name is an error even where the log holds only token ids.
    if encoder.options != TextOptions():
        encoder.load()
    prompts = encoder.encode_all(log.requests)
    analysis = _serve_all(log, encoder, prompts, block_size, lambda p, chain: replay(pool, p, chain), progress)
    warnings = analysis.warnings + _past_context(analysis, encoder)
    return replace(analysis, num_blocks=num_blocks, evictions=pool.evictions, warnings=warnings)


def measure(
    log: Log, encoder: Encoder, config: EngineConfig, max_tokens: int, progress: Progress = lambda _: None
) -> Analysis:
    """Run the log through the model. With `config.fit_memory`, the pool is sized from the log."""
    # Here, so that a replay does not pay for importing ZeroMQ.
    from engine.process.parent import EngineProcess
    from inspector.analysis.measure import MeasuredRun, blocks_to_keep_all

    def on_loading(event: ev.Loading) -> None:
        progress(loading_text(event))

    with EngineProcess() as process:
        encoder.load()
        prompts = list(encoder.encode_all(log.requests))
        if config.fit_memory:
            usable = [prompt for prompt in prompts if isinstance(prompt, Encoded)]
            config = replace(config, num_blocks=blocks_to_keep_all(usable, config.model, config.block_size, max_tokens))
        run = MeasuredRun(process, config, max_tokens, on_loading)
        analysis = _serve_all(log, encoder, prompts, config.block_size, lambda p, _: run.serve(p), progress)
    warnings = list(analysis.warnings)
    if config.fit_memory and run.evictions:
        warnings.append(
            f"Memory allowed a pool of {run.info.num_blocks:,} blocks, and this log needs {config.num_blocks:,} to "
            "keep everything, so the rate may be below an unlimited cache's."
        )
    return replace(
        analysis, num_blocks=run.info.num_blocks, evictions=run.evictions, engine=run.info, warnings=warnings
    )


def _serve_all(
    log: Log,
    encoder: Encoder,
    prompts: Iterable[Encoded | Skipped],
    block_size: int,
    serve: Callable[[Encoded, KeyChain], Served],
    progress: Progress,
) -> Analysis:
    model = encoder.options.model_name
    outcomes: dict[int, Outcome] = {}
    skipped = list(log.skipped)
    leading, prefixes = LeadingBlocks(block_size), PrefixCounter()
    for done, prompt in enumerate(prompts):
        progress(f"Request {done + 1:,} of {len(log.requests):,}")
        if isinstance(prompt, Skipped):
            skipped.append(prompt)
            continue
        chain = chain_of(prompt, model, block_size)
        try:
            served = serve(prompt, chain)
        except RequestError as error:
            skipped.append(Skipped(prompt.request.place, str(error)))
            continue
        miss = leading.observe(prompt.index, chain.root, prompt.token_ids, served.cached_tokens)
        prefixes.add(prompt.index, chain.keys)
        outcomes[prompt.index] = Outcome(prompt, served.cached_tokens, miss, served.ttft_ms)
    if not outcomes:
        raise UserError(f"No request could be used. {skipped[-1].place}: {skipped[-1].reason}")
    return Analysis(
        model=model,
        block_size=block_size,
        num_blocks=None,
        outcomes=outcomes,
        shared_prefixes=prefixes.most_shared(_SHARED_PREFIXES),
        evictions=0,
        skipped=sorted(skipped, key=lambda skip: (skip.place.file, skip.place.line)),
        warnings=[f"{count(requests, 'request')}: {note}" for note, requests in encoder.notes.items()],
        estimated=encoder.estimated,
        engine=None,
    )


def _past_context(analysis: Analysis, encoder: Encoder) -> list[str]:
    outcomes = analysis.outcomes.values()
    # Ready-made ids may come from any model, so the default one's context says nothing about them.
    if not encoder.options.model and all(isinstance(o.prompt.request.prompt, Tokens) for o in outcomes):
        return []
    context = encoder.tokenizer.spec.context_length
    long = [outcome for outcome in outcomes if context and outcome.prompt_tokens > context]
    if not long:
        return []
    return [
        f"{count(len(long), 'request')}: Longer than the context of {analysis.model}, {context:,} tokens (the first "
        f"is {long[0].prompt.request.place}). Counted here, though that model would refuse. Pass your server's --model."
    ]
