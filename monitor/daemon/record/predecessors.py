"""A job's relatives in the history: what was at its path before, and what it is to be compared with."""

from dataclasses import dataclass
from pathlib import PurePath

from sqlalchemy import Connection

from monitor.config.settings import Folder
from monitor.daemon.job import Job
from monitor.store import checkpoints, federations, streams
from monitor.store.database import Record
from monitor.util.text import printable

_VOTES_THAT_DECIDE = 3


@dataclass(frozen=True, slots=True)
class Predecessors:
    stream: Record | None
    earlier: Record | None
    """The last row for the same path."""
    bases: list[Record]
    """The true predecessor first, then those to fall back on."""
    deltas: bool | None = False


def federation_key(site: str, folder: Folder, home: str) -> tuple[str, str]:
    shared = folder.federation.name
    return (federations.SHARED, shared) if shared else (site, home)


def trace(connection: Connection, site: str, job: Job, folder: Folder) -> Predecessors:
    place = job.place
    stream = streams.named(connection, site, place.stream)
    earlier = checkpoints.last_at_path(connection, site, printable(job.version.path))
    if place.client is not None and place.step is not None:
        start = (0, place.step - folder.federation.base_offset)
        origin = streams.named(connection, site, f"{place.federation}/global")
        bases = checkpoints.at_position(connection, origin.id, start)[:1] if origin else []
        return Predecessors(stream, earlier, bases, _saves_deltas(connection, site, job, folder))
    if stream is None:
        return Predecessors(None, earlier, [])
    bases = checkpoints.before(
        connection, stream.id, checkpoints.END if place.step is None else (place.epoch, place.step)
    )
    if bases:
        # Where each step is saved in two formats, like goes with like.
        nearest, suffix = checkpoints.position(bases[0]), PurePath(job.version.path).suffix
        bases.sort(key=lambda row: checkpoints.position(row) != nearest or PurePath(row.path).suffix != suffix)
    return Predecessors(stream, earlier, bases)


def _saves_deltas(connection: Connection, site: str, job: Job, folder: Folder) -> bool | None:
    if folder.federation.clients_save != "auto":
        return folder.federation.clients_save == "deltas"
    # Several files decide, so that one broken client cannot decide for all.
    row = federations.named(connection, *federation_key(site, folder, job.place.home))
    return row.delta_votes > 0 if row and abs(row.delta_votes) >= _VOTES_THAT_DECIDE else None


def needed_snapshots(connection: Connection, stream: Record, base_offset: int) -> list[str | None]:
    """Those that something may yet be compared with."""
    if stream.client is not None:
        return federations.snapshots_awaiting(connection, stream.id)
    rows: list[Record | None] = [
        *checkpoints.newest(connection, stream.id, base_offset + 2 if stream.federation_id else 1)
    ]
    known = {row.id for row in rows if row}
    rows += [checkpoints.by_id(connection, row_id) for row_id in {stream.head_id, stream.last_id} - known]
    # A file that seems unfinished may yet be completed, and is then compared with its predecessor again.
    for row in [row for row in rows if row and row.hollow]:
        rows += checkpoints.before(connection, stream.id, checkpoints.position(row))[:1]
    return [row.snapshot for row in rows if row]
