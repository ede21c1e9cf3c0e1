"""The earlier request that shares the longest prefix with a new one, to the token."""

from array import array
from collections.abc import Hashable
from dataclasses import dataclass, field

from engine.cache.radix import shared_pages

_TOKEN = array("I").itemsize


@dataclass(slots=True)
class _Node:
    run: bytes
    # The latest request to pass through it.
    request: int
    children: dict[bytes, "_Node"] = field(default_factory=dict)


class PrefixTree:
    def __init__(self) -> None:
        self._roots: dict[Hashable, dict[bytes, _Node]] = {}

    def add(self, partition: Hashable, request: int, ids: "array[int]") -> tuple[int, int | None]:
        """Returns how many of its leading ids were there, and the latest request that had them all."""
        tokens, at, nearest = ids.tobytes(), 0, None
        children = self._roots.setdefault(partition, {})
        while node := children.get(tokens[at : at + _TOKEN]):
            shared = shared_pages(node.run, tokens, at, _TOKEN) * _TOKEN
            if shared < len(node.run):
                tail = _Node(node.run[shared:], node.request, node.children)
                node.run, node.children = node.run[:shared], {tail.run[:_TOKEN]: tail}
            nearest, node.request = node.request, request
            at, children = at + shared, node.children
        if at < len(tokens):
            children[tokens[at : at + _TOKEN]] = _Node(tokens[at:], request)
        return at // _TOKEN, nearest

    def forget(self, before: int) -> None:
        """Drop what only requests before this one had."""
        pending = list(self._roots.values())
        while pending:
            children = pending.pop()
            for first, node in list(children.items()):
                if node.request < before:
                    del children[first]
                elif node.children:
                    pending.append(node.children)


def shared_tokens(a: "array[int]", b: "array[int]") -> int:
    return shared_pages(a.tobytes(), b.tobytes(), 0, _TOKEN)
