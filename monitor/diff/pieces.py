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
from monitor.diff.tensor import CHUNK, Array, Source

PIECE = 8 * CHUNK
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


def _read(files: Files, source: Source, start: int, count: int, side: int) -> Array:
    if not hasattr(_buffers, "sides"):
        # Vector loads that straddle cache lines take twice as long, so the buffers start on one.
        size = 2 * CHUNK * np.dtype(np.complex128).itemsize
        room = np.empty(size + _CACHE_LINE, np.uint8)
        _buffers.sides = room[-room.ctypes.data % _CACHE_LINE :][:size].reshape(2, -1)
    out: Array = _buffers.sides[side, : count * source.dtype.itemsize].view(source.dtype)
    source.read(files, start, out)
    return out


def _comparer(method: Method) -> Callable[[Array, Array, float], Sums]:
    if not method.compiled:
        return compare_exactly
    from monitor.diff.kernel import compare_quickly

    return lambda old, new, threshold: compare_quickly(old, new, threshold) or compare_exactly(old, new, threshold)


def run_piece(piece: Piece) -> PieceResult:
    method, compare = piece.method, _comparer(piece.method)
    sums, digests = [], []
    spec, sketch = method.sketch, np.zeros(SKETCH_SIZE)
    with Files(method.bytes_per_second) as files:
        for span in piece.spans:
            parts, digest = [], 0
            for start in range(span.start, span.stop, CHUNK):
                count = min(CHUNK, span.stop - start)
                new = _read(files, span.new, start, count, 0)
                if method.fingerprint:
                    # Seeded by position and added up, so that the way a tensor was cut does not show.
                    digest += xxh3_64_intdigest(new.view(np.uint8).data, start)
                old = new if span.old is None else _read(files, span.old, start, count, 1)
                parts.append(compare(old, new, method.threshold))
                if spec and span.sketched:
                    base = None if spec.deltas else old
                    with np.errstate(all="ignore"):
                        sketch += sketch_chunk(spec, span.name, start, base, new, method.compiled)
            sums.append(merge(parts))
            digests.append(digest)
    return PieceResult(tuple(sums), tuple(digests), sketch if spec else None)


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
