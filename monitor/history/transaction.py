"""One job's transaction, and the reads and small writes that every kind of checkpoint needs in it."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import PurePath

from sqlalchemy import Connection

from monitor.config.settings import Folder
from monitor.history.classify import Diffed, Reading, Relatives, SameWeights
from monitor.history.job import Job
from monitor.readers.reading import MOST_BASES
from monitor.rules.daemon import KEPT_SAVES
from monitor.store import checkpoints, federations, streams
from monitor.store.rows import CheckpointRow, FindingRow, FollowUpKind, Position, Status, StreamRow
from monitor.store.streams import LastSave
from monitor.util.text import printable

# What the history holds that a job builds on: the last row at its path, and the checkpoints to compare it with.

_VOTES_THAT_DECIDE = 3


@dataclass(frozen=True, slots=True)
class Predecessors:
    stream: StreamRow | None = None
    at_path: CheckpointRow | None = None
    """The last row for the same path."""
    recent: tuple[CheckpointRow, ...] = ()
    """The saves before it, the true predecessor first. For a client, the global model that it started from."""
    deltas: bool | None = False
    """Whether a client's file holds its update in place of its weights. None if that is not known yet."""
    last: LastSave = field(default_factory=LastSave)

    @property
    def bases(self) -> tuple[CheckpointRow, ...]:
        """The checkpoints to compare with: the first, or if that cannot be read any more, the next."""
        return self.recent[:MOST_BASES]


def federation_key(site: str, folder: Folder, home: str) -> tuple[str, str]:
    """The site and the name under which a folder's federation is stored."""
    shared, attempt = folder.federation.name, re.search(r"/attempt-\d+$", home)
    # A run that has started again is a federation of its own.
    return (federations.SHARED, shared + (attempt[0] if attempt else "")) if shared else (site, home)


def find_predecessors(connection: Connection, site: str, job: Job, folder: Folder) -> Predecessors:
    position = job.position
    stream = streams.named(connection, site, position.stream)
    at_path = checkpoints.last_at_path(connection, site, printable(job.files.path))
    if position.client is not None and position.step is not None:
        start = _global_model(connection, site, job, position.step - folder.federation.base_offset)
        return Predecessors(stream, at_path, start, _saves_deltas(connection, site, job, folder))
    if stream is None:
        return Predecessors(None, at_path)
    before = checkpoints.END if position.step is None else (position.epoch, position.step)
    recent = checkpoints.before(connection, stream.id, before, KEPT_SAVES)
    return Predecessors(
        stream,
        at_path,
        in_order_of_preference(recent, stream.head_id, job.files.path),
        last=streams.last_save(connection, stream.id),
    )


def in_order_of_preference(recent: list[CheckpointRow], head_id: int | None, path: str) -> tuple[CheckpointRow, ...]:
    """Order earlier checkpoints, given the nearest first, by how well each serves as the predecessor."""
    head = next((row for row in recent if row.id == head_id), None)
    # A resumed run goes on from its own last save, not from the steps that it has abandoned.
    if head and (recent[0].attempt or 1) < (head.attempt or 1):
        recent = [row for row in recent if row.position <= head.position]
    # Where each step is saved in two formats, like goes with like.
    suffix, nearest = PurePath(path).suffix, recent[0].position if recent else None
    return tuple(sorted(recent, key=lambda row: row.position != nearest or PurePath(row.path).suffix != suffix))


def _global_model(connection: Connection, site: str, job: Job, number: int) -> tuple[CheckpointRow, ...]:
    stream = streams.named(connection, site, f"{job.position.federation}/global")
    rows = checkpoints.at_position(connection, stream.id, (0, number)) if stream else []
    return tuple(row for row in rows if row.is_ok)[:1]


def _saves_deltas(connection: Connection, site: str, job: Job, folder: Folder) -> bool | None:
    if folder.federation.clients_save != "auto":
        return folder.federation.clients_save == "deltas"
    # Several files decide, so that one broken client cannot decide for all.
    row = federations.named(connection, *federation_key(site, folder, job.position.home))
    return row.delta_votes > 0 if row and abs(row.delta_votes) >= _VOTES_THAT_DECIDE else None


@dataclass(frozen=True, slots=True)
class JobTransaction:
    connection: Connection
    site: str
    folder: Folder
    job: Job
    now: float
    raised: list[FindingRow] = field(default_factory=list)
    """The new findings, to be logged after the commit."""
    queued: set[FollowUpKind] = field(default_factory=set)
    """The kinds of follow-up that were added."""
    changed_streams: set[str] = field(default_factory=set)
    """Other streams whose snapshots may not be needed any more."""

    @property
    def path(self) -> str:
        return printable(self.job.files.path)

    def stream(self) -> StreamRow:
        """The job's own stream, locked. It is created on first use."""
        position = self.job.position
        if row := streams.named(self.connection, self.site, position.stream, lock=True):
            return row
        federation_id = None
        if position.federation:
            key = federation_key(self.site, self.folder, position.home)
            federation_id = federations.create(self.connection, *key).id
        row = StreamRow(
            site=self.site,
            name=position.stream,
            folder=self.job.folder,
            home=position.home,
            alias_rank=int(position.alias_rank),
            federation_id=federation_id,
            client=position.client,
            home_id=self.job.home_id,
        )
        return streams.create(self.connection, row)

    def new_row(self, stream: StreamRow, status: Status, epoch: int, step: int | None) -> CheckpointRow:
        """A row for the job's files, not yet inserted."""
        row = CheckpointRow(stream.id, self.path, status, epoch, step, self.job.seen_at)
        return self.with_files(row)

    def with_files(self, row: CheckpointRow) -> CheckpointRow:
        files = self.job.files
        if not files.stats:  # only an event told of it
            return replace(row, signature=files.signature)
        return replace(
            row, signature=files.signature, files=files.to_json(), size_bytes=files.size, modified_at=files.modified_at
        )

    def active(self, stream: StreamRow, patience: float = 0) -> StreamRow:
        """The stream with new times until which it counts as running, and stays in the metrics."""
        active_at = max(self.job.occurred_at, stream.active_at or 0)
        silence = max(self.folder.finished_after_hours * 3600, 2 * patience)
        return replace(
            stream, active_at=active_at, quiet_at=active_at + silence, shown_until=self.job.seen_at + silence
        )


def tallied(stream: StreamRow, counts: Mapping[str, int]) -> StreamRow:
    tallies = Counter(stream.tallies)
    tallies.update({str(key): count for key, count in counts.items()})
    return replace(stream, tallies=dict(tallies))


def find_relatives(tx: JobTransaction, reading: Reading, predecessors: Predecessors, has_run: bool) -> Relatives:
    """Lock the job's stream and read what `classify` needs."""
    connection, position = tx.connection, tx.job.position
    stream = streams.named(connection, tx.site, position.stream, lock=True)
    relatives = Relatives(
        stream,
        checkpoints.last_at_path(connection, tx.site, tx.path),
        same_weights=_same_weights(tx, reading, stream),
        run_is_starting=has_run,
    )
    if stream is None or reading is None:
        return relatives
    known = () if position.client is not None else predecessors.recent
    head = _row(connection, stream.head_id, known)
    last = head if stream.last_id == stream.head_id else _row(connection, stream.last_id, known)
    if position.step is None:
        return replace(relatives, head=head, last=last, versions=checkpoints.last_epoch(connection, stream.id))
    at: Position = position.epoch, position.step
    return replace(relatives, head=head, last=last, at_step=tuple(checkpoints.at_position(connection, stream.id, at)))


def _row(connection: Connection, row_id: int | None, known: Sequence[CheckpointRow]) -> CheckpointRow | None:
    return next((row for row in known if row.id == row_id), None) or checkpoints.by_id(connection, row_id)


def _same_weights(tx: JobTransaction, reading: Reading, own: StreamRow | None) -> tuple[SameWeights, ...]:
    if not (isinstance(reading, Diffed) and reading.result.fully_hashed):
        return ()
    rows = checkpoints.with_weights(tx.connection, tx.site, reading.result.comparison.fingerprint or "")
    by_id = {own.id: own} if own else {}
    by_id |= {each: streams.by_id(tx.connection, each) for each in {row.stream_id for row in rows} - by_id.keys()}
    return tuple(SameWeights(row, by_id[row.stream_id]) for row in rows)
