"""A result's table as lines of text, for the screen and for a handout."""

import textwrap
from collections.abc import Sequence

from rich.cells import cell_len, set_cell_size

from inspector.runtime.wording import visible

# A last column is not wrapped to less than this.
_LEAST_WRAPPED = 12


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
