"""Many small tensors as one piece of work: read into one buffer a side, and measured by one call."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from monitor.diff import weight_sketch
from monitor.diff.columns import Locations
from monitor.diff.measure import Method, buffers, measure_segments
from monitor.diff.tensor import Array, paths_of
from monitor.storage.files import Files, Range

SMALL = 1 << 14
"""Tensors of up to this many elements are batched. For them, a call from Python costs more than the arithmetic."""
BATCH = 1 << 17
"""The most elements in a batch. It keeps the temporaries small, and cannot exceed CHUNK."""
TENSOR_COST = 64
"""What a tensor costs in a batch, in elements."""


class Side(NamedTuple):
    dtype: np.dtype[Any]
    locations: Locations

    def read(self, files: Files, bounds: Array, out: Array) -> None:
        """Fill `out` with each tensor's values. Neighbours in a file take one read together."""
        where, ends = self.locations, bounds * self.dtype.itemsize
        shift = where.offset - ends[:-1]
        continues = (where.path[1:] == where.path[:-1]) & (shift[1:] == shift[:-1]) & (where.path[1:] >= 0)
        firsts = np.flatnonzero(np.append(True, ~continues))
        edges = pairwise(np.append(bounds[firsts], bounds[-1]).tolist())
        places = zip(firsts.tolist(), where.path[firsts].tolist(), where.offset[firsts].tolist(), edges, strict=True)
        octets, width = out.view(np.uint8).data, self.dtype.itemsize
        for number, name in enumerate(where.paths):
            files.expect(name, self._ranges_in(number, ends))
        for row, path, offset, (start, stop) in places:
            if path < 0:
                where.sources[row].read(files, 0, out[start:stop])
            else:
                files.read_into(where.paths[path], offset, octets[start * width : stop * width])

    def _ranges_in(self, path: int, ends: Array) -> Iterator[Range]:
        """Computed only if somebody iterates, which is not done for a local file."""
        rows = np.flatnonzero(self.locations.path == path)
        starts = self.locations.offset[rows]
        yield from zip(starts.tolist(), (starts + np.diff(ends)[rows]).tolist(), strict=True)


@dataclass(frozen=True, slots=True, eq=False)
class BatchResult:
    sums: Array
    """A row for each tensor, with the fields of `Sums` as columns."""
    digests: list[int]
    weight_sketch: Array
    """Empty if no tensor goes into it."""


@dataclass(frozen=True, slots=True, eq=False)
class Batch:
    """Whole tensors of one pair of dtypes, at most BATCH elements in all. Without `old` they are only measured."""

    rows: Array
    """The tensors' rows in their `Pairing`."""
    old: Side | None
    new: Side
    bounds: Array
    """Tensor `i` is the elements from `bounds[i]` to `bounds[i + 1]`."""
    weight_keys: Array | None
    method: Method

    @property
    def cost(self) -> int:
        return int(self.bounds[-1]) + TENSOR_COST * len(self.rows)

    def paths(self) -> Collection[str] | None:
        sides = [side.locations for side in (self.old, self.new) if side]
        others = paths_of(source for side in sides for source in side.sources.values())
        return None if others is None else {*others, *(path for side in sides for path in side.paths)}

    def run(self, files: Files) -> BatchResult:
        old, new = buffers.pair(self.old.dtype if self.old else None, self.new.dtype, int(self.bounds[-1]))
        self.new.read(files, self.bounds, new)
        if self.old:
            self.old.read(files, self.bounds, old)
        digests = []
        if self.method.fingerprint:
            octets = new.view(np.uint8).data
            ends = (self.bounds * new.itemsize).tolist()
            digests = [xxh3_64_intdigest(octets[start:stop]) for start, stop in pairwise(ends)]
        sketch = np.zeros(0)
        if self.weight_keys is not None and self.weight_keys.max() >= 0:
            sketch = weight_sketch.of_batch(self.weight_keys, new, self.bounds)
        return BatchResult(measure_segments(old, new, self.bounds, self.method), digests, sketch)
