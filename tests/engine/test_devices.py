"""What a GPU needs of the model's code, as far as a machine without one can tell."""

import random
import weakref

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from transformers import AutoModelForCausalLM

from engine.config import EngineConfig
from engine.errors import UserError
from engine.model import flex
from engine.model.architectures import SUPPORTED
from engine.model.attention import ATTENTION_NAME
from engine.model.device import TUNINGS
from engine.model.inputs import Inputs
from engine.model.kernels import LayerKind, Span
from engine.model.prefill import Prefill
from engine.model.recording import record
from engine.model.runner import ModelRunner
from tests.harness import Harness
from tests.models import DEVICE, no_tokenizer, tiny_config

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
    """Every operation that torch runs, with the devices that it read and wrote, and the most bytes alive at once.

    A tensor on the meta device has no values, so reading one back, which would make a GPU's host wait, is an error.
    Only `tolist` is let through.
    """

    def __init__(self):
        super().__init__()
        self.seen, self.peak, self.alive = [], 0, weakref.WeakKeyDictionary()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        pretends = func is torch.Tensor.tolist and args[0].is_meta
        result = [5] * len(args[0]) if pretends else func(*args, **kwargs or {})
        given, made = ([t for t in tree_leaves(x) if type(t) in DATA] for x in ((args, kwargs), result))
        self.seen.append((func.__name__, {tensor.device.type for tensor in given + made if tensor.dim()}))
        for storage in {t.untyped_storage() for t in made} - {t.untyped_storage() for t in given}:
            self.alive[storage] = storage.nbytes()
            self.peak = max(self.peak, sum(self.alive.values()))
        return result

    @property
    def names(self):
        return [name for name, _ in self.seen]


@pytest.fixture
def as_on_cuda(monkeypatch):
    for device in ("meta", "cpu", DEVICE.type):
        monkeypatch.setitem(TUNINGS, device, TUNINGS["cuda"])


@pytest.fixture
def no_warm_up(monkeypatch):
    monkeypatch.setattr(ModelRunner, "_warm_up", lambda _: None)


def make_runner(family, device="cpu", dtype=torch.float32, shape=None, **options):
    torch.manual_seed(0)
    with torch.device(device):
        config = tiny_config(family, **shape or {})
        model = AutoModelForCausalLM.from_config(config, dtype=dtype, attn_implementation=ATTENTION_NAME)
    return ModelRunner(model.eval(), EngineConfig(**{"block_size": 4, "num_blocks": 32, **options}))


@torch.inference_mode()
def step(runner, spans):
    positions = [position for span in spans for position in range(span.start, span.end)]
    return runner.call([5] * len(positions), positions, [span.row for span in spans], spans, ())


def decoding(lengths, size, first_row=0):
    """Blocks in no order, which for the shortest sequences are their own."""
    tables = [[(5 * row - at) % 32 for at in range(-(-length // size))] for row, length in enumerate(lengths)]
    return [Span(first_row + row, tables[row], length - 1, length) for row, length in enumerate(lengths)]


@pytest.mark.parametrize("family", SUPPORTED)
def test_a_step_with_its_sampling_copies_to_the_device_once_and_waits_for_it_once(family, as_on_cuda, no_warm_up):
    runner = make_runner(family, "meta", torch.bfloat16)
    runner.start()
    h = Harness(EngineConfig(), runner, no_tokenizer())
    # A prefill; a hit and a miss beside a reply; and two steps in which all three decode.
    for lengths in ([14], [19, 3], [], []):
        for length in lengths:
            h.submit(range(length), max_tokens=9, temperature=0.7 if length > 3 else 0, top_p=0.9)
        with Operations() as operations:
            h.engine.step()
        # The meta device itself lets an index on the CPU pass, which CUDA refuses.
        assert [name for name, devices in operations.seen if len(devices) > 1 or name == "tensor"] == ["copy_"]
        assert operations.names.index("tolist") == len(operations.names) - 1
    assert runner._recordings[4]


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize(("family", "attention", "layers"), [("gemma2", "gather", 2), ("llama", "flex", 1)])
def test_decoding_compiles_as_one_graph_that_serves_later_steps(
    family, attention, layers, as_on_cuda, no_warm_up, monkeypatch
):
    monkeypatch.setattr(flex, "_compiled", lambda: flex.flex_attention)
    runner = make_runner(
        family, DEVICE, shape={"num_hidden_layers": layers}, block_size=16, attention=attention, max_running=4
    )
    runner.start()
    with torch.inference_mode():
        runner.kv.normal_()
    steps = [decoding(lengths, 16) for lengths in ([40, 18, 3], [64, 20, 35, 9])]
    with torch.compiler.set_stance("force_eager"):
        expected = [step(runner, spans) for spans in steps]
    runner.execute = torch.compile(runner.execute, backend="eager", fullgraph=True, dynamic=False)
    torch.testing.assert_close(step(runner, steps[0]), expected[0])
    with torch.compiler.set_stance("fail_on_recompile"):
        torch.testing.assert_close(step(runner, steps[1]), expected[1])


def test_a_recording_follows_new_inputs_unless_the_pass_read_their_values():
    def forward(x, double):
        first, second = double(x).chunk(2)
        joined = torch.cat([second, first.add(1, alpha=x.shape[0])])
        joined[0] = 0
        return torch.mul(joined, other=x)

    _, recording = record(forward, torch.zeros(2), lambda x: 2 * x)
    assert recording.replay(torch.tensor([1.0, 5.0]), lambda x: 3 * x).tolist() == [0, 25]
    assert record(lambda x: x + 1 if x.any() else x, torch.ones(2))[1] is None


def test_no_load_needs_more_memory_than_the_warm_up_has_tried(as_on_cuda):
    """With one of Llama 8B's layers. 64 sequences of 32k tokens have 8 GiB of KV in it."""
    heads = {"num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 2**15}
    shape = {"hidden_size": 4096, "num_hidden_layers": 1, **heads}
    runner = make_runner("llama", "meta", torch.bfloat16, shape, block_size=16, num_blocks=2**11)
    with Operations() as warm_up:
        runner.start()
    rng = random.Random(0)
    mixed = [rng.randrange(1, 2 ** rng.randint(4, 15)) for _ in range(64)]
    with Operations() as load:
        for lengths in ([2**15] * 64, [2**13 + 1] * 64, mixed):
            step(runner, decoding(lengths, 16))
        step(runner, [Span(0, [7] * 2**11, 2**15 - 449, 2**15), *decoding(mixed[1:], 16, first_row=449)])
    assert load.peak <= warm_up.peak - runner.kv.nbytes < 0.5 * 2**30


@pytest.mark.parametrize(("window", "most"), [(None, 0), (4096, 20 * 2**20)])
def test_a_chunk_at_128k_tokens_has_no_mask_of_queries_by_context(window, most):
    kv, inputs = torch.empty(1, 2, 8192, 16, 8, 128, device="meta", dtype=torch.bfloat16), Inputs("meta")
    span = Span(0, list(range(8192)), 131_072 - 2048, 131_072)
    with Operations() as operations:
        Prefill(span, LayerKind(4, window), kv, inputs, TUNINGS["cuda"]).bind(inputs.buffer, kv)
    assert operations.peak <= most


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_grouped_heads_reach_a_fused_kernel_without_asking_for_gqa_or_cudnn(dtype, as_on_cuda, no_warm_up, monkeypatch):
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


def test_the_warm_up_has_run_every_operation_of_a_miss_a_hit_and_a_reply():
    runner = make_runner("llama")
    with Operations() as warm_up:
        runner.start()
    h = Harness(EngineConfig(), runner, no_tokenizer())
    with Operations() as requests:
        h.run(range(3, 30), max_tokens=2)
        for start in (3, 3, 50):
            h.submit(range(start, start + 30), max_tokens=3, temperature=0.8, top_p=0.9)
        h.drain()
    assert {"index_select", "sort"} <= set(requests.names) <= set(warm_up.names)


@pytest.mark.parametrize(("device", "words"), [("cpu", r"a working C\+\+ compiler"), ("cuda", "Triton, a C compiler")])
def test_flex_that_cannot_compile_names_what_the_device_needs(device, words, monkeypatch):
    def fail(*_):
        raise RuntimeError("No compiler found.")

    runner = make_runner("llama", block_size=16, attention="flex")
    monkeypatch.setattr(type(runner._model), "device", torch.device(device))
    monkeypatch.setattr("engine.model.runner.Inputs", fail)
    with pytest.raises(UserError, match=f"No compiler found. Leave out --attention flex, which needs {words}"):
        runner.start()
