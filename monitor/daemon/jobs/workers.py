"""The two workers that take jobs from the backlog, and what they do when a job does not go through."""

import logging
import time
from collections.abc import Callable
from dataclasses import replace

from monitor.daemon.job import Failure, Job
from monitor.daemon.jobs.backlog import Backlog
from monitor.daemon.reader_pool import ReaderFailed
from monitor.daemon.supervisor import Supervisor, describe
from monitor.errors import OutOfResources, ServiceUnavailable
from monitor.store.checkpoints import SET_ASIDE
from monitor.store.states import Status
from monitor.util import logs

TRIES = 3
_PAUSES_AFTER_READER = (0.1, 1.0)
_PAUSES_AFTER_OUR_ERROR = (1.0, 10.0, 30.0)
"""Longer, since such an error may come from a restore or another passing state. The last is repeated."""
_FIRST_WAIT, _LONGEST_WAIT = 0.1, 5.0
_PART = "recording"


class WorkerPool:
    """One worker takes only quick jobs, so that a large checkpoint never holds up the small ones."""

    def __init__(
        self,
        backlog: Backlog,
        supervisor: Supervisor,
        process: Callable[[Job], None],
        on_unavailable: Callable[[ServiceUnavailable], None],
    ) -> None:
        self._backlog, self._supervisor = backlog, supervisor
        self._process, self._on_unavailable = process, on_unavailable
        self._tries: dict[Job, int] = {}
        self._failing: dict[Job, str] = {}
        """The jobs that wait because of a fault of ours."""
        self._started_at: dict[Job, float] = {}
        self.waiting_for: ServiceUnavailable | None = None
        self.unrecordable: Exception | None = None
        """Set while not even a job's failure can be recorded."""

    def start(self) -> None:
        self._supervisor.report(_PART, None)
        self._supervisor.start("worker", lambda: self._work(slow_too=True))
        self._supervisor.start("worker for small checkpoints", lambda: self._work(slow_too=False))

    def is_stuck(self, allowance: Callable[[Job], float]) -> bool:
        """Whether a job has run for longer than its readers' and the database's deadlines allow."""
        return any(time.monotonic() - at > allowance(job) for job, at in dict(self._started_at).items())

    def _work(self, slow_too: bool) -> None:
        pause = _FIRST_WAIT
        while job := self._backlog.take(slow_too):
            try:
                self._process_timed(job)
            except ServiceUnavailable as error:
                self._wait_out(job, error, pause)
                pause = min(2 * pause, _LONGEST_WAIT)
            except Exception as error:
                self._try_again_later(job, error)
            else:
                self._finish(job)
                pause = _FIRST_WAIT

    def _process_timed(self, job: Job) -> None:
        self._started_at[job] = time.monotonic()
        try:
            self._process(job)
        finally:
            del self._started_at[job]

    def _finish(self, job: Job) -> None:
        self._tries.pop(job, None)
        self._set_failing(job, None)
        self._backlog.finish(job)
        self.unrecordable = None
        if self.waiting_for:
            self.waiting_for = None
            logs.event("resumed")

    def _wait_out(self, job: Job, error: ServiceUnavailable, pause: float) -> None:
        """Wait for a database, a cluster or a limit of our own. That never counts against the file."""
        try:
            if self._supervisor.stopping.is_set():
                return
            if not self.waiting_for:
                logs.event("waiting", logging.WARNING, reason=error)
            self.waiting_for = error
            self._set_failing(job, str(error) if isinstance(error, OutOfResources) else None)
            self._on_unavailable(error)
            self._supervisor.stopping.wait(pause)
        finally:
            self._backlog.postpone(job, 0)

    def _try_again_later(self, job: Job, error: Exception) -> None:
        if self._supervisor.stopping.is_set():
            return  # its reader was ended on purpose
        tries, is_ours = self._tries.pop(job, 0) + 1, not isinstance(error, ReaderFailed)
        logs.event("try_failed", logging.ERROR, traceback=is_ours, path=job.files.path, tries=tries, reader=error)
        self._set_failing(job, None)
        if tries > TRIES:
            self.unrecordable = error
        elif tries == TRIES:
            job = replace(job, failure=_given_up(error))
        self._tries[job] = tries
        self._set_failing(job, f"a checkpoint cannot be recorded ({describe(error)})" if is_ours else None)
        pauses = _PAUSES_AFTER_OUR_ERROR if is_ours else _PAUSES_AFTER_READER
        self._backlog.postpone(job, 0 if tries == TRIES else pauses[min(tries, len(pauses)) - 1])

    def _set_failing(self, job: Job, trouble: str | None) -> None:
        if trouble:
            self._failing[job] = trouble
        elif self._failing.pop(job, None) is None:
            return
        self._supervisor.report(_PART, next(iter(dict(self._failing).values()), None))


def _given_up(error: Exception) -> Failure:
    if isinstance(error, ReaderFailed):
        reason = f"{SET_ASIDE} after {TRIES} tries: its reader {error}; touch the file to have it tried again"
    else:
        reason = f"a fault in ckptmon kept it from being recorded ({describe(error)}); it is tried at the next start"
    return Failure(Status.UNREADABLE, reason)
