"""The sketch's fold, compiled. It adds in the same order as the NumPy one, so the two agree to the bit."""

from collections.abc import Callable
from functools import cache

import numpy as np

from monitor.diff.kernel import _STORED_AS, _compiled, _decoding, _widen
from monitor.diff.tensor import Array

_Folder = Callable[[Array, Array, bool, Array, Array, Array], None]


@cache
def _folder(old_code: int, new_code: int) -> _Folder:
    def fold(old: Array, new: Array, subtract: bool, tables: Array, signs: Array, columns: Array) -> None:
        old_table, new_table, width = tables[0], tables[1], len(columns)
        for start in range(0, len(new), width):
            before, after, sign = old[start : start + width], new[start : start + width], signs[start : start + width]
            for i in range(len(after)):
                base = _widen(before[i], old_code, old_table)
                step = _widen(after[i], new_code, new_table) - (base if subtract else np.float32(0))
                columns[i] += step if sign[i] > 0 else -step

    compiled: _Folder = _compiled(fold)
    return compiled


def fold_quickly(old: Array | None, new: Array, signs: Array, width: int) -> Array | None:
    """`new - old`, signed and summed to `width` columns in float32. None for dtypes that need NumPy."""
    before = new if old is None else old
    decoding = _decoding(before.dtype, new.dtype)
    if decoding is None:
        return None
    old_code, new_code, tables = decoding
    columns = np.zeros(min(len(new), width), np.float32)
    stored = before.view(_STORED_AS[before.itemsize]), new.view(_STORED_AS[new.itemsize])
    _folder(old_code, new_code)(*stored, old is not None, tables, signs, columns)
    return columns
