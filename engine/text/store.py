"""Saves a resolved tokenizer, so that later runs start without importing transformers."""

import contextlib
import os
import tempfile
from hashlib import blake2b
from pathlib import Path

import msgspec
import platformdirs
from msgspec import Struct

from engine.helper import ask_helper
from engine.text.tokenizer import Tokenizer, TokenizerSpec

_FORMAT = 1
_DIGEST_BYTES = 16


class SavedTokenizer(Struct, frozen=True):
    spec: TokenizerSpec
    # The stamp of each file it was made from. When one differs, it is made again.
    sources: dict[str, str]


def stamp(path: Path) -> str:
    try:
        status = path.stat()
    except OSError:
        return "absent"
    # The hub client rewrites its small revision file on every download, so go by content there.
    if path.parent.name == "refs":
        return path.read_text()
    return f"{status.st_size}:{status.st_mtime_ns}"


def load_tokenizer(model: str) -> Tokenizer:
    """The one loader: the engine, the dashboard and `analyze` all get their ids from it.

    `model` is a hub name, a folder, or a tokenizer file.
    """
    path = _path(model)
    saved = _read(path)
    if saved is None:
        payload = ask_helper("engine.text.resolve", model)
        saved = msgspec.msgpack.decode(payload, type=SavedTokenizer)
        _write(path, payload)
    return Tokenizer(model, saved.spec)


def _digest(data: bytes) -> bytes:
    return blake2b(data, digest_size=_DIGEST_BYTES).digest()


def _path(model: str) -> Path:
    from importlib.metadata import version

    local = Path(model).expanduser()
    identity = (_FORMAT, str(local.resolve()) if local.exists() else model, version("transformers"))
    cache = os.environ.get("PREFIX_INSPECT_CACHE") or platformdirs.user_cache_dir("prefix-inspect")
    return Path(cache) / "tokenizers" / _digest(repr(identity).encode()).hex()


def _read(path: Path) -> SavedTokenizer | None:
    """None when it is absent, damaged or out of date."""
    try:
        data = path.read_bytes()
    except OSError:
        return None
    digest, payload = data[:_DIGEST_BYTES], data[_DIGEST_BYTES:]
    if digest != _digest(payload):
        return None
    saved = msgspec.msgpack.decode(payload, type=SavedTokenizer)
    return saved if all(stamp(Path(file)) == was for file, was in saved.sources.items()) else None


def _write(path: Path, payload: bytes) -> None:
    # A cache that cannot be written only costs time. The rename keeps two instances from mixing their bytes.
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            draft = Path(scratch) / path.name
            draft.write_bytes(_digest(payload) + payload)
            draft.replace(path)
