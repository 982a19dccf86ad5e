"""Recover the clients' weights, by explaining the global step as a weighted sum of their updates."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from monitor.diff.sketch import SKETCH_SIZE, Update
from monitor.diff.sums import bounded
from monitor.rules.federation.measures import unit

MAX_CLIENTS = SKETCH_SIZE // 2
"""As the clients near the sketch's size, their sketches can explain any step at all."""
_EXACT = 0.01
_DEPENDENT = 1e-5  # singular values below this share of the largest are rounding


@dataclass(frozen=True, slots=True)
class Fit:
    residual: float | None = None
    """The share of the step's length that the weighted sum leaves unexplained."""
    weights: Mapping[str, float] = field(default_factory=dict)
    note: str | None = None

    @property
    def is_exact(self) -> bool:
        """The step is a weighted sum of the updates, so the weights are the ones that the server used."""
        return self.residual is not None and self.residual < _EXACT and self.note is None


def fit_step(updates: Mapping[str, Update | None], step: Update | None) -> Fit:
    moving = {name: update for name, update in sorted(updates.items()) if update and update.norm}
    if len(moving) > MAX_CLIENTS:
        return Fit(note=f"too many clients to tell: {len(moving):,}, and a sketch can separate {MAX_CLIENTS}")
    if step is None:
        return Fit(note="no usable global step")
    if not step.direction.any():
        return Fit(note="the global model did not change")
    if not moving:
        return Fit(note="no usable update")
    columns = np.array([update.direction for update in moving.values()], np.float64).T
    target = unit(step.direction)
    shares, _, rank, _ = np.linalg.lstsq(columns, target, rcond=_DEPENDENT)
    length = float(np.linalg.norm(step.direction)) * step.norm
    weights = {
        name: max(-bounded(np.inf), bounded(share * length / update.norm)) if share else 0.0
        for (name, update), share in zip(moving.items(), shares.tolist(), strict=True)
    }
    note = "some updates are copies or sums of others, so their weights are not unique" if rank < len(moving) else None
    return Fit(float(np.linalg.norm(columns @ shares - target)), weights, note)
