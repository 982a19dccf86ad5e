"""Checkpoints that a scan or an event showed, and that were gone before they could be taken."""

import os
from collections.abc import Iterator, Sequence
from pathlib import PurePath

from monitor.daemon.watch.completeness import Waiting
from monitor.daemon.watch.events import Changes
from monitor.daemon.watch.feed import ChangeFeed
from monitor.daemon.watch.tracker import FileTracker
from monitor.naming.scan import Candidate, Scanner
from monitor.naming.streams import AliasRank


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
    return [
        candidate
        for path, candidate in lost.items()
        if candidate.position.alias_rank == AliasRank.NUMBERED
        and not (path in present or f"{path}/".startswith(moved) or scanner.exists(candidate.files))
        and (candidate.files.stats or not tracker.has_taken(path))
    ]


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
