"""A radix-tree prefix cache, after SGLang's rules, for one request at a time.

Nodes hold runs of whole pages. Eviction takes whole leaves, the one accessed longest ago first.
"""

import heapq
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count

from engine.cache.keys import KeyChain, blocks_for, matchable_blocks


@dataclass(slots=True, eq=False)
class Node:
    # Its tokens, packed. Empty for a partition's root.
    run: bytes
    parent: "Node | None"
    accessed: int = 0
    # The key of each page, only to report evictions by.
    keys: list[bytes] = field(default_factory=list)
    # By their first page.
    children: dict[bytes, "Node"] = field(default_factory=dict)


class RadixCache:
    def __init__(
        self, page_size: int, num_pages: int | None, on_evict: Callable[[bytes], None] = lambda _: None
    ) -> None:
        self.page_size = page_size
        self.num_pages = num_pages
        self.cached_pages = 0
        self.evictions = 0
        self._on_evict = on_evict
        self._roots: dict[bytes, Node] = {}
        self._clock = count(1)
        # Leaves by access time. An entry goes stale when its node is accessed again or gains a child.
        self._leaves: list[tuple[int, int, Node]] = []

    def serve(self, chain: KeyChain, prompt_tokens: int, total_tokens: int) -> int:
        """Run one request from start to end, and return the pages it hit. `chain` includes its output."""
        size = self.page_size
        page = chain.block_size * chain.token_ids.itemsize
        tokens = chain.token_ids.tobytes()
        root = self._roots.setdefault(chain.root, Node(b"", None))
        node, hit = self._match(root, tokens[: matchable_blocks(prompt_tokens, size) * page], page)
        held = hit
        # The prompt enters the tree after its prefill, and the output at the end, so each is a node of its own.
        for num_tokens in dict.fromkeys((prompt_tokens, total_tokens)):
            self._make_room(blocks_for(num_tokens, size) - held, node, page)
            held = num_tokens // size
            node = self._insert(root, tokens[: held * page], chain.keys, page)
        return hit

    def lookup(self, root: bytes, tokens: bytes) -> tuple[int, int]:
        """The pages of these packed tokens that are cached, and the nodes that they lie in."""
        node, pages = self._match(self._roots.setdefault(root, Node(b"", None)), tokens, 4 * self.page_size)
        nodes = 0
        while node.parent:
            node, nodes = node.parent, nodes + 1
        return pages, nodes

    def _match(self, node: Node, tokens: bytes, page: int) -> tuple[Node, int]:
        """The longest cached prefix: its last node and its pages. A node that it ends inside is split."""
        now, at = next(self._clock), 0
        while child := node.children.get(tokens[at : at + page]):
            self._touch(child, now)
            shared = shared_pages(child.run, tokens, at, page) * page
            at += shared
            if shared < len(child.run):
                return self._split(child, shared, page), at // page
            node = child
        return node, at // page

    def _insert(self, root: Node, tokens: bytes, keys: list[bytes], page: int) -> Node:
        node, cached = self._match(root, tokens, page)
        rest = tokens[cached * page :]
        if not rest:
            return node
        leaf = node.children[rest[:page]] = Node(rest, node, keys=keys[cached : len(tokens) // page])
        self.cached_pages += len(rest) // page
        self._touch(leaf, next(self._clock))
        return leaf

    def _split(self, node: Node, at: int, page: int) -> Node:
        assert node.parent is not None
        head = Node(node.run[:at], node.parent, next(self._clock), node.keys[: at // page])
        node.parent.children[head.run[:page]] = head
        node.run, node.keys, node.parent = node.run[at:], node.keys[at // page :], head
        head.children[node.run[:page]] = node
        return head

    def _touch(self, node: Node, now: int) -> None:
        node.accessed = now
        self._offer(node)

    def _offer(self, node: Node) -> None:
        if self.num_pages is not None and node.parent and not node.children:
            heapq.heappush(self._leaves, (node.accessed, next(self._clock), node))

    def _make_room(self, pages: int, locked: Node, page: int) -> None:
        """`locked` ends the running request's path. The rest of that path has children, so is safe already."""
        if self.num_pages is None:
            return
        while self.num_pages - self.cached_pages < pages:
            accessed, _, leaf = heapq.heappop(self._leaves)
            if leaf.parent and not leaf.children and leaf.accessed == accessed and leaf is not locked:
                parent, leaf.parent = leaf.parent, None
                del parent.children[leaf.run[:page]]
                self.cached_pages -= len(leaf.run) // page
                self.evictions += len(leaf.run) // page
                for key in leaf.keys:
                    self._on_evict(key)
                self._offer(parent)
        self._offer(locked)


def shared_pages(run: bytes, tokens: bytes, start: int, page: int) -> int:
    """How many leading pages of `run` stand in `tokens` at `start`. By halving, so the comparing is done in C."""
    if tokens.startswith(run, start):
        return len(run) // page
    low, high = 0, len(run) // page
    while high - low > 1:
        middle = (low + high) // 2
        if tokens.startswith(run[low * page : middle * page], start + low * page):
            low = middle
        else:
            high = middle
    return low
