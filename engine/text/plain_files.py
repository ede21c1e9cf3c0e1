"""Reads an ordinary model's tokenizer without transformers, which the light install lacks.

Most of transformers' tokenizer classes rebuild what tokenizer.json declares. Only those whose result we know are read.
"""

import json
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer, pre_tokenizers

from engine.text.tokenizer import TokenizerSpec

_SPECIAL = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")


def read_tokenizer(folder: Path) -> TokenizerSpec | None:
    """None if only transformers can tell what it is."""
    if not (folder / "tokenizer.json").is_file():
        return None
    backend = Tokenizer.from_file(str(folder / "tokenizer.json"))
    settings, config = _json(folder / "tokenizer_config.json"), _json(folder / "config.json")
    kind, family = settings.get("tokenizer_class", "").removesuffix("Fast"), config.get("model_type", "")
    if kind == "GPT2Tokenizer" and family in ("llama", "gpt2"):
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=bool(settings.get("add_prefix_space")))
    elif family.startswith("qwen"):
        if kind != "Qwen2Tokenizer":
            return None
    elif kind not in ("PreTrainedTokenizer", "TokenizersBackend"):
        return None
    added = settings.get("added_tokens_decoder", {})
    backend.add_tokens([AddedToken(**added[number]) for number in sorted(added, key=int)])
    named = settings if added else settings | _json(folder / "special_tokens_map.json")
    special = {name: one["content"] if isinstance(one, dict) else one for name in _SPECIAL if (one := named.get(name))}
    context_length = config.get("text_config", config).get("max_position_embeddings")
    return TokenizerSpec(backend.to_str(), _templates(folder, settings), special, context_length)


def _json(file: Path) -> dict[str, Any]:
    return dict(json.loads(file.read_bytes())) if file.is_file() else {}


def _templates(folder: Path, settings: dict[str, Any]) -> dict[str, str]:
    files = {file.stem: file for file in folder.glob("additional_chat_templates/*.jinja")}
    if (folder / "chat_template.jinja").is_file():
        files["default"] = folder / "chat_template.jinja"
    if files:
        return {name: file.read_text(encoding="utf-8") for name, file in files.items()}
    given = settings.get("chat_template") or []
    return {"default": given} if isinstance(given, str) else {one["name"]: one["template"] for one in given}
