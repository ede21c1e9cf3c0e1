"""The tokenizers that need no transformers: the built-in one, and ordinary ones that are read from their files."""

import json
import shutil
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine import kv_config
from engine.defaults import DEFAULT_MODEL
from engine.hub import fetch_text_files
from engine.text.pieces import PieceTokenizer
from engine.text.plain_files import read_tokenizer
from engine.text.tokenizer import Tokenizer

ROOT = Path(__file__).parents[2]
PIECES = PieceTokenizer()


@given(st.text() | st.text("aB 1\n\t\0-=.,é日ж"))
def test_pieces_decode_to_their_text_and_are_the_same_word_by_word(text):
    ids = PIECES.encode(text, add_special_tokens=False)
    assert PIECES.decode(ids) == text
    assert [token for part in PIECES.segments.encode([text])[0] for token in part] == ids


@pytest.mark.parametrize("file", ["LICENSE", "engine/scheduler.py", "sample_prompts/agent_tools.jsonl"])
def test_pieces_count_prose_code_and_json_about_as_a_real_tokenizer_does(file, tokenizer):
    text = (ROOT / file).read_text(encoding="utf-8")[:20_000]
    ours, real = (len(one.encode(text, add_special_tokens=False)) for one in (PIECES, tokenizer))
    assert ours == pytest.approx(real, rel=0.2)


def test_a_chinese_or_japanese_character_is_one_piece():
    assert len(PIECES.encode("缓存命中。キャッシュ", add_special_tokens=False)) == 10


def test_files_are_read_as_transformers_reads_them(tokenizer):
    spec = read_tokenizer(fetch_text_files(DEFAULT_MODEL))
    text = "<|im_start|>user\nOrder  12345, 日本語's<|im_end|>"
    assert Tokenizer("", spec).encode(text, add_special_tokens=True) == tokenizer.encode(text, add_special_tokens=True)
    for field in ("chat_templates", "special_tokens", "context_length"):
        assert getattr(spec, field) == getattr(tokenizer.spec, field)


def test_a_class_that_rebuilds_its_file_is_left_to_transformers(tmp_path):
    shutil.copy(fetch_text_files(DEFAULT_MODEL) / "tokenizer.json", tmp_path)
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizerFast"}')
    assert read_tokenizer(tmp_path) is None


@pytest.mark.parametrize("family", kv_config._PLAIN_TYPES)
def test_a_plain_config_gives_the_same_layers_without_transformers(family, tmp_path, monkeypatch):
    config = {"model_type": family, "num_hidden_layers": 4, "hidden_size": 512, "num_attention_heads": 8}
    config |= {"num_key_value_heads": 2, "head_dim": 128, "max_position_embeddings": 32768}
    if family != "llama":
        config |= {"sliding_window": 4096, "use_sliding_window": False}
    (tmp_path / "config.json").write_text(json.dumps(config))
    expected = kv_config._resolve(str(tmp_path))
    monkeypatch.setattr(kv_config, "is_installed", lambda module: False)
    assert kv_config._resolve(str(tmp_path)) == expected
