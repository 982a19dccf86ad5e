"""Where and how fast the pieces of a comparison run."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import numpy as np

from monitor.diff.batches import Batch, BatchResult
from monitor.diff.pieces import PIECE, SPAN_COST, Piece, PieceResult
from monitor.storage.files import Files, Pace

Work = Piece | Batch
WorkResult = PieceResult | BatchResult
Executor = Callable[[Sequence[Work], Callable[[], None]], Iterable[WorkResult]]
"""Runs `run_piece` on each piece, anywhere, and yields the results in the pieces' order.

It calls its second argument now and then while it waits, so it must have a deadline of its own.
"""
Progress = Callable[[int, int], None]
"""Told the work done and the whole, in one unit. The same figures come again while a slow piece is being read."""


@dataclass(frozen=True, slots=True)
class ExecutionOptions:
    """Where and how hard a comparison runs."""

    threads: int | None = None
    bytes_per_second: float | None = None
    executor: Executor | None = None
    compile_from: int = 40_000_000
    """Below this many elements NumPy has finished before numba has loaded."""


def default_threads() -> int:
    """The cores that this process may use, up to a number past which memory bandwidth is the limit."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, 8)


def run_piece(piece: Work, pace: Pace | None = None) -> WorkResult:
    with Files(pace or Pace(piece.method.bytes_per_second)) as files, np.errstate(all="ignore"):
        return piece.run(files)


def on_threads(pieces: Sequence[Work], threads: int, pace: Pace | None = None) -> Iterator[WorkResult]:
    run = partial(run_piece, pace=pace)
    spans = [span for piece in pieces if isinstance(piece, Piece) for span in piece.spans]
    cost = sum(piece.cost for piece in pieces)
    # The work on short spans is mostly Python's, and threads would only get in each other's way.
    if threads == 1 or len(pieces) <= 1 or cost < max(PIECE, 2 * SPAN_COST * len(spans)):
        yield from map(run, pieces)
        return
    with ThreadPoolExecutor(threads, "diff") as pool:
        yield from pool.map(run, pieces)


def run_all(pieces: Sequence[Work], options: ExecutionOptions, progress: Progress | None) -> Iterator[WorkResult]:
    """Each piece's result, in order. Local threads share one read rate, however many of them find work."""
    done, total, one_at_a_time = 0, sum(piece.cost for piece in pieces), threading.Lock()

    def report() -> None:
        if progress:
            with one_at_a_time:
                progress(done, total)

    if options.executor:
        results = options.executor(pieces, report)
    else:
        results = on_threads(pieces, options.threads or default_threads(), Pace(options.bytes_per_second, report))
    for piece, result in zip(pieces, results, strict=True):
        done += piece.cost
        report()
        yield result
