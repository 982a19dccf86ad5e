"""What a probe found."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class MovedText:
    line: int
    text: str
    text_pair: str | None
    tokens: int
    changed_predictions: int | None
    kl_divergence: float | None
    max_abs_diff: float
    relative_change: float | None
    nonfinite_outputs: int
    old_prediction: str | None
    """The label, or the token at the position that moved most."""
    new_prediction: str | None


@dataclass(frozen=True, slots=True)
class BatchTensor:
    name: str
    shape: tuple[int, ...]
    dtype: str
    device: str
    size_bytes: int
    first_values: list[int]


@dataclass(frozen=True, slots=True)
class ProbeReport:
    """A figure is None where it is undefined: an encoder predicts nothing, so it has no KL divergence."""

    passed: bool
    summary: str
    task: str
    texts: int
    predictions: int | None
    changed_predictions: int | None
    changed_share: float | None
    kl_divergence: float | None
    """KL(old || new) in nats, the mean over the predictions."""
    max_abs_diff: float
    mean_abs_diff: float
    l2_distance: float
    relative_change: float | None
    cosine_similarity: float | None
    nonfinite_outputs: int
    moved_most: list[MovedText]
    notes: list[str]
    batch: list[BatchTensor] | None
    """The first batch, on request."""
