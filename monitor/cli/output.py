"""Printing. Whatever comes from a file goes through `printable` and is never read as markup."""

import json
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from monitor.util.text import printable

if TYPE_CHECKING:
    from rich.console import Console
    from rich.text import Text

_LONG_WORK_SECONDS = 0.5
_UNLIMITED_WIDTH = 10_000


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2, allow_nan=False))


def console() -> "Console":
    """Standard output. Into a pipe, lines are not folded, so that grep finds whole names."""
    from rich.console import Console

    return Console(markup=False, highlight=False, emoji=False, width=None if sys.stdout.isatty() else _UNLIMITED_WIDTH)


def say(text: str = "", style: str | None = None) -> None:
    console().print(printable(text), style=style)


def print_table(headers: Sequence[str], rows: Iterable[Sequence["str | Text"]]) -> None:
    """A header that starts with ">" makes a column of figures: right-aligned and never folded."""
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, pad_edge=False, header_style="bold")
    for header in headers:
        figures = header.startswith(">")
        table.add_column(header.lstrip(">"), justify="right" if figures else "left", no_wrap=figures, overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(cell)) if isinstance(cell, str) else cell for cell in row))
    console().print(table)


def figure(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,}" if isinstance(value, int) else f"{value:.3g}"


def shape_text(shape: Sequence[int] | None) -> str:
    return "-" if shape is None else f"[{','.join(map(str, shape))}]"


@contextmanager
def progress_bar(label: str) -> Iterator[Callable[[int, int], None]]:
    """Yields a function to call with the work done and the whole. A bar appears on a terminal once work is long."""
    if not sys.stderr.isatty():
        yield lambda done, total: None
        return
    from rich.console import Console
    from rich.progress import Progress

    bar = Progress(console=Console(stderr=True), transient=True, redirect_stdout=False)
    task = bar.add_task(label)
    started = time.monotonic()

    def advance(done: int, total: int) -> None:
        bar.update(task, completed=done, total=total)
        if done >= total:
            bar.stop()
        elif time.monotonic() - started > _LONG_WORK_SECONDS:
            bar.start()

    try:
        yield advance
    finally:
        bar.stop()
