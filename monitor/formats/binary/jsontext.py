"""JSON headers and indexes, parsed only when that is sure to fit in memory."""

import json
from typing import Any

from monitor.errors import Corrupt
from monitor.formats import limits
from monitor.formats.binary.regions import SAVE_AGAIN, Region
from monitor.storage.files import Files

_BYTES_PER_VALUE = 125


def load(region: Region, files: Files, what: str) -> Any:
    limits.HEADER_BYTES.check(region.path, region.size)
    text = region.read(files, 0, region.size)
    limits.JSON_MEMORY.check(region.path, memory_to_parse(text))
    return parse(region.path, text, what)


def parse(path: str, text: bytes, what: str) -> Any:
    """Parse JSON in which no table has the same name twice."""

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        table = dict(pairs)
        if len(table) < len(pairs):
            raise Corrupt(path, f"{what} has the same name twice", SAVE_AGAIN)
        return table

    try:
        return json.loads(text.decode("utf-8-sig"), object_pairs_hook=unique)
    except (ValueError, RecursionError) as error:
        raise Corrupt(path, f"{what} is not valid JSON", SAVE_AGAIN) from error


def memory_to_parse(text: bytes) -> int:
    """An estimate of the most bytes that `parse` needs."""
    return 2 * memory_for_strings(text) + _BYTES_PER_VALUE * sum(map(text.count, (b",", b":", b"[", b"{")))


def memory_for_strings(text: bytes) -> int:
    """One wide character makes Python spend four bytes on each character of its string, and copy it to widen it."""
    return len(text) * (1 if text.isascii() and b"\\u" not in text else 5)
