"""The prefix tree of a log's tokens. `KeyMaker` turns each prompt into its path here, which gives its block keys.

A conversation's turns lengthen one branch. The tree holds a few numbers for each branch, and the tokens of the latest
ones. The others' tokens are on disk.
"""

from array import array
from collections.abc import Hashable

from inspector.prompts.prefix_index import ID_BYTES, shared_from
from inspector.runtime.scratch import Scratch

# The bytes of tokens that are read or added between two writes to the disk. Up to twice as many are in memory.
_RECENT_BYTES = 4 << 20

# Each branch that some ids pass through, with how many ids there are when they leave it.
Path = tuple[tuple[int, int], ...]


class TokenTree:
    def __init__(self) -> None:
        self._roots: dict[Hashable, int] = {}
        # By where it parts from its parent and its first id.
        self._children: dict[int, int] = {}
        self._recent: dict[int, bytes] = {}
        self._earlier: dict[int, bytes] = {}
        self._recent_bytes = 0
        self._left_at: dict[int, int] = {}
        # By branch, where its tokens are on disk.
        self._starts, self._sizes, self._disk = array("q"), array("q"), Scratch()

    def add(self, partition: Hashable, ids: bytes) -> tuple[Path, int]:
        """Returns the path of these ids, and how many of the leading ones the tree had already."""
        if self._recent_bytes > _RECENT_BYTES:
            self._write_out()
        if (branch := self._roots.get(partition)) is None:
            branch = self._roots[partition] = self._new(b"")
        path: Path = ()
        at = 0
        while True:
            tokens = self._recent.get(branch) or self._fetch(branch)
            at += (shared := len(tokens) if ids.startswith(tokens, at) else self._shared(branch, tokens, ids, at))
            if at == len(ids) or shared == len(tokens):
                if at < len(ids):
                    self._recent[branch] = tokens + ids[at:]
                    self._recent_bytes += len(ids) - at
                break
            if shared:
                path += ((branch, at // ID_BYTES),)
            fork = (branch << 32 | at // ID_BYTES) << 32 | int.from_bytes(ids[at : at + ID_BYTES])
            if (branch := self._children.get(fork)) is None:
                branch = self._children[fork] = self._new(ids[at:])
                break
        return (*path, (branch, len(ids) // ID_BYTES)), at // ID_BYTES

    def _shared(self, branch: int, tokens: bytes, ids: bytes, at: int) -> int:
        """In bytes. Most prompts leave a branch where the last one did, such as at the end of a system prompt."""
        size = self._left_at.get(branch, 0)
        if ids.startswith(tokens[size : size + ID_BYTES], at + size) or not ids.startswith(tokens[:size], at):
            size = self._left_at[branch] = shared_from(tokens, ids, at) * ID_BYTES
        return size

    def _new(self, tokens: bytes) -> int:
        self._recent[branch := len(self._sizes)] = tokens
        self._recent_bytes += len(tokens)
        self._starts.append(0)
        self._sizes.append(0)
        return branch

    def _fetch(self, branch: int) -> bytes:
        tokens = self._earlier.pop(branch, None) or self._disk.read(self._starts[branch], self._sizes[branch])
        self._recent[branch] = tokens
        self._recent_bytes += len(tokens)
        return tokens

    def _write_out(self) -> None:
        """Move to disk the branches that nothing has used since the last call."""
        grown = {branch: tokens for branch, tokens in self._earlier.items() if len(tokens) > self._sizes[branch]}
        start = self._disk.append(b"".join(grown.values()))
        for branch, tokens in grown.items():
            self._starts[branch], self._sizes[branch] = start, len(tokens)
            start += len(tokens)
        self._earlier, self._recent, self._recent_bytes = self._recent, {}, 0
        self._left_at.clear()
