"""client_stale: a client trains from an older global model, or goes on from its own last weights."""

from dataclasses import replace

from monitor.rules.federation.client_stale.old_model import from_earlier_model
from monitor.rules.federation.client_stale.own_weights import from_own_weights
from monitor.rules.federation.context import RoundContext
from monitor.rules.federation.rule import ClientRule, Suspicion
from monitor.rules.federation.verdict import DUPLICATE, IDLE, STALE
from monitor.rules.rule import RuleSettings


def evaluate(context: RoundContext) -> dict[str, Suspicion]:
    earlier = from_earlier_model(context)
    # Both signs can show together. A client that keeps to one old model is told by that model staying the nearest.
    stuck = {name: each for name, each in earlier.items() if each.stale_round == context.pasts[name].stale_round}
    own = {
        name: replace(each, stale_round=earlier[name].stale_round) if name in earlier else each
        for name, each in from_own_weights(context).items()
    }
    return earlier | own | stuck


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
