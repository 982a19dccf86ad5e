"""Keeps the streams' names in step with the folders, by telling `history.identity` what the watchers know."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from monitor.daemon.backlog import Backlog, NotYet
from monitor.daemon.context import Context
from monitor.daemon.watcher import FolderWatcher
from monitor.history import identity
from monitor.history.classify import Diffed
from monitor.history.job import Job
from monitor.history.transaction import Predecessors
from monitor.store.rows import StreamRow


@dataclass(frozen=True)
class Renames:
    context: Context
    backlog: Backlog
    watchers: Mapping[str, FolderWatcher]
    _no_copies: set[int] = field(default_factory=set)
    """The streams that have a save of their own, so that their later saves cost no query here."""
    _asked: set[int] = field(default_factory=set)
    """The current saves of the copies whose originals had gone at the last look."""

    def apply(self, job: Job, known: Predecessors, diffed: Diffed | None = None) -> bool:
        """Rename streams where the job shows that a run has moved, or that another has taken its name.

        Returns whether it did. Raises NotYet while jobs under the old name must go first.
        """
        context, watcher, weights = self.context, self.watchers.get(job.folder), None
        if not (watcher and (identity.is_in_doubt(job, known) or (not diffed and self._may_be_copy(job, known)))):
            return False
        if diffed:
            comparison = diffed.result.comparison
            table = comparison.diffs if diffed.base else None
            weights = identity.Weights(comparison.fingerprint, diffed.result.step, table)
        seen = identity.Seen(context.folders, watcher.regrouped_near(job.position), self._has_left)
        with context.database.reading() as connection:
            if (change := identity.find_change(connection, context.site, job, seen, weights)) is None:
                return False
        if change.after_group and self.backlog.has_earlier_job(change.after_group, job):
            raise NotYet
        with context.database.writing() as connection:
            if change := identity.find_change(connection, context.site, job, seen, weights):
                change.apply()
        return True

    def is_settled(self, job: Job, known: Predecessors) -> bool:
        """Whether the job simply continues its stream, so that `apply` would have nothing to look at."""
        return known.stream is not None and known.stream.id in self._no_copies and not identity.is_in_doubt(job, known)

    def queue_moved(self) -> None:
        """Queue a look at each copy of a run whose original has gone, since no save may ever come to show that."""
        context = self.context
        if not all(watcher.has_scanned.is_set() or watcher.is_stalled for watcher in self.watchers.values()):
            return
        with context.database.reading() as connection:
            twins = identity.twins(connection, context.site)
        heads = {head_id for oldest, others in twins if self._has_left(oldest) for head_id in others}
        with context.database.reading() as connection:
            jobs = [identity.inquiry_about(connection, each, context.clock()) for each in heads - self._asked]
        self._asked.clear()
        self._asked.update(heads)
        self.backlog.add(job for job in jobs if job and job.folder in self.watchers)

    def _may_be_copy(self, job: Job, known: Predecessors) -> bool:
        own = known.stream
        if own is None or own.id in self._no_copies or job.amended:
            return False
        with self.context.database.reading() as connection:
            if identity.may_be_copy(connection, own):
                return True
        self._no_copies.add(own.id)
        return False

    def _has_left(self, row: StreamRow) -> bool:
        if (watcher := self.watchers.get(row.folder)) is None:
            return True
        if not (watcher.has_scanned.is_set() or watcher.is_stalled):
            raise NotYet
        return watcher.has_lost(row.name)
