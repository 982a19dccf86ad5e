"""A watchdog observer that leaves out folders.

watchdog watches a tree whole, and the folders of an excluded data set would use up the user's inotify watches. It has
no hook for that, so one method of its watch group is replaced; a test holds this against the installed version.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from watchdog.observers.inotify import InotifyEmitter, InotifyObserver, InotifyWatchGroup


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
