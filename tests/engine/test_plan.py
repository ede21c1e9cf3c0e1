"""Batched and shared attention against each sequence on its own, computed plainly."""

import random
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from engine.model import flex, prefill
from engine.model.attention import follow, paged_attention
from engine.model.decode import plan_decodes
from engine.model.device import TUNINGS
from engine.model.few_rows import FewRowsLinear
from engine.model.inputs import Inputs
from engine.model.kernels import LayerKind, Span
from engine.model.plan import Planner, begun_blocks
from tests.models import CHECKED_DEVICE, DEVICE

# Three heads share a KV head, as in the default model. Triton needs a head size of 16.
BLOCKS, HEADS, KV_HEADS, WIDTH = 200, 6, 2, 16
LAYER_KINDS = [(None, None), (7, None), (None, 0.5), (21, 0.5)]


def random_spans(rng, size):
    free = rng.sample(range(BLOCKS), BLOCKS) if rng.random() < 0.8 else list(range(BLOCKS - 1, -1, -1))
    prefixes = [[free.pop() for _ in range(length)] for length in (0, 0, 1, 9, 12)]
    prefixes.append(prefixes[-1][:10])
    spans, row, prefills = [], 0, rng.choice([0, 0.3])
    for _ in range(rng.randint(1, 12)):
        prefix = rng.choice(prefixes)
        start = len(prefix) * size + rng.choice([0, rng.randrange(14)])
        end = start + (rng.randint(2, 9) if rng.random() < prefills else 1)
        spans.append(Span(row, prefix + [free.pop() for _ in range(-(-end // size) - len(prefix))], start, end))
        row += end - start
    return spans, row


@torch.inference_mode()
def check_random_steps(count, size, window, softcap, tuning=TUNINGS["cpu"], uses_flex=False):
    rng, inputs = random.Random(0), Inputs(DEVICE)
    planner = Planner([LayerKind(HEADS // KV_HEADS, window, softcap)], tuning, 12, uses_flex)
    torch.manual_seed(0)
    for _ in range(count):
        spans, tokens = random_spans(rng, size)
        kv = torch.randn(1, 2, BLOCKS, size, KV_HEADS, WIDTH, device=DEVICE)
        for span in spans:
            # What an earlier owner left in the blocks that this step begins.
            kv[:, :, span.blocks[-(-span.start // size) :]] = torch.nan
        kv[:, :, begun_blocks(spans, size)] = 0
        inputs.begin()
        plan = planner.plan(list(range(tokens)), [0] * tokens, [span.row for span in spans], spans, kv, inputs)
        inputs.send()
        # Each token's id is its row, so a padded row gets the states of the one that it repeats.
        rows, _, write_slots = inputs.buffer[plan.tokens].view(3, -1)
        states = torch.randn(1, tokens, HEADS + 2 * KV_HEADS, WIDTH, device=DEVICE)[:, rows].transpose(1, 2)
        query, key, value = states.split([HEADS, KV_HEADS, KV_HEADS], dim=1)
        attend_layer = follow(plan, write_slots, inputs.buffer, kv)
        options = {"attend_layer": attend_layer, "scaling": 0.3, "sliding_window": window, "softcap": softcap}
        output, _ = paged_attention(SimpleNamespace(layer_idx=0), query, key, value, None, **options)
        for span in spans:
            keys, values = kv[0][:, span.blocks].flatten(1, 2).repeat_interleave(HEADS // KV_HEADS, 2)
            for row, position in enumerate(range(span.start, span.end), span.row):
                seen = slice(max(position + 1 - (window or 999), 0), position + 1)
                scores = 0.3 * torch.einsum("hd,khd->hk", query[0, :, row], keys[seen])
                scores = torch.tanh(scores / softcap) * softcap if softcap else scores
                expected = torch.einsum("hk,khd->hd", scores.softmax(-1), values[seen])
                assert (output[0, row] - expected).abs().max() < 1e-4


@pytest.mark.parametrize("tuning", ["cpu", "cuda"])
@pytest.mark.parametrize(("window", "softcap"), LAYER_KINDS)
def test_any_mix_of_sequences_attends_as_each_would_alone(window, softcap, tuning, monkeypatch):
    monkeypatch.setattr(prefill, "_TILE", 3)
    # A block has 1 KiB.
    for batch_blocks in (8, 32, 999):
        check_random_steps(12, 4, window, softcap, TUNINGS[tuning]._replace(batch_bytes=batch_blocks * 1024))


def uncompiled_flex(q, k, v, block_mask, kernel_options, **options):
    """Reads only the listed blocks, as the kernel does, and wants what torch's decoding kernel wants to split keys."""
    assert (q.shape[1], block_mask.full_kv_num_blocks, kernel_options["SPLIT_KV"]) == (k.shape[1], None, 8)
    listed = block_mask.to_dense()[:, 0, 0].bool()

    def visible(sequence, head, query, slot):
        return listed[sequence, slot // block_mask.BLOCK_SIZE[1]] & block_mask.mask_mod(sequence, head, query, slot)

    lists = (block_mask.kv_num_blocks, block_mask.kv_indices, None, None, block_mask.BLOCK_SIZE)
    mask = BlockMask.from_kv_blocks(*lists, visible, block_mask.seq_lengths)
    with torch.compiler.set_stance("force_eager"):
        return flex_attention(q, k, v, block_mask=mask, **options)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize(("window", "softcap"), LAYER_KINDS)
def test_flex_lists_the_right_blocks_and_sees_the_right_slots(window, softcap, monkeypatch):
    monkeypatch.setattr(flex, "_compiled", lambda: uncompiled_flex)
    check_random_steps(5, 16, window, softcap, TUNINGS["cuda"], uses_flex=True)


@pytest.mark.skipif(not CHECKED_DEVICE, reason="compiles for half a minute, so only `make gpu-check` runs it")
def test_one_compiled_flex_kernel_reads_the_right_blocks_in_every_step(request):
    # torch writes another kernel for one thread, which few users have.
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(2)
    check_random_steps(3, 16, None, None, uses_flex=True)
    with torch.compiler.set_stance("fail_on_recompile"):
        for window in (None, 7, 21):
            check_random_steps(20, 16, window, None, uses_flex=True)


@pytest.mark.parametrize(
    ("device", "shared", "private", "copied"),
    [
        ("cpu", 500, 1, [(1, 508)]),
        # In one group, each query would score 1,400 blocks for its 525.
        ("cpu", 400, 125, [(1, 775), (1, 775), (1, 650)]),
        ("cuda", 500, 1, [(8, 8 * 512)]),
    ],
)
def test_a_cpu_copies_a_shared_prefix_once_where_that_wastes_little(device, shared, private, copied):
    kv, inputs = torch.empty(1, 2, 1, 16, 3, 64), Inputs(torch.device("cpu"))
    end = (shared + private) * 16
    spans = [Span(row, [*range(shared), *[900 + row] * private], end - 1, end) for row in range(8)]
    batches = plan_decodes(spans, LayerKind(3), kv, inputs, TUNINGS[device])
    assert [(batch.lists, batch.blocks.stop - batch.blocks.start) for batch in batches] == copied


@pytest.mark.parametrize("outputs", [48, 50])
@pytest.mark.parametrize("rows", [0, 1, 3, 8, 40])
def test_the_cpus_linear_layer_equals_the_plain_one(rows, outputs):
    torch.manual_seed(0)
    layer, given = FewRowsLinear(6, outputs), torch.randn(1, rows, 6)
    torch.testing.assert_close(layer(given), torch.nn.Linear.forward(layer, given))
