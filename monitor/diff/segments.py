"""The totals of many small tensors at once, in float64, with NumPy alone."""

from typing import Any

import numpy as np

from monitor.diff import totals as column
from monitor.diff.tensor import Array

_BLOCK = 1 << 15  # keeps the float64 temporaries in the processor's cache


def can_total(dtype: np.dtype[Any]) -> bool:
    """Whether float64 holds the values and their squares."""
    return dtype.itemsize <= 4 and dtype.kind != "c"


def total_segments(old: Array, new: Array, bounds: Array, threshold: float) -> Array:
    """A row of totals for each segment from `bounds[i]` to `bounds[i + 1]`. None of them is empty."""
    totals = np.zeros((column.TOTALS, len(bounds) - 1))
    first = 0
    while first < len(bounds) - 1:
        last = max(first + 1, int(np.searchsorted(bounds, bounds[first] + _BLOCK, "right")) - 1)
        block = slice(bounds[first], bounds[last])
        starts = bounds[first:last] - bounds[first]
        with np.errstate(all="ignore"):
            before, after = old[block].astype(np.float64), new[block].astype(np.float64)
            _total_block(before, after, starts, threshold, totals[:, first:last])
        first = last
    return totals.T


def _total_block(old: Array, new: Array, starts: Array, threshold: float, out: Array) -> None:
    def total(values: Array) -> Array:
        sums: Array = np.add.reduceat(values, starts, dtype=np.float64)
        return sums

    def largest(magnitudes: Array) -> Array:
        # The order of a magnitude's bits is that of its values, and integers are quicker to compare.
        return np.maximum.reduceat(magnitudes.view(np.int64), starts).view(np.float64)

    out[column.OLD_MAX], out[column.NEW_MAX] = largest(np.abs(old)), largest(np.abs(new))
    if not np.isfinite(out[[column.OLD_MAX, column.NEW_MAX]]).all():
        old_finite, new_finite, is_nan = np.isfinite(old), np.isfinite(new), np.isnan(new)
        paired, alike = old_finite & new_finite, (old == new) | (np.isnan(old) & is_nan)
        out[column.NANS], out[column.INFS] = total(is_nan), total(np.isinf(new))
        out[column.NONFINITE_CHANGES], out[column.OLD_NONFINITE] = total(~(paired | alike)), total(~old_finite)
        old, new = np.where(old_finite, old, 0), np.where(new_finite, new, 0)
        out[column.OLD_MAX], out[column.NEW_MAX] = largest(np.abs(old)), largest(np.abs(new))
        out[column.OLD_UNPAIRED_SQUARES] = total(old * old * ~paired)
        out[column.NEW_UNPAIRED_SQUARES] = total(new * new * ~paired)
        old, new = old * paired, new * paired
    step = new - old
    gap = np.abs(step)
    out[column.CHANGED], out[column.MAX_GAP], out[column.GAPS] = total(gap > threshold), largest(gap), total(gap)
    products = {
        column.GAP_SQUARES: (gap, gap),
        column.OLD_SQUARES: (old, old),
        column.NEW_SQUARES: (new, new),
        column.DOT: (old, new),
        column.UPDATE_DOT: (old, step),
    }
    for place, (left, right) in products.items():
        out[place] = total(left * right)
