"""The cache as a radix tree: each run of blocks that no prompt forks from is one node."""

from array import array
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass, field

from msgspec import Struct

from engine import events as ev
from inspector.prompts.prefix_index import shared_ids
from inspector.view.blocks import Block

# Yield after this many blocks, so that the screen can redraw.
_SLICE = 2000
# A branch is told from this many of its siblings, and its text begins at most this many tokens before it differs.
_COMPARED, _LEAD = 50, 6


@dataclass(slots=True, eq=False)
class TreeNode:
    # The run's blocks, in order. A root has none: it stands for a tenant's partition.
    blocks: list[Block]
    # Its first block's key, or the root's.
    key: bytes
    children: list["TreeNode"] = field(default_factory=list)
    # The distinct blocks in it and below it.
    size: int = 0

    @property
    def contents(self) -> list[ev.CachedBlock]:
        return [block.content for block in self.blocks if block.content]

    @property
    def numbers(self) -> list[int]:
        return [content.block for content in self.contents]

    def tokens(self, most: int, *, last: bool = False) -> "array[int]":
        """Its first tokens, or its last. It reads only the blocks that those are in."""
        ids = array("I")
        for block in self.blocks[: -most - 1 : -1] if last else self.blocks[:most]:
            if block.content and len(ids) < most:
                ids = block.content.token_ids + ids if last else ids + block.content.token_ids
        return ids[-most:] if last else ids[:most]

    def differs_at(self, siblings: Sequence["TreeNode"]) -> int:
        """Where to begin its text: after what all siblings share, unless it reads like another for long after that."""
        first, *others = (node.blocks[0].content for node in (self, *siblings[:_COMPARED]))
        shared = [shared_ids(first.token_ids, one.token_ids) for one in others if first and one and one != first]
        return max(min(shared), max(shared) - _LEAD) if shared else 0


class Tree(Struct, frozen=True):
    # Largest first.
    roots: Sequence[TreeNode] = ()
    by_key: Mapping[bytes, TreeNode] = {}
    forks: int = 0


def build(pool: Sequence[Block], group: int = 0) -> Generator[None, None, Tree]:
    """The tree of one group's blocks. It yields now and then, as a large pool takes longer than a frame."""
    below: dict[bytes, list[Block]] = {}
    # Of two copies of a key, the one that is hit.
    chosen: dict[bytes, Block] = {}
    for start in range(0, len(pool), _SLICE):
        for block in pool[start : start + _SLICE]:
            if block.content is not None and block.content.group == group:
                other = chosen.setdefault(block.content.key, block)
                if other is block:
                    below.setdefault(block.content.parent, []).append(block)
                elif block.born < other.born:
                    siblings = below[block.content.parent]
                    siblings[siblings.index(other)] = chosen[block.content.key] = block
        yield
    roots = [TreeNode([], parent) for parent in below if parent not in chosen]
    nodes, done = list(roots), 0
    for node in nodes:
        for block in below.get(_key(node.blocks[-1]) if node.blocks else node.key, ()):
            run = [block]
            while len(following := below.get(_key(run[-1]), [])) == 1:
                run.append(following[0])
            node.children.append(TreeNode(run, _key(block)))
            done += len(run) + 4
            if done > _SLICE:
                done = 0
                yield
        nodes += node.children
    for number, node in enumerate(reversed(nodes), 1):
        node.children.sort(key=_weight)
        node.size = len(node.blocks) + sum(child.size for child in node.children)
        if not number % _SLICE:
            yield
    forks = sum(len(node.children) > 1 for node in nodes)
    return Tree(sorted(roots, key=_weight), {node.key: node for node in nodes}, forks)


def _key(block: Block) -> bytes:
    assert block.content is not None
    return block.content.key


def _weight(node: TreeNode) -> tuple[int, int]:
    """Most hit first, then oldest, so that rows do not trade places as prompts grow."""
    return (-node.blocks[0].hits, node.blocks[0].born) if node.blocks else (-node.size, 0)
