"""Batched and shared attention against each sequence on its own, computed plainly."""

import random
import shutil
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from engine.model import prefill
from engine.model.attention import paged_attention
from engine.model.decode import plan_decodes
from engine.model.few_rows import FewRowsLinear
from engine.model.flex import plan_flex
from engine.model.kernels import LayerKind, Span
from engine.model.plan import StepPlan

BLOCKS, HEADS, KV_HEADS, WIDTH = 200, 4, 2, 8
LAYER_KINDS = [(None, None), (7, None), (None, 0.5), (21, 0.5)]


def random_spans(rng, size):
    free = rng.sample(range(BLOCKS), BLOCKS) if rng.random() < 0.8 else list(range(BLOCKS - 1, -1, -1))
    prefixes = [[free.pop() for _ in range(length)] for length in (0, 0, 1, 9, 12)]
    prefixes.append(prefixes[-1][:10])
    spans, row = [], 0
    for _ in range(rng.randint(1, 12)):
        prefix = rng.choice(prefixes)
        start = len(prefix) * size + rng.choice([0, rng.randrange(14)])
        end = start + rng.choice([1, 1, 1, rng.randint(2, 9)])
        spans.append(Span(row, prefix + [free.pop() for _ in range(-(-end // size) - len(prefix))], start, end))
        row += end - start
    return spans, row


@torch.inference_mode()
def check_random_steps(count, size, window, softcap, plan_batch=plan_decodes):
    rng = random.Random(0)
    torch.manual_seed(0)
    for _ in range(count):
        (spans, tokens), kv = random_spans(rng, size), torch.randn(1, 2, BLOCKS, size, KV_HEADS, WIDTH)
        for span in spans:
            # What an earlier owner left in the blocks that this step begins.
            kv[:, :, span.blocks[-(-span.start // size) :]] = torch.nan
        query, key, value = (torch.randn(1, heads, tokens, WIDTH) for heads in (HEADS, KV_HEADS, KV_HEADS))
        plan = StepPlan(kv, spans, plan_batch)
        plan.clear_new_blocks()
        options = {"step_plan": plan, "scaling": 0.7, "sliding_window": window, "softcap": softcap}
        output, _ = paged_attention(SimpleNamespace(layer_idx=0), query, key, value, None, **options)
        for span in spans:
            keys, values = kv[0][:, span.blocks].flatten(1, 2).repeat_interleave(HEADS // KV_HEADS, 2)
            for row, position in enumerate(range(span.start, span.end), span.row):
                seen = slice(max(position + 1 - (window or 999), 0), position + 1)
                scores = 0.7 * torch.einsum("hd,khd->hk", query[0, :, row], keys[seen])
                scores = torch.tanh(scores / softcap) * softcap if softcap else scores
                expected = torch.einsum("hk,khd->hd", scores.softmax(-1), values[seen])
                assert (output[0, row] - expected).abs().max() < 1e-4


@pytest.mark.parametrize("as_on_cuda", [False, True])
@pytest.mark.parametrize(("window", "softcap"), LAYER_KINDS)
def test_any_mix_of_sequences_attends_as_each_would_alone(window, softcap, as_on_cuda, monkeypatch):
    monkeypatch.setattr(prefill, "_TILE", 3)
    monkeypatch.setattr(prefill, "has_causal_kernel", lambda _: as_on_cuda)
    check_random_steps(50, 4, window, softcap)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize(("window", "softcap"), LAYER_KINDS)
def test_flex_sees_the_right_slots_when_the_compiler_is_off(window, softcap):
    with torch.compiler.set_stance("force_eager"):
        check_random_steps(5, 16, window, softcap, partial(plan_flex, batch_size=12))


@pytest.mark.skipif(not shutil.which("g++"), reason="torch compiles a CPU's kernel with g++")
def test_one_compiled_flex_kernel_reads_the_right_blocks_in_every_step(request):
    # torch writes another kernel for one thread, which few users have.
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(2)
    check_random_steps(3, 16, None, None, partial(plan_flex, batch_size=12))
    with torch.compiler.set_stance("fail_on_recompile"):
        for window in (None, 7, 21):
            check_random_steps(20, 16, window, None, partial(plan_flex, batch_size=12))


def test_sequences_that_share_a_prefix_gather_it_once(monkeypatch):
    gathered = []
    monkeypatch.setattr("engine.model.decode.select", lambda pool, index: gathered.append(pool[index]) or pool[index])
    kv = torch.zeros(1, 2, BLOCKS, 4, KV_HEADS, WIDTH)
    spans = [Span(row, [*range(50), 60 + 2 * row], 201, 202) for row in range(8)]
    [decode] = plan_decodes(spans, LayerKind(HEADS // KV_HEADS), kv)
    decode.attend(torch.zeros(8, HEADS, WIDTH), *kv[0], 1.0)
    assert [len(blocks) for blocks in gathered] == [50 + 8] * 2


@pytest.mark.parametrize("outputs", [48, 50])
@pytest.mark.parametrize("rows", [0, 1, 3, 8, 40])
def test_the_cpus_linear_layer_equals_the_plain_one(rows, outputs):
    torch.manual_seed(0)
    layer, given = FewRowsLinear(6, outputs), torch.randn(1, rows, 6)
    torch.testing.assert_close(layer(given), torch.nn.Linear.forward(layer, given))
