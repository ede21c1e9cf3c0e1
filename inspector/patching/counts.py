"""Takes out of a reply what its server counted of the old prompt. The prompt's size stays, scaled."""

import json
import re
from collections.abc import Collection
from typing import Any

from inspector.logs.fields import canonical, unquoted

# The fields that lead to counts, in a record, a reply or a stream's events.
_HOLDERS = frozenset(
    {"response", "response_body", "body", "message", "metadata", "response_metadata", "choices"}
    | {"usage", "usage_metadata", "meta_info", "timings"}
    | {"prompt_tokens_details", "input_tokens_details", "input_token_details"}
)
# Gemini's size goes too, as with no cached count beside it that would mean 0.
_OF_THE_CACHE = re.compile(
    r"cached|cache_(read|write|creation|hit_|miss_|details|n$|tokens_details)|^ephemeral_|^prompt_token_count$"
)
_SIZES = ("prompt_tokens", "input_tokens", "prompt_eval_count", "prompt_n")
_EVENT = re.compile(r"^(data: ?|)(\{.*\})(?=\r?$)", re.MULTILINE)


def without_counts(value: Any, size: int | None, outdated: Collection[str] = (), *, is_top: bool = True) -> Any:
    """`outdated` names further fields of the reply that no longer hold."""
    if isinstance(value, list):
        return [without_counts(item, size, outdated, is_top=False) for item in value]
    if isinstance(value, str):
        if isinstance(held := unquoted(value), str):
            return _EVENT.sub(lambda event: event[1] + _event_without(event[2], size, outdated), value)
        changed = without_counts(held, size, outdated, is_top=False)
        return value if changed == held else json.dumps(changed, ensure_ascii=False)
    if not isinstance(value, dict):
        return value
    kept, has_size = {}, False
    for key, item in value.items():
        # A data frame flattens the usage into dotted keys.
        name = canonical(key).rpartition(".")[2]
        if name in _HOLDERS and not (is_top and name in ("body", "message", "metadata")):
            kept[key] = without_counts(item, size, outdated, is_top=False)
        elif name in _SIZES and size and item is not None:
            kept[key], has_size = size, True
        elif not (_OF_THE_CACHE.search(name) and not isinstance(item, str)) and (is_top or name not in outdated):
            kept[key] = item
    names = {canonical(key): key for key in kept}
    output = kept.get(names.get("completion_tokens") or names.get("output_tokens") or "")
    if has_size and size and "total_tokens" in names and isinstance(output, int):
        kept[names["total_tokens"]] = size + output
    return kept


def _event_without(text: str, size: int | None, outdated: Collection[str]) -> str:
    return text if isinstance(unquoted(text), str) else str(without_counts(text, size, outdated))
