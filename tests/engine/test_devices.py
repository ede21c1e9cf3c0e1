"""What a GPU needs of the model's code, as far as a machine without one can tell."""

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from transformers import AutoModelForCausalLM

from engine.config import EngineConfig
from engine.model import prefill
from engine.model.architectures import SUPPORTED
from engine.model.attention import ATTENTION_NAME
from engine.model.kernels import LayerKind, Span
from engine.model.runner import ModelRunner
from engine.model.sampler import Draw, choose
from tests.harness import Harness
from tests.models import VOCAB, tiny_config

# Not the causal bias, a subclass that only carries two lengths.
DATA = (torch.Tensor, torch.nn.Parameter)
# A prefill, a hit, two that decode on one prefix, and one that decodes alone.
MIXED = [
    Span(0, [9, 7, 5], 0, 11),
    Span(11, [9, 7, 3, 1], 8, 14),
    Span(17, [9, 7, 12], 8, 9),
    Span(18, [9, 7, 14], 9, 10),
    Span(19, [20, 18, 16, 22], 15, 16),
]


class Operations(TorchFunctionMode):
    """Every operation that torch runs, with the tensors that went in and came out."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        given, made = ([t for t in tree_leaves(x) if type(t) in DATA] for x in ((args, kwargs), result))
        self.seen.append((func.__name__, given, made))
        return result

    @property
    def names(self):
        return {name for name, _, _ in self.seen}


def make_runner(family, device="cpu", dtype=torch.float32):
    torch.manual_seed(0)
    with torch.device(device):
        config = tiny_config(family)
        model = AutoModelForCausalLM.from_config(config, dtype=dtype, attn_implementation=ATTENTION_NAME)
    return ModelRunner(model.eval(), EngineConfig(block_size=4, num_blocks=32))


@torch.no_grad()
def step(runner, spans):
    positions = [position for span in spans for position in range(span.start, span.end)]
    return runner.call([5] * len(positions), positions, [span.row for span in spans], spans)


def on_meta(family):
    """A tensor there has no values, so reading one back, which would make a GPU's host wait, is an error."""
    runner = make_runner(family, "meta", torch.bfloat16)
    runner.kv = torch.empty(2, 2, 32, *runner._block_shape, device="meta", dtype=torch.bfloat16)
    return runner


@pytest.mark.parametrize("family", SUPPORTED)
def test_a_step_and_its_sampling_stay_on_the_models_device_and_never_wait_for_it(family):
    runner = on_meta(family)
    with Operations() as operations:
        logits = step(runner, MIXED)
        tokens = choose(logits, [Draw(1, 0.7, 0.9, 3), Draw(4, 1.0, 1.0, 6)])
    assert (logits.shape, tokens.shape, tokens.device.type) == ((5, VOCAB), (5,), "meta")
    # The meta device itself lets an index on the CPU pass, which CUDA refuses.
    mixed = [name for name, given, _ in operations.seen if len({t.device for t in given if t.dim()}) > 1]
    assert mixed == []


@pytest.mark.parametrize(("window", "largest"), [(None, 0), (4096, 256 * (4096 + 255))])
def test_a_chunk_at_128k_tokens_has_no_mask_of_queries_by_context(window, largest, monkeypatch):
    monkeypatch.setattr(prefill, "has_causal_kernel", lambda _: True)
    kv = torch.empty(1, 2, 8192, 16, 8, 128, device="meta", dtype=torch.bfloat16)
    with Operations() as operations:
        plan = prefill.Prefill(Span(0, list(range(8192)), 131_072 - 2048, 131_072), LayerKind(4, window), kv)
    made = [tensor for _, _, results in operations.seen for tensor in results] + [tile.mask for tile in plan._tiles]
    assert max(tensor.numel() for tensor in made) == largest


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_grouped_heads_reach_a_fused_kernel_without_asking_for_gqa_or_cudnn(dtype, monkeypatch):
    runner, calls = make_runner("qwen3", dtype=dtype), []
    runner.start()
    sdpa = torch.nn.functional.scaled_dot_product_attention

    def watched(q, k, v, **options):
        calls.append((q.shape[1] == k.shape[1], options.get("enable_gqa"), torch.backends.cuda.cudnn_sdp_enabled()))
        return sdpa(q, k, v, **options)

    monkeypatch.setattr("engine.model.kernels.scaled_dot_product_attention", watched)
    with torch.profiler.profile() as profile:
        step(runner, MIXED)
    names = {event.name for event in profile.events()}
    assert set(calls) == {(True, None, False)}
    assert "aten::_scaled_dot_product_flash_attention_for_cpu" in names
    assert "aten::_scaled_dot_product_attention_math" not in names


def test_the_warm_up_has_run_every_operation_of_a_miss_a_hit_and_a_reply(tokenizer):
    runner = make_runner("llama")
    with Operations() as warm_up:
        runner.start()
    h = Harness(EngineConfig(), runner, tokenizer)
    with Operations() as requests:
        h.run(range(3, 30), max_tokens=2)
        for start in (3, 3, 50):
            h.submit(range(start, start + 30), max_tokens=3, temperature=0.8, top_p=0.9)
        h.drain()
    assert {"index_select", "sort"} <= requests.names <= warm_up.names
