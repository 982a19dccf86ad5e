"""What one watched folder holds, set against what has been taken from it."""

import os
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePath

from monitor.saves.completeness import HABIT, KnownFiles, Waiting, is_half_replaced, is_half_uploaded
from monitor.saves.feed import ChangeFeed
from monitor.saves.file_set import FileSet, same_but_for_mode
from monitor.saves.members import Save
from monitor.saves.scan import Candidate, Parts, Scanner
from monitor.saves.streams import AliasRank, StreamPosition
from monitor.storage.events import Changes, Listener
from monitor.storage.paths import in_bucket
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
    saves: tuple[Save, ...] = ()
    """All its files and those of the saves before it, the oldest first."""


@dataclass(frozen=True, slots=True)
class Regrouped:
    """A stream of the history whose saves have another name or other steps now."""

    old_name: str
    head: Candidate
    """Its newest save, as it is placed now."""


class FileTracker:
    def __init__(self, keep_last: int = 1) -> None:
        self.waiting: dict[str, Waiting] = {}
        self.last_taken: dict[str, LastTaken] = {}
        """By stream."""
        self.last_listed: dict[str, Candidate] = {}
        """By stream: one of its checkpoints, also if it was taken before this process started."""
        self.recorded: dict[str, list[Candidate]] = {}
        """By stream: the newest that had been taken at the last rescan, the oldest first."""
        self._regrouped: dict[tuple[str, int], dict[str, Regrouped]] = {}
        """By each of the new `homes` with its index, and by the new name."""
        self._heads: dict[str, FileSet] = {}
        self._stream_with_head_at: dict[str, str] = {}
        self._taken: dict[str, KnownFiles] = {}
        """By path, as the database spells it. This only saves work; the database decides what is recorded."""
        self._knows_history = False
        self._copied_at_start = max(_COPIED_AT_START, keep_last)

    def know(self, known: Mapping[str, KnownFiles], heads: Mapping[str, FileSet], forget_others: bool) -> None:
        """Take over what the history holds. What this process has taken is newer, unless the history has lost it."""
        self._taken = dict(known) if forget_others else {**known, **self._taken}
        self._knows_history, self._heads = True, dict(heads)
        self._index_heads()
        for path, waiting in self.waiting.items():
            if waiting.half_replaced:
                waiting.half_replaced = self._is_half_replaced(waiting.candidate, self._taken.get(printable(path)))

    def has_taken(self, path: str) -> bool:
        return printable(path) in self._taken

    def is_remnant(self, files: FileSet) -> bool:
        """Whether nothing shows these files to be newer than the save that was taken there, as while it is deleted."""
        if (taken := self._taken.get(printable(files.path))) is None:
            return False
        is_forgotten = not taken.seen_at
        return not files.stats or (bool(taken.signature) and (is_forgotten or files.changed_at <= taken.seen_at))

    def has_stream(self, candidate: Candidate) -> bool:
        """Whether it went into a stream, and was not passed over or forgotten."""
        known = self._taken.get(printable(candidate.files.path))
        return known is not None and known.place is not None

    def mark_known(self, files: FileSet, place: tuple[str, int, int | None] | None = None) -> None:
        self._taken[printable(files.path)] = KnownFiles(files.signature, files.changed_at, place)

    def mark_taken(self, waiting: Waiting, now: float, hole_bytes: int) -> None:
        candidate, stream = waiting.candidate, waiting.candidate.position.stream
        saves = (*waiting.earlier[1 - HABIT :], waiting.save) if waiting.save else ()
        self.waiting.pop(candidate.files.path, None)
        self.mark_known(candidate.files, _place(candidate))
        self.last_taken[stream] = LastTaken(candidate, now, hole_bytes, saves)
        if stream not in self._heads or self._heads[stream].modified_at <= candidate.files.modified_at:
            self._heads[stream], self._stream_with_head_at[candidate.files.path] = candidate.files, stream

    def follow_regrouping(
        self, candidates: Sequence[Candidate], imagine: Callable[[FileSet], Candidate | None] | None
    ) -> None:
        """Note the streams whose newest save now has another stream's name. `imagine` places those that are gone."""
        for candidate in candidates:
            path, stream = candidate.files.path, candidate.position.stream
            old = self._stream_with_head_at.get(path, stream)
            if old != stream and old in self._heads and self._heads[old].path == path:
                self._rename(old, candidate)
        present = {candidate.files.path for candidate in candidates}
        for old, head in list(self._heads.items()) if imagine else ():
            if imagine and head.path not in present and (now := imagine(head)) and now.position.stream != old:
                self._rename(old, now)

    def _rename(self, old: str, now: Candidate) -> None:
        """Of several streams that become one, the last to save goes on."""
        head, new = self._heads.pop(old), now.position.stream
        if new not in self._heads or self._heads[new].modified_at < head.modified_at:
            self._heads[new], self._stream_with_head_at[head.path] = head, new
            for above, home in enumerate(now.position.homes):
                self._regrouped.setdefault((home, above), {})[new] = Regrouped(old, replace(now, files=head))

    def regrouped_near(self, position: StreamPosition) -> list[Regrouped]:
        """Of the streams that one may copy or be copied by, and last of that one. Any thread may ask."""
        home, parent = position.homes
        near = (
            each for key in ((home, 0), (home, 1), (parent, 0)) for each in [*self._regrouped.get(key, {}).values()]
        )
        own = self._regrouped.get((home, 0), {}).get(position.stream)
        return [*(each for each in near if each.head.position.alias_rank != position.alias_rank), *filter(None, [own])]

    def _index_heads(self) -> None:
        self._stream_with_head_at = {head.path: stream for stream, head in self._heads.items()}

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
        self._heads = {stream: head for stream, head in self._heads.items() if stream in streams}
        self._index_heads()
        self.recorded = {}
        for each in newest_of_each_stream((each for each in present if each.files.path not in self.waiting), HABIT):
            self.recorded.setdefault(each.position.stream, []).append(each)

    def observe(
        self,
        candidates: Sequence[Candidate],
        at_start: bool,
        now: float,
        clock: float,
    ) -> list[Waiting]:
        """Note new and changed checkpoints, and return those that were not waiting yet.

        `now` is monotonic, and `clock` the Unix time.
        """
        found = []
        for candidate in candidates:
            files, self.last_listed[candidate.position.stream] = candidate.files, candidate
            taken, before = self._taken.get(printable(files.path)), self.waiting.get(files.path)
            if taken and taken.signature == files.signature and _is_placed_alike(taken, candidate):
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
            self.waiting[files.path].candidate = candidate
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

    def drop_vanished(self, present: Collection[str], was_listed: Callable[[FileSet], bool]) -> list[Waiting]:
        """Stop waiting for what is gone from the folders that were listed, and return it."""
        absent = (waiting for path, waiting in self.waiting.items() if path not in present)
        gone = [waiting for waiting in absent if was_listed(waiting.candidate.files)]
        for waiting in gone:
            del self.waiting[waiting.candidate.files.path]
        return gone


def _place(candidate: Candidate) -> tuple[str, int, int | None]:
    return candidate.position.stream, candidate.position.epoch, candidate.position.step


def _is_placed_alike(taken: KnownFiles, candidate: Candidate) -> bool:
    compared = 1 if candidate.position.step is None else 3
    return taken.place is None or taken.place[:compared] == _place(candidate)[:compared]


def newest_of_each_stream(candidates: Iterable[Candidate], most: int) -> list[Candidate]:
    streams: defaultdict[str, list[Candidate]] = defaultdict(list)
    for candidate in candidates:
        streams[candidate.position.stream].append(candidate)
    return [newest for each in streams.values() for newest in sorted(each, key=lambda c: c.order)[-most:]]


# Checkpoints that a scan or an event showed, and that were gone before they could be taken.

_EVENT_DELAY_SECONDS = 0.5


def lost_checkpoints(
    gone: Sequence[Waiting],
    changes: Changes,
    present: set[str],
    feed: ChangeFeed,
    scanner: Scanner,
    tracker: FileTracker,
) -> list[Candidate]:
    """The numbered checkpoints that came and went. What was renamed, or was never valid, was not one."""
    lost = {
        waiting.candidate.files.path: waiting.candidate
        for waiting in gone
        if not (waiting.incomplete or changes.renamed.intersection(waiting.candidate.files.file_paths()))
    }
    for path in (*(changes.saved - changes.renamed), *_files_of_unseen_folders(changes, tracker)):
        folder, _, name = path.rpartition("/")
        parts = feed.parts_of(folder)
        if parts is not None and (candidate := scanner.imagine(parts, name)):
            lost.setdefault(candidate.files.path, candidate)
    moved = tuple(f"{tree}/" for tree in changes.moved_trees)
    absent = [
        candidate
        for path, candidate in lost.items()
        if candidate.position.alias_rank == AliasRank.NUMBERED
        and not (path in present or f"{path}/".startswith(moved) or scanner.exists(candidate.files))
        and not tracker.is_remnant(candidate.files)
    ]
    renamed = were_renamed([each.files for each in absent], feed.listener)
    return [each for each, was_renamed in zip(absent, renamed, strict=True) if not was_renamed]


def were_renamed(absent: Sequence[FileSet], listener: Listener) -> list[bool]:
    """Which of these live on under another name. A file can be seen to have gone before the event tells why."""
    return listener.await_moves(list(map(_paths_and_folders, absent)), _EVENT_DELAY_SECONDS)


def _paths_and_folders(files: FileSet) -> set[str]:
    return {files.path, str(files.entry_path), *files.file_paths(), *map(str, PurePath(files.entry_path).parents)}


def unseen_folders(changes: Changes) -> list[PurePath]:
    """Folders that were made and deleted between two scans, perhaps before a watch could be set on them."""
    return [PurePath(tree) for tree in changes.created_trees - changes.moved_trees if not os.path.lexists(tree)]


def _files_of_unseen_folders(changes: Changes, tracker: FileTracker) -> Iterator[str]:
    """For a folder like `checkpoint-500`, the file that its sibling `checkpoint-400` suggests that it held."""
    folders = unseen_folders(changes)
    for last in tracker.last_listed.values() if folders else ():
        entry, step = PurePath(last.files.entry_path), last.position.step
        for folder in folders:
            if step is not None and entry.parent.is_relative_to(folder.parent) and entry.parent != folder.parent:
                sibling, *inside = entry.relative_to(folder.parent).parts
                if _without_digits(sibling) == _without_digits(folder.name) and str(step) in sibling:
                    yield str(folder.joinpath(*inside))


def _without_digits(name: str) -> str:
    return "".join(char for char in name if not char.isdigit())


# The limit on streams in one watched folder, which a data set of arrays would otherwise fill with thousands.


@dataclass(frozen=True, slots=True)
class Excess:
    folder: Parts
    """The deepest folder that holds most of the streams."""
    left_out: int

    def message(self, root: Path, limit: int) -> str:
        remedy = (
            f'Add "{"/".join(self.folder)}" to `exclude`' if self.folder else "Narrow it with `include` or `exclude`"
        )
        return (
            f"{root} has more than {limit:,} streams, most of them in "
            f"{root.joinpath(*self.folder)}, and {self.left_out:,} are not recorded. {remedy}, or raise "
            "`max_streams`."
        )


class StreamLimit:
    """Over the limit, new streams are left out in the crowded folder only, so that it cannot displace real runs."""

    def __init__(self, root: Path, limit: int) -> None:
        self._depth, self._limit = len(root.parts), limit
        self._admitted: dict[str, str] = {}
        """The folder of each stream's files."""
        self.excess: Excess | None = None

    def admit(self, candidates: Sequence[Candidate], is_all: bool, is_known: Callable[[str], bool]) -> list[Candidate]:
        """The candidates that may be recorded. `is_all` says that they come from a listing of the whole folder."""
        present = {candidate.position.stream: candidate for candidate in candidates}
        if is_all:
            self._admitted = {stream: folder for stream, folder in self._admitted.items() if stream in present}
            self.excess = None
        new = {stream: each for stream, each in present.items() if stream not in self._admitted}
        if len(self._admitted) + len(new) > self._limit:
            new = self._within_limit(new, {each.position.stream for each in candidates if is_known(each.files.path)})
        self._admitted |= {stream: each.files.folder for stream, each in new.items()}
        return [candidate for candidate in candidates if candidate.position.stream in self._admitted]

    def _within_limit(self, new: dict[str, Candidate], recorded: set[str]) -> dict[str, Candidate]:
        if not new:
            return new
        folders = [*self._admitted.values(), *(each.files.folder for each in new.values())]
        crowded = self.excess.folder if self.excess else _most_crowded(map(self._parts, folders))

        def is_favoured(stream: str) -> bool:
            return stream in recorded or self._parts(new[stream].files.folder)[: len(crowded)] != crowded

        ranked = sorted(new, key=lambda stream: (not is_favoured(stream), -new[stream].files.modified_at))
        room = self._limit - len(self._admitted)
        kept = [stream for at, stream in enumerate(ranked) if at < room + self._limit * is_favoured(stream)]
        if left_out := len(new) - len(kept):
            self.excess = Excess(crowded, max(left_out, self.excess.left_out if self.excess else 0))
        return {stream: new[stream] for stream in kept}

    def _parts(self, folder: str) -> Parts:
        return tuple(folder.rstrip("/").split("/")[self._depth :])


def _most_crowded(folders: Iterable[Parts]) -> Parts:
    counts = Counter(parts[:depth] for parts in folders for depth in range(len(parts) + 1))
    return max((parts for parts, count in counts.items() if 2 * count > counts[()]), key=len)
