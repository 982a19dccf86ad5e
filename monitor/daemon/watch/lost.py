"""Checkpoints that a scan or an event showed, and that were gone before they could be taken."""

import os
from collections.abc import Iterator, Sequence
from pathlib import PurePath

from monitor.daemon.watch.completeness import Waiting
from monitor.daemon.watch.events import Changes, Listener
from monitor.daemon.watch.feed import ChangeFeed, Mode
from monitor.daemon.watch.tracker import FileTracker
from monitor.naming.file_set import FileSet
from monitor.naming.scan import Candidate, Scanner
from monitor.naming.streams import AliasRank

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
        and (candidate.files.stats or not tracker.has_taken(path))
    ]
    return without_late_renames(absent, changes, feed.listener) if absent and feed.mode is Mode.EVENTS else absent


def without_late_renames(absent: Sequence[Candidate], changes: Changes, listener: Listener) -> list[Candidate]:
    """Leave out what turns out to be renamed. A scan can see that a file has gone before the event tells why."""
    paths = {each.files.path: _paths_and_folders(each.files) for each in absent}
    unexplained = {name: each for name, each in paths.items() if not changes.removed(each)}
    moved = dict(zip(unexplained, listener.await_moves([*unexplained.values()], _EVENT_DELAY_SECONDS), strict=True))
    return [each for each in absent if not moved.get(each.files.path)]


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
