"""Tensors as independent, picklable pieces of work, and the running of one."""

import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache, lru_cache
from importlib import import_module
from itertools import pairwise
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from monitor.diff.samples import Prober, Rows, probe_rows, sample_places
from monitor.diff.sketch import (
    SKETCH_SIZE,
    WEIGHT_SKETCH_SIZE,
    SketchSpec,
    sample_of,
    sketch_chunk,
    weights_of_batch,
    weights_of_span,
)
from monitor.diff.sums import TOTALS, Sums, as_sums, as_sums_rows, can_total, compare_exactly, merge, total_segments
from monitor.diff.tensor import CHUNK, Array, Contiguous, Locations, Source, paths_of
from monitor.storage.bucket import PinnedUrl
from monitor.storage.files import Files, Range

_CACHE_LINE = 64


@dataclass(frozen=True, slots=True)
class Method:
    """How all the pieces of one comparison are run."""

    threshold: float
    compiled: bool
    fingerprint: bool = False
    bytes_per_second: float | None = None
    """For a piece that an executor runs on its own."""
    sketch: SketchSpec | None = None
    sample_size: int = 0
    """How many values are sampled of each tensor. Without any, rows are not looked at either."""


class _Buffers(threading.local):
    """Each thread's room for a chunk of either side."""

    def __init__(self) -> None:
        # Vector loads that straddle cache lines take twice as long, so the buffers start on one.
        size = 2 * CHUNK * np.dtype(np.complex128).itemsize
        room = np.empty(size + _CACHE_LINE, np.uint8)
        self._sides = room[-room.ctypes.data % _CACHE_LINE :][:size].reshape(2, -1)
        self._views = lru_cache(16)(self._make_views)

    def pair(self, old: np.dtype[Any] | None, new: np.dtype[Any], count: int) -> tuple[Array, Array]:
        """Room for `count` elements of each side, up to a chunk. Without an old side, the new one stands for both."""
        return self._views(old, new, min(count, CHUNK))

    def _make_views(self, old: np.dtype[Any] | None, new: np.dtype[Any], count: int) -> tuple[Array, Array]:
        after = self._sides[0, : count * new.itemsize].view(new)
        return after if old is None else self._sides[1, : count * old.itemsize].view(old), after


buffers = _Buffers()


@cache
def kernel() -> ModuleType:
    """The compiled path, loaded on first use, since importing numba takes longer than most comparisons."""
    return import_module("monitor.diff.kernel")


def _total_quickly(old: Array, new: Array, bounds: Array, method: Method) -> Array | None:
    if not (method.compiled and (add := kernel().quick_pass(old, new, method.threshold))):
        return None
    add(bounds, totals := np.zeros((len(bounds) - 1, TOTALS)))
    return totals


def measure(old: Array, new: Array, method: Method) -> Sums:
    totals = _total_quickly(old, new, np.array((0, len(new))), method)
    return compare_exactly(old, new, method.threshold) if totals is None else as_sums(totals[0].tolist(), len(new))


def measure_segments(old: Array, new: Array, bounds: Array, method: Method) -> Array:
    """A row of `Sums` fields for each segment from `bounds[i]` to `bounds[i + 1]`. None of them is empty."""
    totals = _total_quickly(old, new, bounds, method)
    if totals is None and can_total(old.dtype) and can_total(new.dtype):
        totals = total_segments(old, new, bounds, method.threshold)
    if totals is not None:
        return as_sums_rows(totals, np.diff(bounds))
    edges = pairwise(bounds.tolist())
    return np.array([compare_exactly(old[start:stop], new[start:stop], method.threshold) for start, stop in edges])


# Spans of large tensors.

PIECE = 16 * CHUNK
_ENOUGH_PIECES, LONGEST_PIECE = 16, 4 * PIECE
"""Past so many pieces they grow, since each costs Python as much as reading a few chunks."""
SPAN_COST = 4096
"""What starting on a span costs, in elements."""


class Span(NamedTuple):
    """A range of one tensor's elements. Without `old`, the new values are only measured."""

    name: str
    old: Source | None
    new: Source
    start: int
    stop: int
    sketched: bool = False
    """It goes into the sketch of the update."""
    weight_key: int = -1
    """Its key in the sketch of the weights, or -1 to stay out of it."""
    slice_length: int = 0
    """The elements in each slice of the tensor that is measured on its own too, or 0."""
    length: int = 0
    """Of the whole tensor."""
    row_length: int = 0
    """The elements in each of its rows, or 0 if they are not looked at."""
    rank_stride: int = 0
    """Each so many-th row counts toward its stable rank, or none."""

    @property
    def cost(self) -> int:
        return self.stop - self.start + SPAN_COST


class SlicePart(NamedTuple):
    """The statistics of as much of a slice as lies in one chunk."""

    name: str
    number: int
    sums: Sums


class Look(NamedTuple):
    """What was sampled of one span."""

    first: int
    """How many of the tensor's samples lie before the span."""
    samples: Array
    """Of the old side and of the new."""
    rows: Rows | None
    gram: Array | None


@dataclass(slots=True)
class PieceResult:
    sketch: Array = field(compare=False)
    """Of all spans together, like `weight_sketch`. Each is empty if no span goes into it."""
    weight_sketch: Array = field(compare=False)
    sums: list[Sums] = field(default_factory=list)
    """For each span, like `digests`, which are of the new values."""
    digests: list[int] = field(default_factory=list)
    slices: list[SlicePart] = field(default_factory=list)
    looks: list[Look] = field(default_factory=list, compare=False)
    """For each span, if the method samples."""


@dataclass(frozen=True, slots=True)
class Piece:
    spans: tuple[Span, ...]
    method: Method

    @property
    def cost(self) -> int:
        return sum(span.cost for span in self.spans)

    def paths(self) -> Collection[str] | None:
        return paths_of(source for span in self.spans for source in (span.old, span.new) if source is not None)

    def run(self, files: Files) -> PieceResult:
        result = PieceResult(
            np.zeros(SKETCH_SIZE if any(span.sketched for span in self.spans) else 0),
            np.zeros(WEIGHT_SKETCH_SIZE if any(span.weight_key >= 0 for span in self.spans) else 0),
        )
        if any(isinstance(path, PinnedUrl) for path in self.paths() or ()):
            _announce(files, self.spans)
        for span in self.spans:
            _run_span(files, span, self.method, result)
        return result


def cut(tensors: Collection[Span], method: Method) -> list[Piece]:
    """Split large tensors and bundle the others. The cuts do not depend on the executor, so neither do results."""
    pieces: list[Piece] = []
    bundle: list[Span] = []
    # The last bits of a stored update depend on where its tensors are cut.
    times = 1 if method.sketch else sum(whole.stop for whole in tensors) // (_ENOUGH_PIECES * PIECE)
    cost, size = 0, min(PIECE * max(times, 1), LONGEST_PIECE)
    for whole in tensors:
        for span in _split(whole, size):
            bundle.append(span)
            cost += span.cost
            if cost >= size:
                pieces.append(Piece(tuple(bundle), method))
                bundle, cost = [], 0
    return [*pieces, Piece(tuple(bundle), method)] if bundle else pieces


def _split(whole: Span, size: int) -> list[Span]:
    if whole.stop <= size or whole.new.sequential or (whole.old is not None and whole.old.sequential):
        return [whole] if whole.stop else []
    return [whole._replace(start=at, stop=min(at + size, whole.stop)) for at in range(0, whole.stop, size)]


def _announce(files: Files, spans: Iterable[Span]) -> None:
    """Say which ranges of objects the spans will read, so that they are fetched ahead."""
    ranges: defaultdict[tuple[str, str], list[Range]] = defaultdict(list)
    for span in spans:
        for source in filter(None, (span.new, span.old)):
            at = span.start
            while at < span.stop and (run := _locate(files, source, at, span.stop)):
                first, count = run
                if not isinstance(first.path, PinnedUrl):
                    break
                ranges[first.path, first.path.etag].append((first.offset, first.offset + count * first.dtype.itemsize))
                at += count
    for (path, _), wanted in ranges.items():
        files.expect(path, wanted)


def _run_span(files: Files, span: Span, method: Method, result: PieceResult) -> None:
    spec = method.sketch if span.sketched else None
    needs_each_chunk = method.fingerprint or method.bytes_per_second or spec or span.weight_key >= 0
    looking = _Looking(span, method) if method.sample_size else None
    # A stored update's norm is summed chunk by chunk wherever its tensor lies, so that its last bits agree.
    add = None if spec or span.slice_length else _reading_pass(files, span, span.start, span.stop, method)
    totals, step = np.zeros((1, TOTALS)), CHUNK if needs_each_chunk or looking or not add else span.stop - span.start
    parts, digest, samples, count = [], 0, [], 0
    for start in range(span.start, span.stop, step):
        stop = min(start + step, span.stop)
        if add:
            add(start, stop, totals)
        else:
            parts.append(_measure_chunk(files, span, start, stop, method, result.slices))
        if count != stop - start:  # each chunk pushes Python out of the core's cache, so every call here is slow
            old, new = _buffers_for(span, count := stop - start)
            octets = new.view(np.uint8).data
        if method.fingerprint:
            # Seeded by position and added up, so that the way a tensor was cut does not show.
            digest += xxh3_64_intdigest(octets, start)
        if span.weight_key >= 0:
            samples.append(sample_of(new))
        if looking:
            looking.add(start, old, new)
        if spec:
            result.sketch += sketch_chunk(spec, span.name, start, None if spec.deltas else old, new, method.compiled)
    if samples:
        result.weight_sketch += weights_of_span(span.weight_key, span.start, span.stop, samples)
    result.sums.append(as_sums(totals[0].tolist(), span.stop - span.start) if add else merge(parts))
    result.digests.append(digest)
    result.looks += [looking.look()] if looking else []


class _Looking:
    """Gathers a span's samples and rows. Little is done for each chunk, since that holds Python's lock."""

    def __init__(self, span: Span, method: Method) -> None:
        places = sample_places(np.array([span.length]), method.sample_size)[0]
        chunks = np.append(np.arange(span.start, span.stop, CHUNK), span.stop)
        self._span, self._places, self._sampled = span, places % CHUNK, np.searchsorted(places, chunks).tolist()
        self._samples: list[tuple[Array, Array]] = []
        if length := span.row_length:
            rows = np.arange(-(-span.start // length) * length, span.stop, length)
            edges = np.sort(np.concatenate([rows[rows % CHUNK > 0], chunks]))
            self._edges, self._probed = edges[:-1], np.searchsorted(edges, chunks).tolist()
            ranges = edges[:-1] % CHUNK, (edges[1:] - 1) % CHUNK + 1
            self._prober = Prober(*_buffers_for(span, span.stop - span.start), *ranges, _probe(method))

    def add(self, start: int, old: Array, new: Array) -> None:
        number = (start - self._span.start) // CHUNK
        places = self._places[self._sampled[number] : self._sampled[number + 1]]
        self._samples.append((old[places], new[places]))  # `take` would hand Python's lock to another thread
        if self._span.row_length:
            self._prober.probe(self._probed[number], self._probed[number + 1])

    def look(self) -> Look:
        span, rows, gram = self._span, None, None
        samples = _as_samples(*map(np.concatenate, zip(*self._samples, strict=True)))
        if span.row_length:
            rows = self._prober.rows(self._edges // span.row_length)
            if span.rank_stride:
                gram = self._prober.gram(self._edges % (span.row_length * span.rank_stride) == 0)
        return Look(self._sampled[0], samples, rows, gram)


def _probe(method: Method) -> Callable[..., None]:
    probe: Callable[..., None] = kernel().probe_rows if method.compiled else probe_rows
    return probe


def _as_samples(old: Array, new: Array) -> Array:
    return np.array([side.real if side.dtype.kind == "c" else side for side in (old, new)], np.float32)


def _measure_chunk(files: Files, span: Span, start: int, stop: int, method: Method, slices: list[SlicePart]) -> Sums:
    """Read a chunk into the thread's buffers and measure it, and add its part of each slice to `slices`."""
    inner = _slice_bounds(span, start, stop)
    if not inner and (add := _reading_pass(files, span, start, stop, method)):
        add(start, stop, totals := np.zeros((1, TOTALS)))
        parts = [sums := as_sums(totals[0].tolist(), stop - start)]
    else:
        old, new = _read(files, span, start, stop)
        edges = pairwise(at - start for at in (start, *inner, stop))
        parts = [measure(old[low:high], new[low:high], method) for low, high in edges]
        # A stored update's norm must not depend on the slices, even in its last bit.
        sums = measure(old, new, method) if inner and span.sketched else merge(parts)
    if span.slice_length:
        slices += (SlicePart(span.name, *numbered) for numbered in enumerate(parts, start // span.slice_length))
    return sums


def _slice_bounds(span: Span, start: int, stop: int) -> range:
    """Where slices begin, strictly between `start` and `stop`."""
    length = span.slice_length
    return range((start // length + 1) * length, stop, length) if length else range(0)


def _buffers_for(span: Span, count: int) -> tuple[Array, Array]:
    return buffers.pair(None if span.old is None else span.old.dtype, span.new.dtype, count)


def _reading_pass(
    files: Files, span: Span, first: int, last: int, method: Method
) -> Callable[[int, int, Array], None] | None:
    """Adds a range to a row of totals, having the compiled pass read it. None unless the data are plain runs."""
    if not method.compiled or not (new_place := _place(files, span.new, first, last)):
        return None
    old_place = None
    if span.old is not None and not (old_place := _place(files, span.old, first, last)):
        return None
    old, new = _buffers_for(span, last - first)
    run = kernel().quick_pass(old, new, method.threshold, (old_place, new_place))
    width = new.itemsize + (old.itemsize if old_place else 0)

    def add(start: int, stop: int, totals: Array) -> None:
        before = totals.copy()
        if run(np.array((start - first, stop - first)), totals):
            return files.pace.spend((stop - start) * width)
        totals[:] = before
        for at in range(start, stop, CHUNK):  # the usual way says why a read fails, or else succeeds
            sides = _read(files, span, at, min(at + CHUNK, stop))
            kernel().quick_pass(*sides, method.threshold)(np.array((0, len(sides[1]))), totals)
        return None

    return add if run else None


def _read(files: Files, span: Span, start: int, stop: int) -> tuple[Array, Array]:
    old, new = _buffers_for(span, stop - start)
    span.new.read(files, start, new)
    if span.old is not None:
        span.old.read(files, start, old)
    return old, new


def _place(files: Files, source: Source, start: int, stop: int) -> tuple[int, int] | None:
    """The descriptor and offset of the elements from `start` to `stop`, if they lie one after another in one file."""
    run = _locate(files, source, start, stop)
    if run is None or run[1] < stop - start or isinstance(run[0].path, PinnedUrl):
        return None
    return files.descriptor(run[0].path), run[0].offset


def _locate(files: Files, source: Source, start: int, stop: int) -> tuple[Contiguous, int] | None:
    """Where the element `start` lies, and how many of those up to `stop` follow it there."""
    if isinstance(source, Contiguous):
        return Contiguous(source.path, source.offset + start * source.dtype.itemsize, source.dtype), stop - start
    run: tuple[Contiguous, int] | None = source.locate(files, start) if hasattr(source, "locate") else None
    return run and (run[0], min(run[1], stop - start))


# Many small tensors as one piece of work: read into one buffer a side, and measured by one call.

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
    samples: Array | None = None
    rows: Rows | None = None
    """Numbered by the tensor that they belong to."""
    grams: dict[int, Array] = field(default_factory=dict)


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
    row_lengths: Array
    rank_strides: Array
    """Like `row_lengths`, what a `Span` has, for each tensor."""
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
            sketch = weights_of_batch(self.weight_keys, new, self.bounds)
        result = BatchResult(measure_segments(old, new, self.bounds, self.method), digests, sketch)
        return self._with_samples(result, old, new) if self.method.sample_size else result

    def _with_samples(self, result: BatchResult, old: Array, new: Array) -> BatchResult:
        lengths = np.diff(self.bounds)
        places = self.bounds[:-1, None] + sample_places(lengths, self.method.sample_size)
        result = replace(result, samples=_as_samples(old[places], new[places]))
        if not self.row_lengths.any():
            return result
        counts = np.where(self.row_lengths, lengths // np.maximum(self.row_lengths, 1), 0)
        owner, firsts = np.repeat(np.arange(len(counts)), counts), np.cumsum(counts) - counts
        starts = self.bounds[owner] + (np.arange(len(owner)) - firsts[owner]) * self.row_lengths[owner]
        prober = Prober(old, new, starts, starts + self.row_lengths[owner], _probe(self.method))
        prober.probe(0, len(owner))
        grams = {
            at: prober.gram(slice(firsts[at], firsts[at] + counts[at], self.rank_strides[at]))
            for at in np.flatnonzero(self.rank_strides).tolist()
        }
        return replace(result, rows=prober.rows(owner), grams=grams)
