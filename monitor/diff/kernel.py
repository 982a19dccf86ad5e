"""The compiled path: one vectorised pass over every dtype that float32 holds exactly.

A block of 2,048 elements is widened and summed in float32 in a single loop, and the blocks are added in float64.
A block that float32 cannot sum accurately is done again in float64.

All of it is in one file, because numba renews a cached function only when the file that defines it changes.
"""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.extending import intrinsic

from monitor.diff import sums as column
from monitor.diff.tensor import Array

Place = tuple[int, int]
"""A file descriptor and an offset."""
_IN_BUFFER: Place = (-1, 0)

_pread = types.ExternalFunction("pread", types.intp(types.intc, types.uintp, types.intp, types.int64))
_BLOCK = 2048  # equal values all round one way, and twice as many could put a cosine more than 1e-5 off
_READ_BYTES = 256 << 10  # of each side at a time, which is then still in the core's own cache
_F32, _BF16, _F16, _INT8, _UINT8, _E4M3, _E5M2, _TABLE, _EVEN_BF16, _ODD_BF16 = range(10)
_CODES = {
    "float32": _F32,
    "bfloat16": _BF16,
    "float16": _F16,
    "int8": _INT8,
    "uint8": _UINT8,
    "float8_e4m3fn": _E4M3,
    "float8_e5m2": _E5M2,
}
_STORED_AS = {1: np.uint8, 2: np.uint16, 4: np.float32}
_MAGNITUDE, _INFINITY = 0x7FFFFFFF, 0x7F800000
_TINY_SQUARES = 1e-24  # below this, squares that underflowed could matter to their sum

# Reassociation lets sums vectorise. The other fast-math flags would assume that there is no NaN.
# Nothing is allocated, and without numba's runtime no slice of an array has its references counted.
_OPTIONS = {"_nrt": False, "nogil": True, "fastmath": {"reassoc", "contract"}, "error_model": "numpy"}
# Inlined into a caller whose dtype codes are constants, so that no branch on them is left in a loop.
_inlined = njit(forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)


def _compiled(function: Callable[..., Any], **changes: object) -> Any:
    try:
        return njit(cache=True, **_OPTIONS | changes)(function)
    except RuntimeError:  # numba has no folder that it may write to
        return njit(**_OPTIONS | changes)(function)


@intrinsic
def _bits(_context: Any, value: Any) -> Any:
    return types.int32(types.float32), lambda _c, builder, _s, args: builder.bitcast(args[0], ir.IntType(32))


@intrinsic
def _from_bits(_context: Any, value: Any) -> Any:
    return types.float32(types.int32), lambda _c, builder, _s, args: builder.bitcast(args[0], ir.FloatType())


@intrinsic
def _from_half(_context: Any, value: Any) -> Any:
    def generate(_c: Any, builder: Any, _s: Any, args: Any) -> Any:
        return builder.fpext(builder.bitcast(args[0], ir.HalfType()), ir.FloatType())

    return types.float32(types.uint16), generate


@_inlined
def _widen(stored: Any, code: int, table: Array) -> Any:
    """Right for every value but E4M3's NaN, which is quicker to look for apart."""
    if code == _BF16:
        return _from_bits(np.int32(np.uint16(stored) << 16))
    if code == _EVEN_BF16:
        return _from_bits(np.int32(np.uint32(stored) << 16))
    if code == _ODD_BF16:
        return _from_bits(np.int32(np.uint32(stored) & 0xFFFF0000))
    if code == _F16:
        return _from_half(np.uint16(stored))
    if code == _INT8:
        return np.float32(np.int8(stored))
    if code == _E5M2:
        return _from_half(np.uint16(np.uint8(stored) << 8))
    if code == _E4M3:
        # Shifted into a float16, the value is 2**8 too small.
        return _from_half(np.uint16((np.int8(stored) << 7) & 0xBF80)) * np.float32(256)
    if code == _TABLE:
        return table[np.uint8(stored)]
    return np.float32(stored)


@_inlined
def _widened_bits(stored: Any, code: int, table: Array) -> Any:
    if code == _E4M3 and np.uint8(np.uint8(stored) | 0x80) == 0xFF:
        return np.int32(_MAGNITUDE)
    return _bits(_widen(stored, code, table))


@_inlined
def _extremes(values: Array, code: int, table: Array) -> tuple[Any, Any]:
    """The widened bits of the largest and the smallest magnitude. Stored values fit more to a vector."""
    if _BF16 <= code <= _F16:
        half, least_half = np.uint16(0), np.uint16(0x7FFF)
        for i in range(len(values)):
            size16 = np.uint16(np.uint16(values[i]) & 0x7FFF)
            half, least_half = max(half, size16), min(least_half, size16)
        return _widened_bits(half, code, table), _widened_bits(least_half, code, table)
    if _E4M3 <= code <= _E5M2:
        octet, least_octet = np.uint8(0), np.uint8(0x7F)
        for i in range(len(values)):
            size8 = np.uint8(np.uint8(values[i]) & 0x7F)
            octet, least_octet = max(octet, size8), min(least_octet, size8)
        return _widened_bits(octet, code, table), _widened_bits(least_octet, code, table)
    top, least = np.int32(0), np.int32(_MAGNITUDE)
    for i in range(len(values)):
        size = np.int32(_bits(_widen(values[i], code, table)) & _MAGNITUDE)
        top, least = max(top, size), min(least, size)
    return top, least


@_inlined
def _zeros(values: Array, code: int, table: Array) -> Any:
    zeros = np.int32(0)
    for i in range(len(values)):
        zeros = np.int32(zeros + (_widen(values[i], code, table) == 0))
    return zeros


@_inlined
def _add_spread(count: int, mean: float, centred_squares: float, zeros: int, totals: Array) -> None:
    before, gap = totals[column.FINITE], mean - totals[column.MEAN]
    share = count / (before + count)
    totals[column.FINITE] += count
    totals[column.MEAN] += gap * share
    totals[column.CENTRED_SQUARES] += centred_squares + gap * gap * before * share
    totals[column.ZEROS] += zeros


@_compiled
def _add_spread_exactly(values: Array, totals: Array) -> None:
    """Of a block's finite float32 values."""
    count = zeros = np.int32(0)
    total = squares = np.float64(0)
    for i in range(len(values)):
        size = np.int32(_bits(values[i]) & _MAGNITUDE)
        count = np.int32(count + (size < _INFINITY))
        zeros = np.int32(zeros + (size == 0))
        total += np.float64(values[i] if size < _INFINITY else np.float32(0))
    if count:
        mean = total / count
        for i in range(len(values)):
            squares += (np.float64(values[i]) - mean) ** 2 if abs(values[i]) < math.inf else 0.0
        _add_spread(count, mean, squares, zeros, totals)


@_inlined
def _pair_sums(old: Array, new: Array, codes: tuple[int, int], tables: Array, limit: Any) -> tuple[Any, ...]:
    """One more sum in this loop would no longer fit the processor's registers."""
    gaps = gap2 = old2 = new2 = update_dot = total = np.float32(0)
    largest = changed = np.int32(0)
    old_table, new_table = tables[0], tables[1]
    for i in range(len(new)):
        before, after = _widen(old[i], codes[0], old_table), _widen(new[i], codes[1], new_table)
        step = after - before
        # The order of a magnitude's bits is that of its values, with NaN on top.
        bits = np.int32(_bits(step) & _MAGNITUDE)
        largest = max(largest, bits)
        changed = np.int32(changed + (bits > limit))
        gaps += _from_bits(bits)
        gap2 += step * step
        old2 += before * before
        new2 += after * after
        update_dot += before * step
        total += after
    return gaps, gap2, old2, new2, update_dot, total, changed, largest


@_inlined
def _is_at_limit(old: Array, new: Array, codes: tuple[int, int], tables: Array, limit: Any) -> bool:
    """A rounded difference right at the threshold could truly lie on either side of it."""
    nearest, old_table, new_table = np.uint32(2), tables[0], tables[1]
    for i in range(len(new)):
        step = _widen(new[i], codes[1], new_table) - _widen(old[i], codes[0], old_table)
        nearest = min(nearest, np.uint32(np.int32(_bits(step) & _MAGNITUDE) - limit))
    return bool(nearest < 2)


@_inlined
def _add_quickly(old: Array, new: Array, codes: tuple[int, int], tables: Array, below: int, totals: Array) -> Any:
    """Add one block but for its spread, or add nothing. `below` is the bits of the threshold, rounded down.

    Returns the new values' sum, sum of squares and zeros, or else -1 as the last.
    """
    limit, refusal = np.int32(below), (np.float32(0), np.float32(0), np.int32(-1))
    old_table, new_table = tables[0], tables[1]
    if codes[0] == _BF16 and codes[1] == _BF16:  # two to a word, each is widened by one instruction
        if len(new) % 2:
            return refusal
        a = _pair_sums(old.view(np.uint32), new.view(np.uint32), (_EVEN_BF16, _EVEN_BF16), tables, limit)
        b = _pair_sums(old.view(np.uint32), new.view(np.uint32), (_ODD_BF16, _ODD_BF16), tables, limit)
        gaps, gap2, old2, new2, update_dot, total = (
            a[0] + b[0],
            a[1] + b[1],
            a[2] + b[2],
            a[3] + b[3],
            a[4] + b[4],
            a[5] + b[5],
        )
        changed, largest = np.int32(a[6] + b[6]), max(a[7], b[7])
    else:
        gaps, gap2, old2, new2, update_dot, total, changed, largest = _pair_sums(old, new, codes, tables, limit)
    new_largest, new_least = _extremes(new, codes[1], new_table)
    # In most blocks no old value can be the largest so far.
    is_below = 1.001 * (_from_bits(new_largest) + _from_bits(largest)) < totals[column.OLD_MAX]
    is_known = is_below and old2 >= _TINY_SQUARES and codes[0] != _E4M3
    old_largest = np.int32(0) if is_known else _extremes(old, codes[0], old_table)[0]
    if max(old_largest, new_largest, largest) >= _INFINITY or not math.isfinite(gap2 + old2 + new2):
        return refusal
    # Only a difference of at least half the new value can have been rounded.
    if limit and _from_bits(new_least) <= 2.01 * _from_bits(limit) and _is_at_limit(old, new, codes, tables, limit):
        return refusal
    if (
        (gap2 < _TINY_SQUARES and largest)
        or (old2 < _TINY_SQUARES and old_largest)
        or (new2 < _TINY_SQUARES and new_largest)
    ):
        return refusal
    dot = (np.float64(old2) + np.float64(new2) - np.float64(gap2)) / 2
    if gap2 > 3 * min(old2, new2):  # the difference above would lose digits
        direct = np.float32(0)
        for i in range(len(new)):
            direct += _widen(old[i], codes[0], old_table) * _widen(new[i], codes[1], new_table)
        dot = np.float64(direct)
    totals[column.CHANGED] += changed
    totals[column.MAX_GAP] = max(totals[column.MAX_GAP], _from_bits(largest))
    totals[column.GAPS] += gaps
    totals[column.GAP_SQUARES] += gap2
    totals[column.OLD_SQUARES] += old2
    totals[column.NEW_SQUARES] += new2
    totals[column.DOT] += dot
    totals[column.UPDATE_DOT] += update_dot
    totals[column.OLD_MAX] = max(totals[column.OLD_MAX], _from_bits(old_largest))
    totals[column.NEW_MAX] = max(totals[column.NEW_MAX], _from_bits(new_largest))
    return total, new2, _zeros(new, codes[1], new_table) if not new_least else np.int32(0)


@_inlined
def _add_unpaired(
    values: Array,
    others: Array,
    codes: tuple[int, int],
    tables: tuple[Array, Array],
    squares: int,
    largest: int,
    totals: Array,
) -> None:
    """Add the finite values whose counterpart is not finite to the columns `squares` and `largest` of their side."""
    total, top = np.float64(0), np.int32(0)
    for i in range(len(values)):
        size = np.int32(_widened_bits(values[i], codes[0], tables[0]) & _MAGNITUDE)
        other = np.int32(_widened_bits(others[i], codes[1], tables[1]) & _MAGNITUDE)
        alone = size if (size < _INFINITY) & (other >= _INFINITY) else np.int32(0)
        top = max(top, alone)
        total += np.float64(_from_bits(alone)) ** 2
    totals[squares] += total
    totals[largest] = max(totals[largest], _from_bits(top))


@_inlined
def _add_lost(old: Array, code: int, table: Array, totals: Array) -> bool:
    """A quicker `_add_unpaired` for a finite block of which no new value is finite. False if float32 will not do."""
    total, top = np.float32(0), np.int32(0)
    for i in range(len(old)):
        value = _widen(old[i], code, table)
        total += value * value
        top = max(top, np.int32(_bits(value) & _MAGNITUDE))
    if not _TINY_SQUARES < total < math.inf:
        return False
    totals[column.OLD_UNPAIRED_SQUARES] += total
    totals[column.OLD_MAX] = max(totals[column.OLD_MAX], _from_bits(top))
    return True


@_inlined
def _set_aside_nonfinite(
    old: Array, new: Array, codes: tuple[int, int], tables: Array, finite: Array, totals: Array
) -> int:
    """Count the pairs with a non-finite side, and widen the block into `finite` with those pairs as zeros."""
    nans = infs = changes = aside = old_nonfinite = np.int32(0)
    old_table, new_table, old_out, new_out = tables[0], tables[1], finite[0], finite[1]
    for i in range(len(new)):
        before, after = _widened_bits(old[i], codes[0], old_table), _widened_bits(new[i], codes[1], new_table)
        old_size, new_size = np.int32(before & _MAGNITUDE), np.int32(after & _MAGNITUDE)
        unusable = max(old_size, new_size) >= _INFINITY
        differ = (before != after) & (min(old_size, new_size) <= _INFINITY)
        nans = np.int32(nans + (new_size > _INFINITY))
        infs = np.int32(infs + (new_size == _INFINITY))
        changes = np.int32(changes + (unusable & differ))
        aside = np.int32(aside + unusable)
        old_nonfinite = np.int32(old_nonfinite + (old_size >= _INFINITY))
        old_out[i] = _from_bits(np.int32(0) if unusable else before)
        new_out[i] = _from_bits(np.int32(0) if unusable else after)
    totals[column.NANS] += nans
    totals[column.INFS] += infs
    totals[column.NONFINITE_CHANGES] += changes
    totals[column.OLD_NONFINITE] += old_nonfinite
    if aside > old_nonfinite:
        is_all_lost = nans + infs == len(new) and not old_nonfinite
        if not (is_all_lost and _add_lost(old, codes[0], old_table, totals)):
            _add_unpaired(old, new, codes, (old_table, new_table), column.OLD_UNPAIRED_SQUARES, column.OLD_MAX, totals)
    if aside > nans + infs:
        swapped = (codes[1], codes[0])
        _add_unpaired(new, old, swapped, (new_table, old_table), column.NEW_UNPAIRED_SQUARES, column.NEW_MAX, totals)
    return int(aside)


@_compiled
def _add_finite(old: Array, new: Array, tables: Array, threshold: float, below: int, totals: Array) -> None:
    """Add one block of finite float32 values, in float64 if need be. It is compiled once for all dtypes."""
    if _add_quickly(old, new, (_F32, _F32), tables, below, totals)[2] >= 0:
        return
    for i in range(len(new)):
        before, after = np.float64(old[i]), np.float64(new[i])
        gap = abs(after - before)
        totals[column.CHANGED] += gap > threshold
        totals[column.MAX_GAP] = max(totals[column.MAX_GAP], gap)
        totals[column.GAPS] += gap
        totals[column.GAP_SQUARES] += gap * gap
        totals[column.OLD_SQUARES] += before * before
        totals[column.NEW_SQUARES] += after * after
        totals[column.DOT] += before * after
        totals[column.UPDATE_DOT] += before * (after - before)
        totals[column.OLD_MAX] = max(totals[column.OLD_MAX], abs(before))
        totals[column.NEW_MAX] = max(totals[column.NEW_MAX], abs(after))


@_inlined
def _add(
    old: Array, new: Array, codes: tuple[int, int], tables: Array, threshold: float, finite: Array, totals: Array
) -> None:
    """Add a run of blocks. `finite` is room for one block of each side."""
    below = _bits(np.float32(threshold))
    below -= _from_bits(below) > threshold
    had_nonfinite = False
    for start in range(0, len(new), _BLOCK):
        before, after = old[start : start + _BLOCK], new[start : start + _BLOCK]
        finite_before, finite_after, count = finite[0, : len(after)], finite[1, : len(after)], len(after)
        total, squares, zeros, lost = np.float32(0), np.float32(0), np.int32(-1), 0.0
        if not had_nonfinite:  # non-finite values come in runs, so after one such block the try would be wasted
            total, squares, zeros = _add_quickly(before, after, codes, tables, below, totals)
        if zeros < 0:
            lost = -totals[column.NANS] - totals[column.INFS]
            aside = _set_aside_nonfinite(before, after, codes, tables, finite, totals)
            had_nonfinite, lost = aside > 0, lost + totals[column.NANS] + totals[column.INFS]
            if aside < count:
                _add_finite(finite_before, finite_after, tables, threshold, below, totals)
        mean = np.float64(total) / count
        if zeros >= 0 and mean * total <= 0.75 * squares:  # or else the difference would lose digits
            _add_spread(count, mean, squares - mean * total, zeros, totals)
        elif lost < count:
            for i in range(count):
                finite_after[i] = _from_bits(_widened_bits(after[i], codes[1], tables[1]))
            _add_spread_exactly(finite_after, totals)


@_inlined
def _fill(out: Array, place: Place, start: int) -> bool:
    descriptor, offset = place
    if descriptor < 0:
        return True
    return bool(_pread(np.intc(descriptor), out.ctypes.data, out.nbytes, offset + start * out.itemsize) == out.nbytes)


@cache
def _pass(old_code: int, new_code: int) -> Any:
    """The pass for one pair of dtypes. It is compiled on first use and then kept in numba's cache."""

    def run(
        old: Array,
        new: Array,
        places: tuple[Place, Place],
        bounds: Array,
        tables: Array,
        threshold: float,
        finite: Array,
        totals: Array,
    ) -> bool:
        step, fits = min(_READ_BYTES // new.itemsize, len(new)), bounds[-1] - bounds[0] <= len(new)
        for segment in range(len(bounds) - 1):
            for start in range(bounds[segment], bounds[segment + 1], step):
                count = min(step, bounds[segment + 1] - start)
                at = start if places[1][0] < 0 else start - bounds[segment] if fits else 0
                before, after = old[at : at + count], new[at : at + count]
                if not (_fill(after, places[1], start) and _fill(before, places[0], start)):
                    return False
                _add(before, after, (old_code, new_code), tables, threshold, finite, totals[segment])
        return True

    return _compiled(run)


@cache
def _decoding(old: np.dtype[Any], new: np.dtype[Any]) -> tuple[int, int, Array] | None:
    if not all(dtype.name in _CODES or dtype.itemsize == 1 for dtype in (old, new)):
        return None
    tables = np.zeros((2, 256), np.float32)
    for table, dtype in zip(tables, (old, new), strict=True):
        if dtype.name not in _CODES:
            table[:] = np.arange(256, dtype=np.uint8).view(dtype).astype(np.float32)
    return _CODES.get(old.name, _TABLE), _CODES.get(new.name, _TABLE), tables


def quick_pass(
    old: Array, new: Array, threshold: float, places: tuple[Place | None, Place | None] = (None, None)
) -> Callable[[Array, Array], bool] | None:
    """A function of `bounds` and `totals`, or None for dtypes that need NumPy.

    It adds the elements from `bounds[i]` to `bounds[i + 1]` to the row `totals[i]`. With `places` it reads them from
    files through the arrays, where a range that fits is left, and returns False where a read falls short. Threads
    that come back to Python for each read lose a fifth of their time waiting for one another.
    """
    if (decoding := _decoding(old.dtype, new.dtype)) is None:
        return None
    old_code, new_code, tables = decoding
    run, finite = _pass(old_code, new_code), np.empty((2, _BLOCK + 16), np.float32)
    before, after = old.view(_STORED_AS[old.itemsize]), new.view(_STORED_AS[new.itemsize])
    sources, threshold = (places[0] or _IN_BUFFER, places[1] or _IN_BUFFER), float(threshold)
    return lambda bounds, totals: bool(run(before, after, sources, bounds, tables, threshold, finite, totals))


# The sketch's fold, compiled. It adds in the same order as the NumPy one, so the two agree to the bit.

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


# The rows of a matrix. Most differ from zero, and from what they were, at their first value.


@partial(_compiled, nogil=False)  # it is over before another thread could have woken
def probe_rows(old: Array, new: Array, starts: Array, stops: Array, mask: Array, heads: Array, flags: Array) -> None:
    """What `samples.probe_rows` does with NumPy. `heads` starts as zeros."""
    for row in range(len(starts)):
        before, after = old[starts[row] : stops[row]], new[starts[row] : stops[row]]
        some = other = np.uint64(0)
        for i in range(min(len(after), heads.shape[2])):
            heads[row, 0, i], heads[row, 1, i] = before[i], after[i]
            some, other = some | np.uint64(after[i] & mask[0]), other | np.uint64(before[i] ^ after[i])
        for start in range(0, len(after), 256):
            if some and (other or not mask[1]):
                break
            left, right = before[start : start + 256], after[start : start + 256]
            ors = xors = right[0] ^ right[0]
            for i in range(len(right)):
                ors, xors = ors | right[i], xors | left[i] ^ right[i]
            some, other = some | np.uint64(ors & mask[0]), other | np.uint64(xors)
        flags[row, 0], flags[row, 1] = some == 0, other == 0
