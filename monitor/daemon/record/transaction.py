"""One job's transaction, and the reads and small writes that every kind of checkpoint needs in it."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from sqlalchemy import Connection

from monitor.config.settings import Folder
from monitor.daemon.job import Job
from monitor.daemon.record.classify import Diffed, Reading, Relatives, SameWeights
from monitor.daemon.record.predecessors import Predecessors, federation_key
from monitor.store import checkpoints, federations, streams
from monitor.store.rows import CheckpointRow, FindingRow, Position, StreamRow
from monitor.store.states import FollowUpKind, Status
from monitor.util.text import printable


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
