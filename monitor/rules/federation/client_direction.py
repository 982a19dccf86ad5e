"""client_direction: a client's update opposes its own recent ones, or no longer resembles them."""

from statistics import median

from monitor.rules.federation.context import STILL_STEADY, USUALLY_HIGH, RoundContext
from monitor.rules.federation.memory import BASELINE_ROUNDS
from monitor.rules.federation.rule import ClientRule, Suspicion
from monitor.rules.federation.verdict import DIRECTION, DUPLICATE, IDLE, STALE
from monitor.rules.rule import RuleSettings

_STEADY = 0.5  # a usual cosine from which one collapse, with a jump in size, is enough
_VERY_STEADY, _LENIENCY = 0.8, 3  # from such a usual cosine, a fall to so many times unrelated_cosine is enough
_JUMP = 1.8
_SHORT_BASELINE = 3  # rounds that are enough for such a gross change


def evaluate(context: RoundContext) -> dict[str, Suspicion | None]:
    return {name: _judge(context, name) for name in context.with_sound_past}


def _judge(context: RoundContext, client: str) -> Suspicion | None:
    cosine, settings = context.measured[client].own_cosine, context.settings
    usual = context.usual_cosine(client, _SHORT_BASELINE)
    if cosine is None or usual is None:
        return None
    flagged, crowd = DIRECTION in context.pasts[client].flagged, context.crowd_steadiness
    if not flagged and ((crowd is not None and crowd < STILL_STEADY) or context.is_disturbed(client)):
        return None  # the whole federation has turned, or it is reacting to another client
    # A large client pulls the model after it, so its collapse may last for only one round.
    at_once = usual >= _STEADY and _has_jumped(context, client)
    if not (flagged or at_once or context.usual_cosine(client) is not None):
        return None
    figures = f"its own recent updates (cosine {cosine:.2f}, usually {usual:.2f})"
    if cosine < settings.reversed_cosine and usual > 0:
        return Suspicion(f"its update points against {figures}", 1 if at_once else 2)
    if cosine < settings.unrelated_cosine * (_LENIENCY if usual >= _VERY_STEADY else 1) and (
        flagged or usual >= USUALLY_HIGH
    ):
        return Suspicion(f"its update no longer follows {figures}", 1 if at_once else 3)
    return None


def _has_jumped(context: RoundContext, client: str) -> bool:
    now, past = context.measured[client], context.pasts[client]
    if not (past.ratios and now.ratio):
        return False
    return now.ratio > _JUMP * max(past.ratios) and now.norm > _JUMP * median(past.norms[-BASELINE_ROUNDS:])


RULE = ClientRule(
    name=DIRECTION,
    settings=RuleSettings,
    evaluate=evaluate,
    silenced_by=(IDLE, DUPLICATE, STALE),
    clears_slowly=True,
    summary="A client's updates have changed direction",
    raised_when="A client's updates have changed direction",
    runbook="""
    The client's updates oppose its own recent ones, or no longer resemble them. Look for a sign error, or changed
    labels or data. It may also be an attack. Leave the client out, and evaluate the global models since the named
    round.
    """,
)
