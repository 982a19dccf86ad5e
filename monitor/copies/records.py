"""What the history says of our copies: which it still needs, whose they are, and which it has yet to record."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from sqlalchemy import Connection, bindparam, select

from monitor.config.settings import Folder
from monitor.copies import policy, resume
from monitor.copies.policy import Worth
from monitor.copies.store import SnapshotStore
from monitor.history import reconcile
from monitor.history.job import Failure, Job
from monitor.saves.file_set import FileSet
from monitor.storage.paths import as_path
from monitor.store import checkpoints, federations, findings, follow_ups, schema, streams
from monitor.store.database import Database
from monitor.store.rows import CheckpointRow, FollowUpKind, Status, StreamRow
from monitor.util.text import printable

SPACE_RULE = "snapshot_space"
_WITH_TOKENS = checkpoints.ROWS.select.where(schema.checkpoint.c.snapshot.in_(bindparam("tokens", expanding=True)))


@dataclass(frozen=True, slots=True)
class Rows:
    """What the history says of a stream's copies."""

    stream: StreamRow
    line: list[CheckpointRow]
    needed: dict[str | None, Worth]
    """Copies that are kept whatever the policy says, by token."""
    has_finding: bool
    is_awaited: bool = False
    """The newest save has shown no fault, and the rest of it is still to be checked."""
    has_state_inside: bool | None = None
    """Whether the optimizer's state lies in the weights' files, if that is known by now."""


def read_rows(connection: Connection, stream: StreamRow, recorded: Collection[str], keep_last: int) -> Rows:
    """The saves among which the policy chooses, and the copies that the history itself still needs."""
    holding = findings.holding(connection, stream.id)
    has_finding = bool(reconcile.of_rules(holding, [SPACE_RULE]))
    if stream.client is not None:
        awaiting = federations.snapshots_awaiting(connection, stream.id)
        return Rows(stream, [], dict.fromkeys(awaiting, Worth.WAITING), has_finding)
    most = max(policy.REACH + 2, keep_last)
    head = checkpoints.by_id(connection, stream.head_id)
    good = head if stream.last_good_id == stream.head_id else checkpoints.by_id(connection, stream.last_good_id)
    line = resume.attempt_up_to(connection, head, most) if head else []
    if good and good != head:
        earlier = resume.attempt_up_to(connection, good, most)
        line = [*earlier, *(row for row in line if row not in earlier and (row.id > good.id or row == head))]
    line = [row for row in line if row.files]
    held = _rows_with(connection, set(recorded) - {row.snapshot for row in line})
    held = sorted((row for row in held if row.is_ok and row.stream_id == stream.id), key=lambda row: row.position)
    line = [*(row for row in held if row.good and line and row.position < line[0].position), *line]
    compared = [row for row in (*held, *line) if row.id == stream.last_id]
    # A file that seems unfinished may yet be completed, and is then compared with its predecessor again.
    for row in [row for row in (*compared, *line[-1:]) if row.maybe_unfinished]:
        compared += checkpoints.before(connection, stream.id, row.position, 1)
    needed = {row.snapshot: Worth.BASE for row in compared if row != head}
    if recorded:
        gates = follow_ups.snapshots_needed(connection, stream.id, set(FollowUpKind))
        needed |= dict.fromkeys(gates, Worth.BASE) | _before_damage(connection, stream, [*held, *line], recorded)
    is_pending = bool(head and not head.good) and _is_pending(connection, stream)
    is_inside = resume.has_state_inside(connection, stream, files_of(line[-1])) if line and not is_pending else None
    is_awaited = is_pending and not any(each.damages for each in holding)
    return Rows(stream, line, needed, has_finding, is_awaited, is_inside)


def files_of(row: CheckpointRow) -> FileSet:
    return FileSet.from_json(row.files or "")


def _is_pending(connection: Connection, stream: StreamRow) -> bool:
    queue = schema.follow_up.c
    of_head = queue.stream_id == stream.id, queue.checkpoint_id == stream.head_id
    return connection.scalar(select(queue.id).where(*of_head, queue.kind == FollowUpKind.TRAINING_STATE)) is not None


def _rows_with(connection: Connection, tokens: Collection[str]) -> list[CheckpointRow]:
    return checkpoints.ROWS.all(connection, _WITH_TOKENS, {"tokens": list(tokens)}) if tokens else []


def streams_with(connection: Connection, tokens: Collection[str]) -> dict[str, StreamRow]:
    """A copy belongs to the row that has its token, under whatever name that stream goes by now."""
    rows = _rows_with(connection, tokens)
    return {row.snapshot: streams.by_id(connection, row.stream_id) for row in rows if row.snapshot}


def _before_damage(
    connection: Connection, stream: StreamRow, rows: Sequence[CheckpointRow], held: Collection[str]
) -> dict[str | None, Worth]:
    """The newest copy from before a finding of damage that is not over, whether or not it is acknowledged."""
    finding = findings.newest_with_damage(connection, stream.id)
    before = [row for row in rows if finding and row.good and row.id <= (finding.good_before_id or 0)]
    attempt = max((row.attempt or 1 for row in rows), default=1)
    newest = sorted((row for row in before if row.snapshot in held), key=lambda row: row.id)[-1:]
    return {row.snapshot: Worth.ENDED if (row.attempt or 1) < attempt else Worth.STRANDED for row in newest}


# Bringing the copies from before a restart or a restore back in line with the watched folders and the history.

_UNWATCHED = Failure(Status.MISSED, "its folder is no longer watched; watch it again to have it recorded")


def pending_jobs(snapshots: SnapshotStore, folders: Mapping[str, Folder]) -> list[Job]:
    """The jobs of the copies that were taken and not recorded, the oldest first.

    One whose folder has another name now gets that name. One whose folder is not watched any more is recorded as
    missed, since we cannot know the settings that it was to be compared with.
    """
    jobs = []
    for token, manifest in snapshots.all().items():
        job = manifest.job
        if manifest.recorded:
            continue
        if job.folder not in folders:
            names = (name for name, folder in folders.items() if as_path(job.files.path).is_relative_to(folder.path))
            if name := next(names, None):
                snapshots.amend(token, job=(job := job.renamed(name)))
            else:
                job = replace(job, failure=_UNWATCHED)
        # The missed checkpoints that were queued before it had no copies, and ended with the last process.
        jobs.append(replace(job, unwatched_seconds=math.inf))
    return jobs


def jobs_without_rows(snapshots: SnapshotStore, database: Database, site: str, folders: Collection[str]) -> list[Job]:
    """Make the recorded copies whose rows the history has lost pending again, and return their jobs."""
    lost = []
    with database.reading() as connection:
        for token, manifest in snapshots.all().items():
            job = manifest.job
            if manifest.recorded and job.folder in folders and not streams_with(connection, [token]):
                row = checkpoints.last_at_path(connection, site, printable(job.files.path))
                if row is None or row.seen_at < job.seen_at - 0.001:
                    lost.append(job)
    for job in lost:
        snapshots.mark_recorded(job.snapshot or "", recorded=False)
    return lost
