"""client_outlier: a client that was bad from the start, and so has no sound past to be compared with.

Skewed data makes honest updates differ in direction, so only what skew leaves alone is compared between clients:
whether a client's updates resemble each other, and their size for the amount of training.
"""

import math
from functools import reduce
from statistics import fmean

import numpy as np

from monitor.rules.federation.context import USUALLY_HIGH, RoundContext
from monitor.rules.federation.measures import others_median, unit
from monitor.rules.federation.rule import ClientRule, Suspicion
from monitor.rules.federation.verdict import DUPLICATE, IDLE, OUTLIER, STALE
from monitor.rules.rule import RuleSettings

_NOISE, _LARGE, _FLIPPED = "noise", "large", "flipped"
_UNRELATED = 0.12  # four standard errors of a cosine between sketches
_OTHERS_RELATED, _OTHERS_STEADY = 0.4, 0.7
_FIRST_ROUNDS = 3
_CONFIRMING = 0.8
_UNKNOWN_WORK = 3.0
"""Where nothing tells how much a client trains, it may do this many times as much as the others."""
_OPPOSED, _OTHERS_AGREE = -0.35, 0.1


def evaluate(context: RoundContext) -> dict[str, Suspicion]:
    return _opposed(context) | _too_large(context) | _noise(context)


def _suspicion(kind: str, message: str, strikes_needed: int = 3, layers: tuple[str, ...] = ()) -> Suspicion:
    return Suspicion(message, strikes_needed, layers, spoils_baseline=False, outlier_kind=kind)


def _candidates(context: RoundContext, kind: str) -> set[str]:
    """The clients in the federation's first round, and those that have been suspected of `kind` ever since.

    Later the model fits some clients' data better than others', so honest updates differ in size and direction.
    """
    pasts = {name: context.pasts[name] for name in context.moving}
    is_start = 2 * sum(not (past.last_ratios or past.ratios) for past in pasts.values()) > len(pasts)
    is_start = is_start and len(context.federation.turnouts) < _FIRST_ROUNDS
    return {name for name, past in pasts.items() if past.outlier_kind == kind or (is_start and past.round is None)}


def _noise(context: RoundContext) -> dict[str, Suspicion]:
    cosines = {name: now.own_cosine for name, now in context.moving.items() if now.own_cosine is not None}
    # Noise for privacy drowns the smallest updates first, so honest clients then have every cosine from 0 up.
    has_gap = not any(_UNRELATED < cosine < _OTHERS_RELATED for cosine in cosines.values())
    suspicions = {}
    for name, others in others_median(cosines, high=False, at_least=1).items():
        past = context.pasts[name]
        series = (*past.cosines, cosines[name])
        if OUTLIER in past.flagged and past.outlier_kind == _NOISE:
            is_noise = max(series) < USUALLY_HIGH and abs(cosines[name]) < 2 * _UNRELATED
        else:
            stands_out = others >= _OTHERS_STEADY or (has_gap and others >= _OTHERS_RELATED)
            is_noise = stands_out and max(map(abs, series)) < 2 * _UNRELATED and abs(fmean(series)) < _UNRELATED / 2
        if is_noise:
            message = (
                f"its updates look like noise: their cosine to its own earlier ones is {cosines[name]:.2f}, "
                f"where the other clients have {others:.2f}"
            )
            suspicions[name] = _suspicion(_NOISE, message, 3 if others >= _OTHERS_STEADY else 5)
    return suspicions


def _too_large(context: RoundContext) -> dict[str, Suspicion]:
    others = others_median({name: now.norm for name, now in context.moving.items()}, high=False, at_least=1)
    suspicions = {}
    for name in others.keys() & _candidates(context, _LARGE):
        ratio, work = context.moving[name].norm / others[name], context.relative_work.get(name, _UNKNOWN_WORK)
        # An update grows with the root of the steps that made it or, at a low rate, nearly in proportion to them.
        explained = max(math.sqrt(work), work / 1.6)
        past = context.pasts[name]
        # Updates made at too high a rate vary widely, so the rounds that confirm the first need less.
        is_confirming = past.outlier_kind == _LARGE and OUTLIER not in past.flagged
        if ratio > explained * context.settings.outlier_factor * (_CONFIRMING if is_confirming else 1):
            amount = f", from {work:.2g} times as much training" if name in context.relative_work else ""
            message = f"its update is {ratio:.3g} times the other clients' median{amount}; check its learning rate"
            suspicions[name] = _suspicion(_LARGE, message, 3, context.main_layers(name, in_excess=True))
    return suspicions


def _opposed(context: RoundContext) -> dict[str, Suspicion]:
    """Only in the first rounds, when there is much to learn for all, do honest clients agree in direction."""
    count = len(context.moving)
    if count < 3:
        return {}
    units = {name: now.unit for name, now in context.moving.items() if now.unit is not None}
    total, suspicions = reduce(np.add, units.values()), {}
    for name in _candidates(context, _FLIPPED):
        rest = total - units[name]
        cosine = float(unit(rest) @ units[name])
        agreement = (float(rest @ rest) - (count - 1)) / ((count - 1) * (count - 2))  # the others' mean cosine
        suspected = context.pasts[name].outlier_kind == _FLIPPED
        if cosine < _OPPOSED and (suspected or agreement > _OTHERS_AGREE):
            message = f"its updates point against the other clients' (cosine {cosine:.2f}); check their sign"
            suspicions[name] = _suspicion(_FLIPPED, message)
    return suspicions


RULE = ClientRule(
    name=OUTLIER,
    settings=RuleSettings,
    evaluate=evaluate,
    silenced_by=(IDLE, DUPLICATE, STALE),
    clears_slowly=True,
    summary="A client's updates have been wrong from the start",
    raised_when="From its first rounds on, a client's updates are noise, far too large, or opposed to all others",
    runbook="""
    The client has never sent a normal update. Noise suggests a free rider or random labels, a large update a wrong
    learning rate, and an opposed one a sign error. Compare its training code and settings with another site's. If
    they differ on purpose, acknowledge the finding.
    """,
)
