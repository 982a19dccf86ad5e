"""The range of a map's logarithmic scale, in the terminal and on the pages."""

import math
import sys
from bisect import bisect_right
from collections.abc import Iterable

BARS = "▁▂▃▄▅▆▇█"
_LEAST_RANGE = 10.0
"""So that a steady run looks steady."""
_OUTLIER_GAP, _MOST_OVER_MEDIAN = 10.0, 1000.0
_OUTLIER_SHARE = 0.5
"""How much longer the scale gets where there are outliers, so that they alone have its top."""


def full_range(values: Iterable[float | None]) -> tuple[float, float]:
    """From the 5th percentile, so that a few values near zero do not stretch it, to the largest value."""
    known = _positive(values)
    return _widened(known[len(known) // 20], known[-1])


def typical_range(values: Iterable[float | None]) -> tuple[float, float]:
    """Like `full_range`, but values far above the rest lie beyond its end, and so do not flatten the rest."""
    known = _positive(values)
    middle = (len(known) - 1) // 2
    end = bisect_right(known, known[middle] * _MOST_OVER_MEDIAN)
    gaps = (index for index in range(middle + 1, end) if known[index] > known[index - 1] * _OUTLIER_GAP)
    typical = known[: next(gaps, end)]
    low, high = _widened(typical[len(typical) // 20], typical[-1])
    if len(typical) < len(known):
        high = min(high * math.exp((math.log(high) - math.log(low)) * _OUTLIER_SHARE), known[len(typical)])
    return low, max(low, high)


def level(value: float, low: float, high: float) -> int:
    """The index of the value's bar. Values beyond the ends get the lowest or the highest."""
    share = (math.log(max(value, low)) - math.log(low)) / ((math.log(high) - math.log(low)) or 1)
    return min(int(share * len(BARS)), len(BARS) - 1)


def _positive(values: Iterable[float | None]) -> list[float]:
    return sorted(value for value in values if value) or [1.0]


def _widened(low: float, high: float) -> tuple[float, float]:
    margin = math.sqrt(max(1.0, _LEAST_RANGE * (low / high)))
    return max(low / margin, sys.float_info.min), min(max(high * margin, sys.float_info.min), sys.float_info.max)
