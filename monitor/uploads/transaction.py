"""One batch's transaction at the server, and the translation of a site's ids and times into the server's."""

from dataclasses import dataclass, field

from sqlalchemy import Connection

from monitor.config.settings import Settings
from monitor.store import checkpoints, sites
from monitor.store.outbox import RowKind
from monitor.store.rows import CheckpointRow, StreamRow

_CLOCKS_AGREE_WITHIN = 60.0


class Refused(Exception):
    """A record is left out. The text is for its site, and names no other."""


@dataclass(frozen=True, slots=True)
class UploadTransaction:
    """Every row is found through the site's own ids, so a batch cannot name a row of another site."""

    connection: Connection
    settings: Settings
    site: str
    now: float
    sent_at: float
    streams: dict[int, StreamRow | Refused] = field(default_factory=dict)
    """The batch's streams, by the site's ids."""
    shared: set[int] = field(default_factory=set)
    """The ids here of those in a federation that spans sites."""

    def time(self, moment: float) -> float:
        """A time by the site's clock, on ours."""
        offset = self.now - self.sent_at
        return max(moment + offset, 0) if abs(offset) > _CLOCKS_AGREE_WITHIN else moment

    def past(self, moment: float) -> float:
        return min(self.time(moment), self.now)

    def stream(self, remote_id: int) -> StreamRow:
        found = self.streams.get(remote_id, Refused("the batch does not name its stream"))
        if isinstance(found, Refused):
            raise found
        return found

    def stream_of(self, row: CheckpointRow) -> StreamRow:
        for each in self.streams.values():
            if isinstance(each, StreamRow) and each.id == row.stream_id:
                return each
        raise Refused("the batch does not name its stream")

    def local_id(self, kind: RowKind, remote_id: int | None) -> int | None:
        found = None if remote_id is None else sites.find_row(self.connection, self.site, kind, remote_id)
        return found.local_id if found else None

    def checkpoint(self, remote_id: int) -> CheckpointRow:
        if row := checkpoints.by_id(self.connection, self.local_id(RowKind.CHECKPOINT, remote_id)):
            return row
        raise Refused("its checkpoint has not been taken")
