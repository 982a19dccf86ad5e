"""What the judge is told about a round, and what it answers."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from monitor.diff.sketch import Update
from monitor.rules.federation.memory import Memory

NORM = "client_norm"
DIRECTION = "client_direction"
DUPLICATE = "client_duplicate"
IDLE = "client_idle"
MISSING = "client_missing"
MISMATCH = "aggregation_mismatch"


@dataclass(frozen=True, slots=True)
class RoundInput:
    number: int
    updates: Mapping[str, Update | None]
    """Of every client that reported. None where the update is unusable: not finite, or of another structure."""
    step: Update | None = None
    """This round's global model less the one before, if it has come."""
    last_step: Update | None = None
    """The step before that. If not given, `judge_round` takes the one that it saw in the last round."""


@dataclass(frozen=True, slots=True)
class ClientStatistics:
    """Each is None where it is undefined, and is never NaN or infinite."""

    norm: float | None = None
    norm_ratio: float | None = None
    own_cosine: float | None = None
    nearest_client: str | None = None
    nearest_cosine: float | None = None
    global_cosine: float | None = None
    weight: float | None = None


@dataclass(frozen=True, slots=True)
class RoundStatistics:
    clients: int
    median_norm: float | None
    residual: float | None
    """The share of the global step's length that no weighted sum of the updates explains."""
    note: str | None
    """Why there is no residual, or why it or the weights say little."""


class RoundFinding(NamedTuple):
    client: str | None
    rule: str
    message: str


@dataclass(frozen=True, slots=True)
class Verdict:
    round: RoundStatistics
    clients: Mapping[str, ClientStatistics]
    findings: tuple[RoundFinding, ...]
    """All that hold in this round, new or not."""
    clean: frozenset[tuple[str | None, str]]
    """The (client, rule) pairs found in order. A pair in neither place was not judged and stays as it was."""
    memory: Memory
    """The federation's, and that of the clients whose memory changed."""
