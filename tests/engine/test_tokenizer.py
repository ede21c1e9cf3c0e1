import os
import shutil
from pathlib import Path

import msgspec
import pytest

from engine.errors import UserError
from engine.text import resolve
from engine.text.store import load_tokenizer

TEXTS = [
    "Order 1234567 cost 12.50",
    "  two  spaces\n\n\ttab ",
    "日本語 👩‍👩‍👧 naïve",
    "<|im_start|>user\nhi<|im_end|>",
    " 2026",
]


@pytest.mark.parametrize("text", TEXTS)
def test_ids_equal_autotokenizers(text, tokenizer, reference_tokenizer):
    assert tokenizer.encode(text, add_special_tokens=True) == reference_tokenizer.encode(text)


@pytest.mark.parametrize("block_size", [1, 2, 3, 16])
def test_block_texts_join_to_the_prompt_even_where_an_edge_cuts_a_character(block_size, tokenizer):
    text = "".join(TEXTS) + " a real \ufffd"
    ids = tokenizer.encode(text, add_special_tokens=False)
    texts = [tokenizer.decode_span(ids, at, at + block_size) for at in range(0, len(ids), block_size)]
    assert "".join(texts) == text


def test_an_unknown_id_is_shown_not_dropped(tokenizer):
    assert tokenizer.decode([*tokenizer.encode("hi", add_special_tokens=False), 999_999]) == "hi⟨999999⟩"


def test_a_saved_tokenizer_is_reused_until_it_is_damaged_or_its_files_change(tiny_model, tmp_path, monkeypatch):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    monkeypatch.setenv("PREFIX_INSPECT_CACHE", str(tmp_path / "cache"))
    resolved = []

    def in_this_process(module, model):
        resolved.append(model)
        return msgspec.msgpack.encode(resolve.resolve(model))

    monkeypatch.setattr("engine.saved.ask_helper", in_this_process)
    load_tokenizer(str(folder))
    assert load_tokenizer(str(folder)).spec.context_length == 512
    assert len(resolved) == 1

    [saved] = (Path(os.environ["PREFIX_INSPECT_CACHE"]) / "tokenizers").iterdir()
    saved.write_bytes(saved.read_bytes().replace(b"im_start", b"im_strat"))
    assert load_tokenizer(str(folder)).spec.special_tokens["bos_token"] == "<|im_start|>"

    (folder / "chat_template.jinja").write_text("changed")
    assert load_tokenizer(str(folder)).spec.chat_templates == {"default": "changed"}
    assert len(resolved) == 3


def test_a_processors_template_comes_first_except_for_tools(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    own = resolve.resolve(str(folder)).spec.chat_templates["default"]
    (folder / "chat_template.json").write_text('{"chat_template": "of the processor"}')
    assert resolve.resolve(str(folder)).spec.chat_templates == {"default": "of the processor", "tool_use": own}
    (folder / "chat_template.json").write_text("[]")
    with pytest.raises(UserError, match="is not a JSON object with a chat_template"):
        resolve.resolve(str(folder))
