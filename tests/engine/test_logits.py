"""Paged attention against stock transformers, in float32."""

import random

import pytest
import torch

from engine import events as ev
from engine.config import EngineConfig
from engine.defaults import DEFAULT_MODEL
from engine.hub import fetch_weights
from engine.model.architectures import FIXED_ROPE, SUPPORTED
from engine.model.device import TUNINGS
from engine.model.loader import load_runner
from tests.harness import Harness
from tests.models import DEVICE, VOCAB, load_stock, no_tokenizer, save_tiny

TOLERANCE = 1e-3
ROPES = {
    "linear": {"factor": 2.0},
    "yarn": {"factor": 8.0, "original_max_position_embeddings": 32},
    "llama3": {"factor": 8.0, "original_max_position_embeddings": 32, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
}


def go_through_every_case(model, folder):
    config = EngineConfig(
        model=model, device=str(DEVICE), dtype="float32", block_size=4, num_blocks=20, max_batch_tokens=32
    )
    runner = load_runner(config)
    logits, steps, forward = {}, [], runner.forward

    def recording(chunks, draws):
        rows = forward(chunks, draws)
        steps.append([(chunk.start, chunk.samples) for chunk in chunks])
        for chunk, row in zip([chunk for chunk in chunks if chunk.samples], rows, strict=True):
            logits.setdefault(chunk.sequence.id, []).append(row.cpu())
        return rows

    runner.forward = recording
    h = Harness(config, runner, no_tokenizer())
    rng = random.Random(1)

    def fresh(count):
        return [rng.randrange(3, VOCAB) for _ in range(count)]

    prefix, other = fresh(21), fresh(9)
    assert h.run(prefix + fresh(4), max_tokens=2).cached_tokens == 0, "cold"
    assert h.run(prefix + fresh(6), max_tokens=2).cached_tokens == 20, "warm"

    steps.clear()
    # They end one by one, so that batches of 4, 3, 2 and 1 decode.
    starts = (prefix, other, other, prefix[:9])
    packed = [h.submit(start + fresh(3), max_tokens=2 + at) for at, start in enumerate(starts)]
    h.drain()
    assert (len(steps[0]), [prompt.cached_tokens for prompt in packed]) == (4, [20, 0, 8, 8]), "packed"

    steps.clear()
    h.run(fresh(70))
    assert steps == [[(0, False)], [(32, False)], [(64, True)]], "chunked"
    assert h.run(prefix + fresh(2), max_tokens=2).cached_tokens < 20, "after eviction"

    h.submit(fresh(36), max_tokens=8)
    h.submit(fresh(36), max_tokens=8)
    h.drain()
    assert h.of_kind(ev.RequestPreempted), "after preemption"

    stock = load_stock(folder)
    for prompt in h.view.prompts.values():
        with torch.inference_mode():
            whole = stock(torch.tensor([[*prompt.token_ids, *prompt.output_ids[:-1]]])).logits[0]
        expected = whole[len(prompt.token_ids) - 1 :]
        assert (torch.stack(logits[prompt.id]) - expected).abs().max() < TOLERANCE, prompt.id
        assert list(prompt.output_ids) == expected.argmax(-1).tolist()


@pytest.mark.parametrize("tuning", ["cpu", "cuda"])
@pytest.mark.parametrize("family", SUPPORTED)
def test_each_family_matches_stock(family, tuning, tmp_path, monkeypatch):
    monkeypatch.setitem(TUNINGS, DEVICE.type, TUNINGS[tuning])
    go_through_every_case(save_tiny(family, tmp_path), tmp_path)


@pytest.mark.parametrize("kind", [kind for kind in FIXED_ROPE if kind != "default"])
def test_each_kind_of_rope_matches_stock(kind, tmp_path):
    rope = {"rope_type": kind, "rope_theta": 10_000.0, **ROPES[kind]}
    go_through_every_case(save_tiny("llama", tmp_path, rope_parameters=rope), tmp_path)


def test_the_default_model_matches_stock(frees_models):
    go_through_every_case(DEFAULT_MODEL, fetch_weights(DEFAULT_MODEL))
