"""The engine's work as independent, picklable pieces, and the running of one."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from monitor.diff.exact import compare_exactly
from monitor.diff.files import Files
from monitor.diff.sketch import SKETCH_SIZE, SketchSpec, sketch_chunk
from monitor.diff.sums import Sums, merge
from monitor.diff.tensor import CHUNK, Array, Contiguous, Source

PIECE = 16 * CHUNK
SPAN_COST = 4096
"""What starting on a tensor costs, in elements."""

_CACHE_LINE = 64
_buffers = threading.local()


class Span(NamedTuple):
    """A stretch of one tensor. Without `old`, the new values are only measured."""

    name: str
    old: Source | None
    new: Source
    start: int
    stop: int
    sketched: bool = False

    @property
    def cost(self) -> int:
        return self.stop - self.start + SPAN_COST


@dataclass(frozen=True, slots=True)
class Method:
    threshold: float
    compiled: bool
    fingerprint: bool = False
    bytes_per_second: float | None = None
    sketch: SketchSpec | None = None


@dataclass(frozen=True, slots=True)
class Piece:
    spans: tuple[Span, ...]
    method: Method


@dataclass(frozen=True, slots=True)
class PieceResult:
    """Statistics, and a digest of the new values, for each span."""

    sums: tuple[Sums, ...]
    digests: tuple[int, ...]
    sketch: Array | None = None
    """Of all sketched spans together."""


Executor = Callable[[Sequence[Piece]], Iterable[PieceResult]]
"""Runs `run_piece` on each piece, anywhere, and yields the results in the pieces' order."""


def cut(tensors: Iterable[Span], method: Method) -> list[Piece]:
    """Split large tensors and bundle small ones. The cuts do not depend on the executor, so neither do results."""
    pieces: list[Piece] = []
    bundle: list[Span] = []
    cost = 0
    for whole in tensors:
        sequential = whole.new.sequential or (whole.old is not None and whole.old.sequential)
        stride = max(whole.stop, 1) if sequential else PIECE
        for start in range(0, whole.stop, stride):
            span = Span(whole.name, whole.old, whole.new, start, min(start + stride, whole.stop), whole.sketched)
            bundle.append(span)
            cost += span.cost
            if cost >= PIECE:
                pieces.append(Piece(tuple(bundle), method))
                bundle, cost = [], 0
    return [*pieces, Piece(tuple(bundle), method)] if bundle else pieces


def _buffer(source: Source, count: int, side: int) -> Array:
    if not hasattr(_buffers, "sides"):
        # Vector loads that straddle cache lines take twice as long, so the buffers start on one.
        size = 2 * CHUNK * np.dtype(np.complex128).itemsize
        room = np.empty(size + _CACHE_LINE, np.uint8)
        _buffers.sides = room[-room.ctypes.data % _CACHE_LINE :][:size].reshape(2, -1)
    out: Array = _buffers.sides[side, : min(count, CHUNK) * source.dtype.itemsize].view(source.dtype)
    return out


def _buffers_for(span: Span, count: int) -> tuple[Array, Array]:
    new = _buffer(span.new, count, 0)
    return new if span.old is None else _buffer(span.old, count, 1), new


def _straight_from_files(files: Files, span: Span, start: int, count: int, method: Method) -> Sums | None:
    """The compiled pass reads plain data by itself. None where it cannot, or fails; the usual way then says why."""
    if not (method.compiled and isinstance(span.new, Contiguous) and isinstance(span.old, Contiguous | None)):
        return None
    from monitor.diff.kernel import IN_BUFFER, compare_quickly

    sides = span.old, span.new
    old, new = ((files.descriptor(s.path), s.offset + start * s.dtype.itemsize) if s else IN_BUFFER for s in sides)
    sums = compare_quickly(*_buffers_for(span, count), method.threshold, (old, new), count)
    if sums:
        files.pace.spend(sum(count * side.dtype.itemsize for side in sides if side))
    return sums


def _through_sources(files: Files, span: Span, start: int, count: int, method: Method) -> Sums:
    old, new = _buffers_for(span, count)
    span.new.read(files, start, new)
    if span.old is not None:
        span.old.read(files, start, old)
    if method.compiled:
        from monitor.diff.kernel import compare_quickly

        if sums := compare_quickly(old, new, method.threshold):
            return sums
    return compare_exactly(old, new, method.threshold)


def _run_span(files: Files, span: Span, method: Method, sketch: Array) -> tuple[Sums, int]:
    spec = method.sketch if span.sketched else None
    needs_each_chunk = method.fingerprint or spec or method.bytes_per_second
    if not needs_each_chunk and (sums := _straight_from_files(files, span, span.start, span.stop - span.start, method)):
        return sums, 0
    parts, digest = [], 0
    for start in range(span.start, span.stop, CHUNK):
        chunk = files, span, start, min(CHUNK, span.stop - start), method
        parts.append(_straight_from_files(*chunk) or _through_sources(*chunk))
        old, new = _buffers_for(span, span.stop - start)
        if method.fingerprint:
            # Seeded by position and added up, so that the way a tensor was cut does not show.
            digest += xxh3_64_intdigest(new.view(np.uint8).data, start)
        if spec:
            with np.errstate(all="ignore"):
                sketch += sketch_chunk(spec, span.name, start, None if spec.deltas else old, new, method.compiled)
    return merge(parts), digest


def run_piece(piece: Piece) -> PieceResult:
    method, sketch = piece.method, np.zeros(SKETCH_SIZE)
    with Files(method.bytes_per_second) as files:
        sums, digests = zip(*(_run_span(files, span, method, sketch) for span in piece.spans), strict=True)
    return PieceResult(sums, digests, sketch if method.sketch else None)


def default_threads() -> int:
    """The cores that this process may use, up to a number past which memory bandwidth is the limit."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, 8)


def on_threads(pieces: Sequence[Piece], threads: int) -> Iterator[PieceResult]:
    if threads == 1 or len(pieces) <= 1:
        yield from map(run_piece, pieces)
        return
    with ThreadPoolExecutor(threads, "diff") as pool:
        yield from pool.map(run_piece, pieces)
