"""Saves what a helper process answered about a model, so that later runs start without importing transformers."""

import contextlib
import os
import tempfile
from hashlib import blake2b
from pathlib import Path
from typing import TypeVar

import msgspec
import platformdirs
from msgspec import Struct

from engine.helper import ask_helper
from engine.optional import is_installed

_FORMAT = 2
_DIGEST_BYTES = 16


class Saved(Struct, frozen=True, kw_only=True):
    # The stamp of each file it was made from. When one differs, it is made again.
    sources: dict[str, str]


A = TypeVar("A", bound=Saved)


def stamps(files: list[Path]) -> dict[str, str]:
    """Of a model's files and, where they are in the hub's cache, of its current revision."""
    revisions = {file.parents[2] / "refs" / "main" for file in files if file.parent.parent.name == "snapshots"}
    return {str(file): _stamp(file) for file in (*files, *revisions)}


def saved_answer(module: str, model: str, kind: type[A], folder: str) -> A:
    """`module` is the helper to ask if there is none yet. `folder` is where in our cache its answers go."""
    path = _path(model, folder)
    saved = _read(path, kind)
    if saved is None:
        payload = ask_helper(module, model)
        saved = msgspec.msgpack.decode(payload, type=kind)
        _write(path, payload)
    return saved


def _stamp(path: Path) -> str:
    try:
        status = path.stat()
    except OSError:
        return "absent"
    # The hub client rewrites its small revision file on every download, so go by content there.
    if path.parent.name == "refs":
        return path.read_text()
    return f"{status.st_size}:{status.st_mtime_ns}"


def _digest(data: bytes) -> bytes:
    return blake2b(data, digest_size=_DIGEST_BYTES).digest()


def _path(model: str, folder: str) -> Path:
    from importlib.metadata import version

    local = Path(model).expanduser()
    reader = version("transformers") if is_installed("transformers") else None
    identity = (_FORMAT, str(local.resolve()) if local.exists() else model, reader)
    return cache_folder() / folder / _digest(repr(identity).encode()).hex()


def cache_folder() -> Path:
    return Path(os.environ.get("PREFIX_INSPECT_CACHE") or platformdirs.user_cache_dir("prefix-inspect"))


def _read(path: Path, kind: type[A]) -> A | None:
    """None when it is absent, damaged or out of date."""
    try:
        data = path.read_bytes()
    except OSError:
        return None
    digest, payload = data[:_DIGEST_BYTES], data[_DIGEST_BYTES:]
    if digest != _digest(payload):
        return None
    saved = msgspec.msgpack.decode(payload, type=kind)
    return saved if all(_stamp(Path(file)) == was for file, was in saved.sources.items()) else None


def _write(path: Path, payload: bytes) -> None:
    # A cache that cannot be written only costs time. The rename keeps two instances from mixing their bytes.
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            draft = Path(scratch) / path.name
            draft.write_bytes(_digest(payload) + payload)
            draft.replace(path)
