"""An analysis from start to end: tokenize the log, replay it, attribute each miss, and try the fixes."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import TypeVar

from msgspec.structs import replace

from engine.errors import RequestError
from inspector.analysis.cache_findings import RouterResult, cache_findings
from inspector.analysis.capacity import capacity
from inspector.analysis.collecting import MOST_WITH_USERS, Attributed, InMemory, OnDisk
from inspector.analysis.excerpts import from_excerpts
from inspector.analysis.exposure import exposures
from inspector.analysis.fixes import FixEvaluator, diagnosed
from inspector.analysis.lru_depths import depths
from inspector.analysis.prompt_findings import PromptFindings, prompt_findings
from inspector.analysis.replays import Replays
from inspector.analysis.reported import OTHER_LENGTH
from inspector.analysis.resources import Resources
from inspector.analysis.result import Analysis
from inspector.analysis.shared_prefixes import most_shared
from inspector.analysis.slot_findings import matching_options, with_reuse
from inspector.analysis.text_losses import TextLosses
from inspector.diagnosis.attributor import MissAttributor
from inspector.diagnosis.memory import FOR_A_LOG, FOR_A_LONG_LOG, FOR_A_LONG_TRACE
from inspector.diagnosis.miss_report import MissReport
from inspector.diagnosis.steady_causes import SteadyCauses
from inspector.logs.errors import QuotingError, without_quotes
from inspector.logs.log import Log
from inspector.logs.request import Caveat, Skipped
from inspector.logs.sharing import Sharing
from inspector.logs.store import StoredRequests
from inspector.predict.blocks.deployment import Deployment
from inspector.predict.blocks.replay import Outcome, replay, totals
from inspector.predict.blocks.routing import ROUTERS, busiest_share
from inspector.predict.keys import KeyedRequest, KeyMaker
from inspector.prompts.encoder import Encoder
from inspector.prompts.tokenized import TokenizedRequest
from inspector.prompts.tokenizing import tokenized
from inspector.runtime.progress import Meter
from inspector.runtime.spool import Spool

_READ_AHEAD = 64
# An excerpt of a long log has so many requests, or as many as have about so many tokens.
_EXCERPT_REQUESTS, _EXCERPT_TOKENS = 4000, 20_000_000
T = TypeVar("T")

_OTHER_LENGTH = Caveat(
    "The server counted another number of prompt tokens than we do, so its tokenizer or template differs, or the "
    "prompt changed on its way there. Pass its --model or --chat-template."
)
_FEWER_SENT = Caveat(
    "The agent counted far fewer tokens than its history has, so it sent a shortened one.", partial=True
)
_OTHER_SLOTS = "The counts that the server reported fit {}. If it was started so, pass that."
_LONG = "This log is long. Its hits and totals are exact."
_FORGOTTEN = (
    " Each request is compared with at most the last {requests:,}: text that moved and was last sent before those "
    "counts as first seen, and an old eviction names no request."
)
_ASSUMED = " Where break after break had one cause at one place, a sample of the rest was checked."
_FEW_USERS = f" A timing side channel was looked for in the first {MOST_WITH_USERS:,} requests with a user."
_ALL_OF_IT = " --in-memory compares all, and replays each fix on the whole log."
_RADIX_ESTIMATE = (
    "For a log this long, the sizes are worked out as if single blocks were evicted, so they are estimates."
)


def predict(
    log: Log,
    encoder: Encoder,
    deployment: Deployment,
    resources: Resources | None = None,
    caveats: Sequence[Caveat] = (),
) -> Analysis:
    """Replay the log on simulated caches. Loads no weights. `caveats` are about the choice of those caches."""
    # A wrong name is an error even where the log holds only token ids.
    if encoder.options.names_any:
        encoder.load()
    resources = resources or Resources()
    if deployment.cache.slots:
        # llama-server's settings are found by dozens of replays, some of which need the tokens.
        resources = replace(resources, in_memory=True)
    skipped: list[Skipped] = []
    span = 2 * FOR_A_LONG_LOG.requests if resources.streams(log) else None
    keyed_requests = _read_ahead(
        with_keys(tokenized(log.requests, encoder, resources.workers, span), deployment, skipped)
    )
    return analyze_outcomes(
        log, encoder, deployment, _read_ahead(replay(keyed_requests, deployment)), skipped, resources, caveats
    )


def _read_ahead(stage: Iterator[T]) -> Iterator[T]:
    """A stage that does many items in a row stays in the CPU's caches. On a hash trace that saves a fifth."""
    while batch := list(islice(stage, _READ_AHEAD)):
        yield from batch


def with_keys(
    prompts: Iterable[TokenizedRequest | Skipped], deployment: Deployment, skipped: list[Skipped]
) -> Iterator[KeyedRequest]:
    """Those that a server would refuse are added to `skipped`."""
    maker, refused = KeyMaker(deployment), list[TokenizedRequest]()
    for prompt in prompts:
        if isinstance(prompt, Skipped):
            skipped.append(prompt)
            continue
        try:
            yield maker.of(prompt)
        except RequestError:
            refused.append(prompt.without_text())
    # The size that is advised has to take them all, or following it would only bring the next refusal.
    longest = max((prompt.num_tokens for prompt in refused), default=0)
    for prompt in refused:
        skipped.append(
            Skipped(prompt.request.place, deployment.cache.refusal(prompt.num_tokens, longest), prompt.index)
        )


def analyze_outcomes(
    log: Log,
    encoder: Encoder,
    deployment: Deployment,
    outcomes: Iterable[Outcome],
    skipped: list[Skipped],
    resources: Resources,
    caveats: Sequence[Caveat] = (),
) -> Analysis:
    """The analysis of what a replay or the engine did. `skipped` fills as the outcomes are read."""
    size, requests, kept = deployment.cache.block_size, log.requests, _collector(log, encoder, deployment, resources)
    is_long = isinstance(kept, OnDisk)
    memory = (FOR_A_LONG_TRACE if log.trace_block_size else FOR_A_LONG_LOG) if is_long else FOR_A_LOG
    steady = SteadyCauses(resources.wanted) if is_long else None
    attributor = MissAttributor(encoder, deployment.cache, memory, deployment.replicas, steady)
    attributed, as_one_model = Attributed(outcomes, attributor, size), Spool[KeyedRequest]()
    names = {(request.model or encoder.options.model_name, request.adapter) for request in log.representatives}
    one_model = KeyMaker(deployment, as_one_model=True) if len(names) > 1 else None
    for keyed, report in Meter(resources.progress, "Replaying").over(attributed, len(requests)):
        _check_length(keyed.prompt, encoder)
        kept.add(keyed, report)
        if one_model:
            as_one_model.append(one_model.of(keyed.prompt, keyed).without_text())
    if not kept.keyed_requests:
        raise nothing_usable(skipped)
    encoder.notes.add_all(log.promptless)
    shortcuts = (
        _FORGOTTEN.format(requests=memory.requests) * attributor.has_forgotten
        + _ASSUMED * bool(steady and steady.has_assumed)
        + _FEW_USERS * (is_long and len(kept.with_users) == MOST_WITH_USERS)
    )
    warnings = [_LONG + shortcuts + _ALL_OF_IT * is_long] * bool(shortcuts)
    evictions, reports = attributed.evictions, kept.reports()
    # Their lookup tables are the largest things in memory, and replaying the fixes needs the room.
    del attributor, attributed, one_model
    _check_totals(log, reports.arrived, encoder)
    resources.progress("Trying other caches")
    replays = Replays(reports, kept.keyed_requests, deployment, resources.workers, resources.progress)
    replays.reuse_own_totals()
    prefixes, found = replays.run([partial(most_shared, block_size=size), partial(depths, deployment=deployment)])
    curve, routers = capacity(replays, found, overlaps=log.overlaps), _routers(replays)
    warnings += [_RADIX_ESTIMATE] * curve.is_estimate
    if deployment.cache.slots and (against := reports.tally.comparer.result()) and not against.agrees:
        warnings += [
            _OTHER_SLOTS.format(options) for options in [matching_options(kept.keyed_requests, deployment)] if options
        ]
    resources.progress("Trying fixes")
    if isinstance(kept, OnDisk):
        of_prompts = _long_findings(log, encoder, replays, kept.text_losses, resources, evicts=evictions > 0)
    else:
        of_prompts = prompt_findings(
            reports.arrived, FixEvaluator(reports.arrived, encoder, deployment, resources.workers)
        )
    findings = [*(with_reuse(one, replays) for one in of_prompts.findings), *cache_findings(replays, curve, routers)]
    findings.sort(key=lambda finding: -finding.lost_tokens)
    together = totals(replays.metered(as_one_model), deployment) if as_one_model else replays.now
    return Analysis(
        model=encoder.options.model_name,
        tokenizer=encoder.tokenizer.name if any(map(encoder.tokenizes, log.representatives)) else None,
        deployment=deployment,
        log=log,
        reports=reports,
        evictions=evictions,
        shared_prefixes=prefixes,
        capacity=curve,
        routers=routers,
        findings=findings,
        prompts=of_prompts,
        exposures=exposures(kept.with_users, size, encoder.quote),
        skipped=in_order(log, skipped),
        estimated=encoder.notes.estimated or any(caveat.estimate for caveat in caveats),
        warnings=[*(caveat.text for caveat in caveats), *encoder.notes.warnings(), *warnings],
        num_partial=encoder.notes.num_partial,
        step_range=_step_range(replays),
        lost_between_models=max(replays.now.computed - together.computed, 0),
    )


def _collector(log: Log, encoder: Encoder, deployment: Deployment, resources: Resources) -> InMemory | OnDisk:
    if isinstance(log.requests, StoredRequests) and resources.streams(log):
        return OnDisk(deployment, log.requests, encoder, resources.wanted)
    return InMemory(deployment)


def _long_findings(
    log: Log, encoder: Encoder, replays: Replays, losses: TextLosses, resources: Resources, *, evicts: bool
) -> PromptFindings:
    tally, encoder, stored = replays.tally, encoder.for_fixes(), log.requests
    assert isinstance(stored, StoredRequests)

    def reread(arrivals: Sequence[int]) -> tuple[list[MissReport], FixEvaluator]:
        assert isinstance(replays.reports, Spool)
        bare = {report.index: report for report in replays.reports.at(arrivals)}
        requests = Sharing().of_all(stored.at(at for at, index in enumerate(stored.indexes) if index in bare))
        prompts = (p for p in tokenized(requests, encoder, resources.workers) if isinstance(p, TokenizedRequest))
        reports = diagnosed(((prompt, bare[prompt.index]) for prompt in prompts), encoder)
        return reports, FixEvaluator(reports, encoder, replays.deployment, resources.workers)

    length = min(_EXCERPT_REQUESTS, _EXCERPT_TOKENS * len(tally.indexes) // tally.totals.prompt_tokens + 1)
    return from_excerpts(losses, tally, length, reread, evicts=evicts)


def nothing_usable(skipped: Sequence[Skipped]) -> QuotingError:
    lead, reason = f"No request could be used. {skipped[0].place}: ", skipped[0].reason
    return QuotingError(lead + reason, lead + without_quotes(reason))


def in_order(log: Log, skipped: list[Skipped]) -> list[Skipped]:
    """These and the log's own, by file and line."""
    files = {given.file: at for at, given in enumerate(log.inputs)}
    return sorted(log.skipped + skipped, key=lambda skip: (files[skip.place.file], skip.place.line))


def _routers(replays: Replays) -> list[RouterResult]:
    deployment = replays.deployment
    others = [replace(deployment, router=name) for name in ROUTERS if deployment.replicas > 1]
    replays.prepare(others)
    loads = replays.run([partial(busiest_share, deployment=other) for other in others])
    return [RouterResult(one.router, replays.on(one).hit_rate, load) for one, load in zip(others, loads, strict=True)]


def _step_range(replays: Replays) -> tuple[float, float] | None:
    if (step := replays.deployment.step_ms) is None:
        return None
    half, twice = others = [replace(replays.deployment, step_ms=step * factor) for factor in (0.5, 2)]
    replays.prepare(others)
    return replays.on(half).hit_rate, replays.on(twice).hit_rate


def _check_totals(log: Log, reports: Sequence[MissReport], encoder: Encoder) -> None:
    theirs = {given.file: given.reported_prompt_tokens for given in log.inputs if given.reported_prompt_tokens}
    ours = Counter[str]()
    for report in reports if theirs else ():
        ours[report.prompt.request.place.file] += report.prompt_tokens
    for request in (report.prompt.request for report in reports if theirs):
        if ours[request.place.file] > OTHER_LENGTH * theirs.get(request.place.file, math.inf):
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
