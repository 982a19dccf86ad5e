"""Figures that describe one tensor's values."""

import math
from dataclasses import dataclass

import numpy as np

from monitor.diff.exact import compare_exactly, widen
from monitor.diff.sums import bounded
from monitor.diff.tensor import Tensor, chunks, is_integral


@dataclass(frozen=True, slots=True)
class Description:
    """All but the counts are over the finite values, and None without any. Complex values count by magnitude."""

    mean: float | None = None
    l2_norm: float | None = None
    min: float | None = None
    max: float | None = None
    nan_elements: int | None = None
    inf_elements: int | None = None


def describe(tensor: Tensor) -> Description:
    if tensor.undecodable or tensor.source is None:
        return Description()
    count = nans = infs = 0
    mean = norm = 0.0
    low, high = math.inf, -math.inf
    for chunk in chunks(tensor):
        with np.errstate(all="ignore"):
            values = widen(chunk)
            if not (finite := np.isfinite(values)).all():
                nan = int(np.count_nonzero(np.isnan(values)))
                values = values[finite]
                nans, infs = nans + nan, infs + len(chunk) - len(values) - nan
            if not len(values):
                continue
            if values.dtype.kind == "c":
                values = np.minimum(np.abs(values), np.finfo(np.float64).max)
            exact = chunk if chunk.dtype.kind in "iu" else values  # float64 would round large integers
            low, high = min(low, exact.min().item()), max(high, exact.max().item())
            count += len(values)
            total = float(values.sum())
            share = total / count if math.isfinite(total) else float((values / count).sum())
            mean = max(-bounded(math.inf), bounded(mean * (1 - len(values) / count) + share))
            norm = bounded(math.hypot(norm, compare_exactly(values, values, 0).new_norm))
    if not count:
        return Description(nan_elements=nans, inf_elements=infs)
    return Description(mean, norm, low, high, nans, infs)


def first_values(tensor: Tensor, count: int) -> list[bool | int | float | str]:
    """As JSON holds them: complex and non-finite values become text."""
    if tensor.undecodable or (chunk := next(chunks(tensor), None)) is None:
        return []
    first = chunk[:count]
    if first.dtype.kind == "b":
        return [bool(value) for value in first]
    if is_integral(first.dtype.name):
        return [int(value) for value in first]
    with np.errstate(all="ignore"):
        return [v if isinstance(v, float) and math.isfinite(v) else str(v) for v in widen(first).tolist()]
