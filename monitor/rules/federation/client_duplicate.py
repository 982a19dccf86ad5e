"""client_duplicate: which updates are copies, and who did the copying."""

from collections.abc import Mapping
from statistics import median_high

from monitor.rules.federation.context import RoundContext
from monitor.rules.federation.measures import OWN, PEER, STEP, Measured
from monitor.rules.federation.memory import ClientMemory
from monitor.rules.federation.rule import ClientRule, Suspicion
from monitor.rules.federation.verdict import DUPLICATE, IDLE
from monitor.rules.rule import RuleSettings
from monitor.util.text import printable

# All are in terms of one less a cosine, which is called a gap here.
_IDENTICAL = 1e-11  # the same file twice; similar data does not come this close
_RESOLUTION = 1e-7  # remembered sketches are float16, so smaller gaps cannot be told apart
_SUDDEN = 100  # how many times smaller than is usual a copy's gap is
_CLEAR_LEAD = 0.1  # in cosine to their own pasts, by which one of two clients is the author


def evaluate(context: RoundContext) -> dict[str, Suspicion]:
    """Honest updates can be very alike (full batches, equal data, convergence), so a copy must also be unusual."""
    measured, memories, settings = context.measured, context.pasts, context.settings
    gaps = {name: each.gaps for name, each in measured.items()}
    crowd = {
        kind: median_high(values)
        for kind in (PEER, OWN, STEP)
        if (values := [gap[kind] for gap in gaps.values() if kind in gap])
    }

    def repeats(name: str, kind: str) -> bool:
        gap = gaps[name].get(kind)
        if gap is None or gap > max(1 - settings.duplicate_cosine, _IDENTICAL):
            return False
        if kind == PEER and gap <= _IDENTICAL and _same_length(measured[name], measured):
            return True
        if past := memories[name].gaps.get(kind):
            # Where the crowd is suddenly this alike too, the training has changed; unless the copy is beyond doubt.
            certain = DUPLICATE in memories[name].flagged or (kind == PEER and gap <= _IDENTICAL)
            return _SUDDEN * max(gap, _RESOLUTION) < min(*past, 1 if certain or len(measured) < 3 else crowd[kind])
        return gap < _RESOLUTION and crowd[kind] > _SUDDEN**2 * _RESOLUTION

    copies: dict[str, Suspicion] = {}
    for name, each in measured.items():
        if repeats(name, STEP):
            forward = (each.step_cosine or 0) > 0
            what = "repeats the last global step" if forward else "undoes the last global step, as an old model would"
            copies[name] = Suspicion(f"its update {what}")
        elif repeats(name, OWN):
            copies[name] = Suspicion("its update repeats one of its own earlier updates")

    groups: dict[str, set[str]] = {}
    for name, each in measured.items():
        if each.nearest is not None and repeats(name, PEER):
            larger, smaller = sorted((groups.get(one, {one}) for one in (name, each.nearest)), key=len, reverse=True)
            if larger is not smaller:
                larger |= smaller
                groups.update(dict.fromkeys((*smaller, name, each.nearest), larger))
    for group in {id(group): group for group in groups.values()}.values():
        copies = _blame(sorted(group), measured, memories) | copies
    return copies


def _same_length(one: Measured, measured: Mapping[str, Measured]) -> bool:
    other = measured.get(one.nearest or "")
    return other is not None and abs(one.norm - other.norm) <= 1e-5 * one.norm


def _blame(
    group: list[str], measured: Mapping[str, Measured], memories: Mapping[str, ClientMemory]
) -> dict[str, Suspicion]:
    """Of clients that sent one update, the author is the one whose past it continues."""

    def claim(name: str) -> float:
        memory = memories[name]
        known_copier = DUPLICATE in memory.flagged and memory.twin not in group
        cosine = measured[name].own_cosine
        # A newcomer's claim is middling: it wins only against a client whose past is plainly something else.
        return (0.3 if cosine is None else cosine) - 2 * known_copier

    first, second, *_ = ranked = sorted(group, key=claim, reverse=True)
    if claim(first) - claim(second) >= _CLEAR_LEAD:
        return {name: Suspicion(f"its update repeats that of {printable(first)}") for name in ranked[1:]}
    twins = {name: second if name == first else first for name in group}
    return {
        name: Suspicion(
            f"it and {printable(twin)} sent the same update, and their pasts do not show whose it is", twin=twin
        )
        for name, twin in twins.items()
    }


RULE = ClientRule(
    name=DUPLICATE,
    settings=RuleSettings,
    evaluate=evaluate,
    silenced_by=(IDLE,),
    summary="A client sent a copy of another update",
    raised_when="A client's update repeats another client's, an earlier one of its own, or the last global step",
    runbook="""
    The update repeats another client's, an earlier one of its own, or the last global step. Look for two
    clients with the same data and seed, a cached result, or a client that does not train.
    """,
)
