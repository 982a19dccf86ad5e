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
    from rich.text import Text

    print_wrapped(Text(printable(text), style or ""))


def print_wrapped(text: "Text") -> None:
    from monitor.cli.layout import wrapped

    out = console()
    for line in wrapped(text, out.width):
        out.print(line, soft_wrap=True)


def print_table(headers: Sequence[str], rows: Iterable[Sequence["str | Text"]]) -> None:
    """A header that starts with ">" makes a column of figures, which is right-aligned and never wrapped."""
    from rich.text import Text

    from monitor.cli.layout import table_lines

    cells = [[Text(header.lstrip(">"), "bold") for header in headers]]
    for row in rows:
        texts = [Text(printable(cell)) if isinstance(cell, str) else cell for cell in row]
        cells.append(texts + [Text()] * (len(headers) - len(texts)))
    out = console()
    lines = table_lines(cells, [header.startswith(">") for header in headers], out.width)
    out.print(Text("\n").join(lines), soft_wrap=True)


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
