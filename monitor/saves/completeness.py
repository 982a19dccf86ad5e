"""When the writer of a save has finished: with its weights, and then with the files that follow them.

No file is opened here. Events, times, sizes and names decide, and what the run's earlier saves looked like.
"""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from monitor.formats.registry import may_be_part
from monitor.saves.file_set import FileSet, FileStat
from monitor.saves.members import Kind, Member, Save
from monitor.saves.scan import Candidate

if TYPE_CHECKING:  # `doctor` needs no file events
    from monitor.storage.events import FileActivity

_AFTER_CLOSE, _AT_ONCE = 0.1, 0.01
"""A writer may open its file again, or move it."""
_FASTEST_READ = 10e9
"""Bytes a second. A numbered save that changes while it is read is taken again, so that time counts toward its rest.

A file without a step would count as overwritten, and its version as missed."""
_AFTER_LAST_PART = 0.3
_AFTER_INVALID_CLOSE = 5.0
_SECOND = 10**9


@dataclass(frozen=True, slots=True)
class RestTimes:
    """For how many seconds a checkpoint must stay unchanged before it is taken."""

    quiet: float
    """Where nothing is known of its writer."""
    incomplete: float
    """Where it is invalid, or lacks a file."""
    open_write: float
    """Where its writer is known to be at work."""


@dataclass(frozen=True, slots=True)
class KnownFiles:
    """What was last taken at a path."""

    signature: str
    seen_at: float
    place: tuple[str, int, int | None] | None = None
    """The stream that it went to, and its epoch and step there."""


@dataclass(slots=True)
class Waiting:
    """A checkpoint that a scan has found and that has not been taken. Times are monotonic."""

    candidate: Candidate
    first_seen: float
    changed_at: float
    """When a scan last found it changed."""
    at_start: bool = False
    home_id: str | None = None
    """Of the folder in which it was found. By the time that it is lost, another may have that name."""
    copy: bool = True
    """It needs a snapshot. Old checkpoints are read in place."""
    beside: Collection[str] | None = None
    """The other files in its folder that are no checkpoints, if a listing has just shown them."""
    save: Save | None = None
    """All its files at the last look, and when a look last found them changed."""
    save_changed_at: float = 0
    earlier: tuple[Save, ...] = ()
    is_unfinished: bool = False
    """Its weights are whole, and its writer is still at work on the rest."""
    amended: bool = False
    """Its weights have been taken, and other files have come since."""
    half_replaced: bool = False
    incomplete: bool = False
    """It looks as an unfinished checkpoint would: its structure is invalid, or it lacks ranks."""
    closed: bool = False
    """It is one file, and an event said that its writer left it invalid."""
    is_overtaken: bool = False
    """Its stream has a later save, or it is long past, so that its writer has stopped."""
    look_again_at: float = 0


def rested(waiting: Waiting, activity: Sequence["FileActivity | None"], now: float, file_clock: float | None) -> float:
    """For how long nothing has happened to it. `file_clock` is the time by its files' clock, if we share that."""
    seconds = now - waiting.changed_at
    if file_clock is not None:
        seconds = max(seconds, file_clock - waiting.candidate.files.changed_at)
    return min([seconds, *(now - each.at for each in activity if each)])


def rest_needed(waiting: Waiting, activity: Sequence["FileActivity | None"], times: RestTimes) -> float:
    if waiting.half_replaced or any(each and each.writing for each in activity):
        return times.open_write
    if waiting.incomplete and awaits_metadata(waiting.candidate.files) and not waiting.is_overtaken:
        return times.open_write
    if waiting.incomplete:
        return min(times.incomplete, _AFTER_INVALID_CLOSE) if waiting.closed else times.incomplete
    if any(activity):
        reading = 0 if waiting.candidate.position.step is None else waiting.candidate.files.size / _FASTEST_READ
        after_close = max(_AFTER_CLOSE - reading, _AT_ONCE)
        return min(times.quiet, after_close if len(activity) == 1 else _AFTER_LAST_PART)
    return times.quiet


def awaits_metadata(files: FileSet) -> bool:
    """Whether it is an asynchronous save, whose `.metadata` comes only once the training step in hand is over."""
    return files.entry == ".metadata" and all(item.name != files.entry for item in files.stats)


def is_being_written(waiting: Waiting, writing: Collection[str]) -> bool:
    """`writing` are the files that some process holds open for writing."""
    files = waiting.candidate.files
    if any(path in writing for path in files.file_paths()):
        return True
    # The next shard of an unfinished set may be under a temporary name.
    beside = (path.rpartition("/") for path in writing if waiting.incomplete)
    return any(folder == files.path and (may_be_part(name) or name.startswith(".tmp")) for folder, _, name in beside)


def lacks_ranks(candidate: Candidate, last: Candidate | None) -> bool:
    """Whether a set of rank files that does not state its size has fewer than the stream's last."""
    return candidate.open_ended and last is not None and len(candidate.files.stats) < len(last.files.stats)


def has_new_holes(hole_bytes: int, before: int) -> bool:
    """A hole is either data that is still to be written, or zeros on a file system that compresses them, as ZFS."""
    return hole_bytes > before * 1.1  # holes come in whole blocks, so equal zeros make slightly different holes


def is_half_replaced(files: FileSet, taken_at: float | None) -> bool:
    """Whether the parts of two saves lie side by side. `taken_at` is when the last one at this path was complete."""
    index = next((item for item in files.stats if _is_index(item, files)), None)
    parts = [item for item in files.stats if item is not index]
    if len(parts) < 2:
        return False
    if taken_at is not None:
        # Change times cannot be set, so they also show a copy that keeps its source's older modification times.
        is_new = [item.changed_ns / _SECOND > taken_at for item in parts]
        index_came_last = index is not None and index.changed_ns >= max(item.changed_ns for item in parts)
        if any(is_new) and not all(is_new) and not index_came_last:
            return True
    if index is None:
        return False
    # Writers replace the index last. A copy made file by file has it among the shards too, but all within moments.
    modified = [item.modified_ns for item in parts]
    return min(modified) <= index.modified_ns < max(modified) - (_SECOND if taken_at is None else 0)


def _is_index(item: FileStat, files: FileSet) -> bool:
    return item.name == files.entry and item.name.lower().endswith((".json", ".metadata"))


# When a checkpoint in a bucket can be taken to be whole. Each object is, but they arrive singly and in any order.

_MAY_HAVE_PARTS = (".json", ".metadata", ".onnx")


def may_lack_parts(files: FileSet) -> bool:
    """Whether further objects could make it valid."""
    is_one_object = [item.name for item in files.stats] == [files.entry]
    return not is_one_object or files.entry.lower().endswith(_MAY_HAVE_PARTS)


def is_half_uploaded(files: FileSet, taken: KnownFiles | None, taken_files: FileSet | None) -> bool:
    """Whether a new save has replaced only some objects of the one that was `taken` at this path.

    The index tells nothing, since it may come first, last or not at all. `taken_files` are known until a restart.
    """
    if taken is None or not taken.signature or len(files.stats) < 2:
        return False
    if taken_files is not None and taken_files.path == files.path:
        kept = set(taken_files.stats).intersection(files.stats)
    else:
        kept = {item for item in files.stats if item.changed_ns / 1e9 <= taken.seen_at}
    only_grew = replace(files, stats=tuple(item for item in files.stats if item in kept)).signature == taken.signature
    has_old_parts = any(item.name != files.entry or not item.name.endswith((".json", ".metadata")) for item in kept)
    return has_old_parts and len(kept) < len(files.stats) and not only_grew


# The files that follow the weights. `earlier` are the stream's saves before this one, the oldest first.

HABIT = 3
"""How many earlier saves to give: two that show what the run writes, and one to tell their files from older ones."""
_STATE = {Kind.OPTIMIZER: "optimizer state", Kind.SCHEDULER: "scheduler state", Kind.RNG: "random state"}
_ARGUMENTS, _TRAINER_STATE = "training_args.bin", "trainer_state.json"


def shortfall(save: Save, earlier: Sequence[Save], is_newest: bool = True) -> str | None:
    """Why a save whose writer has stopped is not whole.

    One that training went on from is held only to its own names: people delete the optimizer state of old saves.
    """
    if save.lacks or not (is_newest and earlier):
        return save.lacks
    if _trainer_is_midway(save) and _has(earlier[-1], _TRAINER_STATE):
        return f"the Trainer stopped before it wrote {_TRAINER_STATE}"
    if len(earlier) < 2 or _has(save, _TRAINER_STATE):
        return None
    absent = _usual_bytes(earlier).keys() - {member.kind for member in save.members}
    names = " and ".join(name for kind, name in _STATE.items() if kind in absent)
    return f"it lacks the {names} that the saves before it have" if absent else None


def expects_more(save: Save, earlier: Sequence[Save]) -> bool:
    """Whether the writer has yet to write what it usually does."""
    if save.lacks or _trainer_is_midway(save):
        return True
    if save.owns_folder and _has(save, _TRAINER_STATE) and _has(save, _ARGUMENTS):
        return False
    if save.owns_folder and earlier and all(_has(each, _TRAINER_STATE) for each in earlier[-2:]):
        return not _has(save, _TRAINER_STATE)
    written = _written_bytes(save, earlier[-1] if earlier else None)
    return any(written[kind] < 0.9 * size for kind, size in _usual_bytes(earlier).items())


def rest_needed_by_save(save: Save, earlier: Sequence[Save], is_open: bool, times: RestTimes) -> float:
    """For how long none of a save's files must change. `is_open` says that one of them is being written."""
    if is_open:
        return times.open_write
    if expects_more(save, earlier):
        # Ranks may take minutes to gather their optimizer state, during which no file changes.
        return min(max([times.incomplete, *(3 * _writing_seconds(each) for each in earlier)]), times.open_write)
    has_state = any(member.kind in _STATE for member in save.members)
    return min(times.quiet, _AFTER_LAST_PART) if has_state or (save.owns_folder and not earlier) else 0


def has_grown(save: Save, before: Save) -> bool:
    """Whether state has come since the save was taken. A shared file that is rewritten is the next save's."""
    sizes = {member.stat.name: member.stat.size for member in before.members}
    state = (member for member in save.members if member.kind in _STATE or member.stat.name == _TRAINER_STATE)
    return bool(before.lacks and not save.lacks) or any(
        member.stat.size > sizes.get(member.stat.name, -1)
        for member in state
        if member.stat.name not in sizes or (save.owns_folder and member.kind is Kind.OPTIMIZER)
    )


def _has(save: Save, name: str) -> bool:
    return any(member.stat.name == name and member.stat.size for member in save.members)


def _trainer_is_midway(save: Save) -> bool:
    """Hugging Face's Trainer writes the weights, its arguments, optimizer, scheduler and RNG, and its state last."""
    return save.owns_folder and _has(save, _ARGUMENTS) and not _has(save, _TRAINER_STATE)


def _written(save: Save, before: Save | None) -> list[Member]:
    """Its files, less those that are left over from the save before it."""
    old = {member.stat for member in before.members} if before and before.folder == save.folder else set()
    return [member for member in save.members if member.stat not in old]


def _written_bytes(save: Save, before: Save | None) -> Counter[Kind]:
    sizes: Counter[Kind] = Counter()
    for member in _written(save, before):
        sizes[member.kind] += member.stat.size if member.kind in _STATE else 0
    return +sizes


def _usual_bytes(earlier: Sequence[Save]) -> Counter[Kind]:
    """The state that each of the last two saves wrote."""
    written = [_written_bytes(save, before) for save, before in zip(earlier, [None, *earlier], strict=False)][-2:]
    return written[0] & written[-1] if written else Counter()


def _writing_seconds(save: Save) -> float:
    times = [each.stat.modified_ns for each in save.members if each.kind in (Kind.WEIGHTS, *_STATE)]
    return (max(times, default=0) - min(times, default=0)) / _SECOND
