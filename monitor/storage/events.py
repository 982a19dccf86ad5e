"""File events. They say where to look and whether a write is open; what is there is for a scan to say."""

import logging
import os
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from watchdog import events
from watchdog.observers import Observer
from watchdog.observers.api import BaseObserver
from watchdog.observers.inotify import InotifyEmitter, InotifyObserver, InotifyWatchGroup

from monitor.util import logs

# A watchdog observer that leaves out folders.
#
# watchdog watches a tree whole, and the folders of an excluded data set would use up the user's inotify watches. It has
# no hook for that, so one method of its watch group is replaced; a test holds this against the installed version.


@dataclass(eq=False)
class _PruningWatchGroup(InotifyWatchGroup):
    is_watched: Callable[[bytes], bool] = field(default=lambda folder: True, kw_only=True)

    def _add_all_callbacks(self, path: bytes) -> None:
        if path != self.path and not self.is_watched(path):
            return
        self._add_callback(path)
        for parent, names, _ in os.walk(path):
            paths = {name: os.path.join(parent, name) for name in names}  # noqa: PTH118  (pathlib takes no bytes)
            names[:] = [name for name in names if not os.path.islink(paths[name]) and self.is_watched(paths[name])]  # noqa: PTH114
            for name in names:
                self._add_callback(paths[name])


class _PruningEmitter(InotifyEmitter):
    def __init__(self, *args: Any, is_watched: Callable[[bytes], bool], **options: Any) -> None:
        super().__init__(*args, **options)
        self._is_watched = is_watched

    def on_thread_start(self) -> None:
        path, mask = os.fsencode(self.watch.path), self.get_event_mask_from_filter()
        self._inotify = _PruningWatchGroup(self._inotify_fd, path, mask, is_recursive=True, is_watched=self._is_watched)


class PruningObserver(InotifyObserver):
    def __init__(self, is_watched: Callable[[bytes], bool]) -> None:
        super().__init__()
        self._emitter_class = partial(_PruningEmitter, is_watched=is_watched)  # type: ignore[assignment]


# Without opens and read-only closes, which our own reads and a trainer's data loader would raise by the thousand.
_WANTED: list[type[events.FileSystemEvent]] = [
    events.FileCreatedEvent,
    events.FileModifiedEvent,
    events.FileClosedEvent,
    events.FileMovedEvent,
    events.FileDeletedEvent,
    events.DirCreatedEvent,
    events.DirMovedEvent,
    events.DirDeletedEvent,
    events.EventsLostEvent,
]
_TIME_TO_START = 1.0


@dataclass(slots=True)
class FileActivity:
    """What the events say of one file. `at` is the monotonic time of the last."""

    at: float
    writing: bool = False
    saves: int = 0
    """Versions that were finished, by a close after writing or by a rename."""


@dataclass(slots=True)
class Changes:
    """What the events since the last scan ask to be looked at."""

    folders: dict[str, set[str]] = field(default_factory=dict)
    """The names of the files that changed in each."""
    trees: set[str] = field(default_factory=set)
    """Folders that came or went whole."""
    saved: set[str] = field(default_factory=set)
    renamed: set[str] = field(default_factory=set)
    """Files that moved on to another name."""
    moved_trees: set[str] = field(default_factory=set)
    created_trees: set[str] = field(default_factory=set)
    events_lost: bool = False

    def note(self, path: str) -> None:
        folder, _, name = path.rpartition("/")
        self.folders.setdefault(folder, set()).add(name)


class _Departure(NamedTuple):
    """How a file or a folder left its path, and the monotonic time of that."""

    is_move: bool
    at: float


def _stop_observer(observer: BaseObserver) -> None:
    """Remove the watches, and stop the observer a little later.

    watchdog leaks its inotify instance when it is stopped before its first read.
    """
    observer.unschedule_all()
    later = threading.Timer(_TIME_TO_START, observer.stop)
    later.daemon = True
    later.start()


class Listener(events.FileSystemEventHandler):
    """Hears of the files whose paths are `is_wanted`. Only folders that are `is_scanned` get a watch."""

    def __init__(
        self,
        root: Path,
        wake: Callable[[], None],
        ignored: Path,
        is_wanted: Callable[[str], bool],
        is_scanned: Callable[[str], bool] = lambda path: True,
    ) -> None:
        self._is_wanted, self._is_scanned = is_wanted, is_scanned
        self._real_root = str(root)
        self._root, self._wake, self._ignored = str(root), wake, f"{ignored}/"
        self._lock = threading.Condition()
        self._activity: dict[str, FileActivity] = {}
        self._departed: dict[str, _Departure] = {}
        self._changes = Changes()
        self._observer: BaseObserver | None = None

    @property
    def listening(self) -> bool:
        return (
            self._observer is not None
            and self._observer.is_alive()
            and any(each.is_alive() for each in self._observer.emitters)
        )

    def start(self) -> None:
        """Raises OSError where the system has no watches left."""
        self.stop()
        self._real_root = os.path.realpath(self._root)  # a watch on a link would hear only of the link
        self._observer = PruningObserver(self._is_watched)
        try:
            self._observer.start()
            self._observer.schedule(self, self._real_root, recursive=True, event_filter=_WANTED)
        except OSError:
            self.stop()
            raise

    def has_watches_left(self) -> bool:
        """Whether the system grants one more watch. watchdog does not say when a new folder gets none."""
        probe = Observer()
        try:
            probe.start()
            probe.schedule(events.FileSystemEventHandler(), self._real_root, event_filter=[events.DirDeletedEvent])
        except OSError:
            return False
        finally:
            _stop_observer(probe)
        return True

    def stop(self) -> None:
        if self._observer:
            _stop_observer(self._observer)
        self._observer = None
        with self._lock:
            self._activity.clear()
            self._departed.clear()

    def take_changes(self) -> Changes:
        with self._lock:
            changes, self._changes = self._changes, Changes()
        return changes

    def has_changes_in(self, folder: str) -> bool:
        with self._lock:
            return folder in self._changes.folders or any(folder.startswith(tree) for tree in self._changes.trees)

    def await_moves(self, path_sets: Sequence[set[str]], seconds: float) -> list[bool]:
        """Wait until each set has a path that is deleted or moved, and say of which sets one was moved."""
        with self._lock:
            self._lock.wait_for(lambda: all(map(self._departures, path_sets)), seconds if self.listening else 0)
            return [any(each.is_move for each in self._departures(paths)) for paths in path_sets]

    def _departures(self, paths: set[str]) -> list[_Departure]:
        return [self._departed[path] for path in paths if path in self._departed]

    def activity(self, path: str) -> FileActivity | None:
        return self._activity.get(path)

    def forget(self, paths: list[str], before: float) -> None:
        with self._lock:
            for path in paths:
                if (heard := self._activity.get(path)) and heard.at <= before:
                    del self._activity[path]

    def forget_older(self, before: float) -> None:
        with self._lock:
            self._activity = {path: heard for path, heard in self._activity.items() if heard.at > before}
            self._departed = {path: left for path, left in self._departed.items() if left.at > before}

    def dispatch(self, event: events.FileSystemEvent) -> None:
        try:
            with self._lock:
                worth_a_look = self._take(event, self._as_given(event.src_path), self._as_given(event.dest_path))
                self._lock.notify_all()
            if worth_a_look:
                self._wake()
        except Exception:  # one exception would end watchdog's dispatching for good
            logs.event("event_failed", logging.ERROR, traceback=True)

    def _is_watched(self, folder: bytes) -> bool:
        path = self._as_given(folder)
        return not f"{path}/".startswith(self._ignored) and self._is_scanned(path)

    def _as_given(self, path: str | bytes) -> str:
        return os.fsdecode(path).replace(self._real_root, self._root, 1)

    def _take(self, event: events.FileSystemEvent, source: str, target: str) -> bool:
        if source.startswith(self._ignored):
            return False
        if isinstance(event, events.EventsLostEvent):
            self._activity.clear()  # a close may be among the lost
            self._changes.trees.add(self._root)
            self._changes.events_lost = True
            return True
        self._departed.pop(target or source, None)
        if (target or event.event_type == "deleted") and (event.is_directory or self._is_wanted(source)):
            self._departed[source] = _Departure(bool(target), time.monotonic())
        if event.is_directory:
            self._changes.trees.update(filter(None, (source, target)))
            self._changes.moved_trees.update([source] if target else [])
            if isinstance(event, events.DirCreatedEvent | events.DirMovedEvent):
                self._changes.created_trees.add(target or source)
            return True
        if isinstance(event, events.FileMovedEvent):
            before = self._activity.pop(source, None)
            if event.is_synthetic and before is None and self._is_scanned(source.rpartition("/")[0]):
                self._changes.renamed.add(source)
                return True  # it only moved with its folder, which is no save
            if self._is_wanted(source):
                self._changes.renamed.add(source)
                self._changes.note(source)
        path = target or source
        if not self._is_wanted(path):
            return bool(self._changes.renamed)
        heard = self._activity.setdefault(path, FileActivity(time.monotonic()))
        if not isinstance(event, events.FileAttribEvent) and (heard.writing or event.event_type != "closed"):
            heard.at = time.monotonic()
        if isinstance(event, events.FileDeletedEvent):
            heard.writing = False
            if not heard.saves:
                del self._activity[path]
        elif isinstance(event, events.FileMovedEvent) or (isinstance(event, events.FileClosedEvent) and heard.writing):
            heard.writing, heard.saves = False, heard.saves + 1
            self._changes.saved.add(path)
        elif isinstance(event, events.FileModifiedEvent) and not isinstance(event, events.FileAttribEvent):
            if heard.writing:
                return False  # a large save is thousands of these
            heard.writing = True
        elif isinstance(event, events.FileCreatedEvent):
            self._changes.saved.add(path)
        self._changes.note(path)
        return True
