"""A block and its life; and a run of blocks in the prefix tree."""

from array import array
from collections.abc import Iterator

from engine import events as ev
from inspector.tui.facts.layout import Fact, key_hint, labelled
from inspector.tui.palette import Palette
from inspector.tui.state.dashboard import DashboardState
from inspector.view.blocks import Block
from inspector.view.prefix_tree import Node
from inspector.wording import block_ranges, count, duration, evictor, visible

_SHOWN_IDS = 1024
_SHOWN_FORKS = 5


def block_facts(state: DashboardState, number: int, palette: Palette) -> Iterator[Fact]:
    pool = state.view.pool
    block = pool.blocks[number]
    yield labelled("state", _status(state, block), palette)
    if content := block.content:
        yield labelled("text", visible(state.session.text(content.token_ids)), palette, palette.computed)
    yield from _life(state, number, palette)
    if content and (spec := state.view.spec).is_hybrid:
        yield labelled("group", f"{spec.groups[content.group]}, {content.group + 1} of {len(spec.groups)}", palette)
    if content:
        yield labelled("position", _position(content, content, state.block_size), palette)
        yield labelled("key", content.key.hex(), palette)
        parent = content.parent.hex() if content.position else f"{content.parent.hex()[:8]}…, its tenant's root"
        yield labelled("parent", parent, palette)
    elif block.holders:
        yield labelled("key", "none: not full, or cleared", palette)


def _status(state: DashboardState, block: Block) -> str:
    if block.holders:
        return f"refcount {len(block.holders)}, held by {_requests(block.holders)}"
    if not block.content or state.selection.place_in_line is None:
        return "free, and holds nothing"
    pool = state.view.pool
    if not state.source.eviction_order:
        unknown = "" if state.source.refcounts else "its refcount is unknown, and "
        return f"cached; {unknown}by our estimate it is {state.selection.place_in_line + 1:,} in line"
    idle = "" if block.idle_since is None else f", idle {duration(state.now - block.idle_since)}"
    free = f", after {pool.num_free:,} free" if pool.num_free else ""
    return f"cached{idle}; {state.selection.place_in_line + 1:,} of {pool.num_idle:,} in line for eviction{free}"


def _life(state: DashboardState, number: int, palette: Palette) -> Iterator[Fact]:
    block = state.view.pool.blocks[number]
    if block.content or block.holders:
        by = "before we listened" if block.computed_by is None else f"by #{block.computed_by}"
        yield labelled("computed", by, palette)
        latest = ", lastly" if block.hits > len(block.hit_by) else ""
        hit = f"{count(block.hits, 'time')}{latest} by {_requests(block.hit_by)}" if block.hits else "never"
        if not state.source.requests:
            yield labelled(
                "hits", f"unknown; chains were stored after it {hit if block.hits else 'at no time'}", palette
            )
        else:
            yield labelled("hit", hit + (" since we listened" if block.computed_by is None else ""), palette)
        if block.born_at is not None:
            yield labelled("age", duration(state.now - block.born_at), palette)
    if later := state.time.later_eviction(number):
        by = (
            f"by {evictor(state.view.evictor(later.event))}"
            if isinstance(later.event, ev.BlocksEvicted)
            else "by a clear"
        )
        yield labelled("evicted", f"{duration(later.time - state.now)} later, {by}", palette, palette.miss)
    if old := block.replaced:
        whose = "a block" if old.computed_by is None else f"#{old.computed_by}'s block"
        words = visible(state.session.text(old.content.token_ids[:8]))
        yield labelled(
            "before",
            f'{whose} "{words}…", {count(old.hits, "hit")}, evicted by {evictor(state.view.evictor(old.event))}',
            palette,
        )
    if later or block.replaced:
        yield key_hint(
            "b", "goes to that eviction." if not (later and block.replaced) else "goes to the later one.", palette
        )


def run_facts(state: DashboardState, node: Node, palette: Palette) -> Iterator[Fact]:
    if contents := node.contents:
        first = node.blocks[0]
        yield labelled("blocks", f"{len(contents):,}: {block_ranges(node.numbers[:64])}", palette)
        yield labelled("position", _position(contents[0], contents[-1], state.block_size), palette)
        held = f"refcount {len(first.holders)}, held by {_requests(first.holders)}" if first.holders else "held by none"
        use = (
            f"{count(first.hits, 'chain')} stored after it"
            if not state.source.requests
            else f"{count(first.hits, 'hit')}; {held}"
        )
        yield labelled("use", use, palette)
    else:
        yield labelled("blocks", f"{node.size:,} in this partition, which shares with no other", palette)
    for number, child in enumerate(node.children[:_SHOWN_FORKS]):
        words = visible(state.session.text(child.contents[0].token_ids[:16]))
        yield labelled("" if number else "forks to" if contents else "begins", words, palette)
    if len(node.children) > _SHOWN_FORKS:
        yield labelled("", f"and {len(node.children) - _SHOWN_FORKS:,} more", palette, palette.muted)
    ids = array("I")
    for content in contents[:_SHOWN_IDS]:
        ids += content.token_ids
    if ids:
        text = visible(state.session.text(ids[:_SHOWN_IDS])) + "…" * (len(ids) > _SHOWN_IDS)
        yield labelled("text", text, palette, palette.computed)


def _position(first: ev.CachedBlock, last: ev.CachedBlock, size: int) -> str:
    blocks = f"block {first.position}" if first is last else f"blocks {first.position} to {last.position}"
    return f"{blocks}, tokens {first.position * size:,} to {(last.position + 1) * size - 1:,}"


def _requests(numbers: tuple[int, ...]) -> str:
    return ", ".join(f"#{number}" for number in numbers)
