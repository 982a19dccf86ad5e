"""When a checkpoint's writer can be taken to have finished."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from monitor.daemon.watch.events import Note
from monitor.naming.file_set import FileSet
from monitor.naming.scan import Candidate

_AFTER_CLOSE = 0.1
_AFTER_LAST_PART = 0.3
_AFTER_INVALID_CLOSE = 5.0
_SECOND = 10**9


@dataclass(frozen=True, slots=True)
class Patience:
    """Seconds of rest that are asked for."""

    quiet: float
    doubtful: float
    open_write: float


@dataclass(slots=True)
class Waiting:
    """A version that a scan has found and that has not been taken. Times are monotonic."""

    candidate: Candidate
    first_seen: float
    since: float
    """When it was last seen to change."""
    at_start: bool = False
    copy: bool = True
    half_replaced: bool = False
    doubtful: bool = False
    """Its structure is invalid or it has holes, as an unfinished file would."""
    closed: bool = False
    """It is one file, and we heard its writer leave it invalid."""
    look_again: float = 0


def rest(waiting: Waiting, notes: Sequence[Note | None], same_clock: bool) -> float:
    """For how long nothing has happened to it."""
    now = time.monotonic()
    rested = now - waiting.since
    if same_clock:
        rested = max(rested, time.time() - waiting.candidate.version.changed_at)
    return min([rested, *(now - note.at for note in notes if note)])


def rest_needed(waiting: Waiting, notes: Sequence[Note | None], patience: Patience) -> float:
    if waiting.half_replaced or any(note and note.writing for note in notes):
        return patience.open_write
    if waiting.doubtful:
        return min(patience.doubtful, _AFTER_INVALID_CLOSE) if waiting.closed else patience.doubtful
    if any(notes):
        return min(patience.quiet, _AFTER_CLOSE if len(notes) == 1 else _AFTER_LAST_PART)
    return patience.quiet


def is_half_replaced(version: FileSet, saved_before: bool) -> bool:
    """Whether a second save is under way beneath the first one's index, which writers replace last."""
    index = next((item for item in version.stats if item.name == version.entry), None)
    parts = [item.modified_ns for item in version.stats if item is not index]
    if index is None or len(parts) < 2 or not index.name.lower().endswith((".json", ".metadata")):
        return False
    # A copy made file by file has its index among its shards too, but all within moments.
    return min(parts) <= index.modified_ns < max(parts) - (0 if saved_before else _SECOND)
