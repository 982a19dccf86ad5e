"""client_weight: the server drops a client, or gives it far more or less weight than before or than it should."""

from collections.abc import Mapping
from statistics import median

from monitor.diff.sums import bounded
from monitor.rules.federation.context import RoundContext
from monitor.rules.federation.measures import others_median
from monitor.rules.federation.rule import ClientRule, Suspicion
from monitor.rules.federation.verdict import WEIGHT
from monitor.rules.rule import RuleSettings

_RESOLUTION = 1e-5  # of the global step's length; a smaller contribution is lost in rounding
_VISIBLE = 20
_EQUAL = 1.1


def evaluate(context: RoundContext) -> dict[str, Suspicion]:
    return _against_examples(context) | _against_its_past(context) | _dropped(context) | _claims_more(context)


def _suspicion(message: str, strikes_needed: int = 2) -> Suspicion:
    return Suspicion(message, strikes_needed, spoils_baseline=False)


def _is_off(ratio: float, context: RoundContext) -> bool:
    return not 1 / context.settings.weight_factor < ratio < context.settings.weight_factor


def _counted(context: RoundContext) -> dict[str, float]:
    """The recovered weights that can be told from zero. Empty unless the server takes a weighted sum."""
    least, weights = _least_contribution(context), context.fit.weights if context.fit.is_exact else {}
    return {name: weights[name] for name, now in context.moving.items() if weights.get(name, 0) * now.norm > least}


def _least_contribution(context: RoundContext) -> float:
    """The norm below which a client's part of the global step cannot be told from the fit's error."""
    step = context.given.step
    return max(context.fit.residual or 0.0, _RESOLUTION) * (step.norm if step else 0.0)


def _dropped(context: RoundContext) -> dict[str, Suspicion]:
    counted = _counted(context)
    # A strategy such as Krum picks one update and drops all the others by design.
    if 2 * len(counted) <= len(context.fit.weights):
        return {}
    # An update that is tiny beside the step could not be seen in it, even with a usual weight.
    visible = _VISIBLE * _least_contribution(context) / median(counted.values())
    return {
        name: _suspicion("the global step holds nothing of its update, so the server has dropped it")
        for name, weight in context.fit.weights.items()
        if name in context.moving and (norm := context.moving[name].norm) > visible
        if abs(weight) * norm <= _least_contribution(context)
    }


def _relative(values: Mapping[str, float]) -> dict[str, float]:
    """Each value over the others' median, taking the median that makes it least unusual."""
    high, low = others_median(values), others_median(values, high=False)
    return {name: bounded(values[name] / min(max(values[name], low[name]), high[name])) for name in high}


def _claims_more(context: RoundContext) -> dict[str, Suspicion]:
    claims = {name: count for name in context.measured if (count := context.profile(name).examples)}
    usual = {name: median(past) for name in claims if (past := context.pasts[name].examples)}
    jumps = {name: bounded(claims[name] / usual[name]) for name in usual}
    relative = _relative(jumps)
    return {
        name: _suspicion(f"it reports {claims[name]:,.0f} examples, where it used to report {usual[name]:,.0f}", 1)
        for name, jump in jumps.items()
        if min(jump, relative.get(name, jump)) > context.settings.weight_factor
    }


def _against_its_past(context: RoundContext) -> dict[str, Suspicion]:
    weights = _counted(context)
    changes = {name: weights[name] / median(past) for name in weights if (past := context.pasts[name].weights)}
    return {
        name: _suspicion(f"its weight in the global step is {weights[name]:.2g}, {change:.3g} times its usual share")
        for name, change in _relative({name: change for name, change in changes.items() if change}).items()
        if _is_off(change, context) and not context.profile(name).examples
    }


def _against_examples(context: RoundContext) -> dict[str, Suspicion]:
    weights = _counted(context)
    examples = {name: count for name in weights if (count := context.profile(name).examples)}
    if not examples or max(weights.values()) < _EQUAL * min(weights.values()):
        return {}  # a plain mean ignores the counts on purpose
    shares = _relative({name: each for name in examples if (each := weights[name] / examples[name])})
    return {
        name: _suspicion(
            f"its weight in the global step is {weights[name]:.2g}, "
            f"{share:.3g} times what its {examples[name]:,.0f} examples call for"
        )
        for name, share in shares.items()
        if _is_off(share, context)
    }


def comparable_weights(context: RoundContext) -> dict[str, float]:
    """The round's weights, scaled to agree with the clients' earlier ones, since they depend on who takes part."""
    weights = _counted(context)
    scales = [median(past) / weights[name] for name in weights if (past := context.pasts[name].weights)]
    scale = median(scales) if scales else 1.0
    return {name: scaled for name, weight in weights.items() if (scaled := bounded(weight * scale))}


RULE = ClientRule(
    name=WEIGHT,
    settings=RuleSettings,
    evaluate=evaluate,
    summary="A client has the wrong weight in the global model",
    raised_when="A client's weight is zero, jumps, or disagrees with its example count",
    runbook="""
    The server drops the client's update, or weights it far more or less than before. Check the example count that
    the client reports, and the server's filters and weights. The view `client_history` has both `examples` and the
    recovered `weight`. If the strategy drops clients by design, as Multi-Krum does, disable this rule.
    """,
)
