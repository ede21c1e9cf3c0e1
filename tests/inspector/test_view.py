"""What the view concludes from events."""

import pytest

from engine.config import EngineConfig
from inspector.live.leading_miss import LeadingMiss
from tests.harness import AuditRunner, Harness


@pytest.fixture
def h(tokenizer):
    config = EngineConfig(block_size=8, num_blocks=32, max_batch_tokens=4)
    runner = AuditRunner(config)
    harness = Harness(config, runner, tokenizer)
    harness.runner = runner
    return harness


def test_a_block_that_was_never_stored_is_not_called_evicted(h):
    cancelled = h.submit(range(100, 120))
    h.engine.step()
    h.engine.cancel(cancelled.id)
    assert h.run(range(100, 120)).leading_miss == LeadingMiss()


def test_a_block_that_a_failed_step_took_back_is_not_called_evicted(h):
    h.submit(range(100, 120))
    h.engine.step()
    h.runner.fail_next = True
    h.drain()
    assert h.run(range(100, 120)).leading_miss == LeadingMiss()


def test_one_matched_block_of_many_does_not_make_a_hits_first_token_time(h):
    for tokens in (range(100, 140), [*range(100, 108), *range(200, 240)], range(100, 141)):
        h.run(tokens)
    assert (len(h.view.miss_times), len(h.view.hit_times)) == (2, 1)


def test_history_is_bounded_and_totals_are_not(h, monkeypatch):
    monkeypatch.setattr("inspector.live.view.HISTORY", 3)
    for _ in range(10):
        h.run([5, 6])
    assert (list(h.view.prompts), h.view.num_prompts, h.view.prompt_tokens) == ([7, 8, 9, 10], 10, 20)
