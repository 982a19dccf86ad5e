"""Says which parts of a watched bucket to list. A bucket has no events, and each listing is paid for."""

import time
from collections.abc import Callable, Iterator
from pathlib import Path

from monitor.config.settings import Folder
from monitor.daemon.watch.completeness import Waiting
from monitor.daemon.watch.events import Changes
from monitor.daemon.watch.feed import ChangeFeed, Mode
from monitor.daemon.watch.finished_folders import Listed, finished_folders
from monitor.daemon.watch.tracker import FileTracker
from monitor.errors import BucketUnavailable
from monitor.naming.scan import Listing, Parts, Scanner

_LEAST_SECONDS_BETWEEN_LISTINGS = 1.0


class BucketFeed(ChangeFeed):
    stalled_after = 600.0
    """Each request has a deadline of its own, and one listing may take many."""

    def __init__(
        self, name: str, scanner: Scanner, folder: Folder, tracker: FileTracker, wake: Callable[[], None], state: Path
    ) -> None:
        super().__init__(name, scanner, False, wake, state)
        self._folder, self._tracker = folder, tracker
        self._listed: dict[Parts, Listed] = {}
        self.same_clock = False

    def check_root(self) -> bool:
        """True until a full listing has succeeded, and again after an outage."""
        return self.mode is not Mode.POLLING

    def note_outage(self, error: BucketUnavailable) -> None:
        if self.outage and str(self.outage) != str(error):
            self.mode = None  # so that the new cause is logged too
        self._set_mode(Mode.ABSENT, str(error))
        super().note_outage(error)

    def list_again(self, folder: str) -> None:
        if (parts := self.parts_of(folder)) is not None:
            self._listed.pop(parts, None)

    def file_clock(self, waiting: Waiting, now: float) -> float | None:
        """An object's time is cut to seconds, and is when its upload began. It only tells what was old at the start."""
        return now - 1 if waiting.at_start else None

    def listings(self, changes: Changes, everything: bool) -> Iterator[Listing]:
        return self._rescan() if everything else self._of_waiting()

    def _rescan(self) -> Iterator[Listing]:
        before, started, known_unreadable = self._listed, time.monotonic(), self._unreadable
        patience = self._folder.open_write_seconds
        finished = finished_folders(before, self._name, self._tracker.waiting, time.time(), patience)

        def remembered(folder: Parts) -> Listing | None:
            is_inside = any(folder[:depth] in finished for depth in range(1, len(folder) + 1))
            return before[folder].listing if is_inside and folder in before else None

        self._scanner.age_memory()
        self._unreadable, after = set(), {}
        for listing in self._scanner.walk(known=remembered):
            old = before.get(listing.folder)
            # It goes into `before` too, so that an outage in a long first scan does not lose what was listed.
            after[listing.folder] = old if old and old.listing is listing else Listed(listing, time.time())
            before[listing.folder] = after[listing.folder]
            yield self._note_if_unreadable(listing, known_unreadable)
        self._listed, self.outage = after, None
        self.coverage.note_gap(time.monotonic(), time.monotonic() - self._rescanned_at)
        self._rescanned_at = started
        self._set_mode(Mode.POLLING, "a bucket has no events")

    def _of_waiting(self) -> Iterator[Listing]:
        """Only a new listing shows that a checkpoint has rested, or that its last part has come."""
        now, pause = time.time(), min(_LEAST_SECONDS_BETWEEN_LISTINGS, self._folder.quiet_seconds / 2)
        young = (
            waiting.candidate.files
            for waiting in self._tracker.waiting.values()
            if not waiting.at_start or now - waiting.candidate.files.changed_at < self._folder.upload_seconds
        )
        for parts in {self.parts_of(files.folder) for files in young}:
            if parts is not None and not (parts in self._listed and 0 <= now - self._listed[parts].at < pause):
                listing = self._scanner.list_folder(parts, is_top=True)
                self._listed[parts] = Listed(listing, time.time())
                yield self._note_if_unreadable(listing, self._unreadable)
