"""Conversations that go on under another model, which has to compute them anew as each model has a cache of its own."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import accumulate

from msgspec.structs import replace

from engine.text.chat import Chat, content_text
from inspector.analysis.finding import Finding, worth_telling
from inspector.analysis.replayer import Change, Edit, Replayer
from inspector.diagnosis.causes.usage import MODEL
from inspector.diagnosis.document import SYSTEM_ROLES
from inspector.diagnosis.excerpt import Excerpt
from inspector.diagnosis.miss_report import MissReport
from inspector.logs.request import Request
from inspector.runtime.wording import count, visible


def model_switches(replayer: Replayer) -> Iterator[Finding]:
    history = replayer.history
    if len(history.model_names) < 2 or not history.is_whole or not replayer.setup.facts.unit:
        return
    # By the messages that a request ended with: the latest such request for each model.
    ends: dict[int, dict[str | None, MissReport]] = {}
    conversation_of, switches = dict[int, int](), dict[int, MissReport]()
    for report in history.reports:
        index, keys = report.index, _keys(report.request)
        earlier = next((ends[key] for key in reversed(keys[:-1]) if key in ends), {})
        previous = earlier.get(report.request.model) or next(reversed(earlier.values()), None)
        conversation_of[index] = conversation_of[previous.index] if previous else index
        if previous and previous.request.model != report.request.model:
            switches[index] = previous
        for key in keys[-1:]:
            ends.setdefault(key, {})[report.request.model] = report
    losses = {
        index: lost
        for index, previous in sorted(switches.items())
        if (lost := min(previous.prompt_tokens, history[index].prompt_tokens) - history[index].cached_tokens) > 0
    }
    if not (losses and worth_telling(losses, history.sums.prompt_tokens, history)):
        return
    conversations: dict[int, list[int]] = {conversation_of[index]: [] for index in losses}
    for index, first in conversation_of.items():
        conversations.get(first, []).append(index)
    first = next(iter(losses))
    quoted = switches[first].index, first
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


def _keys(request: Request) -> list[int]:
    """For each message, a hash of the conversation up to it. System prompts are left out: many name the model."""
    messages = request.prompt.messages if isinstance(request.prompt, Chat) else ()
    texts = (content_text(one.get("content") or "") for one in messages if one.get("role") not in SYSTEM_ROLES)
    return list(accumulate(texts, lambda key, text: hash((key, text)), initial=hash(request.salt)))[1:]


def _first(models: Mapping[str | None, int]) -> str | None:
    return next(iter(models))


def _most_used(models: Mapping[str | None, int]) -> str | None:
    return max(models, key=models.__getitem__)


def _on_one_model(choose: Callable[[Mapping[str | None, int]], str | None], turns: list[Request]) -> Iterator[Request]:
    model = choose(Counter(turn.model for turn in turns))
    provider = next(turn.provider for turn in turns if turn.model == model)
    return (replace(turn, model=model, provider=provider) for turn in turns if turn.model != model)
