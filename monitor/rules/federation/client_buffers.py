"""client_buffers: a client's BatchNorm layers see inputs of another scale than the other clients' do.

BatchNorm hides a wrong input scale from the update, but its running variance records it.
"""

from collections import defaultdict

from monitor.rules.federation.context import RoundContext
from monitor.rules.federation.measures import others_median
from monitor.rules.federation.rule import ClientRule, Suspicion
from monitor.rules.federation.verdict import BUFFERS, DIRECTION, IDLE, NORM, OUTLIER, STALE
from monitor.rules.rule import RuleSettings

_KEPT_PER_BATCH = 0.9  # PyTorch's default. Where more is kept, as in Keras, differences are underestimated
_GROSS_POWER = 2  # buffer_factor to this power is reported at once
_STANDS_OUT = 1.5
_SETTLED = 0.8  # while the others are falling too, the lowest client is merely the fastest
_LOWEST_ESTIMATE = 0.05  # of the variance that it sent


def evaluate(context: RoundContext) -> dict[str, Suspicion]:
    by_layer: defaultdict[str, dict[str, tuple[float, float]]] = defaultdict(dict)
    for name in context.moving:
        for layer, variances in context.profile(name).variances.items():
            by_layer[layer][name] = variances
    ratios: defaultdict[str, dict[str, float]] = defaultdict(dict)
    for layer, variances_by_client in by_layer.items():
        for name, ratio in _unusual_ratios(context, variances_by_client).items():
            ratios[name][layer] = ratio
    suspicions = {name: _suspicion(by_layer, context.settings.buffer_factor) for name, by_layer in ratios.items()}
    # Weights that moved too far change the variance of the later layers too, but only moderately.
    explained = {name for name in suspicions if context.pasts[name].strikes.keys() & {NORM, DIRECTION, OUTLIER}}
    return {name: each for name, each in suspicions.items() if name not in explained or each.strikes_needed == 1}


def _unusual_ratios(context: RoundContext, variances: dict[str, tuple[float, float]]) -> dict[str, float]:
    """For the clients that stand out in one layer, the variance of their batches over the others' median."""
    seen = {name: _batch_variance(*pair, context.profile(name).batches) for name, pair in variances.items()}
    higher, lower = others_median(seen, at_least=1), others_median(seen, high=False)
    others_sent = others_median({name: sent for name, (_, sent) in variances.items()}, at_least=1)
    unusual = {}
    for name in higher:
        given, sent = variances[name]
        factor = context.settings.buffer_factor ** (2 / 3 if BUFFERS in context.pasts[name].flagged else 1)
        if sent > given:
            # Where the others' variance is falling, its estimate is poor, so what they sent serves as an upper bound.
            too_high = seen[name] > factor * max(higher[name], others_sent[name])
        else:
            # While all are falling, the highest may merely have had the fewest batches.
            stands_out = sent > _STANDS_OUT * others_sent[name] and context.relative_work.get(name, 0) >= 1
            too_high = stands_out and seen[name] > factor * higher[name]
        if too_high:
            unusual[name] = seen[name] / higher[name]
        elif lower.get(name, 0) > max(_SETTLED * given, factor**_GROSS_POWER * seen[name]):
            unusual[name] = seen[name] / lower[name]
    return unusual


def _batch_variance(given: float, sent: float, batches: float | None) -> float:
    """Undo the running average, which keeps more of the given variance the fewer batches a client has."""
    replaced = 1 - _KEPT_PER_BATCH**batches if batches else 1.0
    return max(given + (sent - given) / replaced, _LOWEST_ESTIMATE * sent)


def _suspicion(ratios: dict[str, float], factor: float) -> Suspicion:
    layers = sorted(ratios, key=lambda layer: -max(ratios[layer], 1 / ratios[layer]))
    ratio = ratios[layers[0]]
    message = (
        f"its BatchNorm sees {ratio:.3g} times the variance that the other clients' does; "
        "check the scale and normalisation of its inputs"
    )
    return Suspicion(message, 1 if ratio > factor**_GROSS_POWER else 2, tuple(layers[:3]), spoils_baseline=False)


RULE = ClientRule(
    name=BUFFERS,
    settings=RuleSettings,
    evaluate=evaluate,
    silenced_by=(IDLE, STALE),
    summary="A client's inputs have another scale than the other clients'",
    raised_when="A client's BatchNorm variance is far from the other clients'",
    runbook="""
    The client's BatchNorm layers see inputs of another scale. Compare its preprocessing with the other sites':
    pixel range, units and normalisation. The averaged statistics ruin the global model's predictions although the
    training loss looks normal, so leave the client out until it is fixed. If the sites' data really differ this
    much, keep BatchNorm local (FedBN), or raise `federation.buffer_factor`.
    """,
)
