"""Wrapping text and tables to the terminal's width without breaking a name, so that it can be copied whole."""

import re
from collections.abc import Iterator, Sequence
from itertools import zip_longest

from rich.cells import cell_len
from rich.text import Text

_GAP, _NARROWEST = 2, 8


def wrapped(text: Text, width: int) -> list[Text]:
    """Break only at spaces. A word that is wider than `width` gets a line of its own."""
    breaks: list[int] = []
    start = 0
    for word in re.finditer(r"[^ ]+", text.plain):
        if cell_len(text.plain[start : word.end()]) > width and text.plain[start : word.start()].strip():
            breaks.append(start := word.start())
    lines = list(text.divide(breaks))
    for line in lines:
        line.rstrip()
    return lines


def table_lines(rows: Sequence[Sequence[Text]], is_figure: Sequence[bool], width: int) -> Iterator[Text]:
    """The first row is the header. Figures are right-aligned, and the other columns shrink until the table fits.

    A name that is too long for its column goes on a line of its own: above its row, or below it for a later column.
    """
    widths = [max(cell.cell_len for cell in column) for column in zip(*rows, strict=True)]
    least = [max(_NARROWEST, *map(cell_len, header.plain.split(" "))) for header in rows[0]]
    for _ in range(sum(widths) + _GAP * (len(widths) - 1) - width):
        shrinkable = [index for index, figure in enumerate(is_figure) if not figure and widths[index] > least[index]]
        if not shrinkable:
            break
        widths[max(shrinkable, key=widths.__getitem__)] -= 1
    for row in rows:
        cells, below = [], []
        for index, (cell, room) in enumerate(zip(row, widths, strict=True)):
            lines = [cell] if cell.cell_len <= room else wrapped(cell, room)
            if any(line.cell_len > room for line in lines):
                lines = []
                if index:
                    below += [Text.assemble(" " * _GAP, line) for line in wrapped(cell, width - _GAP)]
                else:
                    yield from wrapped(cell, width)
            cells.append(lines)
        for parts in zip_longest(*cells, fillvalue=Text()):
            yield _aligned(parts, widths, is_figure)
        yield from below


def _aligned(cells: Sequence[Text], widths: Sequence[int], is_figure: Sequence[bool]) -> Text:
    line = Text()
    for cell, room, figure in zip(cells, widths, is_figure, strict=True):
        padding = " " * (room - cell.cell_len)
        line.append(padding if figure else "").append(cell).append(("" if figure else padding) + " " * _GAP)
    line.rstrip()
    return line
