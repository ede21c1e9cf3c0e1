"""A result's table as lines of text, for the screen and for a handout."""

from collections.abc import Sequence

from rich.cells import cell_len, set_cell_size

from inspector.wording import visible


def table_lines(table: Sequence[Sequence[str]]) -> list[str]:
    rows = [[visible(cell) for cell in row] for row in table]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(set_cell_size, row, widths)).rstrip() for row in rows]
