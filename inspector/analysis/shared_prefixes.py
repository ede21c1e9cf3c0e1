"""The prefixes that most prompts share, whatever the cache kept of them."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class SharedPrefix:
    requests: int
    blocks: int
    # Of those, the blocks that it has in common with a shorter prefix that more prompts share.
    inherited_blocks: int
    # The first request that has it.
    example: int


@dataclass(slots=True)
class _Node:
    parent: "_Node | None"
    depth: int
    example: int
    requests: int = 0


class PrefixCounter:
    """Counts the prompts that pass through each block key. Memory follows distinct blocks."""

    def __init__(self) -> None:
        self._nodes: dict[bytes, _Node] = {}

    def add(self, request: int, keys: Sequence[bytes]) -> None:
        nodes, parent = self._nodes, None
        for depth, key in enumerate(keys, 1):
            node = nodes.get(key)
            if node is None:
                node = nodes[key] = _Node(parent, depth, request)
            node.requests += 1
            parent = node

    def most_shared(self, limit: int) -> list[SharedPrefix]:
        """Ranked by the blocks that each saves beyond the shorter prefix it extends."""
        # Blocks with one count form a run, which ends where some prompt parts from the rest.
        # Parents were added before their children, so each run is extended in order.
        runs: dict[int, SharedPrefix] = {}
        for node in self._nodes.values():
            if node.requests > 1:
                continues = node.parent is not None and node.parent.requests == node.requests
                inherited = runs.pop(id(node.parent)).inherited_blocks if continues else node.depth - 1
                runs[id(node)] = SharedPrefix(node.requests, node.depth, inherited, node.example)
        return heapq.nlargest(limit, runs.values(), key=lambda p: (p.blocks - p.inherited_blocks) * (p.requests - 1))
