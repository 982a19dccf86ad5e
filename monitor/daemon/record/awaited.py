"""A client's checkpoint that was recorded before the global model that it started from."""

from dataclasses import replace

from monitor.daemon.record import updates
from monitor.daemon.record.classify import Diffed
from monitor.daemon.record.findings import FindingLocation, raise_findings, worded
from monitor.daemon.record.last_good import good_before
from monitor.daemon.record.transaction import JobTransaction
from monitor.rules.stream.judge import Evidence, StreamState, judge
from monitor.store import checkpoints, diffs, findings, streams
from monitor.store.rows import CheckpointRow


def replace_placeholder(tx: JobTransaction, diffed: Diffed, row: CheckpointRow) -> None:
    """Replace the client's placeholder diff, now that its global model has arrived."""
    connection, result, base, step = tx.connection, diffed.result, diffed.base, row.position[1]
    stream = streams.locked(connection, row.stream_id)
    diffs.delete(connection, row.id)
    old_id, table = base.id if base else None, result.comparison.diffs
    diffs.insert(connection, stream_id=stream.id, old_id=old_id, new_id=row.id, created_at=tx.now, table=table)
    checkpoints.save(connection, replace(row, reason=None))

    problems, _ = judge(Evidence(result.comparison, True, step, is_client=True), StreamState(), tx.folder.rules)
    problems = updates.attributable(tx, result, base, stream, step, problems)
    reported, good = {each.rule for each in findings.about(connection, row)}, good_before(connection, row)
    new = [worded(each, stream, step, good) for each in problems if each.rule not in {"non_finite", *reported}]
    at = FindingLocation(stream.id, row.id, step, tx.job.occurred_at, good.id if good else None)
    tx.raised.extend(
        raise_findings(connection, at, new, findings.holding(connection, stream.id), tx.folder.rules, tx.now)
    )
    updates.store(tx, result, base, stream, row.id, step, problems)
