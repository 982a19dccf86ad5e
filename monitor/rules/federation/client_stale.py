"""client_stale: a client trains from an older global model, or goes on from its own last weights.

Sketches are linear, so the sketch of its weights less an earlier global model is the sketch of its update plus those
of the global steps since.
"""

from collections.abc import Mapping
from dataclasses import replace
from itertools import pairwise
from statistics import median

import numpy as np

from monitor.diff.sketch import Update
from monitor.diff.tensor import Array
from monitor.rules.federation.context import RoundContext
from monitor.rules.federation.measures import others_median, unit
from monitor.rules.federation.memory import BASELINE_ROUNDS, FederationMemory
from monitor.rules.federation.rule import ClientRule, Suspicion
from monitor.rules.federation.verdict import DUPLICATE, IDLE, STALE, RoundInput
from monitor.rules.rule import RuleSettings

_RECENT_MODELS = 8
_LARGEST_STEP = 1e150
_MARGIN, _HABIT_MARGIN = 0.9, 0.82
_CHANGED = 1.3
_STEADY = 0.5  # of its usual own cosine
_CLEAR = 0.6
_MANY_FLAGGED = 0.15
_FEW_ROUNDS = 4
_NEAR, _NEARER, _FURTHER, _GROWTH = 0.5, 0.62, 1.25, 1.08


def earlier_models(given: RoundInput, memory: FederationMemory, last_step: Update | None) -> dict[int, Update]:
    """Move the remembered global models on by one round. They are lost if a step is unknown."""
    if last_step is None or last_step.norm > _LARGEST_STEP:
        return {}
    previous = given.base_round - 1
    remembered = memory.earlier_models if memory.round == given.number - 1 else {}
    oldest = min(remembered, default=None)
    kept = {
        number: offset.sketch + last_step.sketch
        for number, offset in remembered.items()
        if _is_kept(number, previous - number) or number == oldest or number in memory.stale_rounds.values()
    }
    return {number: Update.of(float(np.linalg.norm(at)), at) for number, at in kept.items()} | {previous: last_step}


def _is_kept(number: int, age: int) -> bool:
    """All recent models, and ever fewer of the older ones: about two for each doubling of the age."""
    return age < _RECENT_MODELS or number % (1 << age.bit_length() - 2) == 0


def evaluate(context: RoundContext) -> dict[str, Suspicion]:
    earlier = _from_earlier_model(context)
    # Both signs can show together. A client that keeps to one old model is told by that model staying the nearest.
    stuck = {name: each for name, each in earlier.items() if each.stale_round == context.pasts[name].stale_round}
    own = {
        name: replace(each, stale_round=earlier[name].stale_round) if name in earlier else each
        for name, each in _from_own_weights(context).items()
    }
    return earlier | own | stuck


def _from_earlier_model(context: RoundContext) -> dict[str, Suspicion]:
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
        if ratio > _CLEAR and _model_moves_away(context, name):
            continue
        if not _fits_its_past(context, name, offsets[at]):
            continue
        message = (
            f"it seems to train from global round {numbers[at]}: its weights are {ratio:.2f} times as far from that "
            f"model as from round {context.given.base_round}, which it was given"
        )
        suspicions[name] = Suspicion(message, 2, stale_round=numbers[at])
    return suspicions


def _model_moves_away(context: RoundContext, client: str) -> bool:
    """An honest update points back if its client is at times absent, dropped or left out, or outweighed by bad ones."""
    past = context.pasts[client]
    if context.federation.sampled or past.round != context.given.number - 1:
        return True
    if STALE in past.flagged:
        return False
    return bool(past.strikes.keys() - {STALE}) or len(context.flagged - {client}) > _MANY_FLAGGED * len(context.moving)


def _fits_its_past(context: RoundContext, client: str, offset: Array) -> bool:
    """Whether its update has become less like its usual ones, and is like them again when taken from that model.

    A personal head always leads back towards earlier models. So do wrong labels, but by an unusual update.
    """
    usual, now = context.usual_cosine(client), context.moving[client]
    if usual is None or now.unit is None or now.own_cosine is None or STALE in context.pasts[client].flagged:
        return True
    habit = unit(unit(context.pasts[client].recent).sum(axis=0))
    has_changed = 1 - now.own_cosine > _CHANGED * (1 - usual)
    return has_changed and bool(unit(now.unit + offset / now.norm) @ habit > _STEADY * usual)


def _nearest(candidates: Array) -> tuple[float, int]:
    """The length of the shortest row over that of the last one, and its index."""
    lengths = np.linalg.norm(candidates, axis=1)
    at = int(lengths[:-1].argmin())
    return float(np.nan_to_num(lengths[at] / lengths[-1], nan=1.0)), at


def _unusual(nearest: Mapping[str, tuple[float, int]], limit: float, margin: float) -> dict[str, tuple[float, int]]:
    """When the global model overshoots, all clients go back towards an earlier one, so one must stand out."""
    others = others_median({name: ratio for name, (ratio, _) in nearest.items()}, high=False, at_least=1)
    return {name: nearest[name] for name in others if nearest[name][0] < min(limit, margin * others[name])}


def _from_own_weights(context: RoundContext) -> dict[str, Suspicion]:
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
    size, has_baseline = now.ratio or 0.0, len(past.own_distances) >= _FEW_ROUNDS
    change = relative / (median(past.own_distances) if has_baseline else 1.0)
    if change >= (_NEARER**2 if _model_moves_away(context, client) else _NEARER):
        return None
    if STALE in past.flagged:
        return 1 if size >= median(past.ratios or [0]) else None
    if context.steadiness.get(client, 1.0) < _STEADY or context.is_disturbed(client):
        return None
    if not has_baseline:
        return 3 if all(new > _GROWTH * old for old, new in pairwise((*past.last_ratios[-2:], size))) else None
    if size > _FURTHER * median(past.ratios[-BASELINE_ROUNDS:]):
        return 2
    return 3 if now.norm > min(past.norms[-BASELINE_ROUNDS:]) * _GROWTH else None


RULE = ClientRule(
    name=STALE,
    settings=RuleSettings,
    evaluate=evaluate,
    silenced_by=(IDLE, DUPLICATE),
    summary="A client does not train from the current global model",
    raised_when="A client's weights lie nearer to an earlier global model, or to its own last ones, than they should",
    runbook="""
    The client starts from an older global model, or goes on from its own weights. Look for a cached model file, a
    download that fails silently, or `load_state_dict(strict=False)` with names that do not match. Its updates pull
    the global model back, so leave the client out until it is fixed.
    """,
)
