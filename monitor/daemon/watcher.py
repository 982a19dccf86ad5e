"""One watched folder: scans it when events or the clock say so, and hands what it finds to its `Enqueuer`.

It never uses the database and never waits for a comparison. A folder that hangs stops only its own watcher.
Start reading at `FolderWatcher._run`.
"""

import logging
import queue
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from monitor.copies.keeper import Keeper
from monitor.copies.store import Manifest
from monitor.daemon.backlog import Backlog
from monitor.daemon.enqueuer import Enqueuer
from monitor.daemon.inspector import Inspector
from monitor.daemon.state import StateFolder
from monitor.daemon.supervisor import Supervisor
from monitor.errors import BucketUnavailable, ServiceUnavailable
from monitor.history.job import GONE, Job
from monitor.readers.pool import ReaderPool
from monitor.saves.completeness import KnownFiles, RestTimes, Waiting
from monitor.saves.feed import BucketFeed, ChangeFeed, Mode
from monitor.saves.file_set import FileSet, same_but_for_mode
from monitor.saves.overlooked import overlooked
from monitor.saves.scan import Candidate, Listing, Scanner
from monitor.saves.streams import StreamPosition
from monitor.saves.tracker import (
    FileTracker,
    Regrouped,
    StreamLimit,
    lost_checkpoints,
    newest_of_each_stream,
    unseen_folders,
    were_renamed,
)
from monitor.storage.events import Changes
from monitor.storage.files import folder_identity
from monitor.storage.paths import as_path, in_bucket
from monitor.util import logs
from monitor.util.backoff import Backoff
from monitor.util.text import printable
from monitor.web.access import FolderHealth

_AFTER_OUTAGE = 5.0
_RECENT = 600.0
_MOST_SKIPPED_SHOWN = 20


class FolderWatcher:
    def __init__(
        self,
        name: str,
        keeper: Keeper,
        backlog: Backlog,
        state: StateFolder,
        once: bool,
        clock: Callable[[], float],
        rescan_seconds: float,
        inspectors: ReaderPool,
        expect_work: Callable[[], None],
    ) -> None:
        self.name, self.part, self.folder = name, f"watcher of {name}", keeper.folder
        self.keeper, self._backlog, self._state = keeper, backlog, state
        self._once, self._clock, self._expect_work = once, clock, expect_work
        self._wake, self._stopping = threading.Event(), threading.Event()
        self._inspector = Inspector(keeper.validators, inspectors, self._list_again)
        self._scanner = Scanner(self.folder.path, name, self.folder, state.path, self._inspector.ask)
        self._tracker = FileTracker(keeper.snapshots.keep_last)
        times = RestTimes(self.folder.quiet_seconds, self.folder.upload_seconds, self.folder.open_write_seconds)
        self._feed = (
            BucketFeed(name, self._scanner, self._tracker.waiting, times, rescan_seconds)
            if in_bucket(self.folder.path)
            else ChangeFeed(name, self._scanner, self.folder.events and not once, self._wake.set, state.path)
        )
        self.stream_limit = StreamLimit(self.folder.path, self.folder.max_streams)
        self._watched_since = state.watched_since(name, clock())
        self._enqueuer = Enqueuer(
            name, keeper, self._tracker, self._feed, backlog, self._watched_since, once, clock, self.rescan
        )
        self._requests: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        """Changes that other threads ask for, which this watcher's own thread makes."""
        self._answered: queue.SimpleQueue[str] = queue.SimpleQueue()
        """The folders of doubtful files that a reader has looked into since."""
        self._at_start, self._rescan_due, self._has_news_of_history = True, False, False
        self._busy_since: float | None = None
        self.unavailable: ServiceUnavailable | None = None
        self._last_scan_at = 0.0
        self._skipped: dict[str, str] = {}
        self._next_survey, self._survey_pauses = 0.0, Backoff(rescan_seconds, 40 * rescan_seconds)
        self._unread_runs: set[str] = set()
        self._identities: dict[str, str] = {}
        """By path, each folder's at its last listing."""
        self.is_rereading = False
        """The history has been opened or has lost rows, and the folder has not been listed since."""
        self.has_scanned, self.is_settled = threading.Event(), threading.Event()

    def start(self, supervisor: Supervisor, snapshots: Sequence[Manifest]) -> None:
        for manifest in snapshots:
            if not manifest.recorded:
                self._tracker.mark_known(manifest.job.files)
        supervisor.start(self.part, self._run)
        supervisor.start(f"doubtful files of {self.name}", self._inspector.run)
        supervisor.start(f"snapshots of {self.name}", self.keeper.run)

    def stop(self) -> None:
        self._stopping.set()
        self._wake.set()
        self.keeper.stop()
        self._inspector.stop()

    def rescan(self) -> None:
        self._rescan_due = True
        self._wake.set()

    def look_again(self, job: Job) -> None:
        """Treat the job's path as changed, because it could not be read as it was queued."""
        self._requests.put(lambda: self._tracker.forget(job.files.path))
        self._requests.put(lambda: self._feed.list_again(job.files.folder))
        self.rescan()

    def was_renamed(self, files: FileSet) -> bool:
        """Whether files that have gone will be found under another name."""
        return were_renamed([files], self._feed.listener)[0]

    def regrouped_near(self, position: StreamPosition) -> list[Regrouped]:
        return self._tracker.regrouped_near(position)

    def has_lost(self, stream: str) -> bool:
        """Whether the stream is gone as a whole: the last rescan showed no save of it, or its folder is no more."""
        if not self.is_watching:
            return False
        last = self._tracker.last_listed.get(stream)
        return last is None or not (in_bucket(self.folder.path) or as_path(self._enqueuer.home_of(last)).exists())

    def _list_again(self, folder: str) -> None:
        self._answered.put(folder)
        self._wake.set()

    def know(self, known: Mapping[str, KnownFiles], heads: Mapping[str, FileSet], forget_others: bool) -> None:
        """Take over which files the history holds, and each stream's newest. `forget_others` queues all else again."""
        prefix = printable(str(self.folder.path))
        own = {path: files for path, files in known.items() if path.startswith(prefix)}
        own_heads = {stream: files for stream, files in heads.items() if printable(files.path).startswith(prefix)}

        def take_over() -> None:
            self._tracker.know(own, own_heads, forget_others)
            self._at_start |= forget_others
            self._has_news_of_history = True

        self.is_rereading = True
        self._requests.put(take_over)
        self.rescan()

    @property
    def is_stalled(self) -> bool:
        return self._busy_since is not None and time.monotonic() - self._busy_since > self._feed.stalled_after

    @property
    def is_watching(self) -> bool:
        """Whether silence from this folder means that nothing was saved."""
        return self.has_scanned.is_set() and self._feed.mode is not Mode.ABSENT and not self.is_stalled

    @property
    def outage(self) -> BucketUnavailable | None:
        return self._feed.outage

    @property
    def trouble(self) -> str | None:
        if self.is_stalled:
            return f"its folder has not answered for over {self._feed.stalled_after:g} s"
        return str(error) if (error := self.unavailable) else None

    def health(self) -> FolderHealth:
        feed, path = self._feed, printable(str(self.folder.path))
        bucket = "/".join(path.split("/")[:3]) if in_bucket(path) else None
        outage = printable(str(error)) if (error := feed.outage) else None
        return FolderHealth(
            feed.mode or "", self._last_scan_at, feed.unreadable_folders, path, self._skipped, bucket, outage
        )

    def _run(self) -> None:
        self._rescan_due = True  # after a crash, the events that were taken are lost
        try:
            while not self._stopping.is_set():
                self._wake.clear()
                started = self._note_progress()
                try:
                    self._scan()
                    listing_took = time.monotonic() - started
                    pause = (
                        _AFTER_OUTAGE
                        if self.outage
                        else self._enqueuer.enqueue_ready(self._note_progress, self._wake.is_set)
                    )
                    if self.unavailable:
                        logs.event("part_resumed", part=self.part)
                    self.unavailable = None
                except BucketUnavailable as error:
                    self._feed.note_outage(error)
                    listing_took, pause = 1.0, _AFTER_OUTAGE
                except ServiceUnavailable as error:
                    if not self.unavailable:
                        logs.event("part_stopped", logging.ERROR, part=self.part, reason=error)
                    self.unavailable, self._rescan_due, listing_took, pause = error, True, 1.0, 0
                    self._feed.coverage.note_gap(time.monotonic())
                self._busy_since = None
                is_busy = self._enqueuer.is_busy or self._inspector.is_busy or not self._answered.empty()
                if not (is_busy or self._rescan_due or self.is_settled.is_set()):
                    self.is_settled.set()
                # Under a storm of events, listing gets at most half of our time.
                self._stopping.wait(least := min(max(listing_took, 0.01), 1.0))
                self._wake.wait(pause and max(pause - least, 0))
        finally:
            self._busy_since = None
            self._feed.stop()

    def _note_progress(self) -> float:
        self._busy_since = now = time.monotonic()
        return now

    def _scan(self) -> None:
        everything, self._rescan_due = self._rescan_due, False
        was_rereading = self.is_rereading and not self._requests.empty()
        while not self._requests.empty():
            self._requests.get()()
            everything = True
        is_new_root = self._feed.check_root()
        changes, started = self._feed.listener.take_changes(), time.monotonic()
        while not self._answered.empty():
            self._feed.list_again(folder := self._answered.get())
            changes.folders[folder] = set()
        # What `backfill` leaves out is settled by the first listing, which must therefore be complete.
        is_first = self.folder.backfill != "all" and self._state.passed_over(self.name) is None
        self._inspector.is_patient = self._once or is_first
        found = []
        if self._feed.mode is Mode.ABSENT and not self.outage:
            self._tracker.waiting.clear()
        else:
            try:
                found = self._list(changes, everything or is_new_root, started)
                if everything or is_new_root:
                    self._after_rescan([] if is_new_root or was_rereading else found)
            except BucketUnavailable as error:
                self._feed.note_outage(error)
        if found:
            self._expect_work()
        if was_rereading or not self.has_scanned.is_set():
            self._backlog.expect(self.name, (waiting.candidate.position for waiting in found))
            self.is_rereading &= not was_rereading
            self.has_scanned.set()

    def _list(self, changes: Changes, everything: bool, started: float) -> list[Waiting]:
        """List the folders that changed, and bring the tracker up to date. Returns what is newly waiting."""
        listings = []
        for listing in self._feed.listings(changes, everything):
            self._note_progress()
            listings.append(listing)
        candidates = [candidate for listing in listings for candidate in listing.candidates]
        present = {candidate.files.path for candidate in candidates}
        self._tracker.follow_regrouping(candidates, self._imagine if self._has_news_of_history else None)
        wanted = self.stream_limit.admit(self._not_passed_over(candidates), everything, self._tracker.has_taken)
        found = self._tracker.observe(wanted, self._at_start, time.monotonic(), self._clock())
        listed = {self._scanner.path_of(each.folder): each for each in listings}
        self._identities = {} if everything else self._identities
        self._identities |= {path: each.identity for path, each in listed.items() if each.identity}
        for waiting in self._tracker.waiting.values():  # their first look needs no listing of its own
            own = listed.get(waiting.candidate.files.folder)
            waiting.beside = own.skipped if own and not (own.subfolders or own.only) else None
            if waiting.candidate.files.path in present:
                waiting.home_id = self._identities.get(self._enqueuer.home_of(waiting.candidate))
        self._at_start = False
        # Events of a version that has been taken must not count toward the next one.
        self._feed.listener.forget(
            [path for path in changes.saved & present if path not in self._tracker.waiting], started
        )

        trees = tuple(f"{tree}/" for tree in changes.trees)

        def was_listed(files: FileSet) -> bool:
            listing = listed.get(files.folder)
            is_in_listing = listing is not None and (not listing.only or files.entry in listing.only)
            return everything or is_in_listing or f"{files.folder}/".startswith(trees)

        gone = self._tracker.drop_vanished(present, was_listed)
        self._report_lost(gone, changes, present)
        self._note_skipped(listings, everything)
        if (
            everything and candidates and not self._inspector.is_busy
        ):  # an empty listing may be a share that is not mounted
            self._tracker.keep_only(candidates)
        if self._has_news_of_history and not self._once:
            self._follow_newest()
        self._has_news_of_history = False
        return found

    def _follow_newest(self) -> None:
        """The last process may have ended while it waited for the rest of a save."""
        now, since = time.monotonic(), self._clock() - self.folder.finished_after_hours * 3600
        for *_, newest in self._tracker.recorded.values():
            if newest.files.changed_at > since and self._tracker.has_stream(newest) and not newest.position.federation:
                self._enqueuer.follow(Waiting(newest, now, now, at_start=True))

    def _imagine(self, files: FileSet) -> Candidate | None:
        parts = self._feed.parts_of(files.folder)
        return None if parts is None else self._scanner.imagine(parts, files.entry)

    def _not_passed_over(self, candidates: list[Candidate]) -> list[Candidate]:
        """Leave out what was there at the folder's first scan and is not wanted by `backfill`."""
        backfill = self.folder.backfill
        if (passed := self._state.passed_over(self.name)) is None:
            old = [each for each in candidates if backfill != "all" and each.files.modified_at < self._watched_since]
            passed = {each.files.path: each.files.signature for each in old}
            for newest in newest_of_each_stream(old, 1) if backfill == "latest" else ():
                del passed[newest.files.path]
            self._state.pass_over(self.name, passed)
        if not passed or backfill == "all":
            return candidates
        return [c for c in candidates if not same_but_for_mode(passed.get(c.files.path), c.files.signature)]

    def _report_lost(self, gone: list[Waiting], changes: Changes, present: set[str]) -> None:
        coverage, tracker = self._feed.coverage, self._tracker
        if unseen_folders(changes) or any(waiting.incomplete for waiting in gone):
            coverage.note_gap(time.monotonic())  # they may have held checkpoints, which a stride would show
        failure, homes = replace(GONE, unsure=True), {each.candidate.files.path: each.home_id for each in gone}
        for candidate in lost_checkpoints(gone, changes, present, self._feed, self._scanner, tracker):
            last = tracker.last_taken.get(candidate.position.stream)
            unwatched = coverage.longest_gap_since(last.at if last else None)
            job = Job(self.name, candidate.files, candidate.position, self._clock(), False, unwatched, failure=failure)
            home_id = homes.get(candidate.files.path) or folder_identity(self._enqueuer.home_of(candidate))
            self._backlog.add([replace(job, home_id=home_id)])

    def _note_skipped(self, listings: list[Listing], everything: bool) -> None:
        for run in (run for listing in listings for run in listing.unread):
            if run.stream not in self._unread_runs:
                self._unread_runs.add(run.stream)
                logs.event("format_not_read", logging.WARNING, path=run.path, format=run.format, remedy=run.remedy)
        if everything and not self._once and time.monotonic() >= self._next_survey:
            self._next_survey = time.monotonic() + self._survey_pauses.next()
            self._inspector.do(partial(self._survey, listings))

    def _survey(self, listings: list[Listing]) -> None:
        """Find what looks like a checkpoint and is left out, for the pages to show."""
        with suppress(ServiceUnavailable):
            found = overlooked(self.folder.path, listings, self._inspector.refusal_of)[:_MOST_SKIPPED_SHOWN]
            self._skipped = {
                printable(each.paths[0]): str(each).removeprefix(each.paths[0]).lstrip(": ") for each in found
            }

    def _after_rescan(self, found: list[Waiting]) -> None:
        listener, now = self._feed.listener, self._clock()
        self._last_scan_at = now
        listener.forget_older(time.monotonic() - 2 * self._enqueuer.rest_times.open_write - 60)
        unheard = [waiting.candidate.files for waiting in found if not any(self._enqueuer.activity(waiting))]
        should_have_been_heard = (files for files in unheard if 1 < now - files.changed_at < _RECENT)
        self._feed.check_events(any(not listener.has_changes_in(files.folder) for files in should_have_been_heard))
