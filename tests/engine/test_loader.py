import pytest
import torch
from safetensors.torch import load_file, save_file

from engine.config import EngineConfig
from engine.errors import UserError
from engine.model import device
from engine.model.loader import load_runner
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
    with pytest.raises(UserError, match="--num-blocks 90 or less"):
        load(tiny_model, num_blocks=1000)
    assert load(tiny_model, num_blocks=1000, fit_memory=True).info.num_blocks == 50


@pytest.mark.parametrize(
    ("cuda", "mps", "kind", "dtype"),
    [(1, 1, "cuda", torch.bfloat16), (0, 1, "mps", torch.float32), (0, 0, "cpu", torch.float32)],
)
def test_auto_prefers_cuda_then_mps(cuda, mps, kind, dtype, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: cuda)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: bool(mps))
    picked = device.pick_device("auto")
    assert (picked.type, device.pick_dtype("auto", picked)) == (kind, dtype)


@pytest.mark.parametrize(("name", "words"), [("cuda:99", "not available"), ("tpu", "Unknown"), ("cuda:x", "Unknown")])
def test_an_absent_device_is_named(name, words):
    with pytest.raises(UserError, match=words):
        device.pick_device(name)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_runs(dtype, tiny_model, tokenizer):
    runner = load(tiny_model, dtype=dtype)
    prompt = Harness(EngineConfig(), runner, tokenizer).run(range(40), max_tokens=3, temperature=1.0)
    assert (runner.kv.dtype, len(prompt.output_ids)) == (getattr(torch, dtype), 3)
