"""The causes so far, ranked. Those in the text are found and replayed as `analyze` does it."""

from collections import Counter
from collections.abc import Sequence
from functools import cache

from msgspec import Struct

from inspector.analysis.capacity import ENOUGH, capacity
from inspector.analysis.fixes import FixEvaluator
from inspector.analysis.prompt_findings import prompt_findings
from inspector.analysis.result import Diagnosed, Finding
from inspector.prompts.encoder import Encoder
from inspector.simulation.replay import CacheOptions, Jobs
from inspector.view.case import Reason, ReasonKind
from inspector.view.prompts import PromptView

_OF_THE_CACHE: tuple[ReasonKind, ...] = ("eviction", "cleared", "isolation", "short_prefix", "uncached")


class Ranking(Struct, frozen=True):
    # Each with its label. Largest loss first.
    findings: Sequence[tuple[str, Finding]] = ()
    prompts: int = 0
    prompt_tokens: int = 0
    # On an unlimited cache, which is where the fixes are replayed.
    replayed_rate: float | None = None
    # Repeats that are too few, or that no fix wins back, to be a finding.
    scattered_tokens: int = 0


def rank(prompts: Sequence[PromptView], encoder: Encoder, block_size: int) -> Ranking:
    """It may take seconds, and touches nothing that a session changes, so it can run on a thread."""
    cases = [prompt.case for prompt in prompts if prompt.case and prompt.cached_tokens is not None]
    diagnosed = [Diagnosed(case.prompt, case.diagnosis) for case in cases if case.diagnosis]
    unlimited = CacheOptions("vllm", block_size, None)
    jobs = cache(lambda: list(map(Jobs(unlimited).of, (one.prompt for one in diagnosed))))
    findings: list[tuple[str, Finding]] = []
    for kind in _OF_THE_CACHE:
        found = {case.prompt.index: reason for case in cases for reason in case.reasons if reason.kind == kind}
        if found:
            reason, detail = next(iter(found.values())), _evictors(found)
            # A sample of the prompts would give too small a size.
            if kind == "eviction" and len(diagnosed) == len(cases):
                enough = capacity(jobs(), [0] * len(diagnosed), unlimited).enough_blocks
                detail += f" One at a time, these prompts reach {ENOUGH:.0%} of their best rate on {enough:,} blocks."
            losses = {index: reason.tokens for index, reason in found.items()}
            findings.append((reason.label, Finding(reason.cause, losses, None, detail=detail.strip())))
    rate, of_text = None, list[Finding]()
    if any(one.diagnosis.causes for one in diagnosed):
        evaluator = FixEvaluator(jobs(), [one.diagnosis.application for one in diagnosed], encoder, unlimited)
        of_text, rate = prompt_findings(diagnosed, evaluator)[0], evaluator.rate(())
    findings += [(Reason(finding.cause, 0, None).label, finding) for finding in of_text]
    findings.sort(key=lambda pair: -pair[1].lost_tokens)
    scattered = sum(one.diagnosis.changed_tokens for one in diagnosed) - sum(f.lost_tokens for f in of_text)
    return Ranking(findings, len(cases), sum(case.prompt.num_tokens for case in cases), rate, scattered)


def _evictors(found: dict[int, Reason]) -> str:
    evictors: Counter[int] = Counter()
    for reason in found.values():
        for departure, tokens in reason.departures:
            if departure.request:
                evictors[departure.request] += tokens
    return "".join(
        f"#{request} cost the others most: {tokens:,} tokens." for request, tokens in evictors.most_common(1)
    )
