"""What a reader process does: look a checkpoint over, or compare it with its predecessor."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from xxhash import xxh3_64_hexdigest

from monitor.daemon.watch.system import has_holes
from monitor.diff.compare import Comparison, ExecutionOptions, Progress, compare, overall
from monitor.diff.names import rewrapped
from monitor.diff.sketch import SketchSpec
from monitor.diff.tensor import Array, Tensor
from monitor.errors import Changed, CheckpointError, Missing, from_os_error
from monitor.formats.checkpoint import Checkpoint, ReadOptions
from monitor.formats.opening import read_checkpoint
from monitor.naming.file_set import FileSet, FileStat, stat_files
from monitor.storage.files import Files


@dataclass(frozen=True, slots=True)
class Target:
    """A checkpoint's snapshot or, without one, the original for as long as it is unchanged."""

    version: FileSet
    options: ReadOptions
    snapshot: Path | None = None

    @property
    def folder(self) -> Path:
        return self.snapshot or Path(self.version.folder)

    def open(self) -> Checkpoint:
        self.check()
        try:
            if self.version.entry not in {item.name for item in self.version.stats}:
                return read_checkpoint(self.folder, self.options)  # shards without their index: this says so
            options = replace(self.options, links_within=None) if self.snapshot else self.options
            return read_checkpoint(self.folder / self.version.entry, options)
        except CheckpointError:
            self.check()
            raise

    def check(self) -> None:
        if self.snapshot or self.version.is_intact(strictly=False):
            return
        if any(map(os.path.exists, self.version.file_paths())):
            raise Changed(self.version.path)
        raise Missing(self.version.path, "it is gone", "keep more checkpoints")


@dataclass(frozen=True, slots=True)
class Request:
    new: Target
    bases: tuple[Target, ...]
    """The first that can still be read is used."""
    threshold: float
    execution: ExecutionOptions
    sketch: bool = False
    deltas: bool | None = False
    """Whether the file holds a client's update in place of its weights. None asks for a guess."""


@dataclass(frozen=True, slots=True)
class DiffResult:
    format: str
    step: int | None
    comparison: Comparison
    base: int | None
    """Which of the request's bases it was compared with."""
    content: str
    """Tells a new save of the same weights from a touch."""
    fully_read: bool
    has_holes: bool
    delta_vote: int
    base_gone: bool = False
    """Only its snapshot is left."""


def validate(target: Target, progress: Progress) -> tuple[FileStat, ...]:
    """Check the structure, and name the files that a snapshot needs."""
    names = [str(path.relative_to(target.folder)) for path in target.open().files]
    try:
        parts = stat_files(str(target.folder), dict.fromkeys(names))
    except OSError as error:
        raise from_os_error(target.version.path, error) from error
    target.check()
    return parts


def examine(request: Request, progress: Progress) -> DiffResult:
    new = request.new.open()
    for index, base in enumerate(request.bases):
        try:
            reading = _compared(request, new, base.open(), index, progress)
            base.check()
            return replace(reading, base_gone=not base.version.is_intact(strictly=False))
        except CheckpointError:
            # Whose fault it was shows below, if no other base will do either.
            request.new.check()
    return _compared(request, new, None, None, progress)


def _compared(
    request: Request, new: Checkpoint, old: Checkpoint | None, base: int | None, progress: Progress
) -> DiffResult:
    def against(tensors: Mapping[str, Tensor], deltas: bool) -> Comparison:
        sketch = SketchSpec(deltas=deltas) if request.sketch else None
        try:
            return compare(
                tensors,
                new.tensors,
                request.threshold,
                request.execution,
                fingerprint=True,
                sketch=sketch,
                progress=progress,
            )
        finally:
            request.new.check()

    comparison, vote = _as_saved(against, old.tensors if old else None, new.tensors, request.deltas)
    content = (comparison.fingerprint, new.step, new.metadata, request.new.version.size)
    fully_read = all(tensor.source is not None for tensor in new.tensors.values())
    step = new.step if new.step is not None and abs(new.step) < 1 << 62 else None
    holes = any(map(has_holes, request.new.version.file_paths()))
    return DiffResult(
        new.format, step, comparison, base, xxh3_64_hexdigest(ascii(content).encode()), fully_read, holes, vote
    )


def _as_saved(
    against: Callable[[Mapping[str, Tensor], bool], Comparison],
    old: Mapping[str, Tensor] | None,
    new: Mapping[str, Tensor],
    deltas: bool | None,
) -> tuple[Comparison, int]:
    vote = 0
    if not deltas:
        comparison = against(old or {}, False)
        vote = _delta_vote(comparison) if deltas is None else 0
        if vote <= 0:
            return comparison, vote
    # A delta is its own diff. Of the global model only the structure counts, and a delta may leave tensors out.
    like = new if old is None else old
    sent = new.keys() | set(rewrapped(like, new).values())
    zeros = {name: replace(tensor, source=_Zeros()) for name, tensor in like.items() if name in sent}
    return against(zeros, True), vote


def _delta_vote(comparison: Comparison) -> int:
    """Weights lie near the model that they started from; a delta lies nearer to zero. 0 where that cannot be told."""
    trained = [diff for diff in comparison.diffs if diff.old_norm and diff.cosine_similarity is not None]
    whole = overall([diff for diff in trained if not diff.nan_elements])
    if whole.relative_change is None or whole.cosine_similarity is None:
        return 0
    if whole.relative_change < 0.5:
        return -1
    return int(whole.relative_change < 1.5 and abs(whole.cosine_similarity) < 0.5)


@dataclass(frozen=True, slots=True)
class _Zeros:
    sequential = False

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(np.float32)

    def read(self, files: Files, start: int, out: Array) -> None:
        out[:] = 0
