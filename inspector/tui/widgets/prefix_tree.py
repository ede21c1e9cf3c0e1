"""The cache as a radix tree: one row for each run of blocks, indented where prompts fork."""

from collections.abc import Sequence
from typing import ClassVar

from rich.cells import cell_len
from rich.text import Text
from textual import events
from textual.binding import Binding, BindingType

from engine.cache.keys import root_key
from inspector.runtime.wording import count, tenant_name, visible
from inspector.tui.cells import shortened
from inspector.tui.facts.blocks import branch_text
from inspector.tui.state.dashboard import DashboardState
from inspector.tui.widgets.panel import ListPanel
from inspector.view.prefix_tree import Tree, TreeNode

_NUMBERS_WIDTH = 20
# Past this many characters, the lines would leave no room for the text.
_DEEPEST = 20


class PrefixTree(ListPanel):
    PINNED = 1
    BINDINGS: ClassVar[list[BindingType]] = [Binding("enter", "fold")]

    def __init__(self, state: DashboardState, id: str) -> None:
        super().__init__(state, id)
        self._tree = Tree()
        self._folded: set[bytes] = set()
        # Each node on show, with its siblings and the lines that lead to it.
        self._rows: list[tuple[TreeNode, Sequence[TreeNode], str]] = []
        self._row_of: dict[bytes, int] = {}
        self._partitions: dict[bytes, str] = {}

    def measure(self) -> int:
        state = self.state
        if self._tree is not state.tasks.tree.result:
            self._tree = state.tasks.tree.result
            self._flatten()
            self._name_partitions()
        forks = f"{count(self._tree.forks, 'fork')} · " if self._rows else ""
        stale = state.tasks.tree.key != state.view.changed_at and state.time.past
        legend = "▐ in the selected prompt"
        if not state.source.requests:
            legend = "≈ an estimate: chains stored after it"
        self.label("Prefix tree", "updating…" if stale else forks + legend)
        return len(self._rows)

    def _flatten(self) -> None:
        rows, pending = [], [(root, self._tree.roots, "", "") for root in reversed(self._tree.roots)]
        while pending:
            node, siblings, guides, below = pending.pop()
            rows.append((node, siblings, guides))
            if node.children and node.key not in self._folded:
                below = "… " + below[-_DEEPEST + 2 :] if len(below) > _DEEPEST else below
                pending.append((node.children[-1], node.children, below + "└─", below + "  "))
                branch = (node.children, below + "├─", below + "│ ")
                pending += ((child, *branch) for child in node.children[-2::-1])
        self._rows, self._row_of = rows, {node.key: row for row, (node, _, _) in enumerate(rows)}

    def _name_partitions(self) -> None:
        view = self.state.view
        if view.info and any(root.key not in self._partitions for root in self._tree.roots):
            self._partitions = {
                root_key(view.info.model, namespace, salt): f"tenant {tenant_name(salt)}"
                + (f" · {visible(namespace)}" if namespace else "")
                for salt, namespace in {(p.salt, p.queued.namespace) for p in view.prompts.values()}
            }

    def cursor(self) -> int | None:
        return self._row_of.get(self.state.selection.run_key or b"")

    def choose(self, row: int) -> None:
        self.state.selection.run_key, self.state.selection.block = self._rows[row][0].key, None
        self.state.changed()

    def action_fold(self) -> None:
        if (node := self.state.node) and node.children:
            self._folded ^= {node.key}
            self._flatten()
            self.sync()

    def on_click(self, event: events.Click) -> None:
        if event.chain > 1:
            self.action_fold()

    def placeholder(self) -> str:
        if self.state.tasks.tree.busy:
            return "\nBuilding the tree…"
        if not self.state.source.blocks:
            return "\nThis cache has no blocks to draw. Press t to go back."
        return "\nNo block is cached at this moment. Press t to go back."

    def row(self, index: int) -> Text:
        state, palette = self.state, self.palette
        if index < 0:
            return Text(f"  blocks refs {'hits' if state.source.requests else '≈hits':>6}  text", palette.muted)
        node, siblings, guides = self._rows[index]
        selected, folded = node.key == state.selection.run_key, node.key in self._folded
        first = node.blocks[0] if node.blocks else None
        content = first.content if first else None
        lit = content is not None and state.selection.resident.get(content.position) == content.block
        text = self.marked_row(selected=selected, lit=lit)
        if first is None:
            text.append(f"{node.size:>7,}{'':14}", palette.muted)
            name = self._partitions.get(node.key, "after a block that we did not see stored")
            text.append(f"{name} ▸" if folded else name, palette.accent)
        else:
            text.append(f"{len(node.blocks):>7,}")
            refcount = (len(first.holders) or "·") if state.source.refcounts else "?"
            text.append(f"{refcount:>5}", palette.computed if first.holders else palette.faint)
            text.append(f"{first.hits:>7,}  ", palette.hit if first.hits else palette.faint)
            text.append(guides, palette.faint)
            fork = f" → {count(len(node.children), 'branch', 'branches')}" if node.children else ""
            if folded:
                fork = f" ▸ {node.size - len(node.blocks):,} more"
            room = max(self.line_width - _NUMBERS_WIDTH - len(guides) - len(fork) - 3, 8)
            found = state.prompts.search and not set(state.prompts.search.blocks).isdisjoint(node.numbers)
            text.append("?" if found else " ", palette.accent).append(self._words(node, siblings, room))
            text.append(fork, palette.accent)
        if state.scope and first and not (selected or state.scope.has_block(first)):
            return Text(text.plain, palette.edge)
        return text

    def _words(self, node: TreeNode, siblings: Sequence[TreeNode], room: int) -> str:
        """The run's text, cut to fit. Where the run forks, its last words are kept too, as each branch follows them."""
        head, words = branch_text(self.state, node, siblings, room), self.state.watched.words
        tail = visible(words(node.tokens(room, last=True)))[-room // 4 :] if node.children and len(head) > room else ""
        return shortened(head, room - cell_len(tail)) + tail
