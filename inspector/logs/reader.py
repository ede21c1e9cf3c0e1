"""Reads JSON Lines with `prompt`, `messages` or `prompt_token_ids`."""

import gzip
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import orjson

from engine.cache.keys import MAX_TOKEN_ID
from engine.errors import RequestError, UserError
from engine.text.chat import Chat
from inspector.logs.request import Log, Place, Prompt, Request, Skipped, Text, Tokens

_SAMPLING = ("max_tokens", "temperature", "top_p", "seed", "stop", "stop_token_ids", "ignore_eos")


def read_logs(files: Iterable[str]) -> Log:
    log = Log([], [])
    for file in files:
        try:
            data = Path(file).read_bytes()
        except OSError as error:
            raise UserError(f"Cannot read {file}: {error.strerror}. Check the path.") from error
        if data.startswith(b"\x1f\x8b"):
            data = gzip.decompress(data)
        for number, line in enumerate(data.split(b"\n"), 1):
            if line.strip():
                place = Place(file, number)
                try:
                    log.requests.append(_request(orjson.loads(line), place))
                except orjson.JSONDecodeError as error:
                    log.skipped.append(Skipped(place, f"Not valid JSON: {error.msg}."))
                except RequestError as error:
                    log.skipped.append(Skipped(place, str(error)))
    if not log.requests:
        raise UserError("The log has no usable request.")
    return log


def _request(record: Any, place: Place) -> Request:
    if not isinstance(record, dict):
        raise RequestError("The record is not an object.")
    sampling = {key: record[key] for key in _SAMPLING if record.get(key) is not None}
    return Request(place, _prompt(record), record.get("cache_salt") or None, sampling)


def _prompt(record: dict[str, Any]) -> Prompt:
    if ids := record.get("prompt_token_ids"):
        if not all(type(token) is int and 0 <= token <= MAX_TOKEN_ID for token in ids):
            raise RequestError("prompt_token_ids must be a list of token ids.")
        return Tokens(tuple(ids))
    if messages := record.get("messages"):
        return Chat(tuple(messages), tuple(record.get("tools") or ()))
    if isinstance(record.get("prompt"), str):
        return Text(record["prompt"])
    raise RequestError("The record has no prompt, messages or prompt_token_ids.")
