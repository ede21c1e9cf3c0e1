"""The causes so far, ranked. Those in the text are found and replayed as `analyze` does it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from inspector.analysis.prompt_findings import prompt_findings
from inspector.analysis.repairs import Workshop
from inspector.analysis.replay import CacheOptions, job_of
from inspector.analysis.result import Diagnosed, Finding
from inspector.live.case import Reason, ReasonKind
from inspector.live.prompts import PromptView
from inspector.logs.encoder import Encoder

_OF_THE_CACHE: tuple[ReasonKind, ...] = ("eviction", "cleared", "isolation", "short_prefix", "uncached")


@dataclass(frozen=True, slots=True)
class Ranking:
    # Each with its label. Largest loss first.
    findings: Sequence[tuple[str, Finding]] = ()
    prompts: int = 0
    prompt_tokens: int = 0
    # On an unlimited cache, which is where the fixes are replayed.
    replayed_rate: float | None = None


def rank(prompts: Sequence[PromptView], encoder: Encoder, block_size: int) -> Ranking:
    """It may take seconds, and touches nothing that a session changes, so it can run on a thread."""
    cases = [prompt.case for prompt in prompts if prompt.case and prompt.cached_tokens is not None]
    findings: list[tuple[str, Finding]] = []
    for kind in _OF_THE_CACHE:
        found = {case.prompt.index: reason for case in cases for reason in case.reasons if reason.kind == kind}
        if found:
            reason = next(iter(found.values()))
            losses = {index: reason.tokens for index, reason in found.items()}
            findings.append((reason.label, Finding(reason.cause, losses, None, detail=_evictors(found))))
    rate = None
    diagnosed = [Diagnosed(case.prompt, case.diagnosis) for case in cases if case.diagnosis]
    if any(one.diagnosis.causes for one in diagnosed):
        options = CacheOptions("vllm", block_size, None)
        jobs = [job_of(one.prompt, options) for one in diagnosed]
        workshop = Workshop(jobs, [one.diagnosis.application for one in diagnosed], encoder, options)
        findings += [(Reason(f.cause, 0, None).label, f) for f in prompt_findings(diagnosed, workshop)[0]]
        rate = workshop.rate(())
    findings.sort(key=lambda pair: -pair[1].lost_tokens)
    return Ranking(findings, len(cases), sum(case.prompt.num_tokens for case in cases), rate)


def _evictors(found: dict[int, Reason]) -> str:
    evictors: Counter[int] = Counter()
    for reason in found.values():
        if reason.departure and reason.departure.request is not None:
            evictors[reason.departure.request] += reason.tokens
    return "".join(
        f"#{request} cost the others most: {tokens:,} tokens." for request, tokens in evictors.most_common(1)
    )
