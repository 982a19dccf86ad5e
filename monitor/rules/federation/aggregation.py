"""aggregation_mismatch: whether the global step is a weighted sum of the clients' updates."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from monitor.diff.sketch import SKETCH_SIZE, Update
from monitor.diff.sums import bounded
from monitor.rules.federation.measures import unit
from monitor.rules.federation.memory import BASELINE_ROUNDS, FederationMemory, extended
from monitor.rules.federation.rule_settings import FederationRuleSettings

MOST_CLIENTS = SKETCH_SIZE // 2
"""As the clients near the sketch's size, their sketches can explain any step at all."""
_NEGLIGIBLE = 0.02
_DEPENDENT = 1e-5  # singular values below this share of the largest are rounding


@dataclass(frozen=True, slots=True)
class Fit:
    residual: float | None = None
    weights: Mapping[str, float] = field(default_factory=dict)
    note: str | None = None


def fit_step(updates: Mapping[str, Update | None], step: Update | None) -> Fit:
    moving = {name: update for name, update in sorted(updates.items()) if update and update.norm}
    if len(moving) > MOST_CLIENTS:
        return Fit(note=f"too many clients to tell: {len(moving):,}, and a sketch can separate {MOST_CLIENTS}")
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


def is_explained(residual: float, memory: FederationMemory, settings: FederationRuleSettings) -> bool:
    if len(memory.residuals) < BASELINE_ROUNDS:
        return True
    return residual <= max(_NEGLIGIBLE, settings.residual_factor * max(memory.residuals))


def judge_step(
    number: int, residual: float, complete: bool, memory: FederationMemory, settings: FederationRuleSettings
) -> tuple[str | None, FederationMemory]:
    """The finding's message, if one holds, and the new memory. An update that we lack explains any residual."""
    if is_explained(residual, memory, settings):
        learnt = extended(memory.residuals, residual) if complete else memory.residuals
        return None, replace(memory, residuals=learnt, unexplained_since=None)
    if not complete:
        return None, memory
    if memory.unexplained_since is None:
        return None, replace(memory, unexplained_since=number)
    message = (
        f"no weighted sum of the clients' updates explains the global step: the residual is {residual:.2g}, "
        f"and was at most {max(memory.residuals):.2g}; the aggregation has changed, or an update was not saved"
    )
    return message, memory
