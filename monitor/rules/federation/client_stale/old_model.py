"""A client whose weights lie nearer to an earlier global model than to the one that it was given."""

from collections.abc import Mapping

import numpy as np

from monitor.diff.tensor import Array
from monitor.rules.federation.context import STILL_STEADY, RoundContext
from monitor.rules.federation.measures import others_median, unit
from monitor.rules.federation.memory import BASELINE_ROUNDS
from monitor.rules.federation.rule import Suspicion
from monitor.rules.federation.verdict import STALE

# A ratio is the distance to the nearest earlier model over that to the given one.
_MARGIN = 0.9
"""A client's ratio must be below this share of the other clients'."""
_HABIT_MARGIN = 0.82
"""The same, and the share of `stale_ratio`, for the ratio that leaves out the client's usual direction."""
_CLEAR = 0.6
"""A ratio below this is suspect even where the model moves away from the client."""
_CHANGED = 1.3
"""How many times its usual gap (one less the own cosine) shows that something has changed."""


def from_earlier_model(context: RoundContext) -> dict[str, Suspicion]:
    earlier = {number: offset for number, offset in context.earlier_models.items() if offset.norm}
    if not earlier:
        return {}
    numbers, offsets = list(earlier), np.array([offset.sketch for offset in earlier.values()])
    plain, beyond_habit = {}, {}
    for name, now in context.moving.items():
        assert now.unit is not None
        recent = context.pasts[name].recent
        with np.errstate(all="ignore"):
            # What its update would be, had it started from each earlier model; then from the given one.
            candidates = np.vstack([offsets / now.norm + now.unit, now.unit])
            plain[name] = _nearest(candidates)
            if len(recent) >= BASELINE_ROUNDS:
                # Under skew most of an update is the same each round, which hides a small offset.
                habit = unit(unit(recent).sum(axis=0))
                beyond_habit[name] = _nearest(candidates - np.outer(candidates @ habit, habit))

    limit, suspicions = context.settings.stale_ratio, {}
    unusual = _unusual(plain, limit, _MARGIN) | _unusual(beyond_habit, limit * _HABIT_MARGIN, _HABIT_MARGIN)
    still = _unusual(beyond_habit, limit * _MARGIN, _MARGIN)
    unusual = {name: each for name, each in still.items() if STALE in context.pasts[name].strikes} | unusual
    for name, (ratio, at) in unusual.items():
        past = context.pasts[name]
        if STALE not in past.flagged and context.is_disturbed(name):
            continue
        if ratio > _CLEAR and context.model_moves_away_from(name):
            continue
        if not _fits_its_past(context, name, offsets[at]):
            continue
        message = (
            f"it seems to train from global round {numbers[at]}: its weights are {ratio:.2f} times as far from that "
            f"model as from round {context.given.base_round}, which it was given"
        )
        suspicions[name] = Suspicion(message, 2, stale_round=numbers[at])
    return suspicions


def _fits_its_past(context: RoundContext, client: str, offset: Array) -> bool:
    """Whether its update has become less like its usual ones, and is like them again when taken from that model.

    A personal head always leads back towards earlier models. So do wrong labels, but by an unusual update.
    """
    usual, now = context.usual_cosine(client), context.moving[client]
    if usual is None or now.unit is None or now.own_cosine is None or STALE in context.pasts[client].flagged:
        return True
    habit = unit(unit(context.pasts[client].recent).sum(axis=0))
    has_changed = 1 - now.own_cosine > _CHANGED * (1 - usual)
    return has_changed and bool(unit(now.unit + offset / now.norm) @ habit > STILL_STEADY * usual)


def _nearest(candidates: Array) -> tuple[float, int]:
    """The length of the shortest row over that of the last one, and its index."""
    lengths = np.linalg.norm(candidates, axis=1)
    at = int(lengths[:-1].argmin())
    return float(np.nan_to_num(lengths[at] / lengths[-1], nan=1.0)), at


def _unusual(nearest: Mapping[str, tuple[float, int]], limit: float, margin: float) -> dict[str, tuple[float, int]]:
    """When the global model overshoots, all clients go back towards an earlier one, so one must stand out."""
    others = others_median({name: ratio for name, (ratio, _) in nearest.items()}, high=False, at_least=1)
    return {name: nearest[name] for name in others if nearest[name][0] < min(limit, margin * others[name])}
