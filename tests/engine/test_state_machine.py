"""Random traffic on a small pool, with the invariants checked after every action."""

from collections import Counter

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

from engine import events as ev
from engine.config import EngineConfig
from inspector.view.timeline import Timeline
from tests.harness import AuditRunner, Harness

# Two token values and short prompts, so that prefixes collide all the time.
PROMPTS = st.lists(st.sampled_from([100, 100, 100, 101]), min_size=1, max_size=12)


class Watched(Harness):
    late = None

    def receive(self, batch):
        for event in batch.events:
            if isinstance(event, ev.BlocksEvicted):
                assert not any(self.view.pool.blocks[block].holders for block in event.blocks)
                assert list(event.blocks) == self.view.pool.eviction_order(0, len(event.blocks))
            one = ev.Batch(batch.time, batch.step, (event,))
            if isinstance(event, ev.Snapshot):
                self.late = Timeline()
            else:
                super().receive(one)
            if self.late:
                self.late.add(one)


def machine(tokenizer, seen):
    class Traffic(RuleBasedStateMachine):
        @initialize(size=st.integers(1, 4), blocks=st.integers(2, 12), budget=st.integers(1, 16))
        def start(self, size, blocks, budget):
            self.config = EngineConfig(block_size=size, num_blocks=blocks, max_batch_tokens=budget, max_running=4)
            self.runner = AuditRunner(self.config)
            self.h = Watched(self.config, self.runner, tokenizer)

        @rule(prompts=st.lists(PROMPTS, max_size=3), salt=st.sampled_from([None, None, "a"]), reply=st.integers(1, 8))
        def submit(self, prompts, salt, reply):
            for tokens in prompts:
                self.h.submit(tokens, salt, max_tokens=reply)

        @rule(times=st.integers(1, 4))
        def step(self, times):
            for _ in range(times):
                self.h.engine.step()
                self.the_fold_equals_the_pool()

        @rule(back=st.integers(0, 3))
        def cancel(self, back):
            self.h.engine.cancel(self.h.last_id - back)

        @rule(what=st.sampled_from(["clear", "fail", "snapshot"]))
        def disturb(self, what):
            if what == "clear":
                self.h.engine.pool.clear()
            elif what == "fail":
                self.runner.fail_next = True
            else:
                self.h.engine.publish_snapshot()

        @invariant()
        def every_block_is_held_or_free_exactly_once(self):
            pool = self.h.engine.pool
            assert sorted([*pool.refcounts(), *pool.free_order()]) == list(range(self.config.num_blocks))

        @invariant()
        def the_fold_equals_the_pool(self):
            self.h.engine.flush()
            pool = self.h.engine.pool
            owners = {s.id: s.table.blocks for s in self.h.engine._scheduler.running}
            for view in filter(None, (self.h.view, self.h.late and self.h.late.live)):
                blocks = list(enumerate(view.pool.blocks))
                assert {n: len(b.holders) for n, b in blocks if b.holders} == pool.refcounts()
                assert {n: b.content.key for n, b in blocks if b.content} == pool.keys()
                assert {(r, n) for n, b in blocks for r in b.holders} == {(r, n) for r in owners for n in owners[r]}
                assert {request: list(view.prompts[request].table) for request in owners} == owners
                assert view.pool.free_order() == pool.free_order()
                assert view.pool.evictions == pool.evictions

        def teardown(self):
            if hasattr(self, "h"):
                self.h.drain()
                assert self.h.engine.pool.refcounts() == {}
                seen.update(type(event) for event in self.h.events)

    return Traffic


@pytest.mark.filterwarnings("error")
def test_blocks_are_accounted_for_and_events_fold_to_the_pool(tokenizer):
    seen = Counter()
    run_state_machine_as_test(machine(tokenizer, seen), settings=settings(max_examples=150, stateful_step_count=40))
    # The traffic must really reach the hard cases.
    for kind in (ev.BlocksHit, ev.BlocksEvicted, ev.RequestPreempted, ev.BlocksDiscarded, ev.CacheCleared):
        assert seen[kind] > 10, kind
