"""An analysis from start to end: tokenize the log, replay it, attribute each miss, and try the fixes."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import TypeVar

from msgspec.structs import replace

from engine.errors import RequestError
from inspector.analysis.cache_findings import RouterResult, cache_findings
from inspector.analysis.capacity import capacity
from inspector.analysis.exposure import exposures
from inspector.analysis.fixes import FixEvaluator
from inspector.analysis.prompt_findings import prompt_findings
from inspector.analysis.replays import Replays
from inspector.analysis.reported import OTHER_LENGTH, compare_with_server
from inspector.analysis.result import Analysis
from inspector.analysis.shared_prefixes import most_shared
from inspector.analysis.slot_findings import matching_options, with_reuse
from inspector.diagnosis.attributor import FOR_A_FILE, MissAttributor
from inspector.diagnosis.miss_report import Eviction, MissReport
from inspector.logs.errors import QuotingError, without_quotes
from inspector.logs.request import Caveat, Log, Skipped
from inspector.prompts.encoder import Encoder
from inspector.prompts.tokenized import TokenizedRequest
from inspector.simulation.deployment import Deployment
from inspector.simulation.jobs import Job, JobMaker
from inspector.simulation.replay import Admitted, Cleared, Finished, Outcome, Stored, replay
from inspector.simulation.routing import ROUTERS, with_conversations

Progress = Callable[[str], None]
_PROGRESS_STEP = 64
_READ_AHEAD = 256
T = TypeVar("T")

_OTHER_LENGTH = Caveat(
    "The server counted another number of prompt tokens than we do, so its tokenizer or template differs, or the "
    "prompt changed on its way there. Pass its --model or --chat-template."
)
_FEWER_SENT = Caveat(
    "The agent counted far fewer tokens than its history has, so it sent a shortened one.", partial=True
)
_OTHER_SLOTS = "The counts that the server reported fit {}. If it was started so, pass that."
_FORGOTTEN = (
    f"The log is longer than what is kept to explain misses: {FOR_A_FILE.requests:,} requests, {FOR_A_FILE.ids:,} "
    f"tokens or {FOR_A_FILE.keys:,} evicted blocks. Hits are exact, but a miss on anything older has no cause."
)


def quiet(_: str) -> None:
    """Shows no progress."""


def predict(
    log: Log, encoder: Encoder, deployment: Deployment, progress: Progress = quiet, caveats: Sequence[Caveat] = ()
) -> Analysis:
    """Replay the log on simulated caches. Loads no weights. `caveats` are about the choice of those caches."""
    # A wrong name is an error even where the log holds only token ids.
    if encoder.options.names_any:
        encoder.load()
    skipped: list[Skipped] = []
    jobs = _read_ahead(jobs_of(_read_ahead(encoder.encode_all(log.requests)), deployment, skipped))
    outcomes = replay(with_conversations(jobs) if deployment.replicas > 1 else jobs, deployment)
    return analyse(log, encoder, deployment, _read_ahead(outcomes), skipped, progress, caveats)


def _read_ahead(stage: Iterator[T]) -> Iterator[T]:
    """A stage that does many items in a row stays in the CPU's caches. On a hash trace that saves a fifth."""
    while batch := list(islice(stage, _READ_AHEAD)):
        yield from batch


def jobs_of(
    prompts: Iterable[TokenizedRequest | Skipped], deployment: Deployment, skipped: list[Skipped]
) -> Iterator[Job]:
    """Those that a server would refuse are added to `skipped`."""
    maker, refused = JobMaker(deployment), list[TokenizedRequest]()
    for prompt in prompts:
        if isinstance(prompt, Skipped):
            skipped.append(prompt)
            continue
        try:
            yield maker.of(prompt)
        except RequestError:
            refused.append(prompt)
    # The size that is advised has to take them all, or following it would only bring the next refusal.
    longest = max((prompt.num_tokens for prompt in refused), default=0)
    for prompt in refused:
        skipped.append(
            Skipped(prompt.request.place, deployment.cache.refusal(prompt.num_tokens, longest), prompt.index)
        )


def analyse(
    log: Log,
    encoder: Encoder,
    deployment: Deployment,
    outcomes: Iterable[Outcome],
    skipped: list[Skipped],
    progress: Progress,
    caveats: Sequence[Caveat] = (),
) -> Analysis:
    """`skipped` fills as the outcomes are read."""
    size, evictions = deployment.cache.block_size, 0
    attributor = MissAttributor(encoder, deployment.cache, FOR_A_FILE, deployment.replicas)
    job_of, report_of = dict[int, Job](), dict[int, MissReport]()
    for outcome in outcomes:
        if isinstance(outcome, Admitted):
            if not len(job_of) % _PROGRESS_STEP:
                progress(f"Request {len(job_of) + 1:,} of {len(log.requests):,}")
            job, prompt = outcome.job, outcome.job.prompt
            _check_length(prompt, encoder)
            report = attributor.admitted(
                prompt, job.chain.keys, outcome.cached_tokens, outcome.replica, choice=outcome.choice
            )
            job_of[prompt.index] = job
            report_of[prompt.index] = report if outcome.ttft_ms is None else replace(report, ttft_ms=outcome.ttft_ms)
        elif isinstance(outcome, Finished):
            attributor.finished(prompt := outcome.job.prompt)
            if outcome.preemptions:
                report_of[prompt.index] = replace(
                    report_of[prompt.index],
                    preemptions=outcome.preemptions,
                    recomputed_tokens=outcome.recomputed_tokens,
                )
        elif isinstance(outcome, Stored):
            attributor.stored(outcome.names, outcome.replica)
        elif isinstance(outcome, Cleared):
            attributor.evicted(outcome.names, Eviction(None, cleared=True), outcome.replica)
        else:
            attributor.evicted(outcome.names, Eviction(outcome.by), outcome.replica)
            evictions += len(outcome.names)
    if not job_of:
        raise nothing_usable(skipped)
    encoder.notes.add_all(log.promptless)
    warnings = [_FORGOTTEN] if attributor.has_forgotten else []
    # Its indexes are as large as the log's distinct text, and replaying the fixes needs the room.
    del attributor
    # A busy server may admit them in another order than they came in, and each further replay needs the latter.
    jobs = [job_of[request.index] for request in log.requests if request.index in job_of]
    reports = [report_of[job.prompt.index] for job in jobs]
    _check_totals(log, reports, encoder)
    progress("Trying other caches")
    prefixes = most_shared({j.prompt.index: j.chain.keys for j in jobs}, [j.prompt.num_tokens // size for j in jobs])
    replays = Replays(reports, jobs, deployment)
    replays.know_now()
    curve, routers = capacity(replays), _routers(replays)
    if deployment.cache.slots and (against := compare_with_server(reports)) and not against.agrees:
        warnings += [_OTHER_SLOTS.format(options) for options in [matching_options(jobs, deployment)] if options]
    progress("Trying fixes")
    evaluator = FixEvaluator(reports, lambda: jobs, encoder, deployment)
    of_prompts = prompt_findings(reports, evaluator)
    findings = [*(with_reuse(one, replays) for one in of_prompts.findings), *cache_findings(replays, curve, routers)]
    findings.sort(key=lambda finding: -finding.lost_tokens)
    return Analysis(
        model=encoder.options.model_name,
        tokenizer=encoder.tokenizer.name if any(map(encoder.tokenizes, log.requests)) else None,
        deployment=deployment,
        log=log,
        overlaps=log.overlaps,
        reports={report.index: report for report in sorted(reports, key=lambda report: report.index)},
        evictions=evictions,
        shared_prefixes=prefixes,
        capacity=curve,
        routers=routers,
        findings=findings,
        prompts=of_prompts,
        exposures=exposures(reports, jobs, size, encoder.quote),
        skipped=in_order(log, skipped),
        estimated=encoder.notes.estimated or any(caveat.estimate for caveat in caveats),
        warnings=[*(caveat.text for caveat in caveats), *encoder.notes.warnings(), *warnings],
        num_partial=encoder.notes.num_partial,
        step_range=_step_range(replays),
        lost_between_models=replays.lost_between_models(),
    )


def nothing_usable(skipped: Sequence[Skipped]) -> QuotingError:
    lead, reason = f"No request could be used. {skipped[0].place}: ", skipped[0].reason
    return QuotingError(lead + reason, lead + without_quotes(reason))


def in_order(log: Log, skipped: list[Skipped]) -> list[Skipped]:
    """These and the log's own, by file and line."""
    files = {given.file: at for at, given in enumerate(log.inputs)}
    return sorted(log.skipped + skipped, key=lambda skip: (files[skip.place.file], skip.place.line))


def _routers(replays: Replays) -> list[RouterResult]:
    deployment, results = replays.deployment, []
    for name, router in ROUTERS.items() if deployment.replicas > 1 else ():
        busiest = max(Counter(replica for _, replica in router(replays.jobs, deployment.replicas)).values())
        rate = replays.on(replace(deployment, router=name)).hit_rate
        results.append(RouterResult(name, rate, busiest / len(replays.jobs)))
    return results


def _step_range(replays: Replays) -> tuple[float, float] | None:
    if (step := replays.deployment.step_ms) is None:
        return None
    half, twice = (replays.on(replace(replays.deployment, step_ms=step * factor)).hit_rate for factor in (0.5, 2))
    return half, twice


def _check_totals(log: Log, reports: Sequence[MissReport], encoder: Encoder) -> None:
    totals = {given.file: given.reported_prompt_tokens for given in log.inputs if given.reported_prompt_tokens}
    ours = Counter[str]()
    for report in reports if totals else ():
        ours[report.prompt.request.place.file] += report.prompt_tokens
    for request in (report.prompt.request for report in reports if totals):
        if ours[request.place.file] > OTHER_LENGTH * totals.get(request.place.file, math.inf):
            encoder.notes.add(_FEWER_SENT, request.place)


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
