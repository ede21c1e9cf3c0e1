"""An analysis from start to end: encode the log, replay it, diagnose each prompt, and try the fixes."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from engine.cache.keys import matchable_blocks
from engine.errors import RequestError, UserError
from inspector.analysis.cache_findings import cache_findings, short_prefix_tokens
from inspector.analysis.capacity import capacity
from inspector.analysis.exposure import exposures
from inspector.analysis.fixes import FixEvaluator
from inspector.analysis.ledger import ledgers
from inspector.analysis.prompt_findings import prompt_findings
from inspector.analysis.result import Analysis, Finding, Outcome, RouterResult
from inspector.analysis.shared_prefixes import most_shared
from inspector.diagnosis.cause import Kind
from inspector.diagnosis.diagnoser import Diagnoser, Diagnosis
from inspector.logs.request import Caveat, Log, Skipped
from inspector.prompts.encoder import Encoder, TextOptions
from inspector.prompts.tokenized import TokenizedRequest
from inspector.simulation.replay import CacheOptions, Jobs, replay
from inspector.simulation.routing import ROUTERS, Job

Progress = Callable[[str], None]

_PROGRESS_STEP = 16
_OTHER_LENGTH = Caveat(
    "The server counted another number of prompt tokens than we do, so its tokenizer or template differs, or the "
    "prompt changed on its way there. Pass its --model or --chat-template."
)


class Measured(Struct, frozen=True):
    """What a model's run gave for one request."""

    cached_tokens: int
    ttft_ms: float


def quiet(_: str) -> None:
    """Shows no progress."""


def predict(log: Log, encoder: Encoder, cache: CacheOptions, progress: Progress = quiet) -> Analysis:
    """Replay the log on a cache. Loads no weights."""
    # A wrong name is an error even where the log holds only token ids.
    if encoder.options != TextOptions():
        encoder.load()
    return analyse(log, encoder, encoder.encode_all(log.requests), cache, {}, progress)


def analyse(
    log: Log,
    encoder: Encoder,
    prompts: Iterable[TokenizedRequest | Skipped],
    cache: CacheOptions,
    measured: Mapping[int, Measured],
    progress: Progress,
) -> Analysis:
    jobs, diagnoses, skipped = _admit(log, encoder, prompts, cache, progress)
    progress("Replaying")
    size, run = cache.block_size, replay(jobs, cache)
    cached = [measured[job.prompt.index].cached_tokens for job in jobs] if measured else run.cached_tokens
    outcomes = [
        Outcome(
            prompt=job.prompt,
            replica=run.routes[at],
            cached_tokens=cached[at],
            leading_miss=not cached[at] and matchable_blocks(job.prompt.num_tokens, size) > 0,
            ledger=ledger,
            diagnosis=diagnoses[at],
            evicted_by=run.evictors[at] if ledger.evicted else None,
            ttft_ms=measured[job.prompt.index].ttft_ms if measured else None,
        )
        for at, (job, ledger) in enumerate(zip(jobs, ledgers(jobs, run.routes, cached, diagnoses, size), strict=True))
    ]
    prefixes = most_shared({j.prompt.index: j.chain.keys for j in jobs}, [j.prompt.num_tokens // size for j in jobs])
    curve, routers = capacity(jobs, run.routes, cache), _routers(jobs, cache)

    progress("Trying fixes")
    evaluator = FixEvaluator(jobs, [diagnosis.application for diagnosis in diagnoses], encoder, cache)
    findings, after_fixes, fixed = prompt_findings(outcomes, evaluator)
    findings += cache_findings(outcomes, jobs, cache, curve, routers)
    findings.sort(key=lambda finding: -finding.lost_tokens)
    files = [given.file for given in log.inputs]
    return Analysis(
        model=encoder.options.model_name,
        tokenizer=encoder.tokenizer.name if any(map(encoder.tokenizes, log.requests)) else None,
        cache=cache,
        inputs=log.inputs,
        by_time=log.by_time,
        outcomes={o.index: o for o in sorted(_with_causes(outcomes, findings, size), key=lambda o: o.index)},
        evictions=run.evictions,
        shared_prefixes=prefixes,
        capacity=curve,
        routers=routers,
        findings=findings,
        hit_rate_after_fixes=after_fixes,
        fixed=fixed,
        exposures=exposures(outcomes, jobs, size, encoder.quote),
        skipped=sorted(skipped, key=lambda skip: (files.index(skip.place.file), skip.place.line)),
        estimated=encoder.notes.estimated,
        warnings=encoder.notes.warnings(),
    )


def _admit(
    log: Log, encoder: Encoder, prompts: Iterable[TokenizedRequest | Skipped], cache: CacheOptions, progress: Progress
) -> tuple[list[Job], list[Diagnosis], list[Skipped]]:
    jobs, diagnoses, skipped = [], [], []
    diagnoser, maker = Diagnoser(encoder.quote), Jobs(cache)
    for done, prompt in enumerate(prompts):
        if not done % _PROGRESS_STEP:
            progress(f"Request {done + 1:,} of {len(log.requests):,}")
        if isinstance(prompt, Skipped):
            skipped.append(prompt)
            continue
        try:
            job = maker.of(prompt)
        except RequestError as error:
            skipped.append(Skipped(prompt.request.place, str(error)))
            continue
        _check_length(prompt, encoder)
        diagnoses.append(diagnoser.observe(prompt))
        jobs.append(Job(prompt, job.chain, job.total_tokens, diagnoses[-1].conversation))
    if not jobs:
        raise UserError(f"No request could be used. {skipped[0].place}: {skipped[0].reason}")
    return jobs, diagnoses, log.skipped + skipped


def _routers(jobs: Sequence[Job], cache: CacheOptions) -> list[RouterResult]:
    tokens, results = sum(job.prompt.num_tokens for job in jobs), []
    for name in ROUTERS if cache.replicas > 1 else ():
        run = replay(jobs, replace(cache, router=name))
        results.append(
            RouterResult(name, sum(run.cached_tokens) / tokens, max(Counter(run.routes).values()) / len(jobs))
        )
    return results


def _with_causes(outcomes: Sequence[Outcome], findings: Sequence[Finding], block_size: int) -> list[Outcome]:
    """What the cache did is certain. A change in the prompt is named only where a finding bears it out."""
    losses: dict[int, dict[Kind, int]] = {}
    for outcome in outcomes:
        ledger = outcome.ledger
        if not (ledger.evicted or ledger.other_replica or ledger.isolated or ledger.block_rounding):
            continue
        lost: dict[Kind, int] = {
            "eviction": ledger.evicted,
            "routing": ledger.other_replica,
            "isolation": ledger.isolated,
            "short_prefix": short_prefix_tokens(outcome, block_size),
        }
        if any(lost.values()):
            losses[outcome.index] = lost
    for finding in findings:
        for index, tokens in finding.losses.items():
            lost = losses.setdefault(index, {})
            lost[finding.cause.kind] = max(lost.get(finding.cause.kind, 0), tokens)
    return [replace(o, cause=max(own, key=own.__getitem__)) if (own := losses.get(o.index)) else o for o in outcomes]


def _check_length(prompt: TokenizedRequest, encoder: Encoder) -> None:
    if prompt.request.reported_prompt_tokens not in (None, prompt.num_tokens):
        encoder.notes.add(_OTHER_LENGTH, prompt.request.place)
    # Logged ids may come from any model, so the default one's context says nothing about them.
    if encoder.tokenizes(prompt.request) or encoder.options.names_tokenizer:
        context = encoder.tokenizer.spec.context_length
        if context and prompt.num_tokens > context:
            text = (
                f"Longer than the context of {encoder.tokenizer.name}, {context:,} tokens. They are counted, though "
                "that model would refuse them. If your server runs another, pass its --model."
            )
            encoder.notes.add(Caveat(text, estimate=False), prompt.request.place)
