"""The jobs that wait: in order within a stream, in turn between streams."""

import heapq
import itertools
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from monitor.daemon.job import Job, group_of
from monitor.naming.streams import AliasRank, StreamPosition

_ALIAS_DELAY = 1.0
"""How long `last.ckpt` waits for the numbered file of which it may be a copy."""


@dataclass(order=True, slots=True)
class _Entry:
    rank: tuple[int, int, bool]
    serial: int
    job: Job = field(compare=False)
    queued_at: float = field(compare=False)


def _rank(place: StreamPosition) -> tuple[int, int, bool]:
    return place.epoch, place.step or 0, place.client is None


class Backlog:
    def __init__(self, alias_delay: float = _ALIAS_DELAY) -> None:
        self._changed = threading.Condition()
        self._groups: dict[str, list[_Entry]] = {}
        self._running: dict[str, _Entry] = {}
        self._by_home: defaultdict[str, set[str]] = defaultdict(set)
        self._lowest_standing: dict[str, AliasRank] = {}
        self._expected: dict[str, dict[str, StreamPosition]] = {}
        self._serials = itertools.count()
        self._alias_delay = alias_delay
        self.closed = False
        self.added = self.done = 0

    def __len__(self) -> int:
        return self.added - self.done

    def add(self, jobs: Iterable[Job]) -> None:
        with self._changed:
            for job in jobs:
                place = job.place
                entry = _Entry(_rank(place), next(self._serials), job, time.monotonic())
                heapq.heappush(self._groups.setdefault(job.group, []), entry)
                self._by_home[place.home].add(job.group)
                self._lowest_standing[place.home] = min(
                    place.alias_rank, self._lowest_standing.get(place.home, place.alias_rank)
                )
                self.added += 1
            self._changed.notify_all()

    def expect(self, folder: str, places: Iterable[StreamPosition]) -> None:
        """Checkpoints of this folder that are about to be added. Their successors wait for them."""
        earliest = {group_of(place): place for place in sorted(places, key=_rank, reverse=True)}
        with self._changed:
            if self._expected.get(folder, {}) != earliest:
                self._expected[folder] = earliest
                self._changed.notify_all()

    def take(self, suits: Callable[[Job], bool]) -> Job | None:
        """Wait for the next job. None once the backlog is closed."""
        with self._changed:
            while not self.closed:
                for group, entries in self._groups.items():
                    if group not in self._running and suits(entries[0].job) and not self._must_wait(entries[0]):
                        self._running[group] = entry = heapq.heappop(entries)
                        del self._groups[group]
                        if entries:
                            self._groups[group] = entries  # to the back of the line
                        return entry.job
                self._changed.wait(0.1 if self._groups else None)
            return None

    def finish(self, job: Job, again: bool = False) -> None:
        with self._changed:
            entry = self._running.pop(job.group)
            if again:
                heapq.heappush(self._groups.setdefault(job.group, []), entry)
            else:
                self.done += 1
                if job.group not in self._groups:
                    self._by_home[job.place.home].discard(job.group)
            self._changed.notify_all()

    def first_step(self, group: str) -> int | None:
        """The earliest step that is still to be recorded in a group, or None where it is idle."""
        with self._changed:
            places = [entry.job.place for entry in self._fronts(group)]
            places += [expected[group] for expected in self._expected.values() if group in expected]
            return min((place.step or 0 for place in places), default=None)

    def has_sound_job(self, job: Job) -> bool:
        """Whether something that looks like a checkpoint is on its way in this job's group."""
        with self._changed:
            queued = any(entry.job.failure is None for entry in self._groups.get(job.group, ()))
            return queued or job.group in self._expected.get(job.folder, {})

    def close(self) -> None:
        with self._changed:
            self.closed = True
            self._changed.notify_all()

    def _fronts(self, group: str) -> list[_Entry]:
        return [*self._groups.get(group, ())[:1], *([self._running[group]] if group in self._running else [])]

    def _must_wait(self, entry: _Entry) -> bool:
        job, place = entry.job, entry.job.place
        expected = self._expected.get(job.folder, {})
        if job.group in expected and _rank(expected[job.group]) < entry.rank:
            return True
        homes = [home for home in place.homes if self._lowest_standing.get(home, place.alias_rank) < place.alias_rank]
        if not homes and place.alias_rank < AliasRank.LAST:
            return False
        ready_at = entry.queued_at + self._alias_delay
        others = [front for home in homes for group in self._by_home[home] for front in self._fronts(group)]
        return (
            time.monotonic() < ready_at
            or any(other.home in place.homes and other.alias_rank < place.alias_rank for other in expected.values())
            or any(other.job.place.alias_rank < place.alias_rank and other.queued_at <= ready_at for other in others)
        )
