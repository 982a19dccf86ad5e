"""client_stale: a client trains from an older global model, or goes on from its own last weights."""

import math
from dataclasses import replace
from statistics import median

from monitor.rules.federation.client_stale.old_model import from_earlier_model
from monitor.rules.federation.client_stale.own_weights import from_own_weights
from monitor.rules.federation.context import RoundContext
from monitor.rules.federation.rule import ClientRule, Suspicion
from monitor.rules.federation.verdict import DUPLICATE, IDLE, STALE
from monitor.rules.rule import RuleSettings

_LEAST_LAYERS = 3
_DOMINANT = 0.95
"""The share of an update's norm from which one layer hides the others."""
_ENLARGED = 1.3


def evaluate(context: RoundContext) -> dict[str, Suspicion]:
    earlier = from_earlier_model(context)
    # Both signs can show together. A client that keeps to one old model is told by that model staying the nearest.
    stuck = {name: each for name, each in earlier.items() if each.stale_round == context.pasts[name].stale_round}
    own = {
        name: replace(each, stale_round=earlier[name].stale_round) if name in earlier else each
        for name, each in from_own_weights(context).items()
    }
    return {name: each for name, each in (earlier | own | stuck).items() if not _keeps_only_one_layer(context, name)}


def _keeps_only_one_layer(context: RoundContext, client: str) -> bool:
    """A personal head is not loaded either. But a stale model enlarges the update in the other layers too."""
    past, norms, ratios = context.pasts[client], context.profile(client).layer_norms, context.layer_ratios[client]
    if STALE in past.flagged or len(ratios) < _LEAST_LAYERS:
        return False
    largest = max(norms, key=lambda layer: norms[layer])
    if norms[largest] < _DOMINANT * math.hypot(*norms.values()):
        return False
    growth = (ratio / past.layer_ratios.get(layer, 1.0) for layer, ratio in ratios.items() if layer != largest)
    return median(growth) < _ENLARGED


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
