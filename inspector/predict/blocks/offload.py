"""A server's cache outside the GPU's memory.

Loaded blocks are taken and named just as computed ones are. So the GPU hits the same with a tier as without, and the
tier is replayed on top of those hits. On a busy server that is an estimate, as a load makes its request wait.
"""

from collections import OrderedDict
from collections.abc import Hashable, Sequence

from engine.events import OffloadRules

# SGLang computes fewer tokens than this again, as that is quicker than loading them.
_LEAST_OF_HICACHE = 10
# LMCache evicts a fifth of its chunks once it is this full.
_WATERMARK, _EVICTED = 0.8, 0.2

Keys = Sequence[Hashable]


class OffloadTier:
    """It holds chunks of whole blocks, each under the key of its last block."""

    def __init__(self, rules: OffloadRules, block_size: int) -> None:
        self._rules, self._per_chunk = rules, rules.chunk // block_size
        self._room = rules.blocks // self._per_chunk
        # Least recently used first.
        self._resident: OrderedDict[Hashable, None] = OrderedDict()
        self._on_disk: set[Hashable] = set()

    def load(self, keys: Keys, prompt_tokens: int, on_gpu: int) -> int:
        """The tokens that a request loads after those that hit on the GPU. Its prompt's chunks are then stored."""
        size, backend = self._rules.chunk, self._rules.backend
        first = on_gpu // size
        # vLLM's tier can give a whole prompt, though the last token is computed again.
        chunks = self._chunks(keys, first, (prompt_tokens - 1 if backend == "hicache" else prompt_tokens) // size)
        gaps = (at for at, key in enumerate(chunks) if key not in self._resident and key not in self._on_disk)
        loaded = (first + min(next(gaps, len(chunks)), self._room)) * size - on_gpu
        if backend == "lmcache":
            loaded = min(loaded, prompt_tokens - 1 - on_gpu)
        if loaded < {"native": size, "hicache": _LEAST_OF_HICACHE, "lmcache": 1}[backend]:
            loaded = 0
        self._store(self._used(keys, prompt_tokens, on_gpu, loaded))
        return loaded

    def finish(self, keys: Keys, prompt_tokens: int, total_tokens: int, on_gpu: int, loaded: int) -> None:
        """Its chunks become the most recently used. Only SGLang stores the reply too."""
        if self._rules.backend == "hicache":
            self._store(self._used(keys, total_tokens, on_gpu, loaded))
        else:
            self._refresh(self._used(keys, prompt_tokens, on_gpu, loaded))

    def restart(self) -> None:
        """Its server was restarted. A disk outlasts that, and so does LMCache, which is a server of its own."""
        if self._rules.backend != "lmcache":
            self._resident.clear()

    def _chunks(self, keys: Keys, start: int, end: int) -> Keys:
        step = self._per_chunk
        return keys[start * step : end * step][step - 1 :: step]

    def _used(self, keys: Keys, num_tokens: int, on_gpu: int, loaded: int) -> Keys:
        """When vLLM loads, it neither refreshes nor stores what the GPU had."""
        first = on_gpu // self._rules.chunk if loaded and self._rules.backend == "native" else 0
        return self._chunks(keys, first, num_tokens // self._rules.chunk)[: self._room]

    def _refresh(self, chunks: Keys) -> None:
        """The tail is left older than the head, which more prompts share."""
        for key in filter(self._resident.__contains__, reversed(chunks)):
            self._resident.move_to_end(key)

    def _store(self, chunks: Keys) -> None:
        resident, most = self._resident, self._room
        resident.update(dict.fromkeys(chunks))
        self._refresh(chunks)
        if self._rules.has_disk:
            self._on_disk.update(chunks)
        if self._rules.backend == "lmcache" and len(resident) >= _WATERMARK * most:
            most = max(round((1 - _EVICTED) * min(len(resident), most)), len(chunks))
        while len(resident) > most:
            resident.popitem(last=False)
