"""A block and its life; and a run of blocks in the prefix tree."""

from collections.abc import Iterator, Sequence

from engine import events as ev
from inspector.diagnosis.excerpt import shared_start
from inspector.runtime.wording import block_ranges, count, duration, evictor, visible
from inspector.tui.facts.layout import Fact, key_hint, labelled
from inspector.tui.palette import Palette
from inspector.tui.state.dashboard import DashboardState
from inspector.view.blocks import Block, EvictedBlock
from inspector.view.prefix_tree import TreeNode

_SHOWN_IDS = 1024
_SHOWN_FORKS = 5
# Anything longer is an id, or a script without spaces.
_LONGEST_WORD = 12


def block_facts(state: DashboardState, number: int, palette: Palette) -> Iterator[Fact]:
    pool = state.view.pool
    block = pool.blocks[number]
    if victim := just_evicted(state, number):
        yield from _victim(state, victim, palette)
        return
    yield labelled("state", _status(state, block), palette)
    if content := block.content:
        yield labelled("text", visible(state.watched.text(content.token_ids)), palette, palette.computed)
    yield from _life(state, number, palette)
    if content and (spec := state.view.spec).is_hybrid:
        yield labelled("group", f"{spec.groups[content.group]}, {content.group + 1} of {len(spec.groups)}", palette)
    if content:
        yield labelled("position", _position(content, content, state.block_size), palette)
        yield labelled("key", content.key.hex(), palette)
        parent = content.parent.hex() if content.position else f"{content.parent.hex()[:8]}…, its tenant's root"
        yield labelled("parent", parent, palette)
    elif block.holders:
        yield labelled("key", "none yet: only a full block gets one", palette)


def just_evicted(state: DashboardState, number: int) -> EvictedBlock | None:
    """What the block held, if the event on show evicted it."""
    old = state.view.pool.blocks[number].replaced
    return old if old and state.time.event and old.number == state.time.event.number else None


def _victim(state: DashboardState, victim: EvictedBlock, palette: Palette) -> Iterator[Fact]:
    text, by = state.watched.text, evictor(state.view.evictor(victim.event))
    others = len(victim.event.blocks) - 1
    also = f", with {count(others, 'other block')}" if others else ""
    yield labelled("evicted", f"to make room for {by}{also}", palette)
    yield labelled("it held", visible(text(victim.content.token_ids)), palette, palette.miss)
    if taken := state.timeline.next_store(victim.content.block, state.view.position):
        request, content = taken
        what = visible(text(content.token_ids)) if content else "its last tokens, too few to fill a block"
        yield labelled("then", f"#{request} stores in it: {what}", palette, palette.computed)
    whose = "" if victim.computed_by is None else f" of prompt #{victim.computed_by}"
    place = f"at position {victim.content.position}{whose}"
    yield labelled("it was", f"{place}, and was hit {count(victim.hits, 'time')}", palette)


def _status(state: DashboardState, block: Block) -> str:
    if block.holders:
        return f"refcount {len(block.holders)}, used by {_requests(block.holders)}"
    if not block.content or state.selection.place_in_line is None:
        return "free, and holds nothing"
    pool = state.view.pool
    if not state.source.eviction_order:
        unknown = "" if state.source.refcounts else "its refcount is unknown, and "
        return f"cached; {unknown}by our estimate it is {state.selection.place_in_line + 1:,} in line"
    idle = "" if block.idle_since is None else f", idle {duration(state.now - block.idle_since)}"
    free = f", after {count(pool.num_free, 'free block')}" if pool.num_free else ""
    return f"cached{idle}; {state.selection.place_in_line + 1:,} of {pool.num_idle:,} in line for eviction{free}"


def _life(state: DashboardState, number: int, palette: Palette) -> Iterator[Fact]:
    block = state.view.pool.blocks[number]
    if block.content or block.holders:
        by = "before we listened" if block.computed_by is None else f"by #{block.computed_by}"
        yield labelled("computed", by, palette)
        latest = ", most recently" if block.hits > len(block.hit_by) else ""
        hit = f"{count(block.hits, 'time')}{latest} by {_requests(block.hit_by)}" if block.hits else "never"
        if not state.source.requests:
            when = hit if block.hits else "at no time"
            yield labelled("hits", f"unknown; chains were stored after it {when}", palette)
        else:
            yield labelled("hit", hit + (" since we listened" if block.computed_by is None else ""), palette)
        if block.born_at is not None:
            yield labelled("age", duration(state.now - block.born_at), palette)
    if later := state.time.later_eviction(number):
        by = evictor(state.view.evictor(later.event)) if isinstance(later.event, ev.BlocksEvicted) else "a clear"
        yield labelled("evicted", f"{duration(later.time - state.now)} later, by {by}", palette, palette.miss)
    if old := block.replaced:
        whose = "a block" if old.computed_by is None else f"#{old.computed_by}'s block"
        words = visible(state.watched.text(old.content.token_ids[:8]))
        by = evictor(state.view.evictor(old.event))
        yield labelled("before", f'{whose} "{words}…", {count(old.hits, "hit")}, evicted by {by}', palette)
    if later or block.replaced:
        yield key_hint("b", "go to its eviction." if later else "rewind to that eviction.", palette)


def run_facts(state: DashboardState, node: TreeNode, palette: Palette) -> Iterator[Fact]:
    if contents := node.contents:
        first = node.blocks[0]
        yield labelled("blocks", f"{len(contents):,}: {block_ranges(node.numbers[:64])}", palette)
        yield labelled("position", _position(contents[0], contents[-1], state.block_size), palette)
        held = f"refcount {len(first.holders)}, used by {_requests(first.holders)}" if first.holders else "idle"
        if state.source.requests:
            yield labelled("use", f"{count(first.hits, 'hit')}; {held}", palette)
        else:
            yield labelled("use", f"{count(first.hits, 'chain')} stored after it", palette)
    else:
        yield labelled("blocks", f"{node.size:,} in this partition, which shares with no other", palette)
    for number, child in enumerate(node.children[:_SHOWN_FORKS]):
        words = branch_text(state, child, node.children, 16)
        yield labelled("" if number else "forks to" if contents else "begins", words, palette)
    if len(node.children) > _SHOWN_FORKS:
        yield labelled("", f"and {len(node.children) - _SHOWN_FORKS:,} more", palette, palette.muted)
    if ids := node.tokens(_SHOWN_IDS + 1):
        text = visible(state.watched.text(ids[:_SHOWN_IDS])) + ("…" if len(ids) > _SHOWN_IDS else "")
        yield labelled("text", text, palette, palette.computed)


def branch_text(state: DashboardState, node: TreeNode, siblings: Sequence[TreeNode], tokens: int) -> str:
    """From the start of the word in which it differs."""
    start = node.differs_at(siblings)
    before, text = (state.watched.words(node.tokens(most)) for most in (start, start + tokens))
    shared = shared_start(before, text)
    word = text.rfind(" ", 0, shared + 1) + 1
    cut = word if shared - word < _LONGEST_WORD else shared
    return ("…" if cut else "") + visible(text[cut:])


def _position(first: ev.CachedBlock, last: ev.CachedBlock, size: int) -> str:
    blocks = f"block {first.position}" if first is last else f"blocks {first.position} to {last.position}"
    return f"{blocks}, tokens {first.position * size:,} to {(last.position + 1) * size - 1:,}"


def _requests(numbers: tuple[int, ...]) -> str:
    return ", ".join(f"#{number}" for number in numbers)
