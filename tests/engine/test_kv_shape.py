import json

import pytest
from transformers import AutoConfig

from engine.kv_shape import shape_of
from tests.harness import cli, report, write_lines

LLAMA_8B = {"num_hidden_layers": 32, "hidden_size": 4096, "num_attention_heads": 32, "num_key_value_heads": 8}


@pytest.mark.parametrize(
    ("family", "fields", "bytes_per_token", "hybrid"),
    [
        ("llama", LLAMA_8B, 32 * 2 * 8 * 128 * 2, False),
        ("gpt2", {}, 12 * 2 * 768 * 2, False),
        ("deepseek_v3", {}, 61 * (512 + 64) * 2, False),
        ("gemma3_text", {**LLAMA_8B, "num_hidden_layers": 12}, 12 * 2 * 8 * 256 * 2, True),
        ("qwen3_next", {}, 12 * 2 * 2 * 256 * 2, True),
    ],
)
def test_the_kv_of_a_token(family, fields, bytes_per_token, hybrid):
    shape = shape_of(AutoConfig.for_model(family, **fields))
    assert (shape.block_bytes(1, 2), shape.hybrid) == (bytes_per_token, hybrid)


def test_cache_memory_sizes_the_pool_from_a_config_alone(tmp_path, tiny_model):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", **LLAMA_8B}))
    log = write_lines(tmp_path / "log.jsonl", [{"prompt": "hi"}])
    # A block is 2 MiB, and vLLM reserves one.
    assert (
        report(log, "--model", tmp_path, "--tokenizer", tiny_model, "--cache-memory", "20GiB")["num_blocks"] == 10_239
    )
    assert "with a unit" in cli("analyze", log, "--cache-memory", "20").stderr
