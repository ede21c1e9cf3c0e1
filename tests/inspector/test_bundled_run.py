"""The dashboard's bundled prompts, on a device where a step's overhead hides a short prefix."""

from collections import deque
from types import SimpleNamespace

import pytest
from msgspec.structs import replace
from transformers import AutoModelForCausalLM

from engine.config import EngineConfig
from engine.core import Engine
from engine.model.attention import ATTENTION_NAME
from engine.model.runner import ModelRunner
from inspector.logs.demo_traffic import DEMO_PREFIX_TOKENS, TOO_SHORT, demo_traffic
from inspector.prompts.encoder import Encoder, TextOptions
from inspector.sources.backends import Embedded
from inspector.sources.sender import Sender
from tests.models import tiny_config


@pytest.mark.parametrize(("context", "blocks", "hit", "warns"), [(2048, 144, 496, False), (512, 48, 160, True)])
def test_prefixes_and_pool_grow_where_the_context_allows(context, blocks, hit, warns, tokenizer, monkeypatch):
    timings = {"step_overhead_ms": 20, "prefill_tokens_per_second": 8000}
    monkeypatch.setattr("engine.model.runner.with_timings", lambda info, *_: replace(info, **timings))
    shape = tiny_config("llama", vocab_size=49_152, max_position_embeddings=context)
    model = AutoModelForCausalLM.from_config(shape, attn_implementation=ATTENTION_NAME)
    config, batches = EngineConfig(num_blocks=48, demo_prefix=DEMO_PREFIX_TOKENS), deque()
    runner = ModelRunner(model.eval(), config)
    runner.start()
    engine = Engine(config, runner, tokenizer, batches.append)
    channel = SimpleNamespace(send=engine.submit, receive=lambda: [batches.popleft() for _ in list(batches)])
    sender = Sender(Embedded(channel, config), Encoder(TextOptions()), demo_traffic(), max_tokens=1, interval=0)
    live = sender.watched.timeline.live
    while sender.player.played < 12:
        engine.step()
        sender.pump()
    # Three questions to one bot, and two with a clock first.
    assert [live.prompts[at].cached_tokens for at in range(5)] == [0, hit, hit, 0, 0]
    assert (live.info.num_blocks, engine.pool.evictions > 0) == (blocks, True)
    assert (TOO_SHORT in sender.monitor.take_warnings()) == warns
