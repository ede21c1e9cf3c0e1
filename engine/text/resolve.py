"""Asks transformers what a model's tokenizer is. Importing it is slow, so this runs as a child process.

AutoTokenizer is what vLLM uses, and for some models it builds another tokenizer than tokenizer.json
declares. So its result is saved, rather than that file read, wherever transformers is installed.
"""

import json
import sys
from pathlib import Path
from typing import Any

import msgspec
import tokenizers
from msgspec.structs import replace

from engine.errors import UserError, first_line
from engine.helper import run_helper
from engine.hub import fetch_text_files, has_tokenizer
from engine.optional import is_installed, require
from engine.saved import stamps
from engine.text.plain_files import read_tokenizer
from engine.text.store import SavedTokenizer
from engine.text.tokenizer import TokenizerSpec

_OWN_NAMES = ("tokenizer.json", "tokenizer_config.json", "tokenizer.model")


def resolve(model: str) -> SavedTokenizer:
    path = Path(model).expanduser().absolute()
    if path.suffix in (".json", ".model") and not path.exists():
        raise UserError(f"Cannot read the tokenizer {model}: there is no such file. Check the path.")
    folder = path.parent if path.is_file() else fetch_text_files(model).absolute()
    # With its config beside it, a file is its folder's tokenizer, which has the template and special tokens too.
    alone = path.is_file() and not (path.name in _OWN_NAMES and (folder / "tokenizer_config.json").is_file())
    if not alone and not has_tokenizer(folder):
        raise UserError(f"{model} has no tokenizer files. Pass one that has a tokenizer.json, or add --tokenizer.")
    try:
        if alone:
            spec = TokenizerSpec(tokenizers.Tokenizer.from_file(str(path)).to_str(), {}, {}, None)
        elif not is_installed("transformers") and (read := read_tokenizer(folder)):
            spec = read
        else:
            require(f"The tokenizer of {model}", "transformers")
            spec = _ask_transformers(folder)
    except UserError:
        raise
    except Exception as error:  # each tokenizer class fails in its own way
        raise UserError(
            f"No usable tokenizer in {model} ({first_line(error)}). Pass a model that has a tokenizer.json."
        ) from error
    if not alone and (of_processor := _processor_template(folder / "chat_template.json")):
        # vLLM prefers it, except for a request with tools.
        for_tools = spec.chat_templates.get("tool_use") or spec.chat_templates.get("default") or of_processor
        spec = replace(spec, chat_templates={"default": of_processor, "tool_use": for_tools})
    return SavedTokenizer(spec, sources=stamps([path] if alone else _sources(folder)))


def _ask_transformers(folder: Path) -> TokenizerSpec:
    # Only now, so that a wrong name is answered at once.
    import transformers

    transformers.logging.set_verbosity_error()
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    try:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False).get_text_config()
    except Exception:  # a tokenizer is usable without its model's config
        config = None
    templates = tokenizer.chat_template or {}
    return TokenizerSpec(
        backend=tokenizer.backend_tokenizer.to_str(),
        chat_templates=templates if isinstance(templates, dict) else {"default": templates},
        special_tokens={name: str(token) for name, token in tokenizer.special_tokens_map.items()},
        context_length=getattr(config, "max_position_embeddings", None),
    )


def _processor_template(file: Path) -> str | None:
    try:
        return msgspec.convert(json.loads(file.read_bytes())["chat_template"], str) if file.is_file() else None
    except (OSError, ValueError, LookupError, TypeError, msgspec.MsgspecError) as error:
        raise UserError(f"{file} is not a JSON object with a chat_template ({first_line(error)}).") from error


def _sources(folder: Path) -> list[Path]:
    """What the result depends on: the folder and its files. In the hub's cache a template may be fetched later."""
    files = [path for path in folder.iterdir() if path.suffix in (".json", ".jinja", ".txt", ".model")]
    if folder.parent.name == "snapshots":
        return [*files, folder / "chat_template.jinja"]
    return [*files, folder]


if __name__ == "__main__":
    sys.exit(run_helper(lambda model: msgspec.msgpack.encode(resolve(model))))
