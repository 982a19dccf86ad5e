"""What the history holds that a job builds on: the last row at its path, and the checkpoints to compare it with."""

import re
from dataclasses import dataclass
from pathlib import PurePath

from sqlalchemy import Connection

from monitor.config.settings import Folder
from monitor.daemon.job import Job
from monitor.rules.stream.timing import KEPT_SAVES
from monitor.store import checkpoints, federations, streams
from monitor.store.rows import CheckpointRow, StreamRow
from monitor.util.text import printable

_MOST_BASES = 3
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

    @property
    def bases(self) -> tuple[CheckpointRow, ...]:
        """The checkpoints to compare with: the first, or if that cannot be read any more, the next."""
        return self.recent[:_MOST_BASES]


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
    return Predecessors(stream, at_path, in_order_of_preference(recent, stream.head_id, job.files.path))


def in_order_of_preference(recent: list[CheckpointRow], head_id: int | None, path: str) -> tuple[CheckpointRow, ...]:
    """Order earlier checkpoints, given the nearest first, by how well each serves as the predecessor."""
    head = next((row for row in recent if row.id == head_id), None)
    # A resumed run goes on from its own last save, not from the steps that it has abandoned.
    if head and (recent[0].attempt or 1) < (head.attempt or 1):
        recent = [row for row in recent if row.position <= head.position]
    # Where each step is saved in two formats, like goes with like.
    suffix = PurePath(path).suffix
    return tuple(
        sorted(recent, key=lambda row: (row.position, PurePath(row.path).suffix) != (recent[0].position, suffix))
    )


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
