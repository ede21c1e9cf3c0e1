"""An analysis from start to end: tokenize the log, predict each hit, explain each miss, and try the fixes."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from io import BytesIO
from itertools import chain
from typing import Any, TypeVar

from more_itertools import chunked
from msgspec.structs import replace

from engine.errors import UserError, WorkError
from inspector.analysis.budget import Budget
from inspector.analysis.conclude import advisor_for, conclude
from inspector.analysis.history import History
from inspector.analysis.observer import Observer
from inspector.analysis.overview import overview
from inspector.analysis.replayer import Replayer
from inspector.analysis.result import Analysis
from inspector.analysis.switches import Switches
from inspector.config.baseline import with_baseline
from inspector.config.choice import Choice, choose_cache, left_out
from inspector.config.inputs import read_log
from inspector.config.settings import Settings
from inspector.diagnosis.steady_causes import SteadyCauses
from inspector.logs.errors import QuotingError, without_quotes
from inspector.logs.log import Log
from inspector.logs.request import Caveat, Skipped
from inspector.logs.sharing import ChatParts
from inspector.logs.store import StoredRequests
from inspector.predict.blocks.deployment import Deployment
from inspector.predict.blocks.split_replay import split_replay
from inspector.predict.hosted.setup import HostedSetup
from inspector.predict.hosted.split_replay import split_hosted
from inspector.predict.keys import KeyedRequest
from inspector.predict.protocol import CacheSetup, Outcome
from inspector.predict.replay import replay
from inspector.prompts.tokenized import TokenizedRequest
from inspector.prompts.tokenizing import tokenized
from inspector.runtime.progress import Meter

T = TypeVar("T")

_READ_AHEAD = 64
_FORGOTTEN = (
    "Each request is compared with at most the last {requests:,}: text that moved and was last sent before those "
    "counts as first seen, and an old eviction names no request."
)
_UNNAMED_TIER = (
    "The server hit what its GPU must have evicted. Its counts fit a CPU tier of about {blocks:,} blocks, so that is "
    "assumed. Pass its true --offload-blocks or --offload-memory."
)
_ASSUMED = "Where break after break had one cause at one place, a sample of the rest was checked."


def check_for_replay(settings: Settings) -> None:
    if settings.device != "auto":
        raise UserError("--device needs --engine: a replay runs no model.")
    if settings.dtype != "auto" and not settings.given("cache_memory", "model"):
        raise UserError("--dtype needs --engine, or a --model whose cache it gives the size of.")


def analyze_log(
    files: Iterable[str | BytesIO], settings: Settings, budget: Budget, baseline: Mapping[str, Any] | None = None
) -> Analysis:
    """`baseline` has the cache settings of an earlier report."""
    check_for_replay(settings)
    log = read_log(files, settings, budget.workers, budget.progress)
    if budget.explain_index is not None and budget.explain_index not in (known := log.indexes()):
        raise UserError(f"There is no such request. The numbers go from {min(known)} to {max(known)}.")
    budget.progress("Loading the tokenizer")
    choice = choose_cache(with_baseline(settings, baseline, log) if baseline else settings, log)
    return _with_other_cache(analyze(choice, budget), log, settings, budget)


def _with_other_cache(analysis: Analysis, log: Log, settings: Settings, budget: Budget) -> Analysis:
    """The calls of a mixed log that its cache left out are analyzed as a log of their own."""
    if budget.explain_index is not None or not (others := left_out(log, analysis.setup)):
        return analysis
    try:
        other = analyze(choose_cache(dataclasses.replace(settings, cache_rules=None), others), budget)
    except WorkError:
        raise
    except UserError as error:
        # As when only these need a tokenizer, and there is no network. The verdict says that they were not read.
        why = error.redacted if isinstance(error, QuotingError) else str(error)
        return replace(analysis, other_cache_error=why)
    return replace(analysis, other_cache=_with_other_cache(other, others, settings, budget))


def analyze(choice: Choice, budget: Budget) -> Analysis:
    """Loads no weights."""
    log, setup, encoder = choice.log, choice.setup, choice.encoder
    if setup.facts.needs_all_text:
        budget = replace(budget, in_memory=True)
    memory, skipped = budget.memory(log), list[Skipped]()
    if setup.facts.unit:
        prompts = tokenized(log.requests, encoder, budget.workers, 2 * memory.requests if budget.streams(log) else None)
    else:
        prompts = encoder.encode_all(log.all_requests())
    keyed = _read_ahead(with_keys(prompts, setup, skipped))
    outcomes = _replayed(keyed, choice, budget)
    analysis = analyze_outcomes(choice, _read_ahead(outcomes), skipped, budget, is_replayed=True)
    if not ((tier := analysis.unnamed_tier) and isinstance(setup, Deployment)):
        return analysis
    caveats = [*choice.caveats, Caveat(_UNNAMED_TIER.format(blocks=tier.blocks))]
    return analyze(replace(choice, setup=replace(setup, offload=tier), caveats=caveats), budget)


def _replayed(requests: Iterable[KeyedRequest], choice: Choice, budget: Budget) -> Iterator[Outcome]:
    log, setup, workers = choice.log, choice.setup, budget.workers
    # An unlimited cache that serves one request at a time takes less time than it does to send it the requests.
    if budget.streams(log) and isinstance(setup, Deployment) and (setup.has_limit or log.overlaps):
        return split_replay(requests, setup, workers)
    if isinstance(setup, HostedSetup) and workers.running:
        return split_hosted(requests, setup, budget.memory(log), workers)
    return replay(requests, setup, budget.memory(log))


def _read_ahead(stage: Iterator[T]) -> Iterator[T]:
    """A stage that does many items in a row stays in the CPU's caches. On a hash trace that saves a fifth."""
    return chain.from_iterable(chunked(stage, _READ_AHEAD))


def with_keys(
    prompts: Iterable[TokenizedRequest | Skipped], setup: CacheSetup, skipped: list[Skipped]
) -> Iterator[KeyedRequest]:
    """Those that a server would refuse are added to `skipped`."""
    make_keys, refused = setup.key_maker(), list[TokenizedRequest]()
    for prompt in prompts:
        if isinstance(prompt, Skipped):
            skipped.append(prompt)
        elif setup.refusal(prompt.num_tokens):
            refused.append(prompt.without_text())
        else:
            yield setup.fitted(make_keys(prompt, None))
    # The size that is advised has to take them all, or following it would only bring the next refusal.
    longest = max((prompt.num_tokens for prompt in refused), default=0)
    skipped += (Skipped(one.request.place, setup.refusal(one.num_tokens, longest), one.index) for one in refused)


def analyze_outcomes(
    choice: Choice, outcomes: Iterable[Outcome], skipped: list[Skipped], budget: Budget, *, is_replayed: bool
) -> Analysis:
    """The analysis of what a replay or the engine did. `skipped` fills as the outcomes are read."""
    log, setup, encoder, streams = choice.log, choice.setup, choice.encoder, budget.streams(choice.log)
    unreplayed = log.promptless if setup.facts.unit else ()
    if streams:
        switches = Switches() if len({request.model for request in log.representatives}) > 1 else None
        history = History(setup, choice.pricing, partial(_reread, choice, budget), budget.explain_index, switches)
    else:
        history = History(setup, choice.pricing)
    advisor = advisor_for(replayer := Replayer(history, encoder, budget))
    memory, steady = budget.memory(log), SteadyCauses(budget.explain_index) if streams else None
    observer, total = (
        Observer(setup, encoder, memory, steady),
        len(log.requests) + len(log.promptless) - len(unreplayed),
    )
    advisor.begin(log, encoder)
    for keyed, report in Meter(budget.progress, "Replaying").over(_read_ahead(observer.reports(outcomes)), total):
        history.add(report, keyed)
        advisor.watch(keyed, report)
    if not history:
        lead, reason = f"No request could be used. {skipped[0].place}: ", skipped[0].reason
        raise QuotingError(lead + reason, lead + without_quotes(reason))
    encoder.notes.add_all(unreplayed)
    history.add_unreplayed(unreplayed)
    if observer.has_forgotten:
        advisor.shortcuts.insert(0, _FORGOTTEN.format(requests=memory.requests))
    if steady and steady.has_assumed:
        advisor.shortcuts.append(_ASSUMED)
    evicted_blocks = observer.evicted_blocks
    # Its lookup tables are the largest things in memory, and replaying the fixes needs the room.
    del observer
    if is_replayed:
        replayer.remember_now(history.totals)

    budget.progress("Trying fixes")
    found = conclude(advisor)
    fixed = replayer.prompts(replayer.combined(one.change for one in found.findings[: budget.steps] if one.delta)) or {}
    files = {given.file: at for at, given in enumerate(log.inputs)}
    analysis = advisor.describe(
        Analysis(
            log,
            setup,
            encoder,
            history,
            found,
            overview(history, unreplayed, log, found, choice.group_by, budget.progress),
            unreplayed,
            sorted(log.skipped + skipped, key=lambda skip: (files[skip.place.file], skip.place.line)),
            {index: prompt.request for index, prompt in fixed.items()},
            evicted_blocks,
        )
    )
    warnings = [*(caveat.text for caveat in choice.caveats), *encoder.notes.warnings()]
    warnings += sorted(analysis.overview.whole.price_guesses)
    if advisor.shortcuts:
        way_out = " --in-memory compares all, and replays each fix on the whole log." if streams else ""
        warnings.append(f"This log is long. Its hits and totals are exact. {' '.join(advisor.shortcuts)}{way_out}")
    estimated = analysis.estimated or encoder.notes.estimated or any(caveat.estimate for caveat in choice.caveats)
    warnings, method = [*warnings, *analysis.warnings], [*analysis.method, *choice.assumed]
    settings = {**analysis.settings, "cache_was_given": choice.was_given}
    return replace(analysis, estimated=estimated, warnings=warnings, method=method, settings=settings)


def _reread(choice: Choice, budget: Budget, indexes: set[int]) -> Iterator[TokenizedRequest]:
    stored = choice.log.requests
    assert isinstance(stored, StoredRequests)
    if len(indexes) == 1:
        requests = [stored.find(*indexes)]
    else:
        requests = list(stored.at(at for at, index in enumerate(stored.indexes) if index in indexes))
        requests = ChatParts.of(requests).put_into(requests)
    prompts = tokenized(requests, choice.encoder.for_fixes(), budget.workers)
    return (prompt for prompt in prompts if isinstance(prompt, TokenizedRequest))
