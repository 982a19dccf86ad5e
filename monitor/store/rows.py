"""The rows of streams, checkpoints, findings and follow-ups. Times are Unix seconds; `id` is 0 until inserted."""

from dataclasses import dataclass, field
from typing import TypedDict

from monitor.store.states import Cause, FollowUpKind, Resolution, Status

Position = tuple[int, int]
"""A checkpoint's epoch and step, which order it in its stream."""


class GateFigures(TypedDict):
    passed: bool
    worst_diff: float | None
    changed_share: float | None
    kl_divergence: float | None


class Latest(TypedDict, total=False):
    """The figures of a stream's current checkpoint. The keys are the stored form; older rows lack some."""

    version: int
    step: int
    at: float
    kinds: dict[str, int]
    changed_elements: int
    max_abs_diff: float | None
    l2_distance: float | None
    relative_change: float | None
    cosine_similarity: float | None
    nonfinite_elements: int
    new_norm: float | None
    max_abs: float | None
    unread_tensors: int
    layers: dict[str, float]
    gates: dict[str, GateFigures]


@dataclass(frozen=True, slots=True)
class StreamRow:
    """A stream, without the rules' state, which is large and which only the rules load."""

    site: str
    name: str
    folder: str
    """The watched folder's name."""
    home: str
    """The folder in which its checkpoints lie side by side."""
    alias_rank: int
    federation_id: int | None = None
    client: str | None = None
    head_id: int | None = None
    """The run's current checkpoint."""
    last_id: int | None = None
    """The `ok` checkpoint that was recorded last. It differs from the head when an older step has come late."""
    last_good_id: int | None = None
    completed: bool | None = None
    """The trainer says that the run has reached its end."""
    active_at: float | None = None
    due_at: float | None = None
    """When the next checkpoint is overdue."""
    quiet_at: float | None = None
    """When the run counts as finished, if it saves nothing more."""
    shown_until: float | None = None
    """When it leaves the metrics."""
    tallies: dict[str, int] = field(default_factory=dict)
    """Totals by checkpoint status and by kind of tensor change. They only grow, whatever retention drops."""
    latest: Latest = field(default_factory=Latest)
    id: int = 0


@dataclass(frozen=True, slots=True)
class CheckpointRow:
    stream_id: int
    path: str
    status: Status
    epoch: int
    """Sorts before the step. For a file that is overwritten, it counts the versions."""
    step: int | None
    seen_at: float
    reason: str | None = None
    format: str | None = None
    signature: str | None = None
    """Of its files' sizes and times. None for a checkpoint that was inferred and never seen."""
    files: str | None = None
    """Its FileSet, as JSON."""
    size_bytes: int | None = None
    modified_at: float | None = None
    snapshot: str | None = None
    fingerprint: str | None = None
    content: str | None = None
    """A digest of its weights, step and metadata, which tells a new save from a file that was only touched."""
    repeats: int = 0
    """How many checkpoints just before it have the same weights."""
    good: bool = False
    """It is fit to resume from, as far as is known."""
    maybe_unfinished: bool = False
    """It has holes or new zeros, as a file has that was given its size before its data."""
    attempt: int | None = None
    unread_tensors: int | None = None
    loss: float | None = None
    learning_rate: float | None = None
    id: int = 0

    @property
    def is_ok(self) -> bool:
        return self.status is Status.OK

    @property
    def position(self) -> Position:
        return self.epoch, self.step or 0


@dataclass(frozen=True, slots=True)
class FindingRow:
    stream_id: int
    checkpoint_id: int | None
    step: int | None
    rule: str
    subject: str
    severity: str
    message: str
    lasting: bool
    created_at: float
    occurred_at: float
    cause: Cause = Cause.HOLDS
    resolved_at: float | None = None
    resolution: Resolution | None = None
    delivered: bool = False
    tensors: tuple[str, ...] | None = None
    last_good_id: int | None = None
    incident_id: int | None = None
    """The first finding of its incident, which may be this one."""
    damages: bool | None = None
    acknowledged_by: str | None = None
    note: str | None = None
    id: int = 0

    @property
    def is_open(self) -> bool:
        return self.resolved_at is None


@dataclass(frozen=True, slots=True)
class FollowUpRow:
    stream_id: int
    checkpoint_id: int
    base_id: int | None
    """The checkpoint that it was compared with."""
    kind: FollowUpKind
    is_current: bool
    """The checkpoint became its stream's head, so the answer replaces the stream's last one."""
    occurred_at: float
    due_at: float
    id: int = 0
