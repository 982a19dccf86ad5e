"""client_collusion: two clients send nearly the same updates, round after round, without being exact copies."""

from collections.abc import Mapping
from statistics import median

from monitor.rules.federation.context import RoundContext
from monitor.rules.federation.measures import PEER
from monitor.rules.federation.memory import BASELINE_ROUNDS
from monitor.rules.federation.rule import ClientRule, Suspicion
from monitor.rules.federation.verdict import COLLUSION, DUPLICATE, IDLE, STALE
from monitor.rules.rule import RuleSettings
from monitor.util.text import printable

# A gap is one less the cosine to the nearest client.
_WIDEST_GAP, _WIDEST_GAP_IF_SAMPLED = 0.4, 0.02
_NARROWED, _NARROWED_AFTER_TURN = 3.0, 1.5
_TURNED = 0.8  # of its partner's steadiness
_FEW_CLIENTS = 6
_CLOSER_THAN_OTHERS = 3


def evaluate(context: RoundContext) -> dict[str, Suspicion | None]:
    gaps = {name: now.gaps[PEER] for name, now in context.moving.items() if PEER in now.gaps}
    narrowing = {
        name: min(past[-BASELINE_ROUNDS:]) / gaps[name]
        for name in gaps
        if gaps[name] and len(past := context.pasts[name].gaps.get(PEER, ())) >= BASELINE_ROUNDS
    }
    return {
        name: _became_alike(context, name, partner, narrowing) or _always_alike(context, name, partner, gaps)
        for name, gap in gaps.items()
        # Exact copies are left to client_duplicate.
        if 1 - context.settings.duplicate_cosine < gap < _WIDEST_GAP
        if (partner := context.moving[name].nearest) and name == _suspect(context, name, partner)
    }


def _became_alike(context: RoundContext, client: str, partner: str, narrowing: Mapping[str, float]) -> Suspicion | None:
    past = context.pasts[client]
    if client not in narrowing or (context.is_disturbed(client) and COLLUSION not in past.flagged):
        return None
    if context.federation.is_sampled and context.moving[client].gaps[PEER] > _WIDEST_GAP_IF_SAMPLED:
        return None  # its nearest client changes with who takes part
    turned = context.steadiness.get(client, 1.0) < _TURNED * context.steadiness.get(partner, 1.0)
    needed = _NARROWED_AFTER_TURN if turned or COLLUSION in past.flagged else _NARROWED
    if narrowing[client] <= needed:
        return None
    others = [each for name, each in narrowing.items() if name not in (client, partner)]
    if narrowing[client] <= needed * median(others or [1.0]):
        return None
    usual = f", where {1 - median(past.gaps[PEER]):.2f} was usual"
    return Suspicion(_message(context, client, partner, usual), 2 if turned else 3, partner=partner)


def _always_alike(context: RoundContext, client: str, partner: str, gaps: Mapping[str, float]) -> Suspicion | None:
    # Among many clients, some honest pair will have nearly the same classes.
    limit = (1 - context.settings.collusion_cosine) * min(1.0, _FEW_CLIENTS / len(gaps)) ** 2
    if gaps[client] >= limit * (2 if COLLUSION in context.pasts[client].strikes else 1):
        return None
    others = (gap for name, gap in gaps.items() if name not in (client, partner))
    if gaps[client] * _CLOSER_THAN_OTHERS >= min(others, default=0):
        return None
    return Suspicion(_message(context, client, partner), 4, partner=partner, spoils_baseline=False)


def _message(context: RoundContext, client: str, partner: str, usual: str = "") -> str:
    return (
        f"its updates and those of {printable(partner)} are nearly the same "
        f"(cosine {context.moving[client].nearest_cosine:.2f}{usual}); they may share data or act together"
    )


def _suspect(context: RoundContext, one: str, other: str) -> str:
    """Which of a pair gets the finding: the one that is already suspected, or else the one that has changed more."""
    return min(
        (one, other),
        key=lambda name: (COLLUSION not in context.pasts[name].strikes, context.steadiness.get(name, 1.0), name),
    )


RULE = ClientRule(
    name=COLLUSION,
    settings=RuleSettings,
    evaluate=evaluate,
    silenced_by=(IDLE, DUPLICATE, STALE),
    summary="Two clients send nearly the same updates",
    raised_when="Two clients' updates are nearly the same, round after round",
    runbook="""
    The two named clients' updates are far more alike than they were, or than any other two. Look for a shared data
    set or mount, or one site that is registered twice. Their data then counts double. Sites whose data is merely
    very similar can cause this too; acknowledge the finding then.
    """,
)
