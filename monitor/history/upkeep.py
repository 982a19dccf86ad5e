"""What the passing of time does to the history: saves become overdue, findings expire and old rows are pruned."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import PurePath
from typing import TYPE_CHECKING

from sqlalchemy import Connection, func, select

from monitor.config.settings import Folder, Settings
from monitor.history import reconcile
from monitor.history.reconcile import FindingLocation, raise_findings
from monitor.rules.daemon import KEPT_SAVES, had_ended, overdue
from monitor.rules.rule import Problem
from monitor.store import checkpoints, diffs, federations, findings, streams
from monitor.store.database import Database
from monitor.store.rows import CheckpointRow, FindingRow, StreamRow
from monitor.store.schema import checkpoint
from monitor.util import logs
from monitor.util.text import printable

if TYPE_CHECKING:  # `doctor` needs no file events
    from monitor.saves.tracker import Excess


def save_times(recent: Sequence[CheckpointRow]) -> list[float]:
    """Times whose gaps are those between these saves. The rows have the newest first, and the times the oldest.

    The files' own times tell best, except where the writer's clock has jumped. There it counts when we saw them.
    """
    saves = [(row.modified_at or row.seen_at, row.seen_at) for row in reversed(recent)]
    times, went_back = [written for written, _ in saves[:1]], False
    for (written, seen), (next_written, next_seen) in pairwise(saves):
        has_jumped = went_back or next_written < written or (written > seen + 1) != (next_written > next_seen + 1)
        times.append(times[-1] + (max(next_seen - seen, 0) if has_jumped else next_written - written))
        went_back = next_written < written <= seen + 1
    return times


def raise_overdue(connection: Connection, seen: StreamRow, folder: Folder, now: float) -> list[FindingRow]:
    """`seen` is the stream as it was when its next save fell due."""
    stream = streams.locked(connection, seen.id)
    head = checkpoints.by_id(connection, stream.head_id)
    if head is None or stream.due_at is None or stream.due_at != seen.due_at:
        return []
    streams.save(connection, replace(stream, due_at=None))
    times = save_times(checkpoints.before(connection, stream.id, checkpoints.END, KEPT_SAVES))
    has_started_again = stream.federation_id and streams.has_later_attempt(connection, stream)
    if has_started_again or _was_silent_at_first_sight(connection, stream, head, times, folder):
        return []
    problem = overdue(now - (stream.active_at or 0), times, f"step {head.step} ({PurePath(head.path).name})")
    at = FindingLocation(stream.id, head.id, head.step, stream.due_at, stream.last_good_id)
    return raise_findings(connection, at, [problem], findings.holding(connection, stream.id), folder.rules, now)


def _was_silent_at_first_sight(
    connection: Connection, stream: StreamRow, head: CheckpointRow, times: Sequence[float], folder: Folder
) -> bool:
    """Whether it had ended before anyone watched: it was there at the start, or came in one piece, as by a copy."""
    first_seen = connection.scalar(select(func.min(checkpoint.c.seen_at)).where(checkpoint.c.stream_id == stream.id))
    came_at_once = head.seen_at - (first_seen or 0) < (times[-1] - times[0]) / 2
    silence = head.seen_at - (head.modified_at or stream.active_at or 0)
    return (stream.due_at or 0) < head.seen_at or (came_at_once and had_ended(silence, times, folder.rules.overdue))


def close_expired(
    database: Database, site: str, settings: Settings, is_busy: Callable[[StreamRow], bool], now: float
) -> None:
    """Close the events that have been shown for long enough, and the findings of finished runs."""
    before = now - settings.event_hold_minutes * 60
    with database.reading() as connection:
        has_events = findings.has_passed_events(connection, site, before)
        finished = [row for row in findings.finished_streams(connection, site, now) if not is_busy(row)]
    if has_events or finished:
        with database.writing() as connection:
            reconcile.close_passed_events(connection, site, before, now)
            for stream in finished:
                reconcile.close_finished(connection, stream.id, now)


def report_stream_limit(
    database: Database, site: str, name: str, folder: Folder, excess: "Excess | None", now: float
) -> None:
    """Raise `too_many_streams` for a watched folder that is over its limit, or close it."""
    crowded = printable("/".join((name, *excess.folder))) if excess else None
    with database.reading() as connection:
        reported = [row for row in findings.streams_with(connection, site, "too_many_streams") if row.folder == name]
    if not (excess or reported):
        return
    with database.writing() as connection:
        for stream in reported:
            if stream.name != crowded:
                reconcile.close_rule(connection, stream.id, "too_many_streams", now)
        if not (excess and crowded):
            return
        # The finding needs a stream to belong to, which stands for the crowded folder.
        stream = streams.create(connection, StreamRow(site, crowded, name, crowded, alias_rank=0))
        until = now + folder.finished_after_hours * 3600
        streams.save(connection, replace(stream, quiet_at=until, shown_until=until))
        problem = Problem("too_many_streams", excess.message(folder.path, folder.max_streams))
        at, known = FindingLocation(stream.id, None, None, now), findings.holding(connection, stream.id)
        raised = raise_findings(connection, at, [problem], known, folder.rules, now)
    reconcile.log_findings(stream.name, raised)


def prune(database: Database, site: str, retention_days: float | None, now: float) -> None:
    """Drop the per-tensor rows and the sketches that are older than `retention_days`."""
    if retention_days is None:
        return
    before = now - retention_days * 86_400
    if pruned := diffs.prune(database, site, before):
        logs.event("pruned", diffs=pruned)
    with database.writing() as connection:
        federations.drop_old_sketches(connection, site, before)
