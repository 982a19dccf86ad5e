"""What a reader process does: validate a checkpoint's structure, or compare it with its predecessor."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from xxhash import xxh3_64_hexdigest

from monitor.daemon.client_deltas import compare_as_saved
from monitor.diff.compare import Comparison, ExecutionOptions, Progress, compare
from monitor.diff.sketch import SketchSpec
from monitor.diff.tensor import Tensor
from monitor.errors import BucketUnavailable, Changed, CheckpointError, Missing, from_os_error
from monitor.formats.checkpoint import Checkpoint, ReadOptions
from monitor.formats.opening import read_checkpoint
from monitor.formats.replicas import ReplicaReport, compare_replicas
from monitor.naming.file_set import FileSet, FileStat, Presence, stat_files
from monitor.storage.files import Pace
from monitor.storage.paths import as_path

_LARGEST_STEP = 1 << 62


class Touched(Changed):
    """The file's status changed, as by a chmod, while its size and modification time stayed."""


@dataclass(frozen=True, slots=True)
class Target:
    """A checkpoint's snapshot or, without one, its original for as long as that is unchanged."""

    files: FileSet
    options: ReadOptions
    snapshot: Path | None = None
    fingerprint: str | None = None
    """The recorded one. It decides whether an original that was touched since still holds the same weights."""

    @property
    def folder(self) -> Path:
        return self.snapshot or as_path(self.files.folder)

    @property
    def entry(self) -> Path:
        return self.folder / self.files.entry

    def open(self, progress: Progress | None = None) -> Checkpoint:
        """Raises CheckpointError."""
        self.require_unchanged()
        if (
            not self.snapshot
            and all(each.name != self.files.entry for each in self.files.stats)
            and self.entry.exists()
        ):
            raise Changed(self.files.path)  # its index has come since its shards were listed
        options = replace(self.options, links_within=None) if self.snapshot else self.options
        try:
            checkpoint = read_checkpoint(self.entry, options)
            checkpoint.require_readable()
        except CheckpointError:
            self.require_unchanged()
            raise
        if self.fingerprint and not self.snapshot and self.files.presence() is Presence.TOUCHED:
            found = compare({}, checkpoint.tensors, fingerprint=True, progress=progress).fingerprint
            if found != self.fingerprint:
                raise Changed(self.files.path)
        return checkpoint

    def require_unchanged(self) -> None:
        match Presence.SAME if self.snapshot else self.files.presence():
            case Presence.TOUCHED if self.fingerprint is None:
                raise Touched(self.files.path)
            case Presence.CHANGED:
                raise Changed(self.files.path)
            case Presence.GONE:
                raise Missing(self.files.path, "it is gone", "keep more checkpoints")


@dataclass(frozen=True, slots=True)
class DiffRequest:
    new: Target
    bases: tuple[Target, ...]
    """The first that can still be read is used."""
    threshold: float
    execution: ExecutionOptions
    in_federation: bool = False
    deltas: bool | None = False
    """Whether the file holds a client's update in place of its weights. None asks for a guess."""


@dataclass(frozen=True, slots=True)
class DiffResult:
    format: str
    step: int | None
    """The step that the file itself states."""
    comparison: Comparison
    base_index: int | None
    """Which of the request's bases it was compared with."""
    content: str
    """A digest that tells a new save of the same weights from a file that was only touched."""
    metadata: Mapping[str, object]
    """Only for a federation's files."""
    unread_tensors: int = 0
    is_final_rewrite: bool = False
    fully_hashed: bool = True
    """The fingerprint covers every tensor's data, so that an equal one means equal weights."""
    delta_vote: int = 0
    """1 where a client's file looks like a delta, -1 where it looks like weights."""
    trainer_deletes: bool = False
    """The original of a recent predecessor is gone or overwritten."""
    replicas: ReplicaReport | None = None


def validate(target: Target, progress: Progress) -> tuple[FileStat, ...]:
    """Check the structure, and name the files that a snapshot needs."""
    names = [str(path.relative_to(target.folder)) for path in target.open().files]
    try:
        parts = stat_files(str(target.folder), dict.fromkeys(names))
    except OSError as error:
        raise from_os_error(target.files.path, error) from error
    target.require_unchanged()
    return parts


def diff(request: DiffRequest, progress: Progress) -> DiffResult:
    """Compare a checkpoint with the first base that can be read, or with nothing."""
    new = request.new.open(progress)
    for index, base in enumerate(request.bases):
        try:
            result = _compare(request, new, base.open(progress), index, progress)
            base.require_unchanged()
            return result
        except CheckpointError:
            # If the fault was the new file's, it is raised again when that is read alone.
            request.new.require_unchanged()
    return _compare(request, new, None, None, progress)


def _is_deleted(base: Target) -> bool:
    try:
        return not base.files.presence().has_same_bytes
    except BucketUnavailable:
        return False


def _compare(
    request: DiffRequest, new: Checkpoint, old: Checkpoint | None, base_index: int | None, progress: Progress
) -> DiffResult:
    def against(tensors: Mapping[str, Tensor], deltas: bool) -> Comparison:
        try:
            return compare(
                tensors,
                new.tensors,
                request.threshold,
                request.execution,
                fingerprint=True,
                sketch=SketchSpec(deltas=deltas) if request.in_federation else None,
                weight_sketch=True,
                progress=progress,
            )
        finally:
            request.new.require_unchanged()

    comparison, vote = compare_as_saved(against, old.tensors if old else None, new.tensors, request.deltas)
    replicas = compare_replicas(new, Pace(request.execution.bytes_per_second, lambda: progress(0, 1)))
    request.new.require_unchanged()
    content = (comparison.fingerprint, new.step, new.metadata, request.new.files.size)
    unread = new.unread
    return DiffResult(
        format=new.format,
        step=new.step if new.step is not None and abs(new.step) < _LARGEST_STEP else None,
        comparison=comparison,
        base_index=base_index,
        content=xxh3_64_hexdigest(ascii(content).encode()),
        metadata=new.metadata if request.in_federation else {},
        unread_tensors=len(unread),
        is_final_rewrite=new.is_final_rewrite,
        fully_hashed=all(new.tensors[name].source is not None for name in unread if name in new.tensors),
        delta_vote=vote,
        trainer_deletes=any(map(_is_deleted, request.bases)),
        replicas=replicas,
    )
