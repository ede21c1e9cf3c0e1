"""Tokenizes each distinct word once, where `words` shows that this changes no id.

A dict of words is far larger than the CPU's caches, so most of a lookup is a wait for memory. numpy looks up the words
of many texts at once, and those waits overlap. The dict remains for the words that the arrays do not have.
"""

import re
from array import array
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate, pairwise

import numpy as np
from numpy.typing import NDArray

Encode = Callable[[list[str]], Iterable[Sequence[int]]]

# Words are remembered until they take about this many bytes.
_MOST_HELD = 32_000_000
_ENTRY = 150
# A word is its own key, in two numbers, if it has at most this many bytes.
_KEY_BYTES = 16
_SLOT_BITS = 19
_ODD = np.uint64(0x9E3779B97F4A7C15)
# UTF-8 never has the byte 0xFF. It stands for a space that ends no word, and fills a key behind its word.
_INNER_SPACE, _STAND_IN = re.compile(r" (?<![!-~\w] )"), "\udcff"
_FILLING = np.array([[0] * n + [0xFF] * (_KEY_BYTES - n) for n in range(_KEY_BYTES + 1)], np.uint8).view(np.uint64)
_SPACE, _DELETE, _FILLER = 0x20, 0x7F, 0xFF


class WordTable:
    def __init__(self, encode: Encode) -> None:
        self._encode = encode
        self._forget()

    def _forget(self) -> None:
        # Words are numbered from 1, each with the space before it.
        self._numbers: dict[bytes, int] = {}
        self._held = 0
        # By number, its key and where its ids end. By a key's hash, the latest word to have it.
        self._keys, self._ends, self._ids = array("Q", [0, 0]), array("q", [0]), array("I")
        self._slots, self._shift = np.zeros(1 << _SLOT_BITS, np.int32), np.uint64(64 - _SLOT_BITS)

    def encode(self, texts: list[str]) -> list["array[int]"]:
        """No text may be empty."""
        if not texts:
            return []
        if self._held > _MOST_HELD:
            self._forget()
        marked = (text if text.isascii() else _INNER_SPACE.sub(_STAND_IN, text) for text in texts)
        encoded = [text.encode(errors="surrogateescape") for text in marked]
        data, text_edges = b"".join((*encoded, bytes(_KEY_BYTES))), [0, *accumulate(map(len, encoded))]
        codes = np.frombuffer(data, np.uint8)
        is_edge, before = codes == _SPACE, codes[:-1]
        is_edge[1:] &= (before > _SPACE) & (before != _DELETE) & (before != _FILLER)
        is_edge[text_edges] = True
        numbers = self._numbered(data, edges := np.flatnonzero(is_edge))
        # No variable may hold a view of an array that grows, as Dask's profiler keeps frames alive after they return.
        stops = np.frombuffer(self._ends, np.int64)[numbers]
        sizes = stops - np.frombuffer(self._ends, np.int64)[numbers - 1]
        totals = np.cumsum(sizes)
        ids = np.frombuffer(self._ids, np.uint32)[np.repeat(stops - totals, sizes) + np.arange(totals[-1])]
        found = array("I", ids.tobytes())
        return [
            found[start:end] for start, end in pairwise([0, *totals[edges.searchsorted(text_edges[1:]) - 1].tolist()])
        ]

    def _numbered(self, data: bytes, edges: NDArray[np.intp]) -> NDArray[np.int32]:
        starts, lengths = edges[:-1], np.diff(edges)
        windows = np.ndarray(len(data) - _KEY_BYTES, f"V{_KEY_BYTES}", data, strides=(1,))
        keys = windows[starts].view(np.uint64).reshape(-1, 2) | _FILLING.take(lengths, axis=0, mode="clip")
        slots = ((keys[:, 0] * _ODD + keys[:, 1]) * _ODD >> self._shift).view(np.intp)
        numbers: NDArray[np.int32] = self._slots[slots]
        differing = np.frombuffer(self._keys, np.uint64).reshape(-1, 2).take(numbers, axis=0) ^ keys
        # A stand-in at a word's end would look like filling.
        has_key = (lengths <= _KEY_BYTES) & (np.frombuffer(data, np.uint8)[edges[1:] - 1] != _FILLER)
        others = np.flatnonzero((differing[:, 0] | differing[:, 1] != 0) | (numbers == 0) | ~has_key)
        words = list(map(data.__getitem__, map(slice, starts[others].tolist(), edges[others + 1].tolist())))
        self._learn([word for word in dict.fromkeys(words) if word not in self._numbers])
        numbers[others] = list(map(self._numbers.__getitem__, words))
        keyed = others[has_key[others]]
        self._slots[slots[keyed]] = numbers[keyed]
        return numbers

    def _learn(self, words: list[bytes]) -> None:
        found = self._encode([word.replace(b"\xff", b" ").decode() for word in words]) if words else ()
        for word, ids in zip(words, found, strict=True):
            self._numbers[word] = len(self._ends)
            self._keys.frombytes(word[:_KEY_BYTES].ljust(_KEY_BYTES, b"\xff"))
            self._ids.extend(ids)
            self._ends.append(len(self._ids))
        self._held += 2 * sum(map(len, words)) + _ENTRY * len(words)
