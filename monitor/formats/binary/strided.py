"""Row-major values out of storage that is laid out otherwise: transposed, channels-last, sliced or Fortran."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from monitor.diff.tensor import CHUNK, Array, Source, paths_of
from monitor.formats import limits
from monitor.storage.files import Files

Shape = tuple[int, ...]

_WINDOW = 1 << 19  # elements of storage held at once
_GAP_BYTES = 1 << 14  # reading through a gap this wide costs as much as another system call
# A few rows of a transposed matrix touch all of its storage, so many are gathered in one pass.
_BAND = 8 * CHUNK
_SEQUENTIAL_BAND_BYTES = 64 << 20


def row_major(shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def extent(shape: Sequence[int], strides: Sequence[int]) -> int:
    """How many elements of storage a view spans."""
    return 0 if 0 in shape else 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def is_row_major(shape: Sequence[int], strides: Sequence[int]) -> bool:
    expected = 1
    for size, stride in zip(reversed(shape), reversed(strides), strict=True):
        if size != 1 and stride != expected:
            return 0 in shape
        expected *= size
    return True


def view(path: str, storage: Source, shape: Shape, strides: Shape) -> Source:
    if is_row_major(shape, strides):
        return storage
    if storage.sequential:  # each band decodes the storage once more
        size = max(math.prod(shape), extent(shape, strides)) * storage.dtype.itemsize
        limits.REORDERED_BYTES.check(path, size)
    return Strided(storage, shape, strides)


def boxes(shape: Shape, start: int, out: Array) -> Iterator[tuple[Shape, Array]]:
    """Split the flat stretch that `out` stands for into boxes: each one's first index, and its part of `out`."""
    if not shape:
        yield (), out.reshape(())
        return
    steps, done = row_major(shape), 0
    while done < len(out):
        at, left = start + done, len(out) - done
        corner = tuple(at // step % size for step, size in zip(steps, shape, strict=True))
        axis = next(axis for axis, step in enumerate(steps) if at % step == 0 and step <= left)
        count = min(left // steps[axis], shape[axis] - corner[axis])
        yield corner, out[done : done + count * steps[axis]].reshape((1,) * axis + (count, *shape[axis + 1 :]))
        done += count * steps[axis]


def gather(files: Files, storage: Source, offset: int, strides: Shape, out: Array) -> None:
    """Fill the box `out`, whose first element is at `offset`, going through the storage from front to back."""
    if out.flags.c_contiguous and is_row_major(out.shape, strides):
        storage.read(files, offset, out.reshape(-1))
        return
    axis = max(range(out.ndim), key=lambda axis: (out.shape[axis] > 1, strides[axis]))
    count, stride = out.shape[axis], strides[axis]
    row = extent(out.shape, strides) - (count - 1) * stride
    before = (slice(None),) * axis
    if row > _WINDOW:
        for index in range(count):
            gather(files, storage, offset + index * stride, strides, out[(*before, slice(index, index + 1))])
        return
    apart = (stride - row) * out.itemsize > _GAP_BYTES
    pitch = row if apart else stride
    steps = [0 if size == 1 else step * out.itemsize for size, step in zip(out.shape, strides, strict=True)]
    steps[axis] = pitch * out.itemsize
    batch = max(1, _WINDOW // max(pitch, 1))
    for first in range(0, count, batch):
        target = out[(*before, slice(first, first + batch))]
        held = np.empty((target.shape[axis] - 1) * pitch + row, out.dtype)
        if apart:
            for index, line in enumerate(held.reshape(-1, row), first):
                storage.read(files, offset + index * stride, line)
        else:
            storage.read(files, offset + first * stride, held)
        target[...] = np.ndarray(target.shape, out.dtype, held.view(np.uint8), strides=steps)


class _Band:
    start = 0
    values: Array = np.empty(0)

    def close(self) -> None:
        self.values = np.empty(0)


@dataclass(frozen=True, slots=True)
class Strided:
    storage: Source
    shape: Shape
    strides: Shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.storage.dtype

    @property
    def sequential(self) -> bool:
        return self.storage.sequential

    def read(self, files: Files, start: int, out: Array) -> None:
        band = files.resource(self, _Band)
        if not band.start <= start <= band.start + len(band.values) - len(out):
            band.close()
            most = _SEQUENTIAL_BAND_BYTES // self.dtype.itemsize if self.sequential else _BAND
            values = np.empty(min(max(most, len(out)), math.prod(self.shape) - start), self.dtype)
            for corner, box in boxes(self.shape, start, values):
                gather(files, self.storage, offset_of(corner, self.strides), self.strides, box)
            band.start, band.values = start, values
        out[:] = band.values[start - band.start :][: len(out)]

    def paths(self) -> Collection[str] | None:
        return paths_of([self.storage])


def offset_of(index: Sequence[int], strides: Shape) -> int:
    return sum(place * stride for place, stride in zip(index, strides, strict=True))
