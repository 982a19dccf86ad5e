"""The rows of federations, their rounds and their updates. Times are Unix seconds."""

from dataclasses import dataclass
from enum import StrEnum


class UpdateState(StrEnum):
    AWAITING = "awaiting_global"
    """The global model that the client started from has not been seen."""
    READY = "ready"
    JUDGED = "judged"


@dataclass(frozen=True, slots=True)
class FederationRow:
    """A federation, without the judge's memory."""

    site: str
    name: str
    judged_through: int | None = None
    delta_votes: int = 0
    """Client files that looked like deltas, less those that looked like weights."""
    id: int = 0


@dataclass(frozen=True, slots=True)
class UpdateRow:
    """A client's update in one round, or the global model's step."""

    federation_id: int
    round: int
    client: str
    stream_id: int
    checkpoint_id: int
    state: UpdateState
    recorded_at: float
    occurred_at: float
    norm: float | None = None
    sketch: bytes | None = None
    """An `Update`. None where the update is unusable, or once retention has dropped it."""
    profile: bytes | None = None
    """An `UpdateProfile`, for a client."""
    examples: float | None = None
    left_out: str | None = None
    flags: str | None = None
    """The rules that object to it, joined by commas."""
    norm_ratio: float | None = None
    own_cosine: float | None = None
    nearest_client: str | None = None
    nearest_cosine: float | None = None
    global_cosine: float | None = None
    weight: float | None = None

    @property
    def flag_list(self) -> list[str]:
        return self.flags.split(",") if self.flags else []


@dataclass(frozen=True, slots=True)
class RoundRow:
    federation_id: int
    round: int
    stream_id: int
    """The global model's stream."""
    clients: int
    flagged: int
    median_norm: float | None
    residual: float | None
    note: str | None
    judged_at: float


@dataclass(frozen=True, slots=True)
class PendingRound:
    """A round with updates that have not been judged. The times are those of the latest."""

    round: int
    recorded_at: float
    occurred_at: float


@dataclass(frozen=True, slots=True)
class AwaitingCheckpoint:
    """A client's checkpoint that came before the global model that it started from."""

    id: int
    step: int
    version: str
    """Its FileSet, as JSON."""
    client: str
    stream: str
    occurred_at: float


@dataclass(frozen=True, slots=True)
class Home:
    """Where a federation's files lie."""

    folder: str
    home: str
