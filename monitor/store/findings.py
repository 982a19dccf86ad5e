"""The life of a finding.

`resolved_at` says whether people should still look at it. `cause` says whether it is still so: an acknowledged
finding whose cause holds keeps the same trouble from being raised again.
"""

import time
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from sqlalchemy import ColumnElement, Connection, bindparam, func, select

from monitor.rules.problem import Problem
from monitor.rules.settings import Rules
from monitor.store.database import Record
from monitor.store.schema import checkpoint, finding, stream
from monitor.util.text import printable

HOLDS, PASSED, OVER = "holds", "passed", "over"
"""An event has PASSED once a later checkpoint has come; it is OVER when it has also been shown for long enough."""
ACKNOWLEDGED = "acknowledged"
_LONGEST_MESSAGE = 2000

_f = finding.c
_HOLDING = select(finding).where(_f.stream_id == bindparam("stream"), _f.cause == HOLDS)
_WITH_STREAM = select(finding, stream.c.name.label("stream"), stream.c.folder, stream.c.home).join_from(finding, stream)


@dataclass(frozen=True, slots=True)
class FindingLocation:
    stream_id: int
    checkpoint_id: int | None
    step: int | None
    occurred_at: float


def holding(connection: Connection, stream_id: int) -> list[Record]:
    return list(connection.execute(_HOLDING, {"stream": stream_id}))


def raise_new(
    connection: Connection, at: FindingLocation, problems: Iterable[Problem], known: Sequence[Record], rules: Rules
) -> list[Problem]:
    """Store the problems that are news beside the `known` findings, and return them."""
    raised = []
    for problem in problems:
        rule = rules.named(problem.rule)
        same = [row for row in known if problem.lasting and (row.rule, row.subject) == (problem.rule, problem.subject)]
        if (
            problem.continued
            or not rule.enabled
            or any(row.resolved_at is None or not problem.worsened for row in same)
        ):
            continue
        close(connection, same, "worsened")
        values = {
            "stream_id": at.stream_id,
            "checkpoint_id": at.checkpoint_id,
            "step": at.step,
            "rule": problem.rule,
            "subject": problem.subject,
            "severity": rule.severity,
            "message": printable(problem.message)[:_LONGEST_MESSAGE],
            "cause": HOLDS,
            "lasting": problem.lasting,
            "delivered": False,
            "created_at": time.time(),
            "occurred_at": at.occurred_at,
        }
        connection.execute(finding.insert(), values)
        raised.append(problem)
    return raised


def settle(
    connection: Connection, known: Sequence[Record], judged: Collection[str], problems: Sequence[Problem]
) -> None:
    """Close the states of the `judged` rules that no longer hold."""
    still = {(problem.rule, subject) for problem in problems for subject in (problem.subject, *problem.covers)}
    states = [row for row in known if row.lasting and row.rule in judged]
    close(connection, [row for row in states if (row.rule, row.subject) not in still], "passed")


def move_on(connection: Connection, known: Sequence[Record]) -> None:
    if events := [row.id for row in known if not row.lasting]:
        connection.execute(finding.update().where(_f.id.in_(events)).values(cause=PASSED))


def close(connection: Connection, rows: Sequence[Record], resolution: str) -> None:
    if rows:
        _close(connection, _f.id.in_([row.id for row in rows]), resolution)


def close_about(connection: Connection, row: Record, resolution: str) -> None:
    """Close the findings of a checkpoint, and those that earlier bad files of its name have left."""
    about = (_f.checkpoint_id == row.id) | ((_f.subject == row.path) & (_f.cause != OVER))
    _close(connection, (_f.stream_id == row.stream_id) & about, resolution)


def _close(connection: Connection, which: ColumnElement[bool], resolution: str) -> None:
    now = bindparam("now", time.time(), _f.resolved_at.type)
    ending = {"resolved_at": func.coalesce(_f.resolved_at, now), "resolution": func.coalesce(_f.resolution, resolution)}
    connection.execute(finding.update().where(which).values(cause=OVER, **ending))


def shown_long_enough(connection: Connection, site: str, since: float) -> list[Record]:
    return list(
        connection.execute(_WITH_STREAM.where(stream.c.site == site, _f.cause == PASSED, _f.occurred_at < since))
    )


def of_finished_runs(connection: Connection, site: str, now: float) -> list[Record]:
    query = _WITH_STREAM.where(stream.c.site == site, _f.cause.in_((HOLDS, PASSED)), stream.c.quiet_at < now)
    return list(connection.execute(query))


def already_told(connection: Connection, stream_ids: Collection[int], checkpoint_ids: Collection[int]) -> set[str]:
    """The rules that have a finding for one of these checkpoints, or a lasting one in these streams."""
    if not stream_ids:
        return set()
    covers = _f.checkpoint_id.in_(checkpoint_ids) | (_f.lasting & (_f.cause == HOLDS))
    return set(connection.scalars(select(_f.rule).where(_f.stream_id.in_(stream_ids), covers)))


def undelivered(connection: Connection, site: str) -> list[Record]:
    query = (
        _WITH_STREAM.add_columns(stream.c.client, stream.c.quiet_at, checkpoint.c.path)
        .outerjoin(checkpoint, checkpoint.c.id == _f.checkpoint_id)
        .where(stream.c.site == site, _f.delivered == False)  # noqa: E712  (a bare NOT would not use the index)
    )
    return list(connection.execute(query.order_by(_f.id).limit(1000)))


def mark_delivered(connection: Connection, rows: Sequence[Record]) -> None:
    connection.execute(finding.update().where(_f.id.in_([row.id for row in rows])).values(delivered=True))


def acknowledge(connection: Connection, finding_ids: Collection[int]) -> None:
    """Also silences a finding that has just closed by itself and is still being shown."""
    now = bindparam("now", time.time(), _f.resolved_at.type)
    ending = {"resolved_at": func.coalesce(_f.resolved_at, now), "resolution": ACKNOWLEDGED}
    connection.execute(finding.update().where(_f.id.in_(finding_ids)).values(**ending))
