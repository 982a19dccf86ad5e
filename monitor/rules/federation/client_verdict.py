"""Turn the rules' suspicions about one client into findings, and into what is remembered of it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from monitor.rules.federation.context import RoundContext
from monitor.rules.federation.memory import ClientMemory, extended
from monitor.rules.federation.rule import ClientRule, Suspicion
from monitor.rules.federation.verdict import DUPLICATE, IDLE, OUTLIER, WEIGHT, RoundFinding
from monitor.util.text import some_of

_LAYER_RATIO_KEPT = 0.7
_ONSET_ROUNDS = 2


@dataclass(frozen=True, slots=True)
class ClientVerdict:
    findings: list[RoundFinding]
    clean: list[str]
    memory: ClientMemory
    has_turned_bad: bool
    """A rule has just begun to object to it, with or without a finding yet."""


def judge_client(
    context: RoundContext,
    client: str,
    rules: Sequence[ClientRule],
    suspected: Mapping[str, Suspicion],
    weight: float | None,
) -> ClientVerdict:
    """`suspected` is by rule. `weight` is its recovered weight, on the scale of its earlier ones."""
    past = context.pasts[client]
    judged = [rule for rule in rules if not _is_silenced(rule, suspected, past)]
    suspicions = {rule.name: suspected[rule.name] for rule in judged if rule.name in suspected}
    strikes, findings = dict(past.strikes), {}
    for rule in judged:
        had_strikes, flagged = strikes.pop(rule.name, 0), rule.name in past.flagged
        if suspicion := suspicions.get(rule.name):
            strikes[rule.name] = had_strikes + 1
            if flagged or strikes[rule.name] >= suspicion.strikes_needed:
                findings[rule.name] = _finding(context, client, rule.name, suspicion, strikes[rule.name])
        elif flagged and had_strikes and rule.clears_slowly:
            message = "this update looks usual again; one more like it clears the finding"
            findings[rule.name] = RoundFinding(client, rule.name, message)
    clean = [rule.name for rule in judged if rule.name not in suspicions and rule.name not in findings]

    if OUTLIER in past.flagged and OUTLIER in clean:
        past = replace(
            ClientMemory(), flagged=past.flagged, last_ratios=past.last_ratios, omitted=past.omitted
        )  # it learnt only the fault
    kept_kind = past.outlier_kind if OUTLIER not in clean else None
    spoilt = any(each.spoils_baseline for each in suspicions.values()) or not findings.keys() <= suspicions.keys()
    memory = replace(
        _learn_update(context, client, past, sound=not spoilt),
        round=context.given.number,
        strikes=strikes,
        flagged=tuple(sorted(set(past.flagged) - set(clean) | findings.keys())),
        twin=next((each.twin for each in suspicions.values() if each.twin), None),
        outlier_kind=suspicions[OUTLIER].outlier_kind if OUTLIER in suspicions else kept_kind,
        stale_round=next((each.stale_round for each in suspicions.values() if each.stale_round is not None), None),
    )
    if WEIGHT not in suspicions:
        examples = context.profile(client).examples or None
        memory = replace(memory, weights=extended(past.weights, weight), examples=extended(past.examples, examples))
    has_turned_bad = any(strikes[rule] <= _ONSET_ROUNDS for rule in suspicions)
    return ClientVerdict(list(findings.values()), clean, memory, has_turned_bad)


def _is_silenced(rule: ClientRule, suspected: Mapping[str, Suspicion], past: ClientMemory) -> bool:
    """A finding that holds gives way only to another finding, never to a mere suspicion."""
    return any(
        rule.name not in past.flagged or past.strikes.get(other, 0) + 1 >= suspected[other].strikes_needed
        for other in rule.silenced_by
        if other in suspected
    )


def _finding(context: RoundContext, client: str, rule: str, suspicion: Suspicion, strikes: int) -> RoundFinding:
    layers = suspicion.layers or context.main_layers(client)
    where = f", mostly in {some_of(layers)}" if layers else ""
    evidence, separator, advice = suspicion.message.rpartition("; ")
    message = f"{evidence}{where}; {advice}" if separator else f"{suspicion.message}{where}"
    # Its strikes are in consecutive rounds only if it takes part in all of them.
    is_known = rule not in (IDLE, DUPLICATE) and (strikes == 1 or not context.federation.is_sampled)
    first_round = context.given.number - strikes + 1 if is_known else None
    return RoundFinding(client, rule, message, layers, suspicion.partner, first_round)


def _learn_update(context: RoundContext, client: str, past: ClientMemory, sound: bool) -> ClientMemory:
    now = context.measured[client]
    if now.unit is None:
        return past.with_sketches(past.recent)
    past = replace(past, last_ratios=extended(past.last_ratios, now.ratio))
    if not sound:
        return past.with_sketches(past.recent, (now.norm, now.unit))
    gaps = {kind: extended(past.gaps.get(kind, ()), gap) for kind, gap in now.gaps.items()}
    layer_ratios = {
        layer: ratio + _LAYER_RATIO_KEPT * (past.layer_ratios.get(layer, ratio) - ratio)
        for layer, ratio in context.layer_ratios[client].items()
    }
    learnt = replace(
        past,
        norms=extended(past.norms, now.norm),
        ratios=extended(past.ratios, now.ratio),
        cosines=extended(past.cosines, now.own_cosine),
        own_distances=extended(past.own_distances, context.own_distances.get(client, (None, None))[1]),
        gaps=past.gaps | gaps,
        layer_ratios=layer_ratios or past.layer_ratios,
    )
    return learnt.with_sketches(np.vstack([past.recent, now.unit]), (now.norm, now.unit))
