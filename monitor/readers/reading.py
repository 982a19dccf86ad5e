"""What a reader process does: validate a checkpoint's structure, or compare it with its predecessor."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from xxhash import xxh3_64_hexdigest

from monitor.diff.compare import Comparison, ExecutionOptions, Progress, compare
from monitor.diff.names import rewrapped
from monitor.diff.sketch import SketchSpec
from monitor.diff.table import DiffTable
from monitor.diff.tensor import Array, Tensor
from monitor.errors import (
    BucketUnavailable,
    Changed,
    CheckpointError,
    Missing,
    ServiceUnavailable,
    from_os_error,
    raise_if_out_of_resources,
)
from monitor.evidence import OptimizerReport, OptimizerStatus, SaveFacts
from monitor.formats.checkpoint import Checkpoint, ReadOptions, ReplicaReport, compare_replicas
from monitor.formats.registry import read_checkpoint
from monitor.readers.facts import read_facts
from monitor.readers.optimizer import has_rested, read_optimizer, states_inside
from monitor.readers.other_models import against_base, second_copies
from monitor.saves.file_set import FileSet, FileStat, Presence, stat_files
from monitor.saves.members import find_save
from monitor.storage.bucket import one_look
from monitor.storage.files import Files, Pace, is_remote, open_for_writing
from monitor.storage.paths import as_path, in_bucket

# Comparing a client's file, which may hold its weights or only their change.


def compare_as_saved(
    against: Callable[[Mapping[str, Tensor], bool], Comparison],
    old: Mapping[str, Tensor] | None,
    new: Mapping[str, Tensor],
    deltas: bool | None,
) -> tuple[Comparison, int]:
    """Compare `new` with `old` or, if it is a delta, with zeros. Where `deltas` is None, also returns a vote."""
    vote = 0
    if not deltas:
        comparison = against(old or {}, False)
        vote = _delta_vote(comparison.diffs) if deltas is None else 0
        if vote <= 0:
            return comparison, vote
    # Of the global model only the structure counts, and a delta may leave tensors out.
    like = new if old is None else old
    sent = new.keys() | set(rewrapped(like, new).values())
    zeros = {name: replace(tensor, source=_Zeros()) for name, tensor in like.items() if name in sent}
    return against(zeros, True), vote


def _delta_vote(table: DiffTable) -> int:
    """-1 for weights, which lie near the model that they started from, 1 for a delta, and 0 where it is unclear."""
    whole = table.take((table.old_norm > 0) & ~np.isnan(table.cosine_similarity) & ~(table.nan_elements > 0)).overall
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

    def paths(self) -> tuple[str, ...]:
        return ()

    def read(self, files: Files, start: int, out: Array) -> None:
        out[:] = 0


MOST_BASES = 3
_LARGEST_STEP = 1 << 62
_WORTH_A_CACHE, _WORTH_A_TENSOR = 16 << 20, 4096
"""Bytes. A disk reads the second while one tensor's entry is parsed, which a copy that was read last is spared."""
_BITS = dict.fromkeys(
    (
        *("max_abs_diff", "mean_abs_diff", "l2_distance", "relative_change", "cosine_similarity", "mean"),
        *("new_norm", "old_norm", "paired_new_norm", "paired_old_norm", "max_abs", "old_max_abs"),
    ),
    24,
) | {"std": 16, "update_cosine": 16, "stable_rank": 6, "lag": 8, "last_update_cosine": 7}
"""The significant bits that evidence keeps."""
_REST_BITS = {"first_moment_norm": 16, "second_moment_root": 16, "moment_ratio": 5, "base_cosine": 20}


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

    def open(self, progress: Progress | None = None, known: Checkpoint | None = None) -> Checkpoint:
        """Raises CheckpointError. `known` is what an earlier call gave."""
        self.require_unchanged()
        if (
            not self.snapshot
            and all(each.name != self.files.entry for each in self.files.stats)
            and self.entry.exists()
        ):
            raise Changed(self.files.path)  # its index has come since its shards were listed
        options = replace(self.options, links_within=None) if self.snapshot else self.options
        try:
            checkpoint = known or read_checkpoint(self.entry, options)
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
class Rest:
    """Asks for all of a save but its weights: optimizer state, counts, log, configuration and files."""

    previous: SaveFacts | None = None
    """Of the stream's last save. The log begins where that one's ended."""
    check_optimizer: bool = True
    expects_optimizer: bool = False
    """Earlier saves had optimizer state, so it is awaited."""
    quiet_seconds: float = 0
    """How long files must have rested before an absent or damaged one is taken as final."""
    base: str | None = None
    """The path or hub address of the model that the run was meant to start from."""
    step: int | None = None
    """By the save's name. It shows a step's folder whose name is unusual."""
    is_alone: bool = False
    """A listing has just shown no other file of it. That spares a folder of many saves another listing."""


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
    rest: Rest | None = None
    last_update: bytes | None = None
    """The `update_sketches` of the first of `bases`."""


@dataclass(frozen=True, slots=True)
class RestRequest:
    target: Target
    table: DiffTable
    rest: Rest
    execution: ExecutionOptions


@dataclass(frozen=True, slots=True)
class RestResult:
    table: DiffTable
    """The request's, with the optimizer's and the base's columns."""
    facts: SaveFacts
    is_pending: bool = False
    """The trainer seems not to have finished writing. Ask again."""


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
    update_sketches: bytes | None = None
    """Kept for a stream's newest save only, and handed back with the next request."""
    facts: SaveFacts = field(default_factory=SaveFacts)
    is_pending: bool = False
    """The trainer seems not to have finished the rest of the save. `read_rest` completes the evidence later."""


def answer_about(request: tuple[Callable[[Path], Any], Path], progress: Progress) -> Any:
    """Answer a scan's question about a file's content."""
    question, path = request
    return question(path)


def validate(target: Target, progress: Progress) -> tuple[FileStat, ...]:
    """Check the structure, and name the files that a snapshot needs."""
    names = [str(path.relative_to(target.folder)) for path in target.open().files]
    try:
        parts = stat_files(str(target.folder), dict.fromkeys(names))
    except OSError as error:
        raise from_os_error(target.files.path, error) from error
    target.require_unchanged()
    return parts


_last: dict[object, Checkpoint] = {}
"""The structure that was read last. It is usually the next request's base, and takes as long to read as to compare."""


def _key(target: Target) -> object:
    return target.files, target.snapshot, target.options


def diff(request: DiffRequest, progress: Progress) -> DiffResult:
    """Compare a checkpoint with the first base that can be read, or with nothing, and read the rest if asked."""
    ways = [(index, way, _last.get(_key(way))) for index, base in enumerate(request.bases) for way in _ways_to(base)]
    _last.clear()
    new = request.new.open(progress)
    result = _diff_weights(request, new, ways, progress)
    _last[_key(request.new)] = new
    if request.rest is None:
        return result
    rest = read_rest(RestRequest(request.new, result.comparison.diffs, request.rest, request.execution), progress, new)
    comparison = replace(result.comparison, diffs=rest.table)
    return replace(result, comparison=comparison, facts=rest.facts, is_pending=rest.is_pending)


Answer = tuple[DiffRequest, DiffResult]


def following(request: DiffRequest, last: DiffRequest, result: DiffResult) -> DiffRequest:
    """A guess at the request for a run's next save, once the one that `last` asked for is its predecessor."""
    bases = replace(last.new, fingerprint=result.comparison.fingerprint), *last.bases
    previous = SaveFacts.from_json(replace(result.facts, log=()).to_json())
    rest = request.rest and replace(request.rest, previous=previous)
    return replace(request, bases=bases[:MOST_BASES], rest=rest, last_update=result.update_sketches)


def diff_in_turn(requests: Sequence[DiffRequest], progress: Progress) -> list[Answer]:
    """Compare saves of one run, each with the one before, up to the first that is not sound and whole.

    Each result comes with what was asked in the end. It holds only if the history then asks for exactly the same.
    """
    answers: list[Answer] = []
    with suppress(CheckpointError):
        for request in requests:
            asked = following(request, *answers[-1]) if answers else request
            if (result := diff(asked, progress)).is_pending or result.base_index != 0:
                break
            answers.append((asked, result))
    return answers


def read_rest(request: RestRequest, progress: Progress, weights: Checkpoint | None = None) -> RestResult:
    """Raises ServiceUnavailable, but no CheckpointError: what cannot be read stays unknown."""
    target = request.target
    # Once the weights are overwritten, the files beside them are those of a later save.
    in_place = target.files.presence().has_same_bytes
    try:
        with one_look(by_listing=True):
            is_left = in_place or target.snapshot
            result = _read_rest(request, weights or target.open(progress), in_place, progress) if is_left else None
    except ServiceUnavailable:
        raise
    except CheckpointError as error:
        result = _unread(request, error.cause)
    except Exception as error:  # an oddity in a log must not cost the judgement of the weights
        if isinstance(error, OSError):
            raise_if_out_of_resources(error)
        result = _unread(request, f"reading it failed ({type(error).__name__}: {error!s:.200})")
    if in_place and not target.files.presence().has_same_bytes:  # look again: at the snapshot, or at nothing
        return read_rest(request, progress, weights if target.snapshot else None)
    return result or RestResult(request.table, SaveFacts())


def _unread(request: RestRequest, reason: str) -> RestResult:
    report = OptimizerReport(OptimizerStatus.UNREADABLE, request.target.files.path, reason)
    return RestResult(request.table, SaveFacts(report if request.rest.check_optimizer else None))


def _read_rest(request: RestRequest, weights: Checkpoint, in_place: bool, progress: Progress) -> RestResult:
    target, rest, table = request.target, request.rest, request.table
    entry = target.files.entry_path if in_place else target.entry
    options = target.options if in_place else replace(target.options, links_within=None)
    quiet_seconds, step = rest.quiet_seconds if in_place else 0, weights.step if rest.step is None else rest.step
    names = [each.name for each in target.files.stats]
    save = find_save(entry, names, step=step, follow_links=True, names=names if rest.is_alone else None)
    reading = None
    if rest.check_optimizer:
        # A full snapshot may lag behind the trainer, so the original is preferred while it is there, unless that
        # would download the weights' file again.
        source = target.entry if in_bucket(entry) else entry
        reading = read_optimizer(
            source,
            options,
            request.execution,
            original=entry if in_place else None,
            save=save,
            weights=weights,
            quiet_seconds=quiet_seconds,
            expected=rest.expects_optimizer and in_place,
            progress=progress,
        )
        table = reading.added_to(table)
    states = reading.states if reading else states_inside(target.entry, replace(options, links_within=None), weights)
    report = reading.report if reading else None
    facts = read_facts(save, options, weights, table, states, report, rest.previous)
    is_awaited = save.lacks or (facts.trainer_step is None and (save.folder / "training_args.bin").exists())
    is_pending = bool(is_awaited) and not has_rested([save.folder], quiet_seconds)
    if report and report.status is OptimizerStatus.CUT_SHORT and report.path:
        is_pending |= in_place and report.path in open_for_writing([str(Path(report.path).parent)])
    if not in_place:  # a copy may lack what the save had
        is_own = report and report.status not in (OptimizerStatus.CUT_SHORT, OptimizerStatus.ABSENT)
        facts = replace(facts, optimizer=report if is_own else None, files=(), lacks=None)
    if is_pending or (report and report.status is OptimizerStatus.PENDING):
        return RestResult(request.table, facts, True)
    copies = second_copies(weights, entry, options, request.execution, progress)
    if any(each.differing for each in copies) and not has_rested([entry.parent], quiet_seconds):
        return RestResult(request.table, facts, True)
    facts = replace(facts, second_copies=copies)
    if rest.base:
        table, base = against_base(weights, table, rest.base, request.execution, progress)
        facts = replace(facts, base=base)
    return RestResult(table.rounded(_REST_BITS), facts)


def _diff_weights(
    request: DiffRequest, new: Checkpoint, ways: Sequence[tuple[int, Target, Checkpoint | None]], progress: Progress
) -> DiffResult:
    for index, base, known in ways:
        try:
            result = _compare(request, new, base.open(progress, known), index, progress)
            base.require_unchanged()
            return result
        except CheckpointError:
            # If the fault was the new file's, it is raised again when that is read alone.
            request.new.require_unchanged()
    return _compare(request, new, None, None, progress)


def _ways_to(base: Target) -> list[Target]:
    """A large original on a local disk goes before its copy, which we have dropped from the page cache."""
    folder, known = base.files.folder, _last.get(_key(base))
    is_large = base.files.size >= _WORTH_A_CACHE + (_WORTH_A_TENSOR * len(known.tensors) if known else 0)
    if base.snapshot and is_large and not (in_bucket(folder) or is_remote(Path(folder))):
        return [replace(base, snapshot=None, fingerprint=None), base]
    return [base]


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
                sample=not request.in_federation,
                last_update=request.last_update if base_index == 0 else None,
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
        comparison=replace(comparison, diffs=comparison.diffs.rounded(_BITS), samples=None, update_sketches=None),
        update_sketches=comparison.update_sketches,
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
