"""What a radix cache of some size hits, with one request at a time.

It evicts whole leaves, so a smaller tree is not the top of a larger one, and each point of its curve needs a replay.
This one counts as `RadixCache` does, in a fifth of the time: it has no blocks, no locks and no scheduler.
"""

import heapq
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from engine.cache.keys import blocks_for, matchable_blocks
from engine.cache.runs import KeyRuns
from inspector.predict.blocks.deployment import Deployment
from inspector.predict.blocks.routing import routed
from inspector.predict.keys import KeyedRequest


def radix_hits(requests: Iterable[KeyedRequest], deployment: Deployment, num_blocks: int) -> int:
    """In blocks."""
    size, hits = deployment.cache.block_size, 0
    trees = defaultdict[int, _Tree](lambda: _Tree(num_blocks))
    for keyed, replica in routed(requests, deployment):
        if keyed.prompt.request.after_clear:
            trees.update((at, _Tree(num_blocks)) for at in deployment.replicas_called(keyed.prompt.request.replica))
        hits += trees[replica].serve(keyed.keys(size), keyed.prompt.num_tokens, keyed.total_tokens, size)
    return hits


@dataclass(slots=True, eq=False)
class _Node:
    # It has the positions from its parent's end to its own, of these keys.
    keys: KeyRuns
    end: int
    parent: "_Node | None"
    # The branch of its first key, under which its parent has it.
    branch: int
    # Only a request's last node is told of an access. The others learn of it when their children are evicted.
    accessed: int = 0
    children: dict[int, "_Node"] = field(default_factory=dict)


class _Tree:
    def __init__(self, num_blocks: int) -> None:
        self._root, self._free, self._clock = _Node(KeyRuns([]), 0, None, 0), num_blocks, 0
        self._leaves: list[tuple[int, int, _Node]] = []

    def serve(self, keys: KeyRuns, prompt_tokens: int, total_tokens: int, size: int) -> int:
        """Returns the blocks that it hit."""
        node = self._match(self._root, keys, matchable_blocks(prompt_tokens, size))
        hit = node.end
        for tokens in (prompt_tokens, total_tokens) if total_tokens > prompt_tokens else (prompt_tokens,):
            self._evict(blocks_for(tokens, size) - node.end, node)
            if (node := self._match(node, keys, full := tokens // size)).end < full:
                branch = next(branch for branch, _, end in keys.runs if end > node.end)
                self._free -= full - node.end
                node.children[branch] = node = _Node(keys, full, node, branch)
        self._access(node)
        return hit

    def _match(self, node: _Node, keys: KeyRuns, limit: int) -> _Node:
        """From this node on. The one in which the match ends is split there."""
        for branch, _, end in keys.runs:
            while node.end < end and node.end < limit:
                if (child := node.children.get(branch)) is None:
                    return node
                if (shared := min(keys.shared_with(child.keys), limit)) < child.end:
                    following = next(branch for branch, _, end in child.keys.runs if end > shared)
                    head = node.children[branch] = _Node(child.keys, shared, node, branch, 0, {following: child})
                    child.parent, child.branch = head, following
                    self._access(child)
                    return head
                node = child
        return node

    def _access(self, node: _Node) -> None:
        node.accessed = self._clock = self._clock + 1
        if not node.children:
            heapq.heappush(self._leaves, (node.accessed, id(node), node))

    def _evict(self, needed: int, locked: _Node) -> None:
        while self._free < needed:
            accessed, _, leaf = heapq.heappop(self._leaves)
            if (parent := leaf.parent) and leaf.accessed == accessed and not leaf.children and leaf is not locked:
                del parent.children[leaf.branch]
                self._free += leaf.end - parent.end
                leaf.parent, parent.accessed = None, max(parent.accessed, accessed)
                if not parent.children:
                    heapq.heappush(self._leaves, (parent.accessed, id(parent), parent))
