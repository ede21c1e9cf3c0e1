"""Decodes a line of JSON without decoding again the messages and tools that earlier lines had.

They are known by a digest of their bytes, and come back as the same objects. What the formats made of them is then
known too.
"""

from collections.abc import Callable
from typing import Any

import msgspec
from xxhash import xxh3_128_digest

from engine.text.memo import Recent
from engine.text.shared import shared

# An item is kept until up to this many bytes of new ones have come without it.
_REMEMBERED_BYTES = 8 << 20
_LISTS, _BODIES = ("messages", "tools"), ("request", "body")
_MEMBERS = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_ITEMS = msgspec.json.Decoder(list[msgspec.Raw]).decode


class RepeatedItems:
    def __init__(self, decode: Callable[[msgspec.Raw], Any]) -> None:
        """`decode` is for all that is not known. It raises ValueError, or an error of msgspec."""
        self._decode, self._known = decode, Recent[bytes, Any](_REMEMBERED_BYTES)

    def forget(self) -> None:
        self._known = Recent(_REMEMBERED_BYTES)

    def record(self, line: bytes | msgspec.Raw, bodies: tuple[str, ...] = _BODIES) -> dict[str, Any]:
        record: dict[str, Any] = {}
        if isinstance(line, bytes) and not line.isascii():
            # The value of a key that comes twice is never decoded, and must be UTF-8 all the same.
            line.decode()
        for key, raw in _MEMBERS(line).items():
            start = bytes(memoryview(raw)[:1])
            if key in _LISTS and start == b"[":
                record[key] = self._items(_ITEMS(raw))
            else:
                record[key] = self.record(raw, ()) if key in bodies and start == b"{" else self._decode(raw)
        return record

    def _items(self, raws: list[msgspec.Raw]) -> list[Any]:
        digests = list(map(xxh3_128_digest, raws))

        def decode_new(new: list[bytes]) -> list[Any]:
            by_digest = dict(zip(digests, raws, strict=True))
            self._known.count_uses(sum(len(by_digest[digest]) for digest in new))
            items = (self._decode(by_digest[digest]) for digest in new)
            return [shared(item) if type(item) is dict else item for item in items]

        return self._known.get_or_make(digests, decode_new)
