"""client_norm: a client's update is far from its usual size, relative to the round's median."""

import math
from statistics import median

from monitor.rules.federation.context import STILL_STEADY, RoundContext
from monitor.rules.federation.memory import BASELINE_ROUNDS
from monitor.rules.federation.rule import ClientRule, Suspicion
from monitor.rules.federation.verdict import DUPLICATE, IDLE, NORM, STALE
from monitor.rules.rule import RuleSettings

_GROSS = 1.6  # a jump by norm_factor to this power is reported at once, even beside another client's fault
_MENDED = 0.6  # of its ratio during the fault


def evaluate(context: RoundContext) -> dict[str, Suspicion | None]:
    return {name: _whole_update(context, name) or _most_layers(context, name) for name in context.with_sound_past}


def _whole_update(context: RoundContext, client: str) -> Suspicion | None:
    now, past, settings = context.measured[client], context.pasts[client], context.settings
    ratio, flagged = now.ratio or 1.0, NORM in past.flagged
    size = f"its update is {ratio:.3g} times the round's median"
    if len(past.ratios) < BASELINE_ROUNDS:
        too_large = ratio > settings.norm_limit * max(1.0, context.relative_work.get(client, 1.0))
        return Suspicion(size, layers=context.main_layers(client, in_excess=True)) if too_large else None
    usual = median(past.ratios)
    off, allowed = math.log(ratio) - math.log(usual), math.log(settings.norm_factor)
    # The median moves with the company that a client is in, so its own norm must have moved too.
    moved = math.log(now.norm) - math.log(median(past.norms[-BASELINE_ROUNDS:]))
    if flagged:
        # While a client is left out, the model drifts from its data, so its mended updates stay larger than usual.
        is_mended = off > 0 and moved < allowed and ratio < _MENDED * max(past.last_ratios[-3:], default=0)
        wrong = abs(off) > allowed * 2 / 3 and not is_mended
    else:
        needed = allowed * 2 / 3 if NORM in past.strikes and off > 0 else allowed
        wrong = abs(off) > needed and moved * math.copysign(1, off) > allowed / 2
        # Another client's fault can enlarge an honest update, but does not shrink it.
        wrong = wrong and (off > _GROSS * allowed or moved < -allowed or not context.is_disturbed(client))
    if not wrong:
        return None
    # A large client pulls the model after it, so its jump may last for only one round.
    has_turned = context.steadiness.get(client, 1.0) < STILL_STEADY
    at_once = off > 0 and (ratio > settings.norm_limit or has_turned or off > _GROSS * allowed)
    layers = context.main_layers(client, in_excess=True)
    return Suspicion(f"{size}, where {usual:.3g} is usual for it", 1 if at_once else 2, layers)


def _most_layers(context: RoundContext, client: str) -> Suspicion | None:
    """One large layer, such as a personal head, can hide from the whole norm what happens in all the others."""
    past, ratios = context.pasts[client], context.layer_ratios[client]
    flagged = NORM in past.flagged
    if len(past.ratios) < BASELINE_ROUNDS or (context.is_disturbed(client) and not flagged):
        return None
    now, limit = context.measured[client], context.settings.norm_factor ** (2 / 3 if NORM in past.strikes else 1)
    if flagged and (now.ratio or 0) > limit * median(past.ratios):
        return None  # the whole update shows it, and has been judged
    jumps = {layer: ratio / usual for layer, ratio in ratios.items() if (usual := past.layer_ratios.get(layer))}
    grown = sorted((layer for layer in jumps if min(jumps[layer], ratios[layer]) > limit), key=lambda at: -jumps[at])
    if len(grown) < 2 or 2 * len(grown) <= len(jumps):
        return None
    message = f"in {len(grown)} of {len(jumps)} layers its update is up to {jumps[grown[0]]:.3g} times its usual size"
    is_gross = jumps[grown[1]] > context.settings.norm_factor**_GROSS
    return Suspicion(message, 1 if is_gross else 2, tuple(grown[:3]))


RULE = ClientRule(
    name=NORM,
    settings=RuleSettings,
    evaluate=evaluate,
    silenced_by=(IDLE, DUPLICATE, STALE),
    clears_slowly=True,
    summary="A client's update is far from its usual size",
    raised_when="A client's update is far from its usual size",
    runbook="""
    The client's update is far larger or smaller than it used to be, relative to the round's median. Ask what
    changed there: learning rate, local epochs, labels, amount of data or clipping. A large update dominates an
    average, so leave the client out until you know.
    """,
)
