"""JSON headers and indexes, parsed only when that is sure to fit in memory."""

import json
from typing import Any

from monitor.errors import Corrupt
from monitor.formats import limits
from monitor.formats.binary.regions import SAVE_AGAIN, Region
from monitor.storage.files import Files

_BYTES_PER_VALUE = 125


def load(region: Region, files: Files, what: str) -> Any:
    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        table = dict(pairs)
        if len(table) < len(pairs):
            raise Corrupt(region.path, f"{what} has the same name twice", SAVE_AGAIN)
        return table

    limits.HEADER_BYTES.check(region.path, region.size)
    try:
        return json.loads(_affordable(region, files).decode("utf-8-sig"), object_pairs_hook=unique)
    except (ValueError, RecursionError) as error:
        raise Corrupt(region.path, f"{what} is not valid JSON", SAVE_AGAIN) from error


def _affordable(region: Region, files: Files) -> bytes:
    text = region.read(files, 0, region.size)
    # One wide character makes Python spend four bytes on each character of its string.
    width = 1 if text.isascii() and b"\\u" not in text else 5
    values = sum(map(text.count, (b",", b":", b"[", b"{")))
    limits.JSON_MEMORY.check(region.path, 2 * width * len(text) + _BYTES_PER_VALUE * values)
    return text
