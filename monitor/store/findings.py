"""Finding rows.

`resolved_at` says whether people should still look at a finding. `cause` says whether what it reports is still so: an
acknowledged finding whose cause holds keeps the same trouble from being raised again.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from sqlalchemy import ColumnElement, Connection, Text, and_, bindparam, exists, false, func, select

from monitor.store import streams
from monitor.store.rows import SERVER, Cause, CheckpointRow, FindingRow, Resolution, RowMapping, StreamRow, among
from monitor.store.schema import checkpoint, delivery, finding, site, stream
from monitor.store.upsert import upsert

ROWS = RowMapping(finding, FindingRow)

_f = finding.c
_IN_STREAM = ROWS.select.where(_f.stream_id == bindparam("stream")).order_by(_f.id)
_HOLDING = _IN_STREAM.where(_f.cause == Cause.HOLDS)
_NOT_OVER = _f.cause.in_((Cause.HOLDS, Cause.PASSED))
_STANDS = _f.cause.in_((Cause.HOLDS, Cause.ENDED))
_DAMAGE = _IN_STREAM.where(_NOT_OVER, _f.damages, _f.good_before_id.is_not(None))
_NEWEST_DAMAGE = _DAMAGE.order_by(None).order_by(_f.id.desc()).limit(1)
_STANDING = _IN_STREAM.where(_STANDS)
_CURRENT = (_f.cause == Cause.HOLDS) | (_f.cause == Cause.PASSED) | (_f.cause == Cause.ENDED)
_FOLLOWS = (_f.resume_stream_id == bindparam("stream")) & _CURRENT
_ADVISE = (
    finding.update()
    .where(_FOLLOWS)
    .values(
        last_good_id=bindparam("good"), message=func.coalesce(_f.text + bindparam("advice", type_=Text), _f.message)
    )
)
_UPDATE = finding.update().where(_f.id == bindparam("row"))


def by_id(connection: Connection, finding_id: int) -> FindingRow | None:
    return ROWS.first(connection, ROWS.select.where(_f.id == finding_id))


def holding(connection: Connection, stream_id: int) -> list[FindingRow]:
    """The stream's findings whose cause holds, whether or not they are acknowledged."""
    return ROWS.all(connection, _HOLDING, {"stream": stream_id})


def standing(connection: Connection, stream_id: int) -> list[FindingRow]:
    """The same, and those that held when the run finished."""
    return ROWS.all(connection, _STANDING, {"stream": stream_id})


def standing_trouble(connection: Connection, stream_ids: Collection[int]) -> list[FindingRow]:
    """The same for several streams, without the notes."""
    query = ROWS.select.where(among(_f.stream_id, stream_ids), _STANDS, _f.severity != "info")
    return ROWS.all(connection, query.order_by(_f.id))


def with_ids(connection: Connection, finding_ids: Collection[int]) -> list[FindingRow]:
    return ROWS.all(connection, ROWS.select.where(among(_f.id, finding_ids)).order_by(_f.id)) if finding_ids else []


def not_over(connection: Connection, stream_id: int) -> list[FindingRow]:
    return ROWS.all(connection, _IN_STREAM.where(_CURRENT), {"stream": stream_id})


def newest(connection: Connection, stream_id: int, rule: str, subject: str) -> list[FindingRow]:
    """The last finding of this rule and subject, if there is one, whether it is over or not."""
    query = ROWS.select.where(_f.stream_id == stream_id, _f.rule == rule, _f.subject == subject)
    return ROWS.all(connection, query.order_by(_f.id.desc()).limit(1))


def about(connection: Connection, row: CheckpointRow) -> list[FindingRow]:
    """The findings that were raised at this checkpoint and are not over."""
    return ROWS.all(connection, _IN_STREAM.where(_NOT_OVER, _f.checkpoint_id == row.id), {"stream": row.stream_id})


def newest_with_damage(connection: Connection, stream_id: int) -> FindingRow | None:
    """The newest finding of damage that is not over, whether or not it is acknowledged. See its `good_before_id`."""
    return ROWS.first(connection, _NEWEST_DAMAGE, {"stream": stream_id})


def insert(connection: Connection, row: FindingRow) -> int:
    """Insert a finding. One that belongs to no incident begins its own."""
    finding_id = ROWS.insert(connection, row)
    if row.incident_id is None:
        connection.execute(finding.update().where(_f.id == finding_id).values(incident_id=finding_id))
    return finding_id


def save(connection: Connection, row: FindingRow) -> None:
    connection.execute(finding.update().where(_f.id == row.id).values(ROWS.values(row)))


def reword(connection: Connection, rows: Sequence[FindingRow]) -> None:
    """Write back what these findings say, and nothing of their state."""
    columns = ("message", "text", "tensors", "evidence", "severity", "damages", "last_good_id", "resume_stream_id")
    if rows:
        connection.execute(_UPDATE, [{"row": row.id, **{key: getattr(row, key) for key in columns}} for row in rows])


def advise(connection: Connection, stream_id: int, last_good_id: int | None, advice: str) -> None:
    """Make the findings that are not over name this checkpoint of the stream, and end with this sentence."""
    connection.execute(_ADVISE, {"stream": stream_id, "good": last_good_id, "advice": f" {advice}"})


def move_onset(connection: Connection, stream_id: int, bad_ids: Collection[int], good_id: int | None) -> None:
    """Give an earlier checkpoint to the findings that took one of these for the last good one before them."""
    concerned = ((_f.stream_id == stream_id) | (_f.resume_stream_id == stream_id)) & _CURRENT
    change = finding.update().where(concerned, _f.good_before_id.in_(bad_ids))
    connection.execute(change.values(good_before_id=good_id))
    connection.execute(
        finding.update()
        .where(_f.stream_id == stream_id, _NOT_OVER, _f.resume_stream_id.is_(None), _f.last_good_id.in_(bad_ids))
        .values(last_good_id=good_id)
    )


def mark_passed(connection: Connection, finding_ids: Collection[int]) -> None:
    if finding_ids:
        connection.execute(finding.update().where(among(_f.id, finding_ids)).values(cause=Cause.PASSED))


def close(
    connection: Connection, finding_ids: Collection[int], resolution: Resolution, now: float, cause: Cause = Cause.OVER
) -> None:
    """An acknowledged finding keeps its time and its resolution."""
    if finding_ids:
        resolved_at = func.coalesce(_f.resolved_at, bindparam("now", now, _f.resolved_at.type))
        ending = {"resolved_at": resolved_at, "resolution": func.coalesce(_f.resolution, resolution.value)}
        connection.execute(finding.update().where(among(_f.id, finding_ids)).values(cause=cause, **ending))


def about_file(connection: Connection, row: CheckpointRow) -> list[FindingRow]:
    """The findings of a checkpoint that are not over, and those that earlier bad files of its name have left."""
    concerned = (_f.checkpoint_id == row.id) | (_f.subject == row.path)
    return ROWS.all(connection, _IN_STREAM.where(_CURRENT, concerned), {"stream": row.stream_id})


def has_passed_events(connection: Connection, site: str, before: float) -> bool:
    return connection.scalar(select(_f.id).where(_passed_events(site, before)).limit(1)) is not None


def passed_events(connection: Connection, site: str, before: float) -> list[FindingRow]:
    """The one-off events that a later checkpoint has followed, and that occurred before this time."""
    return ROWS.all(connection, ROWS.select.where(_passed_events(site, before)))


def _passed_events(site: str, before: float) -> ColumnElement[bool]:
    at_site = select(stream.c.site).where(stream.c.id == _f.stream_id).scalar_subquery() == site
    return (_f.cause == Cause.PASSED) & (_f.occurred_at < before) & at_site


def finished_streams(connection: Connection, site: str, now: float) -> list[StreamRow]:
    """The streams that count as finished and still have findings that are not over."""
    concerned = stream.c.id.in_(select(_f.stream_id).where(_NOT_OVER))
    query = streams.ROWS.select.where(stream.c.site == site, stream.c.quiet_at < now, concerned)
    return streams.ROWS.all(connection, query)


def streams_with(connection: Connection, site: str | None, rule: str) -> list[StreamRow]:
    """The streams in which a finding of this rule holds, at one site or at all."""
    concerned = stream.c.id.in_(select(_f.stream_id).where(_f.cause == Cause.HOLDS, _f.rule == rule))
    query = streams.ROWS.select.where(concerned)
    return streams.ROWS.all(connection, query if site is None else query.where(stream.c.site == site))


def delete_about(connection: Connection, row: CheckpointRow) -> list[FindingRow]:
    """Delete the findings that were raised at this checkpoint, and return them."""
    rows = ROWS.all(connection, _IN_STREAM.where(_f.checkpoint_id == row.id), {"stream": row.stream_id})
    for each in rows:
        delete(connection, each.id)
    return rows


def delete(connection: Connection, finding_id: int) -> None:
    connection.execute(delivery.delete().where(delivery.c.finding_id == finding_id))
    connection.execute(finding.delete().where(_f.id == finding_id))


def acknowledge(
    connection: Connection, finding_ids: Collection[int], now: float, by: str | None = None, note: str | None = None
) -> None:
    """Close findings as seen. This also silences one that has just closed by itself and is still being shown."""
    resolved_at = func.coalesce(_f.resolved_at, bindparam("now", now, _f.resolved_at.type))
    ending = {"resolved_at": resolved_at, "resolution": Resolution.ACKNOWLEDGED, "acknowledged_by": by, "note": note}
    connection.execute(finding.update().where(among(_f.id, finding_ids)).values(**ending))


# The queue of notifications. A finding is in it until it is `delivered`. Until then, `ckptmon_delivery` has a row for
# each target that is done with it, so that one target's outage neither delays nor repeats the message to the others.

PAGE = 1000
_s, _d = stream.c, delivery.c
_good, _resumed = checkpoint.alias("good"), stream.alias("resumed")


@dataclass(frozen=True, slots=True)
class Scope:
    """Whose findings a process sends. A server, whose `site` is None, sends those of the sites that upload."""

    site: str | None
    folders: Collection[str] | None = None


@dataclass(frozen=True, slots=True)
class QueuedFinding:
    id: int
    rule: str
    severity: str
    message: str
    step: int | None
    created_at: float
    occurred_at: float
    resolved_at: float | None
    cause: Cause
    site: str
    stream: str
    client: str | None
    folder: str
    home: str
    quiet_at: float | None
    path: str | None
    last_good_step: int | None = None
    last_good_path: str | None = None
    restorable_step: int | None = None
    restorable_whole: bool | None = None
    federation_id: int | None = None


_QUEUED = (
    select(
        *(_f.id, _f.rule, _f.severity, _f.message, _f.step, _f.created_at, _f.occurred_at, _f.resolved_at, _f.cause),
        *(_s.site, _s.name.label("stream"), _s.client, _s.folder, _s.home, _s.quiet_at, checkpoint.c.path),
        *(_good.c.step.label("last_good_step"), _good.c.path.label("last_good_path")),
        *(_resumed.c.restorable_step, _resumed.c.restorable_whole, _s.federation_id),
    )
    .join_from(finding, stream, _s.id == _f.stream_id)
    .outerjoin(checkpoint, checkpoint.c.id == _f.checkpoint_id)
    .outerjoin(_good, _good.c.id == _f.last_good_id)
    .outerjoin(_resumed, _resumed.c.id == _good.c.stream_id)
)


def _is_queued(scope: Scope) -> ColumnElement[bool]:
    conditions = [_f.delivered == false()]  # a bare NOT would not use the index
    if scope.site is not None:
        conditions.append(_s.site == scope.site)
    else:  # a daemon that writes to this database itself sends its own
        conditions.append(_s.site.in_(select(site.c.name)) | (_s.site == SERVER))
    if scope.folders is not None:
        conditions.append(_s.folder.in_(scope.folders))
    return and_(*conditions)


def queued_for(connection: Connection, scope: Scope, target: str, after_id: int = 0) -> list[QueuedFinding]:
    """The next page of findings that the target is not done with, oldest first."""
    is_done = exists().where(_d.finding_id == _f.id, _d.target == target)
    query = _QUEUED.where(_is_queued(scope), ~is_done, _f.id > after_id).order_by(_f.id).limit(PAGE)
    return [QueuedFinding(**row) for row in connection.execute(query).mappings()]


def mark_done(connection: Connection, target: str, findings: Sequence[QueuedFinding]) -> None:
    for start in range(0, len(findings), PAGE):
        created = {each.id: each.created_at for each in findings[start : start + PAGE]}
        stored = connection.execute(select(_f.id, _f.created_at).where(_f.id.in_(created)))
        # After a restore of the database, the id may belong to another finding.
        if rows := [{"finding_id": id_, "target": target} for id_, at in stored if at == created[id_]]:
            connection.execute(upsert(connection, delivery).on_conflict_do_nothing(), rows)


def done_everywhere(connection: Connection, scope: Scope, targets: Collection[str]) -> list[int]:
    """A page of queued findings that all of the targets are done with."""
    done = select(func.count()).where(_d.finding_id == _f.id, _d.target.in_(targets)).scalar_subquery()
    query = select(_f.id).join_from(finding, stream, _s.id == _f.stream_id)
    return list(connection.scalars(query.where(_is_queued(scope), done == len(targets)).limit(PAGE)))


def mark_delivered(connection: Connection, finding_ids: Collection[int]) -> None:
    connection.execute(finding.update().where(_f.id.in_(finding_ids)).values(delivered=True))
    connection.execute(delivery.delete().where(_d.finding_id.in_(finding_ids)))
