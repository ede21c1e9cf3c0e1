import json

import pytest
from transformers import AutoConfig

from engine.cache.groups import groups_text
from engine.errors import UserError
from engine.kv_config import _resolve, shape_of
from engine.kv_shape import Precision
from tests.harness import cli, report, write_lines

LLAMA_8B = {"num_hidden_layers": 32, "hidden_size": 4096, "num_attention_heads": 32, "num_key_value_heads": 8}
GEMMA_1B = {"num_hidden_layers": 26, "num_key_value_heads": 1, "sliding_window": 512}
GEMMA_27B = {"num_hidden_layers": 62, "num_key_value_heads": 16, "head_dim": 128, "sliding_window": 1024}
QWEN_9B = {
    "num_hidden_layers": 32,
    "num_key_value_heads": 4,
    "linear_num_value_heads": 32,
    "mamba_ssm_dtype": "float32",
}
QWEN_27B = QWEN_9B | {"num_hidden_layers": 64, "linear_num_value_heads": 48}
FP8 = Precision(kv_bytes=1)


def shape(family, **fields):
    return shape_of(AutoConfig.for_model(family, **fields))


@pytest.mark.parametrize(
    ("family", "fields", "groups", "layers_each"),
    [
        ("llama", LLAMA_8B, "full", 32),
        ("gpt_oss", {"num_hidden_layers": 24}, "window:128, full", 12),
        ("gemma3_text", GEMMA_1B, "6 × window:512, full", 4),
        ("gemma3_text", GEMMA_27B, "6 × window:1024, full", 10),
        ("qwen3_5_text", QWEN_9B, "3 × mamba, full", 8),
        ("qwen3_5_text", QWEN_27B, "3 × mamba, full", 16),
        ("mistral", {}, "window:4096", 32),
        ("qwen2", {"sliding_window": 4096, "use_sliding_window": False}, "full", 32),
        ("falcon_h1", {}, "full, mamba", 32),
        ("zamba2", {}, "6 × mamba, full", 9),
    ],
)
def test_groups_are_vllms(family, fields, groups, layers_each):
    found = shape(family, **fields)
    assert (groups_text(found.groups), found.group_size, found.doubts) == (groups, layers_each, ())


@pytest.mark.parametrize(
    ("family", "fields", "state", "sizes"),
    [
        ("qwen3_5_text", QWEN_9B, 2_146_304, [576, 1088]),
        ("qwen3_5_text", QWEN_27B, 3_207_168, [832, 1600]),
        ("qwen3_next", {}, 1_097_728, [576, 1088]),
    ],
)
def test_a_mamba_state_sets_the_block_size(family, fields, state, sizes):
    found = shape(family, **fields)
    assert found.state_bytes(Precision()) == state
    assert [found.block_size(64, precision) for precision in (Precision(), FP8)] == sizes


@pytest.mark.parametrize(
    ("family", "fields", "precision", "layer_bytes"),
    [
        ("llama", LLAMA_8B, Precision(), 4096),
        ("llama", LLAMA_8B, FP8, 2048),
        ("llama", LLAMA_8B, Precision(tensor_parallel_size=4), 1024),
        ("llama", LLAMA_8B, Precision(tensor_parallel_size=16), 512),
        ("gpt2", {}, Precision(), 2 * 768 * 2),
        ("deepseek_v3", {}, Precision(tensor_parallel_size=8), 1152),
        ("deepseek_v3", {}, Precision(kv_bytes=1, scaled_latent=True), 656),
        ("deepseek_v32", {}, Precision(), 1284),
        ("deepseek_v32", {}, FP8, 656 + 132),
    ],
)
def test_the_kv_of_a_token_in_one_layer(family, fields, precision, layer_bytes):
    assert shape(family, **fields).token_bytes(precision) == layer_bytes


def analyzed(folder, tokenizer, config, *options):
    (folder / "config.json").write_text(json.dumps(config))
    log = write_lines(folder / "log.jsonl", [{"prompt_token_ids": [*range(1500), last]} for last in range(3)])
    return report(log, "--model", folder, "--tokenizer", tokenizer, *options)


def test_the_model_alone_gives_the_cache(tmp_path, tiny_model):
    config = {"model_type": "qwen3_5", "text_config": QWEN_9B}
    found = analyzed(tmp_path, tiny_model, config, "--cache-memory", "9GiB")
    assert (found["kv_groups"], found["block_size"], found["estimated"]) == ("mamba,mamba,mamba,full", 576, False)
    # A block is 8 layers of 576 tokens of 4 KiB.
    assert (found["num_blocks"], found["cache_rules"]) == (511, "vLLM 0.35")
    enough = found["size_for_95_percent"]
    memory = (enough["num_blocks"] + 1) * 18 * 2**20
    assert (enough["flag"], enough["gib"]) == (f"--kv-cache-memory-bytes {memory}", pytest.approx(memory / 2**30, 1e-5))


def test_a_checkpoint_can_ask_for_fp8(tmp_path, tiny_model):
    config = {"model_type": "llama", **LLAMA_8B, "quantization_config": {"kv_cache_scheme": {"num_bits": 8}}}
    assert analyzed(tmp_path, tiny_model, config)["block_bytes"] == 2**22
    assert analyzed(tmp_path, tiny_model, config, "--tensor-parallel-size", 2)["block_bytes"] == 2**21


@pytest.mark.parametrize(
    ("family", "words"), [("llama4_text", "chunked_attention"), ("gemma4_text", "unequal"), ("new", "Cannot read")]
)
def test_a_model_that_we_cannot_describe_gives_an_estimate(family, words, tmp_path, tiny_model):
    found = analyzed(tmp_path, tiny_model, {"model_type": family})
    assert found["estimated"]
    assert words in found["warnings"][0]


def test_cache_memory_sizes_the_pool_from_a_config_alone(tmp_path, tiny_model):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", **LLAMA_8B}))
    log = write_lines(tmp_path / "log.jsonl", [{"prompt": "hi"}])
    # A block of 64 tokens is 8 MiB, and vLLM reserves one.
    assert report(log, "--model", tmp_path, "--tokenizer", tiny_model, "--cache-memory", "20GiB")["num_blocks"] == 2559
    assert "with a unit" in cli("analyze", log, "--cache-memory", "20").stderr


def test_an_absurd_number_of_layers_is_refused_at_once(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen3", "num_hidden_layers": 2**31}))
    with pytest.raises(UserError, match="more than 10,000 layers"):
        _resolve(str(tmp_path))
