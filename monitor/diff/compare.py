"""Pair two sets of tensors by name, have the pieces run, and turn their sums into results."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from xxhash import xxh3_128

from monitor.diff.names import bare, rewrapped
from monitor.diff.pieces import Executor, Method, Span, cut, default_threads, on_threads
from monitor.diff.results import DEFAULT_THRESHOLD, DiffKind, TensorDiff
from monitor.diff.results import Overall as Overall
from monitor.diff.sketch import SKETCH_SIZE, SketchSpec, Update, is_trainable
from monitor.diff.sums import Sums, bounded, merge
from monitor.diff.table import DiffTable
from monitor.diff.tensor import Array, Tensor

Progress = Callable[[int, int], None]
"""Told the work done and the whole, in one unit."""


@dataclass(frozen=True, slots=True)
class ExecutionOptions:
    """Where and how hard a comparison runs."""

    threads: int | None = None
    bytes_per_second: float | None = None
    executor: Executor | None = None
    compile_from: int = 40_000_000
    """Below this many elements NumPy has finished before numba has loaded."""


@dataclass(frozen=True, slots=True)
class Comparison:
    diffs: DiffTable
    fingerprint: str | None = None
    """Of the new side's names, types, shapes and values, whatever the format or sharding. Only on request."""
    update: Update | None = None
    """Over the trainable tensors that both sides have. Only on request, and None if it is empty or not finite."""
    weight_sketch: Array | None = None


def checked_threshold(threshold: float) -> float:
    if not 0 <= threshold < math.inf:
        raise ValueError(f"the threshold must be a finite number, 0 or more, not {threshold}")
    return threshold


def compare(
    old: Mapping[str, Tensor],
    new: Mapping[str, Tensor],
    threshold: float = DEFAULT_THRESHOLD,
    execution: ExecutionOptions | None = None,
    *,
    fingerprint: bool = False,
    sketch: SketchSpec | None = None,
    weight_sketch: bool = False,
    progress: Progress | None = None,
) -> Comparison:
    execution = execution or ExecutionOptions()
    renamed = rewrapped(old, new)
    pairs = {name: (old.get(renamed.get(name, name)), tensor) for name, tensor in new.items()}
    spans = list(_spans(pairs, sketch))
    work = sum(span.cost for span in spans)
    threads = execution.threads or default_threads()
    rate = execution.bytes_per_second and execution.bytes_per_second / threads
    pieces = cut(spans, Method(checked_threshold(threshold), work >= execution.compile_from, fingerprint, rate, sketch))

    parts: defaultdict[str, list[Sums]] = defaultdict(list)
    digests: defaultdict[str, int] = defaultdict(int)
    sketched = np.zeros(SKETCH_SIZE)
    done, total = 0, sum(span.cost for piece in pieces for span in piece.spans)
    results = execution.executor(pieces) if execution.executor else on_threads(pieces, threads)
    for piece, result in zip(pieces, results, strict=True):
        for span, sums, digest in zip(piece.spans, result.sums, result.digests, strict=True):
            parts[span.name].append(sums)
            digests[span.name] += digest
            done += span.cost
        if result.sketch is not None:
            with np.errstate(all="ignore"):
                sketched += result.sketch
        if progress:
            progress(done, total)

    diffs = [_result(name, before, after, merge(parts[name])) for name, (before, after) in pairs.items()]
    if renamed:
        diffs = [_noted(diff, f"was {renamed[diff.name]}") if diff.name in renamed else diff for diff in diffs]
    for name in old.keys() - new.keys() - set(renamed.values()):
        tensor = old[name]
        diffs.append(TensorDiff(name, DiffKind.REMOVED, tensor.shape, old_dtype=tensor.dtype, note=tensor.undecodable))
    diffs.sort(key=lambda diff: diff.name)
    covered = [part for span in spans if span.sketched for part in parts[span.name]]
    update = _update(sketch, sketched, covered) if sketch else None
    return Comparison(DiffTable.of(diffs), _fingerprint(new, digests) if fingerprint else None, update)


def overall(diffs: Iterable[TensorDiff]) -> Overall:
    return DiffTable.of(diffs).overall


def _comparable(old: Tensor, new: Tensor) -> bool:
    if old.shape != new.shape or old.source is None or new.source is None:
        return False
    if old.undecodable or new.undecodable:
        return bool(old.undecodable and new.undecodable) and (old.dtype, old.length) == (new.dtype, new.length)
    return True


def _spans(pairs: Mapping[str, tuple[Tensor | None, Tensor]], sketch: SketchSpec | None) -> Iterator[Span]:
    for name, (old, new) in pairs.items():
        if new.source is not None:
            before = old if old and _comparable(old, new) else None
            sketched = (
                sketch is not None
                and is_trainable(name, new)
                and (is_trainable(name, before) if before else sketch.deltas)
            )
            yield Span(name, before.source if before else None, new.source, 0, new.length, sketched)


def _update(spec: SketchSpec, sketch: Array, parts: list[Sums]) -> Update | None:
    if not parts or not np.isfinite(sketch).all():
        return None
    sums = merge(parts)
    return Update.of(sums.new_norm if spec.deltas else sums.distance, sketch)


def _relative(sums: Sums) -> float | None:
    return bounded(sums.distance / sums.old_norm) if sums.old_norm else None


def _cosine(sums: Sums) -> float | None:
    return sums.cosine if sums.old_norm and sums.new_norm else None


def _noted(diff: TensorDiff, note: str) -> TensorDiff:
    return replace(diff, note=f"{note}; {diff.note}" if diff.note else note)


def _result(name: str, old: Tensor | None, new: Tensor, sums: Sums) -> TensorDiff:
    known: dict[str, Any] = {"new_shape": new.shape, "new_dtype": new.dtype, "role": new.role}
    if not new.undecodable:
        known.update(nan_elements=sums.nans, inf_elements=sums.infs, new_norm=sums.new_norm, max_abs=sums.new_largest)
    if old is None:
        return TensorDiff(name, DiffKind.ADDED, note=new.undecodable, **known)
    known.update(old_shape=old.shape, old_dtype=old.dtype)
    if old.shape != new.shape:
        return TensorDiff(name, DiffKind.SHAPE_CHANGED, note=new.undecodable, **known)
    reason = new.undecodable or old.undecodable
    if not _comparable(old, new):
        return TensorDiff(name, DiffKind.VALUE_CHANGED, note=f"not compared: {reason}", **known)
    if reason:
        kind = DiffKind.VALUE_CHANGED if sums.max_abs else DiffKind.UNCHANGED
        return TensorDiff(name, kind, note=f"compared by bytes: {reason}", **known)
    return TensorDiff(
        name,
        DiffKind.VALUE_CHANGED if sums.changed else DiffKind.UNCHANGED,
        max_abs_diff=sums.max_abs,
        mean_abs_diff=sums.mean_abs,
        changed_elements=sums.changed,
        l2_distance=sums.distance,
        relative_change=_relative(sums),
        cosine_similarity=_cosine(sums),
        nonfinite_changes=sums.nonfinite_changes,
        old_norm=sums.old_norm,
        old_max_abs=sums.old_largest,
        update_cosine=sums.update_cosine if sums.old_norm and sums.distance else None,
        **known,
    )


def _fingerprint(tensors: Mapping[str, Tensor], digests: Mapping[str, int]) -> str:
    whole = xxh3_128()
    for entry in sorted((bare(name), t.dtype, t.shape, digests.get(name, 0)) for name, t in tensors.items()):
        whole.update(ascii(entry).encode())
    return whole.hexdigest()
