"""Checkpoints whose files have new holes, held back after their snapshot until it is clear whether they are whole.

A hole is either data that is still to be written, or zeros on a file system that compresses them, such as ZFS.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from monitor.daemon.job import Job

_SLACK = 1.1
"""Holes come in whole blocks, so equal zeros make slightly different holes."""


def has_new_holes(hole_bytes: int, before: int) -> bool:
    return hole_bytes > before * _SLACK


@dataclass(slots=True)
class HeldJobs:
    discard: Callable[[Job], None]
    _held: dict[str, tuple[Job, float]] = field(default_factory=dict)
    """By path, each with the monotonic time at which it counts as whole."""

    def jobs(self) -> list[Job]:
        return [job for job, _ in self._held.values()]

    def hold(self, job: Job, until: float) -> None:
        self._held[job.files.path] = job, until

    def settled_by(self, later: Job, changing: Collection[str]) -> list[Job]:
        """The held jobs that a later checkpoint of their stream shows to be whole. One that it completes is dropped."""
        whole = []
        for path, (job, _) in list(self._held.items()):
            if job.position.stream != later.position.stream or path in changing:
                continue
            del self._held[path]
            is_same_file = (path, job.files.size) == (later.files.path, later.files.size)
            if is_same_file and has_new_holes(job.hole_bytes, later.hole_bytes):
                self.discard(job)
            else:
                whole.append(job)
        return whole

    def due(self, now: float, changing: Collection[str]) -> list[Job]:
        paths = [path for path, (_, until) in self._held.items() if until <= now and path not in changing]
        return [self._held.pop(path)[0] for path in paths]

    def pauses(self, now: float) -> list[float]:
        return [until - now for _, until in self._held.values() if until > now]
