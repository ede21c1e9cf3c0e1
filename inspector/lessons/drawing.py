"""Lays out pictures and tables as lines of text that fit their room. The screen colours them, and paper does not."""

import textwrap
from collections.abc import Iterator, Sequence
from enum import Enum, auto
from itertools import zip_longest

from rich.cells import cell_len, set_cell_size

from inspector.lessons.picture import Box, Chain, Look, Picture
from inspector.runtime.wording import visible

_LABEL_WIDTH = 7
# For its name, its outcome and its key, with the arrow to the next.
_LEAST_BOX_WIDTH = 12
# Lines of tokens in a box, and in a box of a compact picture.
_MOST_ROWS, _COMPACT_ROWS = 4, 2
# A table's last column is not wrapped to less than this.
_LEAST_WRAPPED = 12
_GLYPHS = {Look.HIT: "■ ", Look.COMPUTED: "□ ", Look.UNCACHED: "· ", Look.CACHED: "▪ ", Look.BAD: "× "}


class Ink(Enum):
    """What a piece of text is, unless it takes the colour of its box's `Look`."""

    PLAIN = auto()
    TITLE = auto()
    LABEL = auto()
    TOKEN = auto()
    # Every second token of a word, which no space parts from the one before it.
    JOINED = auto()
    DIFFERING = auto()
    KEY = auto()
    MARK = auto()


Span = tuple[str, Ink | Look]
Line = list[Span]


def draw(picture: Picture, width: int, height: int) -> list[Line]:
    """Short of height, it leaves out labels and gaps, moves the outcomes into the frames, and last drops the tokens."""
    margin = _LABEL_WIDTH
    if picture.is_compact:
        margin = max(margin, *(cell_len(chain.name) + 1 for chain in picture.chains))
    widths = _widths(picture.chains, width - margin)
    most = max(len(_wrapped(box, room - 2)) for c in picture.chains for box, room in zip(c.boxes, widths, strict=False))
    most = min(most, _COMPACT_ROWS if picture.is_compact else _MOST_ROWS)
    sizes = [(most, True, True), *((rows, False, True) for rows in range(most, min(most, 2) - 1, -1))]
    for token_rows, has_gaps, has_outcomes in (*sizes, *((rows, False, False) for rows in (min(most, 2), 1, 0))):
        lines: list[Line] = []
        for chain in picture.chains:
            labels: list[Span] = [(picture.rows[0], Ink.LABEL), (picture.rows[1], Ink.LABEL)]
            if picture.is_compact:
                labels = [(chain.name, Ink.TITLE), ("", Ink.LABEL)]
            else:
                if has_gaps and lines:
                    lines.append([])
                lines.append([(visible(chain.name), Ink.TITLE), (chain.summary and f": {chain.summary}", Ink.PLAIN)])
            lines += _boxes(chain, labels, margin, widths, token_rows, has_outcomes)
            lines += _under_boxes(chain, widths, has_gaps)
        if len(lines) <= height:
            break
    parts: list[Line] = [[(name.ljust(_LABEL_WIDTH), Ink.TITLE), (text, Ink.PLAIN)] for name, text in picture.labels]
    return [*lines, [], *parts] if parts and len(lines) + len(parts) < height else lines


def plain_lines(picture: Picture, width: int) -> list[str]:
    lines = ("".join(text for text, _ in line).rstrip() for line in draw(picture, width, height=width))
    return [*lines, picture.caption] if picture.caption else list(lines)


def table_lines(table: Sequence[Sequence[str]], width: int) -> list[str]:
    """Where the table is wider than `width`, its last column wraps."""
    rows = [[visible(cell) for cell in row] for row in table]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for *cells, last in rows:
        start = "".join(padded + "  " for padded in map(set_cell_size, cells, widths))
        first, *rest = textwrap.wrap(last, max(width - cell_len(start), _LEAST_WRAPPED)) or [""]
        lines += [(start + first).rstrip(), *(" " * cell_len(start) + line for line in rest)]
    return lines


def _widths(chains: Sequence[Chain], room: int) -> list[int]:
    """The prompts share their columns. Each has the least width, and those whose text needs more share the rest."""
    columns = zip_longest(*(chain.boxes for chain in chains))
    needs = [max(sum(cell_len(_token_text(t)) + 1 for t in box.tokens) for box in column if box) for column in columns]
    # An empty box is a reply that is still to come.
    grows = [need == 0 or need >= _LEAST_BOX_WIDTH for need in needs]
    spare = max(room - len(needs) * (_LEAST_BOX_WIDTH + 1) + 1, 0)
    return [_LEAST_BOX_WIDTH + (spare // sum(grows) if does_grow else 0) for does_grow in grows]


def _boxes(
    chain: Chain, labels: Sequence[Span], margin: int, widths: Sequence[int], token_rows: int, has_outcomes: bool
) -> Iterator[Line]:
    """`labels` stand in the margin, beside the tokens and the outcomes."""
    blank: Span = ("", Ink.PLAIN)
    has_states = any(box.state for box in chain.boxes)
    beside = [blank, labels[0], *[blank] * (token_rows - 1)] if token_rows else [labels[0]]
    if has_outcomes:
        beside.append(labels[1])
    if has_states:
        beside.append(("state", Ink.LABEL))
    beside.append(blank)
    columns = [[_padded([label], margin) for label in beside]]
    for box, width in zip(chain.boxes, widths, strict=False):
        arrow = "──▶" if box.leads_on else " "
        room, name = width - 1 - len(arrow), box.name and f" {box.name} "
        inside = [*_excerpt(box, room, token_rows or 1), *[[blank]] * token_rows][:token_rows]
        if has_outcomes:
            inside.append([(_outcome(box, room), box.look)])
        if has_states:
            inside.append([(box.state, Ink.MARK)])
        wall: Span = ("┃", Ink.MARK) if box.has_breakpoint else ("│", box.look)
        column: list[Line] = [
            [(f"╭{set_cell_size(name + '─' * room, room)}╮", box.look)],
            *([("│", box.look), *_padded(line, room), wall] for line in inside),
            [(_lower_edge(box, room, has_outcomes), box.look)],
        ]
        column[1].append((arrow, Look.GAP))
        if box.look is Look.GAP:
            column = [[(text, Look.GAP)] for text in _gap(box.name, width, len(column))]
        columns.append([_padded(line, width + 1) for line in column])
    for cells in zip(*columns, strict=True):
        yield [span for cell in cells for span in cell]


def _gap(line: str, width: int, height: int) -> list[str]:
    """A tree's line hangs from the second cell of the box above."""
    above, below = " │" if line in ("│", "├", "╰") else "", " │" if line in ("│", "├") else ""
    if line in ("", "│"):
        middle = above
    elif line == "─":
        middle = line * (width + 1)
    else:
        middle = (f" {line}".ljust(width, "─") if above else f" {line} ".center(width, "─")) + "▶"
    return [above, middle, *[below] * (height - 2)]


def _under_boxes(chain: Chain, widths: Sequence[int], has_gaps: bool) -> Iterator[Line]:
    boxes = list(zip(chain.boxes, widths, strict=False))
    if any(box.key for box in chain.boxes):
        if has_gaps:
            stems = (f" {('▼' if box.key else '').center(width - 2)}  " for box, width in boxes)
            yield [(" " * _LABEL_WIDTH + "".join(stems), Ink.LABEL)]
        yield _keys(chain, widths)
    if any(box.has_breakpoint for box in chain.boxes):
        labels = (("breakpoint ▲" if box.has_breakpoint else "").rjust(width) for box, width in boxes)
        yield [(" " * _LABEL_WIDTH + " ".join(labels), Ink.MARK)]


def _lower_edge(box: Box, room: int, has_outcomes: bool) -> str:
    """It holds the outcome if that has no row, or else the stem of the key."""
    middle = "┬" if box.key else ""
    if not has_outcomes:
        middle = _outcome(box, room)
        middle = f" {middle} " if 0 < len(middle) <= room - 2 else middle
    edge = middle.center(room, "─")
    return f"╰┬{edge[1:]}╯" if box.forks else f"╰{edge}╯"


def _outcome(box: Box, room: int) -> str:
    whole = _GLYPHS.get(box.look, "") + box.outcome
    return whole if len(whole) <= room else box.outcome[:room]


def _keys(chain: Chain, widths: Sequence[int]) -> Line:
    """Each key under the middle of its block, with an arrow from the key before it."""
    line: Line = [("key".ljust(_LABEL_WIDTH), Ink.LABEL)]
    used = start = _LABEL_WIDTH
    for number, (box, width) in enumerate(zip(chain.boxes, widths, strict=False)):
        key = f" {box.key} " if box.key else "no key"
        gap = start + (width - len(key)) // 2 - used
        if not (chain.root and box.key):
            line.append((" " * gap, Ink.PLAIN))
        elif number:
            line.append(("─" * (gap - 1) + "▶", Ink.PLAIN))
        else:
            # The root may take the spare end of the row's label.
            room = gap + _LABEL_WIDTH - len("key ")
            root = set_cell_size(visible(chain.root), min(cell_len(visible(chain.root)), room - 1))
            line = [("key ", Ink.LABEL), (root, Ink.MARK), ("─" * (room - cell_len(root) - 1) + "▶", Ink.PLAIN)]
        line.append((key, Ink.KEY if box.key else Ink.LABEL))
        used, start = used + gap + len(key), start + width + 1
    return line


def _token_text(token: str) -> str:
    return visible(token.strip(" ")) or ("␣" if token else "⋯")


def _wrapped(box: Box, room: int) -> list[Line]:
    words: list[Line] = []
    for at, token in enumerate(box.tokens):
        text = _token_text(token)
        text = text if cell_len(text) <= room else set_cell_size(text, room - 1) + "…"
        is_joined = at > 0 and not (token.startswith(" ") or box.tokens[at - 1].endswith("\n"))
        if not is_joined or _length(words[-1]) + cell_len(text) > room:
            words.append([])
        ink = Ink.JOINED if len(words[-1]) % 2 else Ink.TOKEN
        words[-1].append((text, Ink.DIFFERING if at in box.differing else ink))
    lines: list[Line] = []
    for word in words:
        if lines and _length(lines[-1]) + 1 + _length(word) <= room:
            lines[-1] += [(" ", Ink.PLAIN), *word]
        else:
            lines.append(word)
    return lines


def _excerpt(box: Box, room: int, rows: int) -> list[Line]:
    """As many lines of its tokens as there are rows, with the first token that differs among them."""
    if len(lines := _wrapped(box, room)) <= rows:
        return lines
    # One cell is kept for the sign that tokens are left out.
    lines = _wrapped(box, room - 1)
    differs = next((at for at, line in enumerate(lines) if any(ink is Ink.DIFFERING for _, ink in line)), 0)
    first = max(differs - rows + 1, 0)
    excerpt = lines[first : first + rows]
    if first + rows < len(lines):
        excerpt[-1].append(("⋯", Ink.LABEL))
    if first and _length(excerpt[0]) < room:
        excerpt[0].insert(0, ("⋯", Ink.LABEL))
    return excerpt


def _padded(line: Line, width: int) -> Line:
    return [*line, (" " * (width - _length(line)), Ink.PLAIN)]


def _length(line: Line) -> int:
    return sum(cell_len(text) for text, _ in line)
