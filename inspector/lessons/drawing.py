"""Lays a picture out as lines of text, as large as the room allows. The screen colours them, and a handout does not."""

from collections.abc import Iterator, Sequence
from enum import Enum, auto
from itertools import zip_longest

from rich.cells import cell_len, set_cell_size

from inspector.lessons.picture import Box, Chain, Look, Picture
from inspector.runtime.wording import visible

_LABEL_WIDTH = 7
# For its name, its outcome and its key, with the arrow to the next.
_LEAST_BOX_WIDTH = 12
_GLYPHS = {Look.HIT: "█ ", Look.COMPUTED: "▒ ", Look.UNCACHED: "░ ", Look.UNKNOWN: ""}


class Ink(Enum):
    """What a piece of text is, unless it takes the colour of its box's `Look`."""

    PLAIN = auto()
    TITLE = auto()
    LABEL = auto()
    TOKEN = auto()
    DIFFERING = auto()
    KEY = auto()
    MARK = auto()


Span = tuple[str, Ink | Look]
Line = list[Span]


def draw(picture: Picture, width: int, height: int) -> list[Line]:
    """Short of height, it leaves out labels, gaps and lines of tokens, and last moves the outcomes into the frames."""
    widths = _widths(picture.chains, width - _LABEL_WIDTH)
    most = max(len(_wrapped(box, room - 2)) for c in picture.chains for box, room in zip(c.boxes, widths, strict=False))
    sizes = [(most, True, True), *((rows, False, True) for rows in range(most, min(most, 2) - 1, -1))]
    for token_rows, has_gaps, has_outcomes in (*sizes, (min(most, 2), False, False), (1, False, False)):
        lines: list[Line] = []
        for chain in picture.chains:
            if has_gaps and lines:
                lines.append([])
            lines += _chain(chain, picture.rows, widths, token_rows, has_gaps, has_outcomes)
        if len(lines) <= height:
            break
    labels: list[Line] = [[(name.ljust(_LABEL_WIDTH), Ink.TITLE), (text, Ink.PLAIN)] for name, text in picture.labels]
    return [*lines, [], *labels] if labels and len(lines) + len(labels) < height else lines


def plain_lines(picture: Picture, width: int) -> list[str]:
    lines = ("".join(text for text, _ in line).rstrip() for line in draw(picture, width, height=width))
    return [*lines, picture.caption]


def _widths(chains: Sequence[Chain], room: int) -> list[int]:
    """The prompts share their columns. Each has the least width, and those whose text needs more share the rest."""
    columns = zip_longest(*(chain.boxes for chain in chains))
    needs = [max(sum(cell_len(_token_text(t)) + 1 for t in box.tokens) for box in column if box) for column in columns]
    grows = [need > _LEAST_BOX_WIDTH - 1 for need in needs]
    spare = max(room - len(needs) * (_LEAST_BOX_WIDTH + 1) + 1, 0)
    return [_LEAST_BOX_WIDTH + (spare // sum(grows) if does_grow else 0) for does_grow in grows]


def _chain(
    chain: Chain, rows: tuple[str, str], widths: Sequence[int], token_rows: int, has_gaps: bool, has_outcomes: bool
) -> Iterator[Line]:
    boxes = list(zip(chain.boxes, widths, strict=False))

    def row(label: str, cells: Sequence[Line]) -> Line:
        line: Line = [(label.ljust(_LABEL_WIDTH), Ink.LABEL)]
        for (box, width), cell in zip(boxes, cells, strict=True):
            wall: Span = ("┃", Ink.MARK) if box.has_breakpoint else ("│", box.look)
            line += [("│", box.look), *_padded(cell, width - 2), wall, (" ", Ink.PLAIN)]
        return line

    def edge(texts: Sequence[str]) -> Line:
        return [
            (" " * _LABEL_WIDTH, Ink.PLAIN),
            *((f"{t} ", box.look) for t, box in zip(texts, chain.boxes, strict=True)),
        ]

    yield [(visible(chain.name), Ink.TITLE), (f": {chain.summary}" if chain.summary else "", Ink.PLAIN)]
    yield edge([f"╭{set_cell_size(f' {box.name} ' + '─' * width, width - 2)}╮" for box, width in boxes])
    tokens = [_excerpt(box, width - 2, token_rows) for box, width in boxes]
    for at in range(token_rows):
        yield row("" if at else rows[0], [lines[at] if at < len(lines) else [] for lines in tokens])
    if has_outcomes:
        yield row(rows[1], [[(_outcome(box, width - 2), box.look)] for box, width in boxes])
    if any(box.state for box in chain.boxes):
        yield row("state", [[(box.state, Ink.MARK)] for box in chain.boxes])
    yield edge([f"╰{_bottom(box, width - 2, has_outcomes).center(width - 2, '─')}╯" for box, width in boxes])
    if any(box.key for box in chain.boxes):
        if has_gaps:
            stems = (f" {('▼' if box.key else '').center(width - 2)}  " for box, width in boxes)
            yield [(" " * _LABEL_WIDTH + "".join(stems), Ink.LABEL)]
        yield _keys(chain, widths)
    if any(box.has_breakpoint for box in chain.boxes):
        labels = (("breakpoint ▲" if box.has_breakpoint else "").rjust(width) for box, width in boxes)
        yield [(" " * _LABEL_WIDTH + " ".join(labels), Ink.MARK)]


def _bottom(box: Box, room: int, has_outcomes: bool) -> str:
    """What stands in the lower edge of a box: its outcome if that has no row, or else the stem of its key."""
    if not has_outcomes:
        return _outcome(box, room)
    return "┬" if box.key else ""


def _outcome(box: Box, room: int) -> str:
    whole = _GLYPHS[box.look] + box.outcome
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
    lines: list[Line] = []
    for at, token in enumerate(box.tokens):
        text = _token_text(token)
        text = text if cell_len(text) <= room else set_cell_size(text, room - 1) + "…"
        span: Span = (text, Ink.DIFFERING if at in box.differing else Ink.TOKEN)
        if lines and _length(lines[-1]) + 1 + cell_len(text) <= room:
            lines[-1] += [(" ", Ink.PLAIN), span]
        else:
            lines.append([span])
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
