"""Sends the outbox to the upstream in batches, and stores the findings that come back.

A batch names the last one that it takes to be applied, and the server applies it only if that is so. After any doubt
the site asks where it stands, and queues again what came later. So each change takes effect once.
"""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path

from sqlalchemy import Connection

from monitor.config.settings import Settings
from monitor.daemon.record.findings import log_findings
from monitor.daemon.supervisor import Supervisor
from monitor.daemon.upstream.client import Throttled, UploadFailed, UpstreamClient
from monitor.errors import ServiceUnavailable, UserError
from monitor.store import federations, folders, outbox
from monitor.store.database import Database
from monitor.store.outbox import Key, RowKind
from monitor.uploads import verdicts
from monitor.uploads.export import BatchBuilder
from monitor.uploads.paths import PathHider
from monitor.uploads.protocol import MAX_RECORDS, Batch, Receipt
from monitor.util import logs
from monitor.util.text import counted, printable
from monitor.web.health import UpstreamHealth

PART = "upload"
_POLL_SECONDS = 0.5
_LONGEST_HEARTBEAT, _LONGEST_PAUSE = 5.0, 15.0
_TRIES_OF_A_SINGLE_RUN = 3


def path_hider(connection: Connection, site: str, settings: Settings) -> PathHider:
    """Hides the watched folders, past and present, and the other places that the configuration names."""
    others: list[Path | str | None] = [settings.state_dir, Path.home()]
    for each in (settings, *settings.watch):
        named = each.verify and each.verify.reference, each.check and each.check.model, each.probe and each.probe.texts
        others += [Path(path).parent for path in named if isinstance(path, str | Path)]
    hidden = {printable(str(path)): "" for path in others}
    return PathHider(hidden | {path: name for name, path in folders.claimed(connection, site).items()})


class Uploader:
    """`is_idle` says whether every checkpoint that the daemon has seen is recorded."""

    def __init__(
        self, settings: Settings, site: str, database: Database, is_idle: Callable[[], bool], clock: Callable[[], float]
    ) -> None:
        if database.url.drivername != "sqlite":
            raise UserError("a site with an upstream keeps its own history in SQLite; remove `db` or `upstream`.")
        self._settings, self._site, self._database, self._is_idle, self._clock = (
            settings,
            site,
            database,
            is_idle,
            clock,
        )
        self._client = UpstreamClient(settings)
        self._receipt: Receipt | None = None
        """The last one, unless something has gone wrong since."""
        self._called_at = 0.0
        self._refusal: str | None = None
        self._has_retried_refused = False
        self._failure: UploadFailed | None = None
        self._waiting_rows = 0

    def health(self) -> UpstreamHealth:
        return UpstreamHealth(is_up=self._failure is None, waiting_rows=self._waiting_rows)

    def forget_position(self) -> None:
        """Ask the server anew where this site stands, because our database has been restored."""
        self._receipt = None

    def run(self, supervisor: Supervisor) -> None:
        """Upload until the supervisor stops."""
        pause, heartbeat = 0.0, min(self._settings.rescan_seconds, _LONGEST_HEARTBEAT)
        while not supervisor.stopping.wait(pause):
            try:
                is_due = time.monotonic() - self._called_at >= heartbeat
                has_more = self._step(leaving=False) if is_due or self._count_waiting() else False
                pause = 0 if has_more else min(_POLL_SECONDS, heartbeat)
            except Throttled as throttled:
                pause = throttled.seconds
            except ServiceUnavailable:
                pause = min(max(2 * pause, _POLL_SECONDS), _LONGEST_PAUSE)
            is_stopped = self._failure is not None and self._failure.needs_a_person
            supervisor.report(PART, str(self._failure) if is_stopped else self._refusal)

    def finish(self, stop_asked: threading.Event) -> None:
        """For a single run: upload everything. Raises UserError to say why that could not be done."""
        failures, has_more = 0, True
        while has_more and not stop_asked.is_set():
            try:
                has_more, failures = self._step(leaving=True), 0
            except Throttled as throttled:
                stop_asked.wait(throttled.seconds)
            except UploadFailed as error:
                failures += 1
                if error.needs_a_person or failures == _TRIES_OF_A_SINGLE_RUN:
                    waiting = counted(self._count_waiting(), "row")
                    raise UserError(f"{error} All is recorded here; {waiting} wait for the next run.") from None
                stop_asked.wait(_POLL_SECONDS * failures)
        if self._refusal:
            raise UserError(f"upstream {self._settings.upstream}: {self._refusal}.")

    def _count_waiting(self) -> int:
        with self._database.reading() as connection:
            self._waiting_rows = outbox.count_waiting(connection)
        return self._waiting_rows

    def _step(self, leaving: bool) -> bool:
        """Make one call. Returns whether another should follow at once."""
        before, self._receipt = self._receipt, None
        batch, keys = self._next_batch(before, leaving) if before else (self._question(), [])
        self._called_at = time.monotonic()
        try:
            receipt = self._client.post(batch)
        except UploadFailed as error:
            if str(error) != str(self._failure):
                logs.event("upload_failed", logging.WARNING, reason=error)
            self._failure = error
            self._count_waiting()
            raise
        if self._failure:
            logs.event("upload_resumed")
        self._failure = None
        is_in_step = before is not None and (receipt.history, receipt.applied) == (
            batch.history,
            batch.sequence or batch.after,
        )
        self._take_receipt(receipt, keys, is_in_step)
        self._receipt = receipt
        return not is_in_step or bool(self._count_waiting())

    def _question(self) -> Batch:
        with self._database.writing() as connection:
            outbox.enable(connection, self._site)
            if not self._has_retried_refused:
                outbox.retry_refused(connection)
        self._has_retried_refused = True
        return Batch(version=1, sent_at=self._clock())

    def _next_batch(self, before: Receipt, leaving: bool) -> tuple[Batch, list[Key]]:
        """The rows are read and marked in one transaction, so that one which changes later is queued again."""
        was_idle = self._is_idle()
        with self._database.writing() as connection:
            federations.hand_over_to_server(connection)
            builder = BatchBuilder(connection, self._site, path_hider(connection, self._site, self._settings))
            keys = deque(outbox.waiting(connection, MAX_RECORDS))
            while keys and not builder.is_full:
                if following := builder.add(keys.popleft()):
                    outbox.mark(connection, [following], None)
                    keys.extendleft([] if following in keys else [following])
            sequence = outbox.next_sequence(connection) if builder.keys else 0
            outbox.mark(connection, builder.keys, sequence)
            rest = outbox.waiting(connection, 1)
        envelope = Batch(
            version=1,
            sent_at=self._clock(),
            sequence=sequence,
            after=before.applied,
            history=before.history,
            caught_up=was_idle and not (rest and rest[0].kind <= RowKind.UPDATE),
            leaving=leaving and not rest,
            verdicts_digest=before.verdicts_digest,
        )
        return builder.build(envelope), builder.keys

    def _take_receipt(self, receipt: Receipt, keys: list[Key], is_in_step: bool) -> None:
        if is_in_step and not receipt.refused and receipt.verdicts is None:
            return
        refused = {(each.kind, each.id) for each in receipt.refused}
        with self._database.writing() as connection:
            if not is_in_step:
                outbox.resume_from(connection, receipt.history, receipt.applied)
            outbox.mark(connection, (key for key in keys if (key.kind, key.row_id) in refused), outbox.REFUSED)
            raised = verdicts.store_at_site(connection, self._site, receipt.verdicts or (), self._clock())
        for stream_name, row in raised:
            log_findings(stream_name, [row])
        if receipt.refused and self._refusal is None:
            self._refusal = f"it refuses some of this site's rows: {receipt.refused[0].reason}"
