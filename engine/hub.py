"""Finds a model's files: in a folder, in the Hugging Face cache, or by downloading them."""

import json
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, constants, errors, snapshot_download
from tqdm import tqdm

from engine.errors import UserError, first_line

# Bytes done, bytes in all.
Progress = Callable[[int, int], None]

_PATIENCE_SECONDS = 15
# No code and no pickle is ever fetched.
_TEXT_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer*.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.*",
    "merges.txt",
    "tokenizer.model",
    "spiece.model",
    "chat_template.*",
    "additional_chat_templates/*.jinja",
]
_WEIGHT_FILES = ["model*.safetensors", "model.safetensors.index.json"]


def fetch_text_files(model: str) -> Path:
    """The folder with the model's config and tokenizer."""
    return _fetch(model, _TEXT_FILES, has_tokenizer, None)


def fetch_config(model: str) -> Path:
    """The model's config.json."""
    path = _fetch(model, _TEXT_FILES, lambda folder: (folder / "config.json").is_file(), None) / "config.json"
    if not path.is_file():
        raise UserError(f"{model} has no config.json to tell its layers.")
    return path


def fetch_weights(model: str, progress: Progress | None = None) -> Path:
    folder = _fetch(model, _TEXT_FILES + _WEIGHT_FILES, _has_weights, progress)
    if not _has_weights(folder):
        raise UserError(
            f"{model} has no complete safetensors weights. Pass another --model. If it has pickled weights "
            "(.bin, .pt), convert them: they can run code, so they are never loaded."
        )
    return folder


def has_tokenizer(folder: Path) -> bool:
    return any(any(folder.glob(name)) for name in ("tokenizer.json", "vocab.*", "*.model"))


def _has_weights(folder: Path) -> bool:
    if (folder / "model.safetensors").is_file():
        return True
    try:
        shards = json.loads((folder / "model.safetensors.index.json").read_bytes())["weight_map"].values()
    except (OSError, ValueError, KeyError):
        return False
    return all((folder / shard).is_file() for shard in set(shards))


def _fetch(model: str, patterns: list[str], complete: Callable[[Path], bool], progress: Progress | None) -> Path:
    if (folder := Path(model).expanduser()).is_dir():
        return folder
    # The cache first, so that nothing waits on a network that is not there.
    try:
        folder = Path(snapshot_download(model, allow_patterns=patterns, local_files_only=True))
        if complete(folder):
            return folder
    except errors.HFValidationError:
        raise UserError(
            f"'{model}' is neither a folder nor a model name. Pass a model's folder, or a hub name (owner/name)."
        ) from None
    except OSError:
        pass
    try:
        # Asked first, as the download would wait for ever on a silent hub, and hides the cause of a failure.
        HfApi().model_info(model, timeout=min(max(constants.HF_HUB_ETAG_TIMEOUT, _PATIENCE_SECONDS), 3600))
        folder = Path(snapshot_download(model, allow_patterns=patterns, tqdm_class=_progress_bar(progress)))
    except Exception as error:  # the hub client lets its HTTP library's own errors through
        raise UserError(_explain(model, error)) from error
    return folder


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _explain(model: str, error: Exception) -> str:
    causes = list(_causes(error))
    for cause in causes:
        if isinstance(cause, errors.GatedRepoError):
            return f"{model} is gated. Accept its licence on the hub and set HF_TOKEN, or pass a copy with --tokenizer."
        if isinstance(cause, errors.HfHubHTTPError) and cause.response.status_code in (401, 403, 404):
            return (
                f"The model '{model}' was not found: it is no folder here, and the hub does not offer it "
                f"(HTTP {cause.response.status_code}). Check the name; for a private model, set HF_TOKEN."
            )
        if isinstance(cause, errors.OfflineModeIsEnabled):
            return f"{model} is not downloaded, and HF_HUB_OFFLINE is set. Unset it, or pass a local folder."
    if len(causes) == 1 and isinstance(error, OSError) and error.errno:
        return f"Cannot save {model}: {error.strerror}. Free some space, or set HF_HOME to another folder."
    return (
        f"{model} is not downloaded, and the hub cannot be reached ({first_line(causes[-1])}). "
        "Connect to the network once, or pass a local folder."
    )


def _progress_bar(progress: Progress | None) -> Any:
    """The hub client reports progress only to a tqdm class. This one draws nothing."""

    class _Bar(tqdm):  # type: ignore[type-arg]
        reported = 0.0
        most = 0

        def __init__(self, *args: Any, **kwargs: Any) -> None:
            self.counts_bytes = kwargs.get("unit") == "B"
            kwargs.pop("name", None)
            super().__init__(*args, **{**kwargs, "disable": True})

        def update(self, n: float | None = 1) -> None:
            self.n += n or 0
            # There may be two byte bars, for bytes received and bytes written; follow the one ahead.
            if progress and self.counts_bytes and self.n > _Bar.most and time.monotonic() - _Bar.reported > 0.1:
                _Bar.reported, _Bar.most = time.monotonic(), int(self.n)
                progress(int(self.n), int(self.total or 0))

    return _Bar
