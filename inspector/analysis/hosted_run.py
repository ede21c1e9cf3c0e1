"""An analysis on hosted caches, from start to end."""

from collections.abc import Callable, Iterator, Sequence

from msgspec.structs import asdict, replace

from engine.cache.kinds import CacheKind
from engine.cache.spec import CacheSpec
from engine.defaults import DEFAULT_BLOCK_SIZE
from inspector.analysis.capacity import Capacity
from inspector.analysis.finding import cost_saved
from inspector.analysis.fixes import Replayed
from inspector.analysis.hosted_attribution import attributed
from inspector.analysis.hosted_findings import hosted_findings, with_all_fixes
from inspector.analysis.hosted_replays import HostedFixEvaluator, HostedReplays
from inspector.analysis.hosted_writes import cheaper_writes
from inspector.analysis.prompt_findings import prompt_findings
from inspector.analysis.reports import Reports
from inspector.analysis.result import Analysis, Hosted
from inspector.analysis.run import in_order, nothing_usable
from inspector.analysis.sizes import Blocks
from inspector.diagnosis.diagnoser import Diagnoser
from inspector.diagnosis.memory import FOR_A_FILE
from inspector.logs.log import Log
from inspector.logs.notes import Notes
from inspector.logs.request import Caveat, Request, Skipped
from inspector.predict.blocks.deployment import Deployment
from inspector.predict.hosted.cache import Served
from inspector.predict.hosted.call import HostedCall, call_of
from inspector.predict.hosted.encoder import HostedEncoder, as_hosted
from inspector.predict.hosted.prefixes import PrefixMaker
from inspector.predict.hosted.rules import Rules
from inspector.prompts.prices import Pricing
from inspector.prompts.tokenized import TokenizedRequest
from inspector.runtime.progress import Progress

_NO_USAGE = Caveat("The log has no usage for these, so their sizes are estimated with another tokenizer.")
_INNER_MARK = Caveat("These read up to a breakpoint whose size no earlier call reported, so it is estimated.")
_SERVER_TOOLS = Caveat("Server tools add text and make several passes, whose reads a log cannot predict.", partial=True)
_WARM = Caveat("These read more than any earlier call in the log had written: the cache was warm.", estimate=False)
_NO_TIMES = "The log has no times, so no entry expires here, and no two requests are parallel."


def predict_hosted(
    log: Log,
    encoder: HostedEncoder,
    rules_of: Callable[[Request], Rules],
    dated: str,
    pricing: Pricing | None,
    progress: Progress,
) -> Analysis:
    progress("Tokenizing")
    prompts = list(encoder.encode_all(map(as_hosted, log.requests)))
    skipped = [prompt for prompt in prompts if isinstance(prompt, Skipped)]
    calls = [call_of(prompt, rules_of(prompt.request)) for prompt in prompts if isinstance(prompt, TokenizedRequest)]
    if not calls:
        raise nothing_usable(skipped)
    progress("Replaying")
    maker, diagnoser = PrefixMaker(), Diagnoser(encoder, FOR_A_FILE)
    reports, served, lasting = zip(*attributed(calls, maker, diagnoser), strict=True)
    del diagnoser
    progress("Trying fixes")
    replays, ideal = HostedReplays(calls, reports, encoder, maker, pricing), Deployment(CacheSpec(DEFAULT_BLOCK_SIZE))
    of_prompts = prompt_findings(reports, HostedFixEvaluator(replays, encoder, ideal))
    idle = {report.index: one.idle for report, one in zip(reports, lasting, strict=True) if one.idle is not None}
    findings = [*of_prompts.findings, *hosted_findings(replays, idle)]
    best = with_all_fixes(replays, of_prompts.fixed, findings)
    best, on_writes = cheaper_writes(replays, best, findings, has_times=log.by_time) or (best, None)
    if best.changes:
        now, after = replays.now.totals, Replayed(**asdict(best.totals))
        of_prompts = replace(
            of_prompts,
            after_fixes=after,
            saved_tokens=now.computed - after.computed,
            saved_cost=cost_saved(now, after),
            fixed=dict(best.changes),
        )
    notes = _notes(calls, served)
    notes.add_all(log.promptless)
    name = "+".join(dict.fromkeys(call.rules.provider for call in calls))
    deployment = Deployment(CacheSpec(1, kind=CacheKind(name, "", f"its guide of {dated}")), pricing=pricing)
    return Analysis(
        model=encoder.options.model_name,
        tokenizer=encoder.tokenizer.name,
        deployment=deployment,
        log=log,
        reports=Reports.of(reports),
        evictions=0,
        shared_prefixes=[],
        capacity=Capacity(Blocks(deployment, 0), [], 0, 0, 0),
        routers=[],
        findings=sorted(findings, key=lambda finding: -finding.lost_tokens),
        prompts=of_prompts,
        exposures=[],
        skipped=in_order(log, skipped),
        estimated=notes.estimated,
        warnings=notes.warnings() + [_NO_TIMES] * (not log.by_time and len(calls) > 1),
        num_partial=notes.num_partial,
        hosted=Hosted(
            {call.prompt.index: call for call in calls},
            {r.index: s for r, s in zip(reports, served, strict=True)},
            encoder,
            on_writes,
        ),
    )


def _notes(calls: Sequence[HostedCall], served: Sequence[Served]) -> Notes:
    notes = Notes()
    for call, own in zip(calls, served, strict=True):
        for caveat in _caveats(call, own):
            notes.add(caveat, call.prompt.request.place)
    return notes


def _caveats(call: HostedCall, served: Served) -> Iterator[Caveat]:
    request, rules = call.prompt.request, call.rules
    # The others concern our count of its tokens, which its usage replaces.
    yield from (one for one in request.caveats if one.partial or not one.estimate or not request.reported_prompt_tokens)
    if not request.reported_prompt_tokens:
        yield _NO_USAGE
    elif not served.is_exact and served.counts.read != request.reported_cached_tokens:
        yield _INNER_MARK
    if call.fields.ran_server_tools:
        yield _SERVER_TOOLS
    elif request.reported_cached_tokens and not served.counts.read:
        yield _WARM
    if not rules.is_known:
        name = (request.model or "these requests' model")[:80]
        yield Caveat(
            f"The table of rules lacks {name}, so a minimum of {rules.minimum:,} is assumed. --cache-rules sets it."
        )
    if call.marks and not call.is_implicit and not served.counts.read + served.counts.written:
        yield Caveat(
            f"These are marked, but under the minimum of {rules.minimum:,} tokens, so nothing is cached.", False
        )
    if len(call.marks) > rules.most_marks:
        yield Caveat(f"More than {rules.most_marks} breakpoints, which may be refused. The last ones are used here.")
