"""One client's update, judged against that client's own past."""

import math
from dataclasses import dataclass, replace
from statistics import median

import numpy as np

from monitor.rules.federation.duplicates import Copy
from monitor.rules.federation.measures import Measured
from monitor.rules.federation.memory import BASELINE_ROUNDS, ClientMemory, extended
from monitor.rules.federation.rule_settings import FederationRuleSettings
from monitor.rules.federation.verdict import DIRECTION, DUPLICATE, IDLE, NORM

_USUALLY_HIGH = 0.3
_CROWD_KEEPS = 0.5  # of its usual cosine, or else the whole federation has turned


@dataclass(frozen=True, slots=True)
class Suspicion:
    message: str
    strikes_needed: int = 1


@dataclass(frozen=True, slots=True)
class ClientVerdict:
    findings: dict[str, str]
    clean: list[str]
    memory: ClientMemory


def steadiness(now: Measured, memory: ClientMemory) -> float | None:
    """The cosine to its own past as a share of the usual one, where that is high."""
    usual = _usual_cosine(memory)
    return now.own_cosine / usual if now.own_cosine is not None and usual and usual >= _USUALLY_HIGH else None


def judge_client(
    number: int,
    now: Measured,
    memory: ClientMemory,
    copy: Copy | None,
    crowd_steadiness: float | None,
    settings: FederationRuleSettings,
) -> ClientVerdict:
    suspicions: dict[str, Suspicion | None]
    if now.unit is None:
        how = "unchanged" if not now.norm else f"all but unchanged (update norm {now.norm:.3g})"
        suspicions = {IDLE: Suspicion(f"it sent the global model back {how}")}
    else:
        suspicions = {IDLE: None, DUPLICATE: Suspicion(copy.message) if copy else None}
        if not copy:  # a copy's length and direction are someone else's
            suspicions[NORM] = _norm(now, memory, settings)
            suspicions[DIRECTION] = _direction(now, memory, crowd_steadiness, settings)

    strikes, flagged, findings = dict(memory.strikes), set(memory.flagged), {}
    for rule, suspicion in suspicions.items():
        had_strikes = strikes.pop(rule, 0)
        if suspicion:
            strikes[rule] = had_strikes + 1
            if rule in flagged or strikes[rule] >= suspicion.strikes_needed:
                findings[rule] = suspicion.message
        elif rule in flagged and had_strikes and rule in (NORM, DIRECTION):
            findings[rule] = "this update looks usual again; one more like it clears the finding"
    flagged = flagged - suspicions.keys() | findings.keys()
    clean = [rule for rule, suspicion in suspicions.items() if not suspicion and rule not in findings]

    twin = copy.twin if copy else None
    memory = replace(memory, round=number, strikes=strikes, flagged=tuple(sorted(flagged)), twin=twin)
    sound = not findings and not any(suspicions.values())
    return ClientVerdict(findings, clean, _learn(memory, now) if sound else memory)


def _norm(now: Measured, memory: ClientMemory, settings: FederationRuleSettings) -> Suspicion | None:
    ratio = now.ratio or 1.0
    size = f"its update is {ratio:.3g} times the round's median"
    if len(memory.ratios) < BASELINE_ROUNDS:
        return Suspicion(size) if ratio > settings.norm_limit else None
    usual = median(memory.ratios)
    off = math.log(ratio) - math.log(usual)
    allowed = math.log(settings.norm_factor)
    if NORM in memory.flagged:
        wrong = abs(off) > allowed * 2 / 3
    else:
        # The median moves with the company that a client is in, so its own norm must have moved too.
        moved = math.log(now.norm) - math.log(median(memory.norms[-BASELINE_ROUNDS:]))
        wrong = abs(off) > allowed and moved * math.copysign(1, off) > allowed / 2
    at_once = ratio > settings.norm_limit and off > 0
    return Suspicion(f"{size}, where {usual:.3g} is usual for it", 1 if at_once else 2) if wrong else None


def _usual_cosine(memory: ClientMemory) -> float | None:
    return median(memory.cosines[-BASELINE_ROUNDS:]) if len(memory.recent) >= BASELINE_ROUNDS else None


def _direction(
    now: Measured, memory: ClientMemory, crowd_steadiness: float | None, settings: FederationRuleSettings
) -> Suspicion | None:
    cosine, usual = now.own_cosine, _usual_cosine(memory)
    if cosine is None or usual is None:
        return None
    flagged = DIRECTION in memory.flagged
    if not flagged and crowd_steadiness is not None and crowd_steadiness < _CROWD_KEEPS:
        return None
    figures = f"its own recent updates (cosine {cosine:.2f}, usually {usual:.2f})"
    if cosine < settings.reversed_cosine and usual > 0:
        return Suspicion(f"its update points against {figures}", 2)
    if cosine < settings.unrelated_cosine and (flagged or usual >= _USUALLY_HIGH):
        return Suspicion(f"its update no longer follows {figures}", 3)
    return None


def _learn(memory: ClientMemory, now: Measured) -> ClientMemory:
    assert now.unit is not None
    gaps = {kind: extended(memory.likeness.get(kind, ()), gap) for kind, gap in now.likeness.items()}
    return replace(
        memory,
        recent=np.vstack([memory.recent, now.unit.astype(np.float16)])[-BASELINE_ROUNDS:],
        norms=extended(memory.norms, now.norm),
        ratios=extended(memory.ratios, now.ratio),
        cosines=extended(memory.cosines, now.own_cosine),
        likeness={**memory.likeness, **gaps},
    )
