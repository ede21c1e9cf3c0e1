"""An analysis from start to end: encode the log, serve each prompt, and sum up."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from engine import events as ev
from engine.cache.keys import KeyChain
from engine.config import EngineConfig
from engine.errors import RequestError, UserError
from inspector.analysis.leading_miss import LeadingBlocks
from inspector.analysis.replay import CacheOptions, Replay, Served
from inspector.analysis.result import Analysis, Outcome
from inspector.analysis.shared_prefixes import PrefixCounter
from inspector.logs.encoded import Encoded
from inspector.logs.encoder import Encoder, TextOptions
from inspector.logs.request import Caveat, Log, Skipped
from inspector.wording import loading_text

Progress = Callable[[str], None]

_SHARED_PREFIXES = 5
_OTHER_LENGTH = Caveat(
    "The server counted another number of prompt tokens than we do, so its tokenizer or template differs, or the "
    "prompt changed on its way there. Pass its --model or --chat-template."
)
_OWN_REPLIES = Caveat("--engine generates its own replies, so the logged ones are not cached.", estimate=False)


def predict(log: Log, encoder: Encoder, cache: CacheOptions, progress: Progress = lambda _: None) -> Analysis:
    """Replay the log on a cache. Loads no weights."""
    replay = Replay(cache)
    # A wrong name is an error even where the log holds only token ids.
    if encoder.options != TextOptions():
        encoder.load()

    def serve(prompt: Encoded, chain: KeyChain) -> Served:
        served = replay.serve(prompt, chain)
        _check_context(prompt, encoder)
        return served

    analysis = _serve_all(log, encoder, encoder.encode_all(log.requests), cache, serve, progress)
    return replace(analysis, evictions=replay.evictions)


def measure(
    log: Log, encoder: Encoder, config: EngineConfig, max_tokens: int, progress: Progress = lambda _: None
) -> Analysis:
    """Run the log through the model. With `config.fit_memory`, the pool is sized from the log."""
    # Here, so that a replay does not pay for importing ZeroMQ.
    from engine.process.parent import EngineProcess
    from inspector.analysis.measure import MeasuredRun, blocks_to_keep_all

    def on_loading(event: ev.Loading) -> None:
        progress(loading_text(event))

    def serve(prompt: Encoded, _: KeyChain) -> Served:
        if prompt.request.output:
            encoder.notes.add(_OWN_REPLIES, prompt.request.place)
        return run.serve(prompt)

    with EngineProcess() as process:
        encoder.load()
        prompts = list(encoder.encode_all(log.requests))
        if config.fit_memory:
            context = encoder.tokenizer.spec.context_length
            usable = [p for p in prompts if isinstance(p, Encoded) and p.num_tokens <= (context or p.num_tokens)]
            config = replace(config, num_blocks=blocks_to_keep_all(usable, config.block_size, max_tokens))
        run = MeasuredRun(process, config, max_tokens, on_loading)
        cache = CacheOptions("vllm", config.block_size, run.info.num_blocks)
        analysis = _serve_all(log, encoder, prompts, cache, serve, progress)
    if config.fit_memory and run.evictions:
        analysis.warnings.append(
            f"Memory allowed a pool of {run.info.num_blocks:,} blocks, and this log needs {config.num_blocks:,} to "
            "keep everything, so the rate may be below an unlimited cache's."
        )
    return replace(analysis, evictions=run.evictions, engine=run.info, failure=run.failure)


def _serve_all(
    log: Log,
    encoder: Encoder,
    prompts: Iterable[Encoded | Skipped],
    cache: CacheOptions,
    serve: Callable[[Encoded, KeyChain], Served],
    progress: Progress,
) -> Analysis:
    outcomes: dict[int, Outcome] = {}
    skipped = list(log.skipped)
    leading, prefixes = LeadingBlocks(cache.block_size), PrefixCounter()
    for done, prompt in enumerate(prompts):
        progress(f"Request {done + 1:,} of {len(log.requests):,}")
        if isinstance(prompt, Skipped):
            skipped.append(prompt)
            continue
        chain = prompt.chain(cache.block_size)
        prompt_blocks = len(chain.keys)
        try:
            served = serve(prompt, chain)
        except RequestError as error:
            skipped.append(Skipped(prompt.request.place, str(error)))
            continue
        if prompt.request.reported_prompt_tokens not in (None, prompt.num_tokens):
            encoder.notes.add(_OTHER_LENGTH, prompt.request.place)
        first_block = chain.block_tokens(0) if chain.keys else ()
        miss = leading.explain(chain.root, first_block, prompt.num_tokens, served.cached_tokens)
        leading.cached(prompt.index, chain.root, first_block)
        prefixes.add(prompt.index, chain.keys[:prompt_blocks])
        outcomes[prompt.index] = Outcome(prompt, served.cached_tokens, miss, served.ttft_ms)
    if not outcomes:
        first = skipped[len(log.skipped)]
        raise UserError(f"No request could be used. {first.place}: {first.reason}")
    files = [given.file for given in log.inputs]
    return Analysis(
        model=encoder.options.model_name,
        tokenizer=encoder.tokenizer.name if any(map(encoder.tokenizes, log.requests)) else None,
        cache=cache,
        inputs=log.inputs,
        by_time=log.by_time,
        outcomes=dict(sorted(outcomes.items())),
        shared_prefixes=prefixes.most_shared(_SHARED_PREFIXES),
        skipped=sorted(skipped, key=lambda skip: (files.index(skip.place.file), skip.place.line)),
        warnings=encoder.notes.warnings(),
        estimated=encoder.notes.estimated,
    )


def _check_context(prompt: Encoded, encoder: Encoder) -> None:
    # Logged ids may come from any model, so the default one's context says nothing about them.
    if encoder.tokenizes(prompt.request) or encoder.options.names_tokenizer:
        context = encoder.tokenizer.spec.context_length
        if context and prompt.num_tokens > context:
            text = (
                f"Longer than the context of {encoder.tokenizer.name}, {context:,} tokens. They are counted, though "
                "that model would refuse them. If your server runs another, pass its --model."
            )
            encoder.notes.add(Caveat(text, estimate=False), prompt.request.place)
