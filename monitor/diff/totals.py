"""Plain sums over element pairs, for values whose squares float64 holds, and their conversion to `Sums`."""

import math

import numpy as np

from monitor.diff.sums import Sums, cosine_of
from monitor.diff.tensor import Array

TOTALS = 16
# The columns of a row of totals. numba compiles these numbers into its cached kernels, so keep their order.
CHANGED, MAX_GAP, GAPS, GAP_SQUARES, OLD_SQUARES, NEW_SQUARES, DOT, NANS, INFS, NONFINITE_CHANGES = range(10)
UPDATE_DOT, OLD_MAX, NEW_MAX, OLD_UNPAIRED_SQUARES, NEW_UNPAIRED_SQUARES, OLD_NONFINITE = range(10, TOTALS)


def as_sums(totals: list[float], count: int) -> Sums:
    return Sums(
        count,
        int(totals[CHANGED] + totals[NONFINITE_CHANGES]),
        totals[MAX_GAP],
        totals[GAPS] / count,
        math.sqrt(totals[GAP_SQUARES]),
        math.sqrt(totals[OLD_SQUARES]),
        math.sqrt(totals[NEW_SQUARES]),
        cosine_of(totals[DOT], totals[OLD_SQUARES], totals[NEW_SQUARES]),
        int(totals[NANS]),
        int(totals[INFS]),
        int(totals[NONFINITE_CHANGES]),
        cosine_of(totals[UPDATE_DOT], totals[OLD_SQUARES], totals[GAP_SQUARES]),
        totals[OLD_MAX],
        totals[NEW_MAX],
        math.sqrt(totals[OLD_UNPAIRED_SQUARES]),
        math.sqrt(totals[NEW_UNPAIRED_SQUARES]),
        int(totals[OLD_NONFINITE]),
    )


def as_sums_rows(rows: Array, counts: Array) -> Array:
    """`as_sums` for many rows at once."""
    totals = rows.T
    columns = (
        counts,
        totals[CHANGED] + totals[NONFINITE_CHANGES],
        totals[MAX_GAP],
        totals[GAPS] / counts,
        *np.sqrt(totals[[GAP_SQUARES, OLD_SQUARES, NEW_SQUARES]]),
        _cosines(totals[DOT], totals[OLD_SQUARES], totals[NEW_SQUARES]),
        *totals[[NANS, INFS, NONFINITE_CHANGES]],
        _cosines(totals[UPDATE_DOT], totals[OLD_SQUARES], totals[GAP_SQUARES]),
        *totals[[OLD_MAX, NEW_MAX]],
        *np.sqrt(totals[[OLD_UNPAIRED_SQUARES, NEW_UNPAIRED_SQUARES]]),
        totals[OLD_NONFINITE],
    )
    return np.array(columns).T


def _cosines(dots: Array, left_squares: Array, right_squares: Array) -> Array:
    scale = np.sqrt(left_squares * right_squares)
    cosines: Array = np.divide(dots, scale, out=np.zeros(len(dots)), where=scale > 0).clip(-1, 1)
    return cosines
