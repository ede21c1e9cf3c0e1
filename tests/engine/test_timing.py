"""Sizing a demo's prefix, on devices whose clock is made up."""

import pytest

from engine import events as ev
from engine.model import warm_up
from engine.timing import prefix_for_clear_hit


def timed(step_ms, monkeypatch, context=8192):
    now = [0.0]

    def run(spans):
        now[0] += step_ms(spans[0].end) / 1000

    monkeypatch.setattr(warm_up.time, "thread_time", lambda: now[0])
    return warm_up.with_timings(ev.Ready("m", "cpu", "float32", 16, 512, context), 2048, run)


def test_the_warm_up_tells_a_steps_overhead_from_the_time_of_its_tokens(monkeypatch):
    info = timed(lambda tokens: 60 + 2 * tokens, monkeypatch)
    assert (info.step_overhead_ms, info.prefill_tokens_per_second) == (60, 500)
    # A hit takes 100 ms, and a miss of 180 tokens 420.
    assert prefix_for_clear_hit(info, 20) == 160


@pytest.mark.parametrize(("context", "prefix"), [(8192, 3072), (2048, None)])
def test_where_launches_take_all_the_time_a_miss_must_take_several_steps(context, prefix, monkeypatch):
    assert prefix_for_clear_hit(timed(lambda _: 20, monkeypatch, context), 16) == prefix


def test_any_prefix_will_do_where_no_model_was_timed():
    assert prefix_for_clear_hit(ev.Ready("m", "cpu", "float32", 16, 512, 8192), 16) == 16
