"""Tells whether vLLM renders a model's chats with code of its own, and not with the model's Jinja template.

Finding a config may need the hub's library, so this runs as a child process and its answer is saved.
"""

import json
import sys
from pathlib import Path

import msgspec

from engine.errors import UserError
from engine.helper import run_helper
from engine.saved import Saved, saved_answer, stamps

# By the start of the config's model type or architecture, without case or underscores.
_RENDERERS = {
    "gptoss": "OpenAI's Harmony library",
    "deepseekv32": "its own code for DeepSeek V3.2",
    "deepseekv4": "its own code for DeepSeek V4",
    "kimik3": "its own code for Kimi K3",
    "inkling": "its own code for Inkling",
    "hyv4": "its own code for HY V4",
}
_MISTRAL = "Mistral's library"


class SavedRenderer(Saved, frozen=True):
    name: str | None


def own_renderer(model: str) -> str | None:
    """None also for a model whose config cannot be had."""
    try:
        return saved_answer("engine.text.renderer", model, SavedRenderer, "renderers").name
    except UserError:
        return None


def _resolve(model: str) -> bytes:
    from engine.hub import fetch_text_files

    given = Path(model).expanduser().absolute()
    folder = given if given.is_dir() else given.parent if given.is_file() else fetch_text_files(model).absolute()
    try:
        config = json.loads((folder / "config.json").read_bytes())
        names = [config.get("model_type"), *(config.get("architectures") or ())]
    except (OSError, ValueError, AttributeError, TypeError):
        names = []
    folded = [str(name).lower().replace("_", "") for name in names]
    name = next((name for start, name in _RENDERERS.items() if any(one.startswith(start) for one in folded)), None)
    # These files are not downloaded, and nearly all of Mistral's own repositories have one.
    if model.startswith("mistralai/") or any(folder.glob("tekken*.json")) or any(folder.glob("tokenizer*.model.v*")):
        name = _MISTRAL
    return msgspec.msgpack.encode(SavedRenderer(name, sources=stamps([folder, folder / "config.json"])))


if __name__ == "__main__":
    sys.exit(run_helper(_resolve))
