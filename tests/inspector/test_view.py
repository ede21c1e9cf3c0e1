"""What is concluded from events: each prompt's cause, and the view at any moment of the history."""

import random

import pytest
from msgspec.structs import replace

from engine import events as ev
from engine.config import EngineConfig
from inspector.config.settings import Settings
from inspector.diagnosis.memory import FOR_A_STREAM
from inspector.logs.reader import read_logs
from inspector.logs.request import Request, Text
from inspector.prompts.encoder import Encoder, TextOptions
from inspector.prompts.tokenized import TokenizedRequest
from inspector.view import timeline as history
from inspector.view.attribution import TimeBudget
from inspector.view.export import export
from inspector.view.prefix_tree import build
from inspector.view.prompts import PromptView
from inspector.view.run_history import Series
from inspector.view.timeline import Timeline
from inspector.view.watched_cache import CacheId, StreamStats, WatchedCache
from tests.harness import AuditRunner, Harness


def listening(tokenizer, memory=FOR_A_STREAM, **config):
    config = EngineConfig(**{"block_size": 8, "num_blocks": 32, "max_batch_tokens": 4, **config})
    runner = AuditRunner(config)
    watched = WatchedCache(StreamStats(""), CacheId(), Encoder(TextOptions()), memory, Settings(), decodes=False)
    harness = Harness(config, runner, tokenizer, watched.timeline)
    harness.runner, harness.watched = runner, watched
    return harness


@pytest.fixture
def h(tokenizer):
    return listening(tokenizer)


def test_a_block_that_was_never_stored_is_not_called_evicted(h):
    cancelled = h.submit(range(100, 120))
    h.engine.step()
    h.engine.cancel(cancelled.id)
    assert h.watched.cause_label(h.run(range(100, 120))) == "absent"


def test_a_block_that_a_failed_step_took_back_is_not_called_evicted(h):
    h.submit(range(100, 120))
    h.engine.step()
    h.runner.fail_next = True
    h.drain()
    assert h.watched.cause_label(h.run(range(100, 120))) == "absent"


@pytest.mark.parametrize("rush", [False, True])
def test_an_eviction_behind_a_hit_is_a_cause_too_even_in_a_rush(h, rush):
    if rush:
        h.watched.attribution.budget = TimeBudget(0, 0)
    h.run(range(1000, 1161))
    h.run(range(2000, 2161))
    report = h.run(range(1000, 1161)).report
    [(cause, tokens)] = report.cache_losses
    assert (cause.kind, tokens, report.evicted_by) == ("eviction", 160 - report.cached_tokens, 2)
    assert h.view.prompts[3].cached_tokens > 0
    assert (h.view.prompts[3].report.diagnosis.nearest is None) == rush


def test_a_value_at_the_front_is_found_from_ids_alone(h):
    prompts = [h.run([at, *range(100, 200)]) for at in (1, 2)]
    assert list(map(h.watched.cause_label, prompts)) == ["first seen", "checking…"]
    h.watched.confirm_causes()
    assert list(map(h.watched.cause_label, prompts)) == ["first seen", "value"]


def test_one_matched_block_of_many_does_not_make_a_hits_first_token_time(h):
    for tokens in (range(100, 140), [*range(100, 108), *range(200, 240)], range(100, 141)):
        h.run(tokens)
    assert [hit for _, hit in Series.of(h.view.prompts, 10).first_tokens] == [False, False, True]


def test_prompts_are_bounded_and_totals_are_not(tokenizer, monkeypatch):
    monkeypatch.setattr("inspector.view.cache.KEPT_PROMPTS", 3)
    h = listening(tokenizer, replace(FOR_A_STREAM, requests=3))
    for at in range(10):
        h.run([5, at])
    assert (list(h.view.prompts), h.view.num_prompts, h.view.prompt_tokens) == ([8, 9, 10], 10, 20)
    assert h.run([5, 0]).report.diagnosis.earlier.index > 6


def test_an_export_keeps_its_order_when_the_request_at_time_zero_is_sent_again(tmp_path, tokenizer):
    requests = [Request(Text(text), time=time) for text, time in (("a", 0.0), ("b", 5.0), ("a", 0.0))]
    prompts = [
        PromptView(ev.RequestQueued(at, b""), at, TokenizedRequest.empty(request))
        for at, request in enumerate(requests)
    ]
    export(prompts, name := str(tmp_path / "out.jsonl"), listening(tokenizer).watched)
    assert [request.prompt.text for request in read_logs([name]).requests] == ["a", "b", "a"]


def random_events(tokenizer, seed):
    rng = random.Random(seed)
    h = listening(tokenizer, block_size=2, num_blocks=rng.randint(6, 14), max_batch_tokens=8, max_running=3)
    for _ in range(80):
        h.submit(
            rng.choices([100, 100, 101], k=rng.randint(1, 9)), rng.choice([None, "a"]), max_tokens=rng.randint(1, 6)
        )
        for _ in range(rng.randint(0, 5)):
            h.engine.step()
        match rng.randrange(25):
            case 0:
                h.engine.pool.clear()
            case 1:
                h.engine.publish_snapshot()
            case 2:
                h.runner.fail_next = True
            case 3:
                h.engine.cancel(h.last_id)
    h.drain()
    return h.events


def state(view):
    pool = view.pool
    totals = {name: value for name, value in vars(view).items() if name not in ("pool", "prompts", "active", "_undo")}
    order = (pool.free_order(), pool.eviction_order(), pool.evictions)
    return (list(pool.blocks), bytes(pool.states), order, list(view.prompts.items()), list(view.active), totals)


@pytest.mark.parametrize("seed", range(6))
def test_rewinding_to_any_step_equals_folding_the_events_up_to_it(tokenizer, seed, monkeypatch):
    monkeypatch.setattr(history, "_STRIDE", 150)
    monkeypatch.setattr("inspector.view.cache.KEPT_PROMPTS", 12)
    events, rng = random_events(tokenizer, seed), random.Random(seed)
    timeline, past = Timeline(bound=2000), None
    folded = [state(timeline.live)]
    for number, event in enumerate(events):
        timeline.add(ev.Batch(float(number), number, (event,)))
        folded.append(state(timeline.live))
        # While events keep arriving, and from wherever the last visit left the view.
        position = rng.randint(timeline.start, timeline.end)
        past = timeline.at(position, past if number % 7 else None)
        assert state(past) == folded[position]
    assert 0 < timeline.start < timeline.end - 300
    for position in range(timeline.end, timeline.start - 1, -1):
        past = timeline.at(position, past)
        assert state(past) == folded[position]
    assert (timeline.at(0).position, state(timeline.live)) == (timeline.start, folded[-1])


@pytest.mark.parametrize("seed", range(3))
def test_the_tree_holds_each_cached_key_once_under_its_parent(tokenizer, seed):
    timeline = Timeline()
    for event in random_events(tokenizer, seed):
        timeline.add(ev.Batch(0.0, 0, (event,)))
        steps = build(timeline.live.pool.blocks)
        with pytest.raises(StopIteration) as done:
            [next(steps) for _ in range(99)]
        nodes = done.value.value.by_key.values()
        keys = sorted(content.key for node in nodes for content in node.contents)
        assert keys == sorted({block.content.key for block in timeline.live.pool.blocks if block.content})
        for node in filter(lambda node: node.blocks, nodes):
            assert len(node.children) != 1
            assert all(child.contents[0].parent == node.contents[-1].key for child in node.children)
