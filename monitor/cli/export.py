"""Rows as JSON or CSV, written as they come, since a history can be larger than memory."""

import csv
import json
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any

from monitor.util.text import printable

# Where a cell can start. With a semicolon as its locale's divider, a spreadsheet starts one there too.
_FORMULA = re.compile(r"""(^|;)(?=[\s"]*[=+\-@\uff1d\uff0b\uff0d\uff20])""")


def print_json_lists(lists: Mapping[str, Iterable[Mapping[str, Any]]]) -> None:
    """One object, with a row on each line."""
    write = sys.stdout.write
    for place, (key, rows) in enumerate(lists.items()):
        write(f"{',' if place else '{'}\n  {json.dumps(key)}: [")
        for index, row in enumerate(rows):
            write(f"{',' if index else ''}\n    {json.dumps(row, allow_nan=False)}")
        write("\n  ]")
    write("\n}\n")


@lru_cache(maxsize=4096)
def _as_text(text: str) -> str:
    """An apostrophe keeps a spreadsheet from running a name as a formula."""
    return _FORMULA.sub(r"\1'", printable(text))


def print_csv(columns: Sequence[str], rows: Iterable[Mapping[str, Any]]) -> None:
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(columns)
    writer.writerows([_as_text(cell) if isinstance(cell, str) else cell for cell in row.values()] for row in rows)
