"""One watched folder's thread: scan, wait until complete, take a snapshot, hand over.

It never touches the database and never waits for a comparison. A folder that hangs stops only this thread.
"""

import logging
import queue
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import replace

from monitor.daemon.job import GONE, Failure, Job
from monitor.daemon.jobs.backlog import Backlog
from monitor.daemon.snapshots.snapshotter import Snapshotter
from monitor.daemon.state import StateFolder
from monitor.daemon.watch.completeness import Patience, Waiting, rest, rest_needed
from monitor.daemon.watch.events import Changes, Note
from monitor.daemon.watch.feed import ChangeFeed
from monitor.daemon.watch.system import has_holes, open_for_writing
from monitor.daemon.watch.tracker import FileTracker, newest_of_each_stream
from monitor.errors import Changed, CheckpointError, Missing, Unsupported
from monitor.formats.layout import may_be_part
from monitor.naming.file_set import FileStat, same_but_for_mode
from monitor.naming.scan import Candidate, Scanner
from monitor.naming.streams import AliasRank, StreamPosition
from monitor.util import logs

_HOLD_SUCCESSORS = 5.0
_WRITER_POLL = 0.5
_AFTER_CHANGE = 0.05
_STALLED = 30.0
_RECENT = 600.0


class FolderWatcher:
    def __init__(self, name: str, snapshotter: Snapshotter, backlog: Backlog, state: StateFolder, once: bool) -> None:
        self.name, self.folder, self.tracker = name, snapshotter.folder, FileTracker()
        self._snapshotter, self._backlog, self._state, self.once = snapshotter, backlog, state, once
        self._wake, self._stopping = threading.Event(), threading.Event()
        self._scanner = Scanner(self.folder.path, name, self.folder, state.path)
        self.feed = ChangeFeed(name, self._scanner, self.folder.events and not once, self._wake.set, state.path)
        quiet = self.folder.quiet_seconds
        self._patience = Patience(
            quiet, quiet if once else self.folder.corrupt_after_seconds, self.folder.open_write_seconds
        )
        self._watched_since = state.watched_since(name)
        self._at_start = True
        self._rescan_due = False
        self._requests: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._large: queue.SimpleQueue[tuple[Job, tuple[FileStat, ...]]] = queue.SimpleQueue()
        self._copying: dict[Job, StreamPosition] = {}
        self._uncopied: dict[str, Job] = {}
        self._busy_since: float | None = None
        self.last_scan_at = 0.0
        self.scanned, self.settled = threading.Event(), threading.Event()

    def start(self) -> None:
        for work in (self._run, self._copy_large):
            threading.Thread(target=work, name=f"intake {self.name}", daemon=True).start()

    def stop(self) -> None:
        self._stopping.set()
        self._wake.set()

    def rescan(self) -> None:
        self._rescan_due = True
        self._wake.set()

    def give_back(self, job: Job) -> None:
        """The version changed before it could be read: look at that path afresh."""
        self._requests.put(lambda: self.tracker.forget(job.version.path))
        self.rescan()

    @property
    def stalled(self) -> bool:
        return self._busy_since is not None and time.monotonic() - self._busy_since > _STALLED

    @property
    def watching(self) -> bool:
        """Whether silence from this folder means that nothing was saved."""
        return self.scanned.is_set() and self.feed.mode != "absent" and not self.stalled

    def _run(self) -> None:
        while not self._stopping.is_set():
            self._wake.clear()
            started = self._busy_since = time.monotonic()
            try:
                self._scan()
                listing_took = time.monotonic() - started
                pause = self._enqueue_ready()
            except Exception:
                logs.event("scan_failed", logging.ERROR, traceback=True, folder=self.name)
                listing_took, pause, self._rescan_due = 1.0, 5.0, True
            self._busy_since = None
            if not (self.tracker.waiting or self._copying or self._rescan_due):
                self.settled.set()
            # Under a storm of events, listing gets at most half of our time.
            self._stopping.wait(min(max(listing_took, 0.01), 1.0))
            self._wake.wait(pause)
        self.feed.listener.stop()

    def _scan(self) -> None:
        everything, self._rescan_due = self._rescan_due, False
        while not self._requests.empty():
            self._requests.get()()
        is_new = self.feed.check_root()
        everything |= is_new
        changes = self.feed.listener.take_changes()
        started = time.monotonic()
        if self.feed.mode == "absent":
            self.tracker.waiting.clear()
            self._begin([])
            return
        candidates, listed = [], set()
        for listing in self.feed.listings(changes, everything):
            self._busy_since = time.monotonic()
            candidates += listing.candidates
            listed.add(self._scanner.path_of(listing.folder))
        present = {candidate.version.path for candidate in candidates}
        if self._state.passed_over(self.name) is None:
            self._pass_over(candidates)
        found = self.tracker.observe(self._not_passed_over(candidates), self._at_start)
        self._at_start = False
        # News of a version that has been taken must not count toward the next one.
        stale = [path for path in changes.saved if path in present and path not in self.tracker.waiting]
        self.feed.listener.forget(stale, started)
        trees = tuple(f"{tree}/" for tree in changes.trees)
        gone = self.tracker.drop_vanished(present, lambda at: everything or at in listed or f"{at}/".startswith(trees))
        self._report_missed(gone, changes, present)
        if everything:
            self._after_rescan(present, [] if is_new else found)
        self._begin(found)

    def _begin(self, found: list[Waiting]) -> None:
        if not self.scanned.is_set():
            self._backlog.expect(self.name, (waiting.candidate.place for waiting in found))
            self.scanned.set()

    def _pass_over(self, candidates: list[Candidate]) -> None:
        old = [c for c in candidates if self.folder.backfill != "all" and c.version.modified_at < self._watched_since]
        signatures = {c.version.path: c.version.signature for c in old}
        for newest in newest_of_each_stream(old, 1) if self.folder.backfill == "latest" else ():
            del signatures[newest.version.path]
        self._state.pass_over(self.name, signatures)

    def _not_passed_over(self, candidates: list[Candidate]) -> list[Candidate]:
        passed = self._state.passed_over(self.name)
        if not passed or self.folder.backfill == "all":
            return candidates
        return [c for c in candidates if not same_but_for_mode(passed.get(c.version.path, ""), c.version.signature)]

    def _after_rescan(self, present: set[str], found: list[Waiting]) -> None:
        listener = self.feed.listener
        self.last_scan_at = time.time()
        if present:
            self.tracker.keep_only(present)
        listener.forget_older(time.monotonic() - 2 * self._patience.open_write - 60)
        unheard = [w.candidate.version for w in found if not any(self._notes(w))]
        overdue = (v for v in unheard if 1 < time.time() - v.changed_at < _RECENT)
        self.feed.check_hearing(any(not listener.has_news_of(version.folder) for version in overdue))
        for stream, job in list(self._uncopied.items()):
            if job.version.size < self._snapshotter.snapshots.room:
                del self._uncopied[stream]
                self.give_back(job)

    def _report_missed(self, gone: list[Waiting], changes: Changes, present: set[str]) -> None:
        """Checkpoints that came and went. What was renamed, or never valid, was not one."""
        lost = {
            w.candidate.version.path: w.candidate
            for w in gone
            if not (w.doubtful or changes.renamed.intersection(w.candidate.version.file_paths()))
        }
        for path in changes.saved - changes.renamed:
            folder, _, name = path.rpartition("/")
            parts = self.feed.parts_of(folder)
            if parts is not None and (candidate := self._scanner.imagine(parts, name)):
                lost.setdefault(candidate.version.path, candidate)
        self._backlog.add(
            Job(self.name, candidate.version, candidate.place, time.time(), failure=replace(GONE, unsure=True))
            for path, candidate in lost.items()
            if candidate.place.alias_rank == AliasRank.NUMBERED
            and not (path in present or self.tracker.has_taken(path) or path.startswith(tuple(changes.moved_trees)))
            and not self._scanner.exists(candidate.version)
        )

    def _notes(self, waiting: Waiting) -> list[Note | None]:
        return [self.feed.listener.note(path) for path in waiting.candidate.version.file_paths()]

    def _rest(self, waiting: Waiting) -> float:
        return rest(waiting, self._notes(waiting), self.feed.same_clock)

    def _enqueue_ready(self) -> float | None:
        """Take what is ready. Returns how long until something else may be."""
        now, ripe, pauses = time.monotonic(), [], []
        for waiting in list(self.tracker.waiting.values()):
            needed = rest_needed(waiting, self._notes(waiting), self._patience)
            pause = max(needed - self._rest(waiting), waiting.look_again - now)
            if pause <= 0:
                ripe.append(waiting)
            elif self.once and pause > self._patience.quiet:
                self._leave(waiting)
            else:
                pauses.append(pause)
        ripe.sort(key=lambda waiting: waiting.candidate.order)
        self._expect(ripe)
        recent = {w.candidate.version.folder for w in ripe if self._rest(w) < self._patience.open_write}
        writing = open_for_writing(recent) if recent else set()
        # Old files need no copy and go at once; the copies follow, and they keep their places in the order.
        jobs = [self._take(waiting, writing) for waiting in ripe if not self._needs_copy(waiting)]
        self._backlog.add(filter(None, jobs))
        for waiting in filter(self._needs_copy, ripe):
            self._backlog.add(filter(None, [self._take(waiting, writing)]))
        self._expect([])
        if ripe:
            return 0
        return min([*pauses, _HOLD_SUCCESSORS]) if pauses else None

    def _needs_copy(self, waiting: Waiting) -> bool:
        return waiting.copy and self.folder.snapshot == "copy"

    def _expect(self, ripe: Iterable[Waiting]) -> None:
        since = time.monotonic() - _HOLD_SUCCESSORS - self._patience.quiet
        soon = [w for w in self.tracker.waiting.values() if w.first_seen > since and not w.doubtful]
        self._backlog.expect(self.name, [*(w.candidate.place for w in (*soon, *ripe)), *list(self._copying.values())])

    def _leave(self, waiting: Waiting) -> None:
        logs.event("still_being_written", logging.WARNING, path=waiting.candidate.version.path)
        del self.tracker.waiting[waiting.candidate.version.path]

    def _take(self, waiting: Waiting, writing: set[str]) -> Job | None:
        started = self._busy_since = time.monotonic()
        version, place, rested = waiting.candidate.version, waiting.candidate.place, self._rest(waiting)
        if rested < self._patience.open_write and _is_being_written(waiting, writing):
            waiting.look_again = started + _WRITER_POLL
            if self.once:
                self._leave(waiting)
            return None
        young, files = rested < self._patience.doubtful, version.file_paths()
        job = Job(
            self.name,
            version,
            place,
            time.time(),
            backfill=(version.modified_at if waiting.at_start else version.changed_at) < self._watched_since,
            after_downtime=waiting.at_start,
            overwritten=self._overwritten(waiting),
        )
        try:
            if young and not waiting.doubtful and any(map(has_holes, files)):
                return self._mark_incomplete(waiting, started)
            parts = self._snapshotter.validate(job) if young or self._needs_copy(waiting) else ()
            if parts and self._needs_copy(waiting) and version.size < self._snapshotter.large:
                job = self._captured(job, parts)
        except (Changed, Missing):
            waiting.look_again, self._rescan_due = started + _AFTER_CHANGE, True
            self._wake.set()
            return None
        except CheckpointError as error:
            if young and not waiting.doubtful and not isinstance(error, Unsupported):
                waiting.closed = version.path == files[0] and any(self._notes(waiting))
                return self._mark_incomplete(waiting, started)
            job, parts = replace(job, failure=Failure.of(error)), ()
        self.tracker.mark_taken(waiting.candidate)
        self.feed.listener.forget(files, started)
        if parts and self._needs_copy(waiting) and version.size >= self._snapshotter.large:
            self._copying[job] = place
            self._large.put((job, parts))
            return None
        return job

    def _mark_incomplete(self, waiting: Waiting, started: float) -> Job | None:
        waiting.doubtful = True
        self.feed.listener.forget(waiting.candidate.version.file_paths(), started)  # those were no finished saves
        return None

    def _overwritten(self, waiting: Waiting) -> int:
        notes, place = self._notes(waiting), waiting.candidate.place
        counts = place.alias_rank == AliasRank.PLAIN and len(notes) == 1
        return max(notes[0].saves - 1, 0) if counts and notes[0] else 0

    def _captured(self, job: Job, parts: tuple[FileStat, ...]) -> Job:
        job = self._snapshotter.capture(job, parts)
        if job.no_room:
            self._uncopied[job.place.stream] = job
        else:
            self._uncopied.pop(job.place.stream, None)
        return job

    def _copy_large(self) -> None:
        while True:
            job, parts = self._large.get()
            try:
                self._backlog.add([self._captured(job, parts)])
            except CheckpointError:
                self._backlog.add([job])  # the worker finds out what became of it
            del self._copying[job]
            self._wake.set()


def _is_being_written(waiting: Waiting, writing: set[str]) -> bool:
    version = waiting.candidate.version
    if writing.intersection(version.file_paths()):
        return True
    # The next shard of an unfinished set may be under a temporary name.
    beside = (path.rpartition("/") for path in writing if waiting.doubtful)
    return any(folder == version.path and (may_be_part(name) or name.startswith(".tmp")) for folder, _, name in beside)
