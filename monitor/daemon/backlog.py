"""The jobs that wait, in order within a stream or federation and in turn between them, and their two workers."""

import heapq
import itertools
import logging
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

from monitor.daemon.supervisor import Supervisor, describe
from monitor.errors import OutOfResources, ServiceUnavailable
from monitor.history.job import Failure, Job, group_of
from monitor.readers.pool import ReaderFailed
from monitor.saves.streams import AliasRank, StreamPosition
from monitor.store.checkpoints import SET_ASIDE
from monitor.store.rows import Status
from monitor.util import logs
from monitor.util.backoff import Backoff

_ALIAS_DELAY = 1.0
"""How long `last.ckpt` waits for the numbered file of which it may be a copy."""
_OLD_RUN_DELAY = 30.0
"""The longest that a new run waits for the last jobs of the one whose folder had its name."""

_Order = tuple[int, int, bool]


@dataclass(order=True, slots=True)
class _Queued:
    run: int
    order: _Order
    seen_at: float
    serial: int
    job: Job = field(compare=False)
    queued_at: float = field(compare=False)


@dataclass(slots=True)
class _Group:
    queue: list[_Queued] = field(default_factory=list)
    running: _Queued | None = None
    live: int = 0
    """How many of its jobs are no backfill."""
    home_id: str | None = None
    runs: int = 0
    """Counts the folders that have had its name. An old run's last jobs go before a new run's first."""
    turn: int = -1
    """Its entry in the schedule. Entries with another number are outdated."""
    backoff: Backoff = field(default_factory=lambda: Backoff(0.02, 1))
    """Between looks at a group that must wait, so that waiting costs little for any count."""


def _order(position: StreamPosition) -> _Order:
    """A round's clients come before the global model that is made from them."""
    return position.epoch, position.step or 0, position.client is None


class Backlog:
    """Groups with a live save go before those that have only backfill, since their trainers delete what waits.

    `is_slow` picks the jobs that only some workers take. A job for which `can_start` is false waits.
    """

    def __init__(
        self,
        is_slow: Callable[[Job], bool] = lambda job: False,
        can_start: Callable[[Job], bool] = lambda job: True,
        alias_delay: float = _ALIAS_DELAY,
        monotonic: Callable[[], float] = time.monotonic,
    ) -> None:
        self._is_slow, self._can_start, self._alias_delay, self._now = is_slow, can_start, alias_delay, monotonic
        self._changed = threading.Condition()
        self._groups: dict[str, _Group] = {}
        self._schedules: dict[tuple[bool, bool], list[tuple[float, int, str]]] = {}
        """By whether it is all backfill and whether its next job is slow: a heap of when to look at which group."""
        self._unrecorded: dict[tuple[str, int], OrderedDict[int, Job]] = {}
        """By home and alias rank, and then by serial, the jobs that are queued or running."""
        self._expected: dict[str, dict[str, StreamPosition]] = {}
        """By watched folder, the earliest position that each group is about to get."""
        self._expected_ranks: dict[str, set[tuple[str, int]]] = {}
        self._serials = itertools.count()
        self.closed = False
        self.added = self.done = 0

    def __len__(self) -> int:
        return self.added - self.done

    def add(self, jobs: Iterable[Job]) -> None:
        with self._changed:
            for job in jobs:
                group = self._groups.setdefault(job.group, _Group())
                if job.home_id:
                    group.runs, group.home_id = group.runs + (group.home_id not in (None, job.home_id)), job.home_id
                queued = _Queued(group.runs, _order(job.position), job.seen_at, next(self._serials), job, self._now())
                heapq.heappush(group.queue, queued)
                self._unrecorded.setdefault(_home_key(job.position), OrderedDict())[queued.serial] = job
                group.live += not job.backfill
                if group.queue[0] is queued or (group.live == 1 and not job.backfill):
                    self._schedule(job.group)
                self.added += 1

    def expect(self, folder: str, positions: Iterable[StreamPosition]) -> None:
        """Name the checkpoints of a watched folder that are about to be added. Their successors wait for them."""
        earliest = {group_of(position): position for position in sorted(positions, key=_order, reverse=True)}
        with self._changed:
            before, self._expected[folder] = self._expected.get(folder, {}), earliest
            self._expected_ranks[folder] = set(map(_home_key, earliest.values()))
            for name in before.keys() & self._groups.keys():
                if before[name] != earliest.get(name):
                    self._schedule(name)

    def take(self, slow_too: bool = True) -> Job | None:
        """Wait for the next job. None once the backlog is closed."""
        with self._changed:
            while not self.closed:
                now = self._now()
                firsts = [
                    (is_backfill, heap[0], heap)
                    for (is_backfill, is_slow), heap in self._schedules.items()
                    if heap and (slow_too or not is_slow)
                ]
                if not (due := [first for first in firsts if first[1][0] <= now]):
                    self._changed.wait(min((at - now for _, (at, _, _), _ in firsts), default=None))
                    continue
                _, turn, name = heapq.heappop(min(due)[2])
                if (group := self._groups.get(name)) is None or group.turn != turn:
                    continue
                if pause := self._pause_needed(group):
                    self._schedule(name, pause)
                    continue
                group.running, group.turn = heapq.heappop(group.queue), -1
                group.backoff.reset()
                return group.running.job
            return None

    def following(self, job: Job, most: int) -> list[Job]:
        """The jobs that could start one after another once this running one is done. They stay queued."""
        with self._changed:
            group = self._groups[job.group]
            first = [heapq.heappop(group.queue) for _ in range(min(most, len(group.queue)))]
            for queued in first:
                heapq.heappush(group.queue, queued)
            return [queued.job for queued in itertools.takewhile(self._is_free, first)]

    def finish_following(self, jobs: Iterable[Job]) -> None:
        """Drop jobs that `following` gave. Behind one that has come since, they stay: they are safe to repeat."""
        with self._changed:
            for job in jobs:
                if (group := self._groups[job.group]).queue[0].job is job:
                    self._count_as_done(group, heapq.heappop(group.queue))

    def finish(self, job: Job) -> None:
        with self._changed:
            group = self._groups[job.group]
            assert group.running is not None
            self._count_as_done(group, group.running)
            group.running = None
            if group.queue:
                self._schedule(job.group)
            else:
                del self._groups[job.group]

    def postpone(self, job: Job, seconds: float) -> None:
        """Put a job that was taken back at the front of its group. Other groups go on meanwhile."""
        with self._changed:
            group = self._groups[job.group]
            assert group.running is not None
            group.running.job = job
            heapq.heappush(group.queue, group.running)
            group.running = None
            self._schedule(job.group, seconds)

    def first_step(self, name: str) -> int | None:
        """The earliest step that is still to be recorded in a group, or None where it is idle."""
        with self._changed:
            group = self._groups.get(name, _Group())
            positions = [queued.job.position for queued in (*group.queue[:1], group.running) if queued]
            positions += [expected[name] for expected in self._expected.values() if name in expected]
            return min((position.step or 0 for position in positions), default=None)

    def has_earlier_job(self, name: str, job: Job) -> bool:
        """Whether the job's run has earlier work under another name: in this group, or by its folder's identity."""

        def is_of_run(other: Job) -> bool:
            is_moved = job.home_id and other.home_id == job.home_id and other.position.home != job.position.home
            return other.group != job.group and bool(other.group == name or is_moved)

        with self._changed:
            jobs = (each.job for group in self._groups.values() for each in (*group.queue, group.running) if each)
            return any(other.seen_at < job.seen_at and is_of_run(other) for other in jobs)

    def has_sound_job(self, job: Job) -> bool:
        """Whether something that looks like a checkpoint is on its way in this job's group."""
        with self._changed:
            queued = any(each.job.failure is None for each in self._groups.get(job.group, _Group()).queue)
            return queued or job.group in self._expected.get(job.folder, {})

    def close(self) -> None:
        with self._changed:
            self.closed = True
            self._changed.notify_all()

    def _count_as_done(self, group: _Group, queued: _Queued) -> None:
        del self._unrecorded[key := _home_key(queued.job.position)][queued.serial]
        if not self._unrecorded[key]:
            del self._unrecorded[key]
        group.live, self.done = group.live - (not queued.job.backfill), self.done + 1

    def _schedule(self, name: str, pause: float = 0) -> None:
        group = self._groups[name]
        if group.queue and group.running is None:
            group.turn = next(self._serials)
            heap = self._schedules.setdefault((not group.live, self._is_slow(group.queue[0].job)), [])
            heapq.heappush(heap, (self._now() + pause, group.turn, name))
            self._changed.notify_all()

    def _pause_needed(self, group: _Group) -> float:
        """0 if the group's first job can start, or else how long to wait before looking again."""
        queued = group.queue[0]
        job, delay = queued.job, queued.queued_at + self._alias_delay - self._now()
        if job.position.alias_rank >= AliasRank.LAST and delay > 0:
            return delay
        return 0 if self._is_free(queued) else group.backoff.next()

    def _is_free(self, queued: _Queued) -> bool:
        """Whether the job waits for nothing but those before it in its queue."""
        job = queued.job
        expected = self._expected.get(job.folder, {}).get(job.group)
        has_predecessor_to_come = expected is not None and _order(expected) < queued.order
        is_behind = has_predecessor_to_come or self._has_original_to_come(job) or self._has_old_run_to_come(queued)
        return not is_behind and self._can_start(job)

    def _has_old_run_to_come(self, queued: _Queued) -> bool:
        """Whether an earlier folder of this name still has a job, which would else be taken for the new run's."""
        job = queued.job
        oldest = (next(iter(self._unrecorded.get((job.position.home, rank), {}).items()), None) for rank in AliasRank)
        return self._now() < queued.queued_at + _OLD_RUN_DELAY and any(
            serial < queued.serial and _are_of_two_runs(other, job) for serial, other in filter(None, oldest)
        )

    def _has_original_to_come(self, job: Job) -> bool:
        """Whether a checkpoint that this one may copy is unrecorded. Later ones do not count, or it could starve."""
        for key in itertools.product(job.position.homes, range(job.position.alias_rank)):
            oldest = next(iter(self._unrecorded.get(key, {}).values()), None)
            if key in self._expected_ranks.get(job.folder, ()):
                return True
            if oldest and oldest.seen_at <= job.seen_at + _ALIAS_DELAY and not _are_of_two_runs(oldest, job):
                return True
        return False


def _are_of_two_runs(one: Job, other: Job) -> bool:
    return (
        one.position.home == other.position.home
        and None not in (one.home_id, other.home_id)
        and one.home_id != other.home_id
    )


def _home_key(position: StreamPosition) -> tuple[str, int]:
    return position.home, int(position.alias_rank)


# The two workers that take jobs from the backlog, and what they do when a job does not go through.

TRIES = 3
_PART = "recording"


class NotYet(Exception):
    """The job must wait for those of another group."""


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
        self._tries: dict[Job, tuple[int, Backoff]] = {}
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
        backoff = Backoff(0.1, 5)
        while job := self._backlog.take(slow_too):
            try:
                self._process_timed(job)
            except NotYet:
                self._backlog.postpone(job, 0.1)
            except ServiceUnavailable as error:
                self._wait_out(job, error, backoff.next())
            except Exception as error:
                self._try_again_later(job, error)
            else:
                self._finish(job)
                backoff.reset()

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
        is_ours = not isinstance(error, ReaderFailed)
        # Longer after an error of ours, which may come from a restore or another passing state.
        tries, backoff = self._tries.pop(job, (0, Backoff(1 if is_ours else 0.1, 30, factor=10)))
        tries += 1
        logs.event("try_failed", logging.ERROR, traceback=is_ours, path=job.files.path, tries=tries, reader=error)
        self._set_failing(job, None)
        if tries > TRIES:
            self.unrecordable = error
        elif tries == TRIES:
            job = replace(job, failure=_given_up(error))
        self._tries[job] = tries, backoff
        self._set_failing(job, f"a checkpoint cannot be recorded ({describe(error)})" if is_ours else None)
        self._backlog.postpone(job, 0 if tries == TRIES else backoff.next())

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
