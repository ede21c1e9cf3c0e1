"""A call's fields beside its prompt, by JSON path. Where its server hit less than it could have, one may tell why."""

import json
import re
from collections.abc import Iterator
from enum import Enum, auto
from functools import lru_cache
from hashlib import blake2b
from itertools import islice
from sys import intern

from msgspec.structs import replace

from inspector.logs.fields import Fields, canonical, unquoted
from inspector.logs.formats import replies
from inspector.logs.request import Missing, Request

# Paths are given from the request's body, as its sender knows them.
_BODY = re.compile(r"(request|body|params|request\.body)")
# Any other key is the user's own data, and a path is shown even under `--redact`.
_NAME = re.compile(r"[A-Za-z_][\w.-]{0,59}", re.ASCII)
_TEXT = re.compile(
    r"(^|\.)(messages?|prompts?|inputs?|outputs?|contents?|system|system_instruction|system_prompt|instructions|tools"
    r"|functions|choices|candidates|completions?|question|query|answer|context|\w*token_ids|(in|out)put_ids"
    r"|(in|out)put_messages|output_text)(\.|$)|(^|\.)(text|response)$|(^|\.)response\.\w*logprobs"
)
# Ids, times, sizes and sampling go along with misses, and outcomes follow from them. None is a cause.
_INCIDENTAL = re.compile(
    r"(^|[._])(usage|tokens|count|length|len|size|bytes|cost|spend|price|durations?|latency|timings?|ttft|seconds"
    r"|time|timestamp|date|created|status|reason|error|diagnostics|cached|hit|miss|discount|ratelimit"
    r"|temperature|top_[pk]|seed|stop|penalty|num_predict|traceparent|turn|step|proxy_log)([._]|$)"
    r"|^response\..*cache(?!_key)|cache_(state|result|outcome)"
    r"|_(ms|at)$|(^|\.)(id|uuid|index)$"
    r"|(request|response|trace|span|call|message|run|custom|session|conversation|thread|chat)_id$"
)
# These do matter, though they are named like sizes.
_MATTERS = re.compile(r"(ctx|context)_(size|length|len)$|logprob_start_len$")
_SCHEMA = re.compile(r"(schema|format|grammar|guided_\w+|structured_outputs)$")
_SECRET = re.compile(r"(?<!cache_)key|token|secret|auth|cookie|passw|credential|signature|salt")
_OPAQUE = re.compile(r"[A-Za-z0-9+]{20}")
_LOGIN_AND_QUERY = re.compile(r"(?<=://)[^/]*@|\?.*")
# Azure's deployments each have a cache, as hosts do.
_ADDRESS = re.compile(r"https?://([^/]*@)?(?P<host>[^/?]*(/openai/deployments/[^/?]+)?)(?P<path>.*)")
_DEPTH, _MOST_FIELDS, _MOST_CHARS = 6, 128, 120


class _Keep(Enum):
    NOTHING = auto()
    # An object's fields one by one, and anything else as its value.
    FIELDS = auto()
    # Only an object's fields. A string there is the prompt or the reply.
    ONLY_FIELDS = auto()
    WHOLE = auto()


def with_other_fields(requests: list[Request], record: Fields) -> list[Request]:
    """Only for a call that has both a prompt and the server's cached count, as no other can fall short."""
    if len(requests) != 1 or requests[0].reported_cached_tokens is None or isinstance(requests[0].prompt, Missing):
        return requests
    record = {**record, "response": replies.whole(record.get("response"))}
    if address := _ADDRESS.match(str(record.get("url"))):
        record |= {"url": address["path"], "url.host": address["host"]}
    return [replace(requests[0], other_fields=dict(islice(_flattened(record, "", _DEPTH), _MOST_FIELDS)))]


def _flattened(record: Fields, parent: str, depth: int) -> Iterator[tuple[str, str]]:
    for key, given in record.items():
        path, keep, is_secret = _rule(parent, key)
        if keep is _Keep.NOTHING or (value := unquoted(given)) in (None, "", [], {}):
            continue
        if isinstance(value, list) and all(isinstance(item, dict) and "value" in item for item in value):
            # As an archive lists headers.
            value = {str(item.get("name")).lower(): item["value"] for item in value}
        if isinstance(value, dict) and depth and keep is not _Keep.WHOLE:
            yield from _flattened(value, "" if _BODY.fullmatch(path) else path, depth - 1)
        elif keep is not _Keep.ONLY_FIELDS:
            yield path, _shown(value, is_secret)


@lru_cache(maxsize=4096)
def _rule(parent: str, key: object) -> tuple[str, _Keep, bool]:
    """A field's path, what is kept of it, and whether it is a secret."""
    path = intern(f"{parent}.{key}" if parent else str(key))
    name = canonical(path)
    if not _NAME.fullmatch(str(key)) or (_INCIDENTAL.search(name) and not _MATTERS.search(name)):
        keep = _Keep.NOTHING
    elif _TEXT.search(name):
        keep = _Keep.ONLY_FIELDS if name.endswith(("text", "response")) else _Keep.NOTHING
    else:
        keep = _Keep.WHOLE if _SCHEMA.search(name) else _Keep.FIELDS
    return path, keep, _SECRET.search(name) is not None


def _shown(value: object, is_secret: bool) -> str:
    """Short, and with no credentials. Values that differ stay different, but for the query of a URL."""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    text = _LOGIN_AND_QUERY.sub("", text) if text.startswith(("http:", "https:", "/")) else text
    is_hidden = is_secret or _OPAQUE.search(text[: 2 * _MOST_CHARS])
    if is_hidden or len(text) > _MOST_CHARS:
        digest = blake2b(text.encode(errors="surrogatepass"), digest_size=3).hexdigest()
        text = f"{'' if is_hidden else text[:_MOST_CHARS] + '… '}(digest {digest})"
    return intern(text)
