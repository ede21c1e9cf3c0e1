import weakref

import pytest
import torch
from safetensors.torch import load_file, save_file

from engine.config import EngineConfig
from engine.errors import UserError
from engine.model import device
from engine.model.loader import load_runner
from engine.model.runner import ModelRunner
from tests.harness import Harness
from tests.models import save_tiny, tiny_config


def load(folder, **options):
    return load_runner(EngineConfig(model=str(folder), **{"device": "cpu", **options}))


@pytest.mark.parametrize("family", ["bloom", "qwen2_moe", "gpt_oss", "lfm2", "a_future_model"])
def test_other_architectures_are_refused_by_name(family, tmp_path):
    (tmp_path / "config.json").write_text(f'{{"model_type": "{family}"}}')
    with pytest.raises(UserError, match=f"architecture '{family}'"):
        load(tmp_path)


DYNAMIC = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
LONG = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [2.0] * 4, "rope_theta": 1e4}
PLAIN = {"rope_type": "default", "rope_theta": 1e4}


@pytest.mark.parametrize(
    ("family", "overrides", "words"),
    [
        ("llama", {"rope_parameters": DYNAMIC}, "'dynamic' RoPE"),
        ("phi3", {"rope_parameters": LONG}, "'longrope' RoPE"),
        ("gemma3_text", {"rope_parameters": {"sliding_attention": PLAIN, "full_attention": DYNAMIC}}, "'dynamic'"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "both directions"),
    ],
)
def test_what_would_be_silently_wrong_is_refused(family, overrides, words, tmp_path):
    tiny_config(family, **overrides).save_pretrained(tmp_path)
    with pytest.raises(UserError, match=words):
        load(tmp_path)


def test_pickled_weights_are_not_loaded(tmp_path):
    tiny_config("llama").save_pretrained(tmp_path)
    (tmp_path / "pytorch_model.bin").write_bytes(b"")
    with pytest.raises(UserError, match="safetensors"):
        load(tmp_path)


def test_missing_or_damaged_weights_are_an_error(tmp_path):
    save_tiny("llama", tmp_path)
    weights = tmp_path / "model.safetensors"
    save_file({name: t.clone() for name, t in load_file(weights).items() if "lm_head" not in name}, weights)
    with pytest.raises(UserError, match="no weights for lm_head"):
        load(tmp_path)
    weights.write_bytes(weights.read_bytes()[:100])
    with pytest.raises(UserError, match="damaged"):
        load(tmp_path)


def test_a_pool_larger_than_memory_is_refused_or_fitted(tiny_model, monkeypatch):
    # A block of the tiny model is 4 KiB.
    monkeypatch.setattr("engine.model.runner.free_memory", lambda _: 400 * 1024)
    with pytest.raises(UserError, match="--num-blocks 86 or less"):
        load(tiny_model, num_blocks=1000)
    assert load(tiny_model, num_blocks=1000, fit_memory=True).info.num_blocks == 50
    monkeypatch.setattr("engine.model.runner.free_memory", lambda _: 2**30)
    with pytest.raises(UserError, match="--cache-memory 876MiB or less"):
        load(tiny_model, cache_memory=2**31)


def test_weights_larger_than_memory_are_refused_before_they_are_read_with_what_would_fit(tmp_path, monkeypatch):
    shape = {"hidden_size": 4096, "intermediate_size": 14_336, "num_hidden_layers": 32, "vocab_size": 128_256}
    tiny_config("llama", **shape, num_attention_heads=32, num_key_value_heads=8).save_pretrained(tmp_path)
    monkeypatch.setattr("engine.model.loader.free_memory", lambda _: 24 * 2**30)
    with pytest.raises(UserError) as error:
        load(tmp_path)
    assert str(error.value).endswith(
        "take 29.9 GiB in float32, and cpu has 24.0 GiB free. Pass a --model with under 6,442 million parameters, "
        "or --dtype bfloat16, in which this one takes 15.0 GiB."
    )


def test_running_out_of_memory_at_the_start_names_a_pool_that_was_seen_to_fit(tiny_model, monkeypatch):
    call, room, pools = ModelRunner.call, 100, []

    def short_of_memory(runner, *step):
        if runner.kv.shape[2] > room:
            pools.append(weakref.ref(runner.kv))
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 MiB.")
        return call(runner, *step)

    def release_memory(_):
        assert pools.pop()() is None, "the pool that failed is gone by then"

    monkeypatch.setattr(ModelRunner, "call", short_of_memory)
    monkeypatch.setattr("engine.model.runner.release_memory", release_memory)
    with pytest.raises(UserError, match=r"pool of 160 blocks, cpu runs out of memory\. Pass --num-blocks 90 or less"):
        load(tiny_model, num_blocks=160)
    fitted = load(tiny_model, num_blocks=160, fit_memory=True)
    assert fitted.info.num_blocks == fitted.kv.shape[2] == 90
    room = 0
    with pytest.raises(UserError, match="leave no memory for a step"):
        load(tiny_model)
    assert not pools


@pytest.mark.parametrize(("block_size", "num_blocks"), [(1, 1), (16, 1), (1024, 2)])
def test_the_smallest_pools_and_largest_blocks_start(block_size, num_blocks, tiny_model, tokenizer):
    runner = load(tiny_model, block_size=block_size, num_blocks=num_blocks)
    assert len(Harness(EngineConfig(), runner, tokenizer).run([7]).output_ids) == 1


def test_flex_refuses_blocks_that_its_tiles_do_not_divide(tiny_model):
    with pytest.raises(UserError, match="--block-size of 16, 32, 64"):
        load(tiny_model, attention="flex", block_size=24)


@pytest.mark.parametrize(
    ("card", "mps", "family", "kind", "dtype"),
    [
        ((8, 0), True, "gemma2", "cuda", torch.bfloat16),
        ((7, 5), False, "llama", "cuda", torch.float16),
        ((7, 0), False, "gemma3_text", "cuda", torch.float32),
        (None, True, "llama", "mps", torch.float32),
        (None, False, "llama", "cpu", torch.float32),
    ],
)
def test_auto_prefers_cuda_then_mps_and_a_type_that_the_card_has(card, mps, family, kind, dtype, monkeypatch):
    # Without a usable driver, a card is still counted.
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(card))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: card)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: mps)
    picked = device.pick_device("auto")
    assert (picked.type, device.pick_dtype("auto", picked, family)) == (kind, dtype)


@pytest.mark.parametrize(("name", "words"), [("cuda:99", "not available"), ("tpu", "Unknown"), ("cuda:x", "Unknown")])
def test_an_absent_device_is_named(name, words):
    with pytest.raises(UserError, match=words):
        device.pick_device(name)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_runs(dtype, tiny_model, tokenizer):
    runner = load(tiny_model, dtype=dtype)
    prompt = Harness(EngineConfig(), runner, tokenizer).run(range(40), max_tokens=3, temperature=1.0)
    assert (runner.kv.dtype, len(prompt.output_ids)) == (getattr(torch, dtype), 3)
