"""A client that goes on from its own last weights, and so moves ever further from the global model."""

from itertools import pairwise
from statistics import median

from monitor.rules.federation.context import STILL_STEADY, RoundContext
from monitor.rules.federation.memory import BASELINE_ROUNDS
from monitor.rules.federation.rule import Suspicion
from monitor.rules.federation.verdict import STALE

_NEAR = 0.5
"""The largest distance from its own last weights, over that from the global model, that can be suspect."""
_NEARER = 0.62
"""That distance must have fallen to this share of the usual one or, without a baseline, of the other clients'."""
_BASELINE_DISTANCES = 4
_FURTHER = 1.25
"""How many times its usual size makes an update clearly larger."""
_GROWTH = 1.08
"""The least growth that counts as any."""


def from_own_weights(context: RoundContext) -> dict[str, Suspicion]:
    suspicions = {}
    for name, (distance, relative) in context.own_distances.items():
        if distance < _NEAR and (strikes_needed := _drifts_on_its_own(context, name, relative)):
            message = (
                f"it seems not to load the global model: its weights are {distance:.2f} times as far from its own "
                f"of round {context.pasts[name].round} as from the model that it was given"
            )
            suspicions[name] = Suspicion(message, strikes_needed)
    return suspicions


def _drifts_on_its_own(context: RoundContext, client: str, relative: float) -> int | None:
    """If so, the strikes needed. `relative` is its distance from its own last weights, over the other clients'.

    Skew keeps an honest client near its last weights too, but its distance from the global model does not grow.
    """
    now, past = context.moving[client], context.pasts[client]
    size, has_baseline = now.ratio or 0.0, len(past.own_distances) >= _BASELINE_DISTANCES
    change = relative / (median(past.own_distances) if has_baseline else 1.0)
    if change >= (_NEARER**2 if context.model_moves_away_from(client) else _NEARER):
        return None
    if STALE in past.flagged:
        return 1 if size >= median(past.ratios or [0]) else None
    if context.steadiness.get(client, 1.0) < STILL_STEADY or context.is_disturbed(client):
        return None
    if not has_baseline:
        return 3 if all(new > _GROWTH * old for old, new in pairwise((*past.last_ratios[-2:], size))) else None
    if size > _FURTHER * median(past.ratios[-BASELINE_ROUNDS:]):
        return 2
    return 3 if now.norm > min(past.norms[-BASELINE_ROUNDS:]) * _GROWTH else None
