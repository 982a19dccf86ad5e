"""The two threads that work through the backlog, and what they do when a job does not go through."""

import logging
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import replace

from monitor.daemon.job import LARGE, Failure, Job
from monitor.daemon.jobs.backlog import Backlog
from monitor.daemon.reader_pool import ReaderFailed
from monitor.daemon.watch.watcher import FolderWatcher
from monitor.errors import ServiceUnavailable
from monitor.store.checkpoints import SET_ASIDE
from monitor.util import logs

TRIES = 3
_LONGEST_WAIT = 5.0


class WorkerPool:
    def __init__(self, backlog: Backlog, watchers: Mapping[str, FolderWatcher], process: Callable[[Job], None]) -> None:
        self._backlog, self._watchers, self._process = backlog, watchers, process
        self._stopping = threading.Event()
        self._threads = [threading.Thread(target=self._run, args=[large], daemon=True) for large in (False, True)]
        self._progress_at = time.monotonic()
        self._working: set[Job] = set()
        self.waiting_for: ServiceUnavailable | None = None

    def start(self) -> None:
        for thread in self._threads:
            thread.start()

    def stop(self) -> None:
        self._stopping.set()
        self._backlog.close()

    def join(self, seconds: float) -> None:
        for thread in filter(threading.Thread.is_alive, self._threads):
            thread.join(seconds / len(self._threads))

    def note_progress(self) -> None:
        self._progress_at = time.monotonic()

    def is_stuck(self, allowance: Callable[[Job], float]) -> bool:
        """Waiting for a database or a scheduler is not being stuck: a restart would not help."""
        if any(thread.ident and not thread.is_alive() for thread in self._threads):
            return True
        longest = max(map(allowance, list(self._working)), default=None)
        return longest is not None and time.monotonic() - self._progress_at > 2 * longest

    def _suits(self, job: Job, large: bool) -> bool:
        watcher = self._watchers[job.folder]
        is_slow = job.version.size >= LARGE or watcher.folder.probe is not None
        # What has no snapshot waits while its folder is away or hangs.
        return (large or not is_slow) and bool(job.snapshot or job.failure or watcher.watching or watcher.once)

    def _run(self, large: bool) -> None:
        while job := self._backlog.take(lambda job: self._suits(job, large)):
            self.note_progress()
            self._working.add(job)
            done = self._see_through(job)
            self._working.discard(job)
            self._backlog.finish(job, again=not done)

    def _see_through(self, job: Job) -> bool:
        tries, pause = 0, 0.1
        while not self._stopping.is_set():
            self.note_progress()
            try:
                self._process(job)
                if self.waiting_for:
                    self.waiting_for = None
                    logs.event("resumed")
                return True
            except ServiceUnavailable as error:
                if not self.waiting_for:
                    logs.event("waiting", logging.WARNING, reason=error)
                self.waiting_for = error
                self._stopping.wait(pause)
                pause = min(2 * pause, _LONGEST_WAIT)
            except Exception as error:
                if self._stopping.is_set() or not self._suits(job, large=True):
                    break
                tries += 1
                is_ours = not isinstance(error, ReaderFailed)
                logs.event(
                    "try_failed", logging.ERROR, traceback=is_ours, path=job.version.path, tries=tries, reader=error
                )
                if tries > TRIES:
                    return True  # not even the failure can be recorded; the next start meets the file again
                if tries == TRIES:
                    cause = f"recording failed ({type(error).__name__})" if is_ours else f"its reader {error}"
                    reason = f"{SET_ASIDE} after {TRIES} tries: {cause}; touch the file to have it tried again"
                    job = replace(job, failure=Failure("unreadable", reason))
        return False
