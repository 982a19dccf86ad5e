"""One checkpoint's way from the intake to the database."""

import json
from dataclasses import asdict, dataclass
from typing import Self

from monitor.errors import CheckpointError
from monitor.naming.file_set import FileSet
from monitor.naming.streams import AliasRank, StreamPosition

LARGE = 256 << 20
"""Checkpoints from this size on take their own lane, so that small ones never wait for them."""


@dataclass(frozen=True, slots=True)
class Failure:
    status: str
    reason: str
    unsure: bool = False
    """It may be no checkpoint at all; it counts only in a stream that has had some."""

    @classmethod
    def of(cls, error: CheckpointError, unsure: bool = False) -> Self:
        return cls(error.status, f"{error.cause}; {error.remedy}", unsure)


GONE = Failure("missed", "it was gone before we could take it; keep more checkpoints, or save less often")


@dataclass(frozen=True, slots=True)
class Job:
    folder: str
    """The watched folder's name."""
    version: FileSet
    place: StreamPosition
    seen_at: float
    backfill: bool = False
    """It was there before the folder was ever watched."""
    after_downtime: bool = False
    overwritten: int = 0
    """Versions of this file that came and went before it."""
    snapshot: str | None = None
    no_room: str | None = None
    failure: Failure | None = None
    redo: int | None = None
    """A client's checkpoint row, to compare now that its global model has come."""

    @property
    def group(self) -> str:
        """Jobs of one group run one at a time, in order."""
        return group_of(self.place)

    @property
    def occurred_at(self) -> float:
        """When the checkpoint became news. A file's own time counts only for the past: rsync delivers old ones."""
        return min(self.version.modified_at, self.seen_at) if self.backfill else self.seen_at

    def to_json(self) -> str:
        flags = {"backfill": self.backfill, "after_downtime": self.after_downtime, "overwritten": self.overwritten}
        place = asdict(self.place)
        place["standing"] = place.pop("alias_rank")
        return json.dumps([self.folder, self.version.to_json(), place, self.seen_at, flags])

    @classmethod
    def from_json(cls, text: str, snapshot: str) -> Self:
        folder, version, place, seen_at, flags = json.loads(text)
        place["alias_rank"] = AliasRank(place.pop("standing"))
        return cls(folder, FileSet.from_json(version), StreamPosition(**place), seen_at, snapshot=snapshot, **flags)


def group_of(place: StreamPosition) -> str:
    return place.federation or place.stream
