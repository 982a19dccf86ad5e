"""Column arithmetic that several rules share, and naming many tensors in few words."""

import math
import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable

import numpy as np

from monitor.diff.table import DiffTable, zero_for_nan
from monitor.diff.tensor import Array
from monitor.rules.rule import MAX_TENSORS
from monitor.util.text import some_of

FEW = 3
"""The fewest values whose median outvotes an odd one."""
STACK = 3
"""The axes of a tensor that stacks matrices, as of experts."""
FLOAT16_MAX = 65504
FINE = 1e-6
"""The rounding of float32 is below this, and that of every narrower dtype above."""
TINY, HUGE = 1e-30, 1e38
"""Float32 still holds both. They keep a quotient finite, and bear on no judgement."""
_MOST_COUNTED = 255
_LISTED = 3
_SEPARATOR = re.compile(r"[./]")
_NUMBER = re.compile(r"(?<![^./])\d+(?![^./])")
_MAX_GROUPS = 5
_MAX_SEARCHED = 2000


def is_fine(table: DiffTable) -> Array:
    """The tensors that are at least as precise as float32."""
    fine: Array = table.rounding < FINE
    return fine


def counted_on(counts: Array, holds: Array) -> Array:
    """For how many saves in a row something has held of each tensor, as far as a byte counts."""
    return np.where(holds, np.minimum(counts.astype(int) + 1, _MOST_COUNTED), 0).astype(np.uint8)


def median(values: Array) -> float:
    """0 if there are no values. On the few tensors of a small model, this is ten times as fast as `np.median`."""
    if not values.size:
        return 0.0
    (ordered := values.flatten()).sort()
    middle = float(ordered[(values.size - 1) // 2]) / 2 + float(ordered[values.size // 2]) / 2
    return math.nan if math.isnan(ordered[-1]) else middle


def allowance(stretch: Array | float) -> Array:
    """How much longer an ordinary update can be when it covers `stretch` times as much training.

    Over more steps a distance grows at most in proportion. Over fewer it shrinks at least as a random walk's does.
    """
    factor: Array = np.maximum(stretch, np.sqrt(stretch))
    return factor


def ranked(mask: Array, *scores: Array) -> Array:
    """The rows of a mask, by the first score, then the next, highest first."""
    if len(rows := mask.nonzero()[0]) < 2:
        return rows
    order: Array = rows[np.lexsort([-np.nan_to_num(score[rows].astype(np.float64)) for score in reversed(scores)])]
    return order


def names_of(table: DiffTable, rows: Array) -> tuple[str, ...]:
    return tuple(table.names[row] for row in rows[:MAX_TENSORS].tolist())


def named_among(table: DiffTable, among: Array, test: Callable[[str], object]) -> Array:
    """Those of the rows whose name passes the test."""
    found = among.copy()
    if names := table.names_where(among):
        found[among] = [bool(test(name)) for name in names]
    return found


def listed(rows: Array, describe: Callable[[int], str]) -> str:
    """'a, b, c and 4 more', without describing the rows that are left out."""
    shown = ", ".join(map(describe, rows[:_LISTED].tolist()))
    return shown if len(rows) <= _LISTED else f"{shown} and {len(rows) - _LISTED:,} more"


def by_module(table: DiffTable, chosen: Array) -> str:
    """'encoder.* (96), head.bias'. Where that is too long, layer numbers become `*`."""
    names = table.names
    others_before = np.append(0, np.cumsum(table.is_trainable & ~chosen))
    rows = np.flatnonzero(chosen)
    groups: Counter[str] = Counter()
    at = 0
    while at < len(rows) and len(groups) < _MAX_SEARCHED:
        name = names[rows[at]]
        label, count = name, 1
        for separator in _SEPARATOR.finditer(name):
            prefix = name[: separator.end()]
            start, end = bisect_left(names, prefix), bisect_left(names, prefix[:-1] + chr(ord(prefix[-1]) + 1))
            if others_before[start] == others_before[end]:
                count = int(np.searchsorted(rows, end)) - at
                label = prefix + "*" if count > 1 else name
                break
        groups[label] += count
        at += count
    if len(groups) > _MAX_GROUPS:
        numbered, groups = groups, Counter()
        for label, count in numbered.items():
            groups[_NUMBER.sub("*", label)] += count
    parts = [label + f" ({count:,})" * (count > 1) for label, count in groups.most_common()]
    return some_of(parts, _MAX_GROUPS) + ", among others" * (at < len(rows))


def magnitudes(column: Array) -> Array:
    """As a column is kept when two or three significant digits are enough. Storing it loses no more."""
    if not np.count_nonzero(column):  # as most are in a healthy run
        return np.zeros(column.shape, np.float32)
    bits = np.minimum(np.maximum(zero_for_nan(column), -HUGE), HUGE).astype(np.float32).view(np.uint32)
    rounded: Array = ((bits + 0x8000) & 0xFFFF0000).view(np.float32)
    return rounded
