"""Follow-ups: work on a checkpoint that is done after its row is committed, and never delays another row.

They are rows in the diff's own transaction, so a stop or an outage only delays them.
"""

import logging
import threading
from collections.abc import Callable, Collection, Sequence
from functools import partial

from monitor.daemon.context import Context
from monitor.daemon.jobs import gates, training_state
from monitor.daemon.record.classify import Diffed
from monitor.daemon.record.transaction import JobTransaction
from monitor.daemon.snapshots.retention import release_snapshots
from monitor.daemon.supervisor import Supervisor, describe
from monitor.errors import BucketUnavailable, ServiceUnavailable
from monitor.store import checkpoints, follow_ups, streams
from monitor.store.rows import CheckpointRow, FollowUpRow, StreamRow
from monitor.store.states import FollowUpKind
from monitor.util import logs

_Answer = Callable[[Context, FollowUpRow, StreamRow, CheckpointRow], None]
"""Does a follow-up's work, and removes or postpones it in the transaction that records the answer."""
# A probe can take minutes, so the gates have a thread of their own.
_THREADS: dict[str, tuple[Sequence[FollowUpKind], _Answer]] = {
    "gates": (gates.KINDS, gates.answer),
    "training state": ((FollowUpKind.TRAINING_STATE,), training_state.answer),
}
_BATCH = 100
_IDLE_SECONDS = 30.0
_AFTER_OUTAGE, _AFTER_ERROR = 1.0, 30.0


class FollowUps:
    def __init__(self, context: Context, supervisor: Supervisor) -> None:
        self._context, self._supervisor = context, supervisor
        self._wakes = {part: threading.Event() for part in _THREADS}
        self.error: Exception | None = None
        """The last unforeseen error, while it keeps a follow-up from being answered."""

    def start(self) -> None:
        for part in _THREADS:
            self._supervisor.start(part, partial(self._work, part))

    def queue(
        self, tx: JobTransaction, stream: StreamRow, row: CheckpointRow, diffed: Diffed, is_current: bool
    ) -> None:
        if stream.client is not None:
            return
        delays = dict.fromkeys(gates.wanted(tx.folder, has_base=diffed.base is not None), 0.0)
        if (delay := training_state.first_look(tx.job, tx.folder, stream, self._context.once)) is not None:
            delays[FollowUpKind.TRAINING_STATE] = delay
        base_id = diffed.base.id if diffed.base else None
        for kind, delay in delays.items():
            due = FollowUpRow(stream.id, row.id, base_id, kind, is_current, tx.job.occurred_at, tx.now + delay)
            follow_ups.add(tx.connection, due)
        tx.queued.update(delays)

    def wake(self, kinds: Collection[FollowUpKind] = tuple(FollowUpKind)) -> None:
        for part, (own, _) in _THREADS.items():
            if set(own).intersection(kinds):
                self._wakes[part].set()

    def are_done(self) -> bool:
        return not self._waiting(tuple(FollowUpKind), 1)

    def _waiting(self, kinds: Sequence[FollowUpKind], most: int) -> list[FollowUpRow]:
        context = self._context
        with context.database.reading() as connection:
            return follow_ups.waiting(connection, context.site, list(context.folders), kinds, most)

    def _work(self, part: str) -> None:
        while not self._supervisor.stopping.is_set():
            self._wakes[part].clear()
            try:
                pause = self._answer_those_due(part)
            except ServiceUnavailable:
                pause = _AFTER_OUTAGE
            self._wakes[part].wait(pause)

    def _answer_those_due(self, part: str) -> float:
        """Returns how long to wait for the next."""
        rows = self._waiting(_THREADS[part][0], _BATCH)
        for row in rows:
            if (pause := row.due_at - self._context.clock()) > 0 or self._supervisor.stopping.is_set():
                return min(pause, _IDLE_SECONDS)
            self._answer(part, row)
        return 0 if rows else _IDLE_SECONDS

    def _answer(self, part: str, follow_up: FollowUpRow) -> None:
        context = self._context
        with context.database.reading() as connection:
            row = checkpoints.by_id(connection, follow_up.checkpoint_id)
            if row is None or not follow_ups.exists(connection, follow_up):
                return
            stream = streams.by_id(connection, row.stream_id)
        try:
            _THREADS[part][1](context, follow_up, stream, row)
        except BucketUnavailable as error:  # those of other folders go on
            self.error = error if context.once else self.error
            logs.event("waiting", logging.WARNING, path=row.path, reason=error)
            with context.database.writing() as connection:
                follow_ups.postpone(connection, follow_up, context.clock() + context.settings.rescan_seconds)
        except ServiceUnavailable:
            raise
        except Exception as error:  # the others must not wait for this one
            if self._supervisor.stopping.is_set():
                return
            self.error = error
            logs.event("follow_up_failed", logging.ERROR, traceback=True, kind=follow_up.kind, path=row.path)
            self._supervisor.report(part, f"a follow-up cannot be answered ({describe(error)})")
            with context.database.writing() as connection:
                follow_ups.postpone(connection, follow_up, context.clock() + _AFTER_ERROR)
        else:
            self.error = None
            self._supervisor.report(part, None)
            release_snapshots(context, stream.name)
