"""Writes a judged checkpoint into the history: its row, its diff, its findings and its stream's totals."""

from collections.abc import Sequence
from dataclasses import replace

from monitor.daemon.record import duplicates, losses, updates
from monitor.daemon.record.classify import Classification, Diffed, Kind, Relatives
from monitor.daemon.record.findings import FindingLocation, close_passed, of_rules, raise_findings, worded
from monitor.daemon.record.judging import Judgement, save_times
from monitor.daemon.record.last_good import good_before, mark_damaged
from monitor.daemon.record.latest import kind_counts, latest_figures
from monitor.daemon.record.transaction import JobTransaction, tallied
from monitor.rules.problem import Problem
from monitor.rules.stream import timing
from monitor.rules.stream.judge import STATE_RULES
from monitor.rules.stream.optimizer import OPTIMIZER_SUBJECT
from monitor.store import checkpoints, diffs, findings, last_good, streams
from monitor.store.rows import CheckpointRow, FindingRow, StreamRow
from monitor.store.states import Status

_LONGEST_LOOK_BACK = 1000
"""A fault that has held for more saves than this has had its onset marked long since."""


def commit_checkpoint(
    tx: JobTransaction,
    diffed: Diffed,
    found: Classification,
    relatives: Relatives,
    recent: Sequence[CheckpointRow],
    judgement: Judgement,
    max_layers: int,
) -> CheckpointRow:
    connection, table, is_new = tx.connection, diffed.result.comparison.diffs, found.kind is Kind.NEW
    stream = judgement.stream
    if is_new and judgement.is_regular:
        stream = losses.record_gap(tx, stream, found.position, recent, diffed.result.trainer_deletes)
    row = _checkpoint_row(tx, diffed, found, relatives, judgement)
    row = replace(row, id=checkpoints.insert(connection, row))
    old_id = diffed.base.id if diffed.base else None
    diffs.insert(connection, stream_id=stream.id, old_id=old_id, new_id=row.id, created_at=tx.now, table=table)

    copies = duplicates.earlier_copies(stream, relatives.same_weights)
    announced = [finding for copy in copies for finding in duplicates.adopt_copy(tx, copy.row, row)]
    stream = _mark_onset(tx, stream, row, judgement.problems)
    _report(tx, stream, row, judgement, is_new, announced)
    if stream.federation_id:
        updates.store(tx, diffed.result, diffed.base, stream, row.id, found.position[1], judgement.problems)

    times = [*save_times(recent if stream.client is None else ()), tx.job.files.modified_at]
    patience = timing.patience(times[-timing.KEPT_SAVES :], tx.folder.rules.overdue)
    stream = tallied(stream, {Status.OK: 1, Status.DUPLICATE: len(copies), **kind_counts(table)})
    stream = replace(tx.active(stream, patience or 0), last_id=row.id)
    if row.good and (is_new or stream.last_good_id is None):
        stream = replace(stream, last_good_id=row.id)
    if is_new:
        due_at = (stream.active_at or 0) + patience if patience and judgement.is_regular else None
        latest = latest_figures(table, row, tx.job.occurred_at, stream.latest, max_layers)
        stream = replace(stream, head_id=row.id, latest=latest, due_at=due_at, completed=None)
        _keep_originals_alive(tx, judgement.mirrors or ())
    streams.save(connection, stream, judgement.rule_state)
    return row


def _checkpoint_row(
    tx: JobTransaction, diffed: Diffed, found: Classification, relatives: Relatives, judgement: Judgement
) -> CheckpointRow:
    result, problems = diffed.result, judgement.problems
    has_new_zeros = any(problem.rule == "zeroed" and problem.worsened for problem in problems)
    return replace(
        tx.new_row(judgement.stream, Status.OK, *found.position),
        reason=_caveat(tx, diffed),
        format=result.format,
        snapshot=tx.job.snapshot,
        fingerprint=result.comparison.fingerprint,
        content=result.content,
        repeats=judgement.repeats,
        good=not (judgement.repeats or any(problem.damages for problem in problems)),
        maybe_unfinished=bool(tx.job.hole_bytes) or has_new_zeros,
        attempt=attempt_of(found, relatives.head, problems),
        unread_tensors=result.unread_tensors,
    )


def attempt_of(found: Classification, head: CheckpointRow | None, problems: Sequence[Problem]) -> int:
    """The number of the attempt. A new one begins when the run goes back to an earlier step or to other weights."""
    if head is None:
        return 1
    has_restarted = found.position < head.position or any(problem.new_attempt for problem in problems)
    return (head.attempt or 1) + (found.kind is Kind.NEW and has_restarted)


def _caveat(tx: JobTransaction, diffed: Diffed) -> str | None:
    if diffed.base_lost:
        instead = "an earlier one" if diffed.base else "nothing"
        return f"its predecessor could not be read any more; compared with {instead}"
    if tx.job.position.client is not None and diffed.base is None:
        return "the global model that it started from has not been seen"
    return None


def _mark_onset(tx: JobTransaction, stream: StreamRow, row: CheckpointRow, problems: Sequence[Problem]) -> StreamRow:
    saves_ago = max((problem.saves_ago for problem in problems if problem.damages), default=0)
    if not 0 < saves_ago <= _LONGEST_LOOK_BACK:
        return stream
    return mark_damaged(tx.connection, stream, last_good.good_among_previous(tx.connection, row, saves_ago))


def _report(
    tx: JobTransaction,
    stream: StreamRow,
    row: CheckpointRow,
    judgement: Judgement,
    is_new: bool,
    announced: Sequence[FindingRow],
) -> None:
    """Close the findings that have passed, and raise the new ones."""
    connection, problems = tx.connection, judgement.problems
    known = findings.holding(connection, stream.id)
    judged = [each for each in of_rules(known, STATE_RULES) if is_new and each.subject != OPTIMIZER_SUBJECT]
    judged += of_rules(known, ["snapshot_space"] if tx.job.snapshot else [])
    passed = close_passed(connection, judged, problems, tx.now)
    findings.mark_passed(connection, [each.id for each in known if is_new and not each.lasting])

    # What an original's stream reports already, its mirror does not report again.
    mirrored = [
        each for other in judgement.mirrors or () if problems for each in findings.holding(connection, other.id)
    ]
    problems = [each for each in problems if each.rule not in {other.rule for other in mirrored if other.lasting}]
    if not (problems or tx.job.no_room):
        return
    good = checkpoints.by_id(connection, stream.last_good_id) if is_new else good_before(connection, row)
    problems = [worded(problem, stream, row.step, good) for problem in problems]
    problems += [_no_room(row, tx.job.no_room)] if tx.job.no_room else []
    at = FindingLocation(stream.id, row.id, row.step, tx.job.occurred_at, good.id if good else None)
    # Damage that turns into other damage is one incident, so closed findings are offered for linking too.
    still = [each for each in known if each not in passed or (each.damages and not row.good)]
    tx.raised.extend(raise_findings(connection, at, problems, still, tx.folder.rules, tx.now, announced))


def _no_room(row: CheckpointRow, why: str) -> Problem:
    return Problem(
        "snapshot_space",
        f"No room for a snapshot of step {row.step}: {why}. Until there is, a checkpoint that is deleted or "
        "overwritten cannot be compared with. Free some of the state folder's disk, or raise snapshots.budget.",
    )


def _keep_originals_alive(tx: JobTransaction, originals: Sequence[StreamRow]) -> None:
    """A run whose `last` file still changes is not overdue, though it saves numbered files only when it improves."""
    for seen in sorted(originals, key=lambda each: each.id):
        stream = streams.locked(tx.connection, seen.id)
        recent = checkpoints.before(tx.connection, stream.id, checkpoints.END, timing.KEPT_SAVES)
        patience = timing.patience(save_times(recent), tx.folder.rules.overdue)
        overdue = of_rules(findings.holding(tx.connection, stream.id), ["overdue"])
        close_passed(tx.connection, overdue, [], tx.now)
        stream = tx.active(stream, patience or 0)
        is_expected = patience is not None and (stream.due_at is not None or bool(overdue))
        streams.save(
            tx.connection, replace(stream, due_at=(stream.active_at or 0) + (patience or 0) if is_expected else None)
        )
