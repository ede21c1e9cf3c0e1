"""Finds the earlier request that shares the longest prefix with a new one, to the token. It is a radix tree."""

from array import array
from collections.abc import Hashable
from dataclasses import dataclass, field

ID_BYTES = array("I").itemsize
# Below this many bytes, stop bisecting and XOR the rest.
_XOR_BYTES = 128


@dataclass(slots=True)
class _PrefixNode:
    # Its ids, packed.
    run: bytes
    # The latest request to pass through it.
    request: int
    # By their first id.
    children: dict[bytes, "_PrefixNode"] = field(default_factory=dict)


class PrefixIndex:
    """Requests are numbered in the order they come."""

    def __init__(self) -> None:
        self._roots: dict[Hashable, dict[bytes, _PrefixNode]] = {}

    def add(self, partition: Hashable, request: int, packed: bytes) -> tuple[int, int | None]:
        """Returns how many of its leading ids were there, and the latest request that had them all."""
        at, nearest = 0, None
        children = self._roots.setdefault(partition, {})
        while node := children.get(packed[at : at + ID_BYTES]):
            if packed.startswith(node.run, at):
                shared = len(node.run)
            else:
                shared = shared_from(node.run, packed, at) * ID_BYTES
                tail = _PrefixNode(node.run[shared:], node.request, node.children)
                node.run, node.children = node.run[:shared], {tail.run[:ID_BYTES]: tail}
            nearest, node.request = node.request, max(request, node.request)
            at, children = at + shared, node.children
            if not children and node.request == request:
                # A conversation's next turn lengthens its leaf, so that the walk does not grow with the turns.
                node.run += packed[at:]
                return at // ID_BYTES, nearest
        if at < len(packed):
            children[packed[at : at + ID_BYTES]] = _PrefixNode(packed[at:], request)
        return at // ID_BYTES, nearest

    def forget(self, before: int) -> None:
        """Drops the nodes that no request has passed through since the one numbered `before`."""
        pending = list(self._roots.values())
        while pending:
            children = pending.pop()
            for first, node in list(children.items()):
                if node.request < before:
                    del children[first]
                elif node.children:
                    pending.append(node.children)
        self._roots = {partition: children for partition, children in self._roots.items() if children}


def shared_ids(a: "array[int]", b: "array[int]") -> int:
    """The length of their common prefix."""
    return shared_from(a.tobytes(), b.tobytes(), 0)


def shared_from(run: bytes, packed: bytes, start: int) -> int:
    """How many leading ids of `run` stand in `packed` at `start`. By halving, so that the comparing is done in C."""
    if packed.startswith(run, start):
        return len(run) // ID_BYTES
    low, high = 0, min(len(run), len(packed) - start)
    while high - low > _XOR_BYTES:
        # Most often they differ near the start, so the first comparison is short.
        middle = (low + high) // 2 if low else _XOR_BYTES
        if packed.startswith(run[low:middle], start + low):
            low = middle
        else:
            high = middle
    differing = int.from_bytes(run[low:high]) ^ int.from_bytes(packed[start + low : start + high])
    return (high - (differing.bit_length() + 7) // 8) // ID_BYTES
