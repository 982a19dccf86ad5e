"""The engine's work as independent, picklable pieces, and the running of one."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from monitor.diff.exact import compare_exactly
from monitor.diff.sketch import SKETCH_SIZE, SketchSpec, sketch_chunk
from monitor.diff.sums import Sums, merge
from monitor.diff.tensor import CHUNK, Array, Contiguous, Source
from monitor.storage.files import Files

PIECE = 16 * CHUNK
SPAN_COST = 4096
"""What starting on a tensor costs, in elements."""

_CACHE_LINE = 64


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


def _split(whole: Span) -> list[Span]:
    if whole.stop <= PIECE or whole.new.sequential or (whole.old is not None and whole.old.sequential):
        return [whole] if whole.stop else []
    return [whole._replace(start=at, stop=min(at + PIECE, whole.stop)) for at in range(0, whole.stop, PIECE)]


def cut(tensors: Iterable[Span], method: Method) -> list[Piece]:
    """Split large tensors and bundle small ones. The cuts do not depend on the executor, so neither do results."""
    pieces: list[Piece] = []
    bundle: list[Span] = []
    cost = 0
    for whole in tensors:
        for span in _split(whole):
            bundle.append(span)
            cost += span.cost
            if cost >= PIECE:
                pieces.append(Piece(tuple(bundle), method))
                bundle, cost = [], 0
    return [*pieces, Piece(tuple(bundle), method)] if bundle else pieces


class _Buffers(threading.local):
    """Each thread's room for a chunk of either side."""

    def __init__(self) -> None:
        # Vector loads that straddle cache lines take twice as long, so the buffers start on one.
        size = 2 * CHUNK * np.dtype(np.complex128).itemsize
        room = np.empty(size + _CACHE_LINE, np.uint8)
        self._sides = room[-room.ctypes.data % _CACHE_LINE :][:size].reshape(2, -1)
        self._of = lru_cache(16)(self._shaped)

    def for_span(self, span: Span, count: int) -> tuple[Array, Array]:
        return self._of(span.old.dtype if span.old else None, span.new.dtype, min(count, CHUNK))

    def _shaped(self, old: np.dtype[Any] | None, new: np.dtype[Any], count: int) -> tuple[Array, Array]:
        after = self._sides[0, : count * new.itemsize].view(new)
        return after if old is None else self._sides[1, : count * old.itemsize].view(old), after


_buffers = _Buffers()


@cache
def _compiled_pass() -> Callable[..., Sums | None]:
    from monitor.diff.kernel import compare_quickly

    return compare_quickly


def _place(files: Files, source: Contiguous | None, start: int) -> tuple[int, int] | None:
    return (files.descriptor(source.path), source.offset + start * source.dtype.itemsize) if source else None


def _straight_from_files(files: Files, span: Span, start: int, count: int, method: Method) -> Sums | None:
    """The compiled pass reads plain data by itself. None where it cannot, or fails; the usual way then says why."""
    old, new = span.old, span.new
    if not (method.compiled and isinstance(new, Contiguous) and (old is None or isinstance(old, Contiguous))):
        return None
    places = _place(files, old, start), _place(files, new, start)
    sums = _compiled_pass()(*_buffers.for_span(span, count), method.threshold, places, count)
    if sums:
        files.pace.spend(count * (new.dtype.itemsize + (old.dtype.itemsize if old else 0)))
    return sums


def _through_sources(files: Files, span: Span, start: int, count: int, method: Method) -> Sums:
    old, new = _buffers.for_span(span, count)
    span.new.read(files, start, new)
    if span.old is not None:
        span.old.read(files, start, old)
    quickly = _compiled_pass()(old, new, method.threshold) if method.compiled else None
    return quickly or compare_exactly(old, new, method.threshold)


def _run_span(files: Files, span: Span, method: Method, sketch: Array) -> tuple[Sums, int]:
    spec = method.sketch if span.sketched else None
    needs_each_chunk = method.fingerprint or spec or method.bytes_per_second
    if not needs_each_chunk and (sums := _straight_from_files(files, span, span.start, span.stop - span.start, method)):
        return sums, 0
    parts, digest = [], 0
    for start in range(span.start, span.stop, CHUNK):
        chunk = files, span, start, min(CHUNK, span.stop - start), method
        parts.append(_straight_from_files(*chunk) or _through_sources(*chunk))
        old, new = _buffers.for_span(span, span.stop - start)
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
    spans = sum(len(piece.spans) for piece in pieces)
    elements = sum(span.stop - span.start for piece in pieces for span in piece.spans)
    # The work on small tensors is mostly Python's, and threads would only get in each other's way.
    if threads == 1 or len(pieces) <= 1 or elements < spans * SPAN_COST:
        yield from map(run_piece, pieces)
        return
    with ThreadPoolExecutor(threads, "diff") as pool:
        yield from pool.map(run_piece, pieces)
