"""Problems that a follow-up finds with a checkpoint whose row is already committed."""

from collections.abc import Sequence

from sqlalchemy import Connection

from monitor.daemon.record.findings import FindingLocation, close_passed, raise_findings, worded
from monitor.daemon.record.last_good import good_before, mark_damaged
from monitor.rules.problem import Problem
from monitor.rules.settings import Rules
from monitor.store import findings, streams
from monitor.store.rows import CheckpointRow, FindingRow, StreamRow


def record_later_problems(
    connection: Connection,
    rules: Rules,
    stream: StreamRow,
    row: CheckpointRow,
    occurred_at: float,
    problems: Sequence[Problem],
    judged: Sequence[FindingRow],
    now: float,
) -> list[FindingRow]:
    """Raise the problems, close those of the `judged` findings that have passed, and save the locked stream."""
    problems = [problem for problem in problems if rules.named(problem.rule).enabled]
    close_passed(connection, judged, problems, now)
    if any(problem.damages for problem in problems):
        stream = mark_damaged(connection, stream, [row])
    streams.save(connection, stream)
    if not problems:
        return []
    good = good_before(connection, row)
    at = FindingLocation(stream.id, row.id, row.step, occurred_at, good.id if good else None)
    # Later checkpoints may be recorded already, and their findings are not where this began.
    known = findings.holding(connection, stream.id)
    known = [each for each in known if each in judged or (each.checkpoint_id or 0) <= row.id]
    raised = raise_findings(connection, at, [worded(p, stream, row.step, good) for p in problems], known, rules, now)
    if stream.head_id != row.id:
        findings.mark_passed(connection, [each.id for each in raised if not each.lasting])
    return raised
