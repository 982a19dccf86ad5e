"""What one watched folder holds, set against what has been taken from it."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from monitor.daemon.watch.completeness import Waiting, is_half_replaced
from monitor.naming.file_set import same_but_for_mode
from monitor.naming.scan import Candidate
from monitor.util.text import printable

_COPIED_AT_START = 2
"""The newest checkpoint will be a predecessor, and the one before it is the next that a trainer deletes."""
_YOUNG = 120.0


class FileTracker:
    def __init__(self) -> None:
        self.waiting: dict[str, Waiting] = {}
        self._taken: dict[str, str] = {}
        """Signatures by path as the database spells it. It saves work; the database has the last word."""

    def know(self, signatures: dict[str, str]) -> None:
        self._taken.update(signatures)

    def has_taken(self, path: str) -> bool:
        return printable(path) in self._taken

    def mark_taken(self, candidate: Candidate) -> None:
        self.waiting.pop(candidate.version.path, None)
        self._taken[printable(candidate.version.path)] = candidate.version.signature

    def forget(self, path: str) -> None:
        if self.has_taken(path):
            self._taken[printable(path)] = ""

    def keep_only(self, paths: Iterable[str]) -> None:
        """Months of rotated checkpoints must not pile up in memory."""
        self._taken = {key: self._taken[key] for key in map(printable, paths) if key in self._taken}

    def observe(self, candidates: Sequence[Candidate], at_start: bool) -> list[Waiting]:
        """Note new and changed versions. Returns those that were not waiting yet."""
        now, found = time.monotonic(), []
        for candidate in candidates:
            version = candidate.version
            taken, before = self._taken.get(printable(version.path)), self.waiting.get(version.path)
            if taken == version.signature:
                self.waiting.pop(version.path, None)
            elif before is None or before.candidate.version.signature != version.signature:
                touched = bool(taken) and same_but_for_mode(taken or "", version.signature)
                self.waiting[version.path] = waiting = Waiting(
                    candidate,
                    first_seen=before.first_seen if before else now,
                    since=now,
                    at_start=at_start,
                    copy=not (at_start or touched)
                    and (before is not None or time.time() - version.changed_at < _YOUNG),
                    half_replaced=is_half_replaced(version, saved_before=taken is not None),
                )
                found += [] if before else [waiting]
        if found:
            for newest in newest_of_each_stream(candidates, _COPIED_AT_START):
                if newest.version.path in self.waiting:
                    self.waiting[newest.version.path].copy = True
        return found

    def drop_vanished(self, present: set[str], was_listed: Callable[[str], bool]) -> list[Waiting]:
        gone = [w for path, w in self.waiting.items() if path not in present and was_listed(w.candidate.version.folder)]
        for waiting in gone:
            del self.waiting[waiting.candidate.version.path]
        return gone


def newest_of_each_stream(candidates: Iterable[Candidate], most: int) -> list[Candidate]:
    streams: defaultdict[str, list[Candidate]] = defaultdict(list)
    for candidate in candidates:
        streams[candidate.place.stream].append(candidate)
    return [newest for each in streams.values() for newest in sorted(each, key=lambda c: c.order)[-most:]]
