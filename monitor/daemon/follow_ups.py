"""Follow-ups: the gates, and another look for the parts of a save that had not come with its weights.

They are rows in the diff's own transaction, so a stop or an outage only delays them.
"""

import logging
import threading
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial

from sqlalchemy import Connection

from monitor.config.settings import Folder
from monitor.daemon.context import Context
from monitor.daemon.supervisor import Supervisor, describe
from monitor.diff.compare import ExecutionOptions, Progress
from monitor.errors import BucketUnavailable, OutOfResources, ServiceUnavailable, UserError
from monitor.evidence import OptimizerReport, OptimizerStatus, SaveFacts
from monitor.gates.settings import CheckSettings, ProbeSettings, Verdict, VerifySettings
from monitor.history import record
from monitor.history.classify import Diffed
from monitor.history.reconcile import log_findings, of_rules, record_later_problems
from monitor.history.transaction import JobTransaction
from monitor.readers.pool import ReaderFailed
from monitor.readers.reading import RestRequest, RestResult, Target, read_rest
from monitor.rules.rule import Problem
from monitor.saves.streams import AliasRank
from monitor.storage.paths import in_bucket
from monitor.store import checkpoints, findings, follow_ups, streams
from monitor.store.rows import (
    CheckpointRow,
    FindingRow,
    FollowUpKind,
    FollowUpRow,
    GateFigures,
    Source,
    StreamRow,
)
from monitor.util import logs
from monitor.util.text import printable

# The follow-ups `verify`, `check` and `probe`.

KINDS = (FollowUpKind.CHECK, FollowUpKind.VERIFY, FollowUpKind.PROBE)
_GateSettings = VerifySettings | CheckSettings | ProbeSettings


@dataclass(frozen=True, slots=True)
class GateRequest:
    settings: _GateSettings
    new: Target
    old: Target | None
    execution: ExecutionOptions


def wanted(folder: Folder, has_base: bool) -> list[FollowUpKind]:
    return [kind for kind in KINDS if _settings(folder, kind) and (has_base or kind is not FollowUpKind.PROBE)]


def answer(context: Context, follow_up: FollowUpRow, stream: StreamRow, row: CheckpointRow) -> None:
    folder = context.folders[stream.folder]
    settings = _settings(folder, follow_up.kind)  # None if the gate has been switched off since
    verdict, has_run = _ask(context, folder, settings, follow_up, row) if settings else (None, False)
    raised = []
    with context.database.writing() as connection:
        stream = streams.locked(connection, stream.id)
        if follow_ups.remove(connection, follow_up) and verdict:
            raised = _record(connection, folder, follow_up, stream, row, verdict, has_run, context.clock())
    log_findings(stream.name, raised)


def run_gate(request: GateRequest, progress: Progress) -> Verdict:
    """Runs in a reader process."""
    from monitor.gates.check import check_gate
    from monitor.gates.probe import probe_gate
    from monitor.gates.verify import verify_gate

    new = request.new.open(progress)
    match request.settings, request.old:
        case VerifySettings() as settings, _:
            verdict = verify_gate(new, settings, request.execution)
        case CheckSettings() as settings, _:
            verdict = check_gate(new, settings)
        case ProbeSettings() as settings, Target() as old:
            old.require_unchanged()
            verdict = probe_gate(old.folder, request.new.folder, settings, progress)
        case _:
            raise UserError("its predecessor is gone")
    request.new.require_unchanged()
    return verdict


def _settings(folder: Folder, kind: FollowUpKind) -> _GateSettings | None:
    by_kind = {FollowUpKind.CHECK: folder.check, FollowUpKind.VERIFY: folder.verify, FollowUpKind.PROBE: folder.probe}
    return by_kind[kind]


def _ask(
    context: Context, folder: Folder, settings: _GateSettings, follow_up: FollowUpRow, row: CheckpointRow
) -> tuple[Verdict, bool]:
    """The verdict, and whether the gate could be run. One that could not is not passed."""
    with context.database.reading() as connection:
        base = checkpoints.by_id(connection, follow_up.base_id)
    locally = replace(context.execution, executor=None)  # a scheduler that goes away must not fail a checkpoint
    old = context.target_of(base, folder.read_options()) if base else None
    request = GateRequest(settings, context.target_of(row, folder.read_options()), old, locally)
    total = settings.timeout_seconds if isinstance(settings, ProbeSettings) else None
    try:
        timeout = total or context.reader_timeout(row.size_bytes or 0)
        return context.readers.call(run_gate, request, timeout, total=total), True
    except (OutOfResources, BucketUnavailable):
        raise
    except UserError as error:
        return Verdict(False, f"could not be run: {error}", {}), False
    except ReaderFailed as error:
        return Verdict(False, f"could not be run: its process {error}", {}), False


def _record(
    connection: Connection,
    folder: Folder,
    follow_up: FollowUpRow,
    stream: StreamRow,
    row: CheckpointRow,
    verdict: Verdict,
    has_run: bool,
    now: float,
) -> list[FindingRow]:
    gate, rule = follow_up.kind, f"{follow_up.kind}_failed"
    figures = GateFigures(
        passed=verdict.passed,
        worst_diff=verdict.figures.get("worst_diff"),
        changed_share=verdict.figures.get("changed_share"),
        kl_divergence=verdict.figures.get("kl_divergence"),
    )
    follow_ups.add_gate_answer(connection, follow_up, printable(verdict.summary), figures, has_run, now)
    if follow_up.is_current:
        stream = replace(
            stream, latest=stream.latest | {"gates": stream.latest.get("gates", {}) | {gate.value: figures}}
        )
    # A probe is about one step from the last; the other two are about a state.
    problem = Problem(
        rule, f"{gate} failed: {verdict.summary}", lasting=gate is not FollowUpKind.PROBE, damages=has_run
    )
    judged = of_rules(findings.holding(connection, stream.id), [rule] if follow_up.is_current else [])
    problems = [] if verdict.passed else [problem]
    at = follow_up.occurred_at
    return record_later_problems(connection, folder.rules, stream, row, at, problems, judged, now, Source.GATE)


# A probe can take minutes, so the gates have a thread of their own.
_REST = FollowUpKind.TRAINING_STATE
_THREADS: dict[str, Sequence[FollowUpKind]] = {"gates": KINDS, "training state": (_REST,)}
_RETRY_SECONDS = 0.5
_BATCH = 100
_IDLE_SECONDS = 30.0
_AFTER_OUTAGE, _AFTER_ERROR = 1.0, 30.0


class FollowUps:
    def __init__(self, context: Context, supervisor: Supervisor) -> None:
        self._context, self._supervisor = context, supervisor
        self._wakes = {part: threading.Event() for part in _THREADS}
        self._looking: defaultdict[int, threading.Lock] = defaultdict(threading.Lock)
        """By stream, so that the rest of a save is not read twice at once."""
        self._left_to_watcher: dict[int, float] = {}
        """Until when to wait for the watcher's word that a checkpoint's writer has finished."""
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
        delays = dict.fromkeys(wanted(tx.folder, has_base=diffed.base is not None), 0.0)
        if diffed.result.is_pending:
            delays[_REST] = 0
        if tx.job.is_unfinished:
            self._left_to_watcher[row.id] = tx.now + tx.folder.open_write_seconds
        base_id = diffed.base.id if diffed.base else None
        for kind, delay in delays.items():
            due = FollowUpRow(stream.id, row.id, base_id, kind, is_current, tx.job.occurred_at, tx.now + delay)
            follow_ups.add(tx.connection, due)
        tx.queued.update(delays)

    def wait_seconds(self, folder: Folder) -> float:
        """How long a save must have rested before what it lacks is taken as final."""
        return folder.quiet_seconds if self._context.once else folder.upload_seconds

    def finish_newest(self, stream: StreamRow) -> bool:
        """Look for what the stream's newest save lacked, before the next is judged. False if it lacked nothing."""
        if stream.latest.get("optimizer") != OptimizerStatus.PENDING:
            return False
        with self._context.database.reading() as connection:
            head = checkpoints.by_id(connection, stream.head_id)
        if head:
            self._look(head)
        return True

    def look_again(self, row: CheckpointRow, stops_short: str | None) -> None:
        """Judge a save again, because its other files have changed."""
        if row.is_ok:
            self._look(row, amended=True, stops_short=stops_short)

    def _look(self, row: CheckpointRow, amended: bool = False, stops_short: str | None = None) -> None:
        context = self._context
        self._left_to_watcher.pop(row.id, None)
        with self._looking[row.stream_id]:
            with context.database.reading() as connection:
                stream, save = streams.by_id(connection, row.stream_id), record.awaited(connection, row)
                queued = [e for e in follow_ups.of_stream(connection, stream.id, _REST) if e.checkpoint_id == row.id]
            if stream.federation_id or not (queued or amended):
                return
            folder = context.folders[stream.folder]
            rest = self._read_rest(folder, stream, save, 0 if amended else self.wait_seconds(folder))
            stops_short = save.case.stops_short if save.case and not amended else stops_short
            due_at = context.clock() + _RETRY_SECONDS
            due_at += context.settings.rescan_seconds if in_bucket(folder.path) and not context.once else 0
            raised = []
            with context.database.writing() as connection:
                streams.locked(connection, stream.id)
                for each in queued:
                    follow_ups.remove(connection, each)
                if rest.is_pending and not stops_short:
                    follow_ups.add(connection, FollowUpRow(stream.id, row.id, None, _REST, True, row.seen_at, due_at))
                else:
                    raised = record.complete(connection, folder, save, rest, stops_short, context.clock())
        self.wake([_REST])
        log_findings(stream.name, raised)

    def _read_rest(self, folder: Folder, stream: StreamRow, save: record.Awaited, wait_seconds: float) -> RestResult:
        context, row = self._context, save.row
        step = row.step if stream.alias_rank == AliasRank.NUMBERED else None
        rest = record.rest_of(folder, save.previous, step, not save.has_base, wait_seconds)
        request = RestRequest(context.target_of(row, folder.read_options()), save.table, rest, context.execution)
        try:
            found = context.readers.call(read_rest, request, context.reader_timeout(row.size_bytes or 0))
        except ReaderFailed as error:
            unread = OptimizerReport(OptimizerStatus.UNREADABLE, reason=f"its reader {error}")
            return RestResult(save.table, SaveFacts(unread))
        # A single run does not wait for a writer that keeps its file open.
        if found.is_pending and context.once and context.clock() - row.seen_at > folder.corrupt_after_seconds:
            unread = OptimizerReport(OptimizerStatus.UNREADABLE, reason="it is still being written")
            return RestResult(save.table, replace(found.facts, optimizer=unread))
        return found

    def wake(self, kinds: Collection[FollowUpKind] = tuple(FollowUpKind)) -> None:
        for part, own in _THREADS.items():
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
        rows = self._waiting(_THREADS[part], _BATCH)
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
            if follow_up.kind is _REST and self._left_to_watcher.get(row.id, 0) > context.clock():
                with context.database.writing() as connection:
                    follow_ups.postpone(connection, follow_up, context.clock() + 10 * _RETRY_SECONDS)
            elif follow_up.kind is _REST:
                self._look(row)
            else:
                answer(context, follow_up, stream, row)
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
            context.keepers[stream.folder].look_at(stream.name)
