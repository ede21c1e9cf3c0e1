"""Batched and shared attention against each sequence on its own, computed plainly."""

import random
from types import SimpleNamespace

import pytest
import torch

from engine.model.attention import paged_attention
from engine.model.few_rows import FewRowsLinear
from engine.model.plan import Span, plan_step

SIZE, HEADS, KV_HEADS, WIDTH = 4, 4, 2, 8


def random_spans(rng):
    free, spans, row = rng.sample(range(400), 400) if rng.random() < 0.8 else list(range(399, -1, -1)), [], 0
    prefixes = [[free.pop() for _ in range(length)] for length in (0, 0, 1, 9, 12)]
    for _ in range(rng.randint(1, 12)):
        prefix = rng.choice(prefixes)
        start = len(prefix) * SIZE + rng.choice([0, rng.randrange(14)])
        end = start + rng.choice([1, 1, 1, rng.randint(2, 9)])
        spans.append(Span(row, prefix + [free.pop() for _ in range(-(-end // SIZE) - len(prefix))], start, end))
        row += end - start
    return spans, row


@pytest.mark.parametrize(("window", "softcap"), [(None, None), (7, None), (None, 0.5)])
def test_any_mix_of_sequences_attends_as_each_would_alone(window, softcap):
    rng, shared_problems = random.Random(0), 0
    torch.manual_seed(0)
    for _ in range(80):
        (spans, tokens), kv = random_spans(rng), torch.randn(1, 2, 400, SIZE, KV_HEADS, WIDTH)
        query, key, value = (torch.randn(1, heads, tokens, WIDTH) for heads in (HEADS, KV_HEADS, KV_HEADS))
        plan = plan_step(kv, spans)
        shared_problems += len(spans) - sum(batch.size for batch in plan.batches)
        options = {"step_plan": plan, "scaling": 1.0, "sliding_window": window, "softcap": softcap}
        output, _ = paged_attention(SimpleNamespace(layer_idx=0), query, key, value, None, **options)
        for span in spans:
            keys, values = kv[0][:, span.blocks].flatten(1, 2).repeat_interleave(HEADS // KV_HEADS, 2)
            for row, position in enumerate(range(span.start, span.end), span.row):
                seen = slice(max(position + 1 - (window or 999), 0), position + 1)
                scores = torch.einsum("hd,khd->hk", query[0, :, row], keys[seen])
                scores = torch.tanh(scores / softcap) * softcap if softcap else scores
                expected = torch.einsum("hk,khd->hd", scores.softmax(-1), values[seen])
                assert (output[0, row] - expected).abs().max() < 1e-4
    assert shared_problems > 30


@pytest.mark.parametrize(("rows", "threads"), [(1, 1), (1, 2), (1, 5), (3, 2), (40, 2)])
def test_the_cpus_linear_layer_equals_the_plain_one(rows, threads, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    torch.manual_seed(0)
    layer, given = FewRowsLinear(6, 8), torch.randn(1, rows, 6)
    torch.testing.assert_close(layer(given), torch.nn.Linear.forward(layer, given))
