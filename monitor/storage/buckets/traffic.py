"""Counts of what this process has asked of buckets, for the metrics."""

import threading
from collections import Counter
from typing import Literal

Kind = Literal["list", "head", "get", "bytes", "failures"]
Traffic = Counter[tuple[str, Kind]]
"""By the bucket's URL and by what is counted."""

REQUESTS: tuple[Kind, ...] = ("list", "head", "get")

_lock = threading.Lock()
_counts: Traffic = Counter()


def count(bucket: str, kind: Kind, amount: int = 1) -> None:
    with _lock:
        _counts[bucket, kind] += amount


def totals() -> Traffic:
    with _lock:
        return _counts.copy()


def take() -> Traffic:
    """The counts, which start again from zero. A reader process hands them to the daemon."""
    with _lock:
        taken = _counts.copy()
        _counts.clear()
    return taken


def add(counts: Traffic) -> None:
    with _lock:
        _counts.update(counts)
