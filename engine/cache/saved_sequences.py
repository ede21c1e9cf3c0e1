"""llama-server's RAM cache. The server tries every saved sequence; a prefix tree gives the same answers in one walk."""

from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain, count
from operator import itemgetter

from msgspec import Struct

from engine.cache.keys import KeyChain
from engine.cache.runs import KeyRuns

# The server's own figure. A saved sequence is restored only if this share of it is of use.
_RESTORE_FROM = 0.25


class Tokens(Struct, frozen=True):
    """The first `length` tokens of a request."""

    request: int
    chain: KeyChain
    length: int

    def common(self, other: "Tokens") -> int:
        keys, other_keys, most = self.chain.keys, other.chain.keys, min(self.length, other.length)
        if isinstance(keys, KeyRuns) and isinstance(other_keys, KeyRuns):
            return min(keys.shared_with(other_keys), most)
        return bisect_left(range(most), True, key=lambda at: keys[at] != other_keys[at])


@dataclass(slots=True)
class _Node:
    prefix: Tokens
    # By the key that follows the prefix.
    children: dict[bytes, "_Node"] = field(default_factory=dict)
    # The length and serial number of each sequence that begins with the prefix, shortest first.
    members: list[tuple[int, int]] = field(default_factory=list)


class SavedSequences:
    def __init__(self) -> None:
        # By serial number, oldest first.
        self.sequences = OrderedDict[int, Tokens]()
        self.num_tokens = 0
        self._roots: dict[bytes, _Node] = {}
        self._serials = count()

    def longest_match(self, prompt: Tokens) -> int:
        return max((common for common, _ in self._path(prompt)), default=0)

    def best(self, prompt: Tokens, in_slot: Tokens | None) -> int | None:
        """The serial number of the sequence to restore. The server goes from the oldest to the newest.

        A winner must match more tokens and also a larger share of itself, so the longest match may lose.
        """
        best, most = None, in_slot.common(prompt) if in_slot else 0
        best_share, path = most / in_slot.length if in_slot else -1.0, list(self._path(prompt))
        while any(better := [_beating(node, common, best_share) for common, node in path if common > most]):
            # One that lost before the last winner would lose again, so the next winner is the oldest of all.
            best = min(map(itemgetter(1), chain(*better)))
            most = self.sequences[best].common(prompt)
            best_share = most / self.sequences[best].length
        return best

    def add(self, new: Tokens) -> None:
        """Of two sequences where one is the start of the other, only the longer is kept."""
        path = list(self._path(new))
        common, last = path[-1] if path else (0, None)
        if common == new.length:
            return
        if last and common < last.prefix.length:
            rest = _Node(last.prefix, last.children, last.members.copy())
            last.children = {rest.prefix.chain.keys[common]: rest}
            last.prefix = Tokens(new.request, new.chain, common)
        elif last and not last.children:
            self.remove(last.members[0][1])
            self.add(new)
            return
        self.sequences[serial := next(self._serials)] = new
        self.num_tokens += new.length
        (last.children if last else self._roots)[new.chain.keys[common]] = _Node(new, members=[(new.length, serial)])
        for _, node in path:
            insort(node.members, (new.length, serial))

    def remove(self, serial: int) -> Tokens:
        old, siblings, start = self.sequences[serial], self._roots, 0
        while start < old.length:
            node = siblings[key := old.chain.keys[start]]
            del node.members[bisect_left(node.members, (old.length, serial))]
            if not node.members:
                del siblings[key]
            siblings, start = node.children, node.prefix.length
        self.num_tokens -= old.length
        return self.sequences.pop(serial)

    def _path(self, tokens: Tokens) -> Iterator[tuple[int, _Node]]:
        """The nodes that it enters, each with the tokens that they have in common."""
        children, common = self._roots, 0
        while common < tokens.length and (node := children.get(tokens.chain.keys[common])):
            common = node.prefix.common(tokens)
            yield common, node
            children = node.children if common == node.prefix.length else {}


def _beating(node: _Node, common: int, best_share: float) -> list[tuple[int, int]]:
    """Those of its members of which `common` tokens are a large enough share."""

    def is_too_long(member: tuple[int, int]) -> bool:
        share = common / member[0]
        return share < _RESTORE_FROM or share <= best_share

    return [] if is_too_long(node.members[0]) else node.members[: bisect_left(node.members, True, key=is_too_long)]
