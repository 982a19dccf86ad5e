"""What the judge is told about a round, and what it answers."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property

from monitor.diff.sketch import Update
from monitor.rules.federation.memory import Memory
from monitor.rules.federation.profile import UpdateProfile

NORM = "client_norm"
DIRECTION = "client_direction"
DUPLICATE = "client_duplicate"
IDLE = "client_idle"
MISSING = "client_missing"
BUFFERS = "client_buffers"
STALE = "client_stale"
OUTLIER = "client_outlier"
WEIGHT = "client_weight"
COLLUSION = "client_collusion"
STRUCTURE = "structure_changed"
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
    _: KW_ONLY
    profiles: Mapping[str, UpdateProfile] = field(default_factory=dict)
    """By client. Without one, the rules that need it skip the client."""
    base_offset: int = 1

    @property
    def base_round(self) -> int:
        """The global round that the clients were given."""
        return self.number - self.base_offset

    @property
    def aggregated(self) -> dict[str, Update | None]:
        """The updates that are not marked as left out."""
        left_out = {name for name, profile in self.profiles.items() if profile.left_out is not None}
        return {name: update for name, update in self.updates.items() if name not in left_out}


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


@dataclass(frozen=True, slots=True)
class RoundFinding:
    client: str | None
    rule: str
    message: str
    layers: tuple[str, ...] = ()
    """The layers that carry it."""
    partner: str | None = None
    """A second client that the finding is about."""
    first_round: int | None = None
    """The first round in which it was suspected, where the fault harms the global model."""


@dataclass(frozen=True)
class Verdict:
    round: RoundStatistics
    clients: Mapping[str, ClientStatistics]
    findings: tuple[RoundFinding, ...]
    """All that hold in this round, new or not."""
    clean: frozenset[tuple[str | None, str]]
    """The (client, rule) pairs found in order. A pair in neither place was not judged and stays as it was."""
    memory: Memory
    """The federation's, and that of the clients whose memory changed."""

    @cached_property
    def about(self) -> Mapping[str, list[RoundFinding]]:
        """The findings by each client that they concern."""
        by_client: defaultdict[str, list[RoundFinding]] = defaultdict(list)
        for finding in self.findings:
            for client in {finding.client, finding.partner}:
                if client is not None:
                    by_client[client].append(finding)
        return dict(by_client)
