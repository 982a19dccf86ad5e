"""client_idle: a client sent the global model back."""

from monitor.rules.federation.context import RoundContext
from monitor.rules.federation.rule import ClientRule, Suspicion
from monitor.rules.federation.verdict import IDLE
from monitor.rules.rule import RuleSettings


def evaluate(context: RoundContext) -> dict[str, Suspicion]:
    return {
        name: Suspicion(f"it sent the global model back {_how(now.norm)}")
        for name, now in context.measured.items()
        if name not in context.moving
    }


def _how(norm: float) -> str:
    return f"all but unchanged (update norm {norm:.3g})" if norm else "unchanged"


RULE = ClientRule(
    name=IDLE,
    settings=RuleSettings,
    evaluate=evaluate,
    summary="A client sent the global model back unchanged",
    raised_when="A client sent the global model back unchanged",
    runbook="""
    The client sent the global model back unchanged. Look for an empty data loader, a swallowed exception, or
    weights that are taken before training.
    """,
)
