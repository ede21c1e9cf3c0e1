"""Conversations that go on under another model, which has to compute them anew as each model has a cache of its own."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from functools import partial

from msgspec.structs import replace

from inspector.analysis.finding import Finding, worth_telling
from inspector.analysis.replayer import Change, Edit, Replayer
from inspector.analysis.switches import Switches
from inspector.diagnosis.causes.usage import MODEL
from inspector.diagnosis.excerpt import Excerpt
from inspector.logs.request import Request
from inspector.runtime.wording import count, visible


def model_switches(replayer: Replayer) -> Iterator[Finding]:
    history = replayer.history
    if len(history.model_names) < 2 or not replayer.setup.facts.unit:
        return
    switches, previous, conversation_of = history.switches or Switches(len(history)), dict[int, int](), dict[int, int]()
    for report in history.reports if history.is_whole else ():
        if (before := switches.add(report)) is not None:
            previous[report.index] = before
        conversation_of[report.index] = report.index if before is None else conversation_of[before]
    if not ((losses := switches.losses) and worth_telling(losses, history.sums.prompt_tokens, history)):
        return
    if not history.is_whole:
        # Its fix needs the text.
        yield Finding(MODEL, losses, None)
        return
    conversations: dict[int, list[int]] = {conversation_of[index]: [] for index in losses}
    for index, first in conversation_of.items():
        conversations.get(first, []).append(index)
    first = next(iter(losses))
    quoted = previous[first], first
    evidence = tuple(Excerpt("model: ", visible((history[at].request.model or "")[:80]), "") for at in quoted)
    detail = f"That happens {count(len(losses), 'time')}, in {count(len(conversations), 'conversation')}."
    finding = Finding(replace(MODEL, evidence=evidence), losses, None, quoted, detail)
    for rule, choose in (("that it began on", _first), ("that it used most", _most_used)):
        change = Change(edits=(Edit(partial(_on_one_model, choose), tuple(map(tuple, conversations.values()))),))
        if (after := replayer.totals(change)) and (after - replayer.now).share_of(replayer.now) < 0:
            rates = {replayer.pricing and replayer.pricing.rates(history[at].request, 0) for at in quoted}
            prices = " The saving includes the models' difference in price." if len(rates) > 1 else ""
            yield finding.with_note(f"The replay keeps each on the model {rule}.{prices}").with_fix(change)
            return
    yield finding.with_note("With each kept on one model, a replay costs no less, as the models' prices differ.")


def _first(models: Mapping[str | None, int]) -> str | None:
    return next(iter(models))


def _most_used(models: Mapping[str | None, int]) -> str | None:
    return max(models, key=models.__getitem__)


def _on_one_model(choose: Callable[[Mapping[str | None, int]], str | None], turns: list[Request]) -> Iterator[Request]:
    model = choose(Counter(turn.model for turn in turns))
    provider = next(turn.provider for turn in turns if turn.model == model)
    return (replace(turn, model=model, provider=provider) for turn in turns if turn.model != model)
