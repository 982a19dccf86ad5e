"""What one watched folder holds, set against what has been taken from it."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from monitor.daemon.watch.completeness import Waiting, is_half_replaced
from monitor.daemon.watch.uploads import is_half_uploaded
from monitor.naming.file_set import FileSet, same_but_for_mode
from monitor.naming.scan import Candidate
from monitor.storage.paths import in_bucket
from monitor.store.checkpoints import KnownFiles
from monitor.util.text import printable

_COPIED_AT_START = 2
"""The newest checkpoint will be a predecessor, and the one before it is the next that a trainer deletes."""
_YOUNG = 120.0


@dataclass(frozen=True, slots=True)
class LastTaken:
    """A stream's last checkpoint that this process has taken."""

    candidate: Candidate
    at: float
    """Monotonic."""
    hole_bytes: int


class FileTracker:
    def __init__(self, keep_last: int = 1) -> None:
        self.waiting: dict[str, Waiting] = {}
        self.last_taken: dict[str, LastTaken] = {}
        """By stream."""
        self.last_listed: dict[str, Candidate] = {}
        """By stream: one of its checkpoints, also if it was taken before this process started."""
        self._taken: dict[str, KnownFiles] = {}
        """By path, as the database spells it. This only saves work; the database decides what is recorded."""
        self._knows_history = False
        self._copied_at_start = max(_COPIED_AT_START, keep_last)

    def know(self, known: Mapping[str, KnownFiles], forget_others: bool) -> None:
        """Take over what the history holds. What this process has taken is newer, unless the history has lost it."""
        self._taken = dict(known) if forget_others else {**known, **self._taken}
        self._knows_history = True
        for path, waiting in self.waiting.items():
            if waiting.half_replaced:
                waiting.half_replaced = self._is_half_replaced(waiting.candidate, self._taken.get(printable(path)))

    def has_taken(self, path: str) -> bool:
        return printable(path) in self._taken

    def mark_known(self, files: FileSet) -> None:
        self._taken[printable(files.path)] = KnownFiles(files.signature, files.changed_at)

    def mark_taken(self, candidate: Candidate, now: float, hole_bytes: int) -> None:
        self.waiting.pop(candidate.files.path, None)
        self.mark_known(candidate.files)
        self.last_taken[candidate.position.stream] = LastTaken(candidate, now, hole_bytes)

    def forget(self, path: str) -> None:
        """Have the next scan treat the path as changed."""
        if known := self._taken.get(printable(path)):
            self._taken[printable(path)] = replace(known, signature="")

    def keep_only(self, present: Collection[Candidate]) -> None:
        """Forget what is gone, so that months of rotated checkpoints do not pile up in memory."""
        paths = (printable(candidate.files.path) for candidate in present)
        self._taken = {path: self._taken[path] for path in paths if path in self._taken}
        streams = {candidate.position.stream for candidate in present}
        self.last_taken = {stream: last for stream, last in self.last_taken.items() if stream in streams}
        self.last_listed = {stream: last for stream, last in self.last_listed.items() if stream in streams}

    def observe(
        self,
        candidates: Sequence[Candidate],
        with_companions: Collection[str],
        at_start: bool,
        now: float,
        clock: float,
    ) -> list[Waiting]:
        """Note new and changed checkpoints, and return those that were not waiting yet.

        `with_companions` are the folders that hold other files too. `now` is monotonic, and `clock` the Unix time.
        """
        found = []
        for candidate in candidates:
            files, self.last_listed[candidate.position.stream] = candidate.files, candidate
            taken, before = self._taken.get(printable(files.path)), self.waiting.get(files.path)
            if taken and taken.signature == files.signature:
                self.waiting.pop(files.path, None)
                continue
            if before is None or before.candidate.files.signature != files.signature:
                is_touched = taken is not None and same_but_for_mode(taken.signature, files.signature)
                is_fresh = before is not None or clock - files.changed_at < _YOUNG
                self.waiting[files.path] = waiting = Waiting(
                    candidate,
                    first_seen=before.first_seen if before else now,
                    changed_at=now,
                    at_start=at_start,
                    copy=is_fresh and not (at_start or is_touched),
                    half_replaced=not is_touched and self._is_half_replaced(candidate, taken),
                )
                found += [] if before else [waiting]
            self.waiting[files.path].has_companions = files.folder in with_companions
        for newest in newest_of_each_stream(candidates, self._copied_at_start) if found else ():
            if newest.files.path in self.waiting:
                self.waiting[newest.files.path].copy = True
        return found

    def _is_half_replaced(self, candidate: Candidate, taken: KnownFiles | None) -> bool:
        if not in_bucket(candidate.files.folder):
            if taken is None:  # while the database is away at the start, any path may have been taken long ago
                return is_half_replaced(candidate.files, None if self._knows_history else 0)
            return is_half_replaced(candidate.files, taken.seen_at)
        last = self.last_taken.get(candidate.position.stream)
        return is_half_uploaded(candidate.files, taken, last.candidate.files if last else None)

    def drop_vanished(self, present: Collection[str], was_listed: Callable[[str], bool]) -> list[Waiting]:
        """Stop waiting for what is gone from the folders that were listed, and return it."""
        absent = (waiting for path, waiting in self.waiting.items() if path not in present)
        gone = [waiting for waiting in absent if was_listed(waiting.candidate.files.folder)]
        for waiting in gone:
            del self.waiting[waiting.candidate.files.path]
        return gone


def newest_of_each_stream(candidates: Iterable[Candidate], most: int) -> list[Candidate]:
    streams: defaultdict[str, list[Candidate]] = defaultdict(list)
    for candidate in candidates:
        streams[candidate.position.stream].append(candidate)
    return [newest for each in streams.values() for newest in sorted(each, key=lambda c: c.order)[-most:]]
