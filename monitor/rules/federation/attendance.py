"""client_missing: who is expected in a round."""

from collections.abc import Set
from dataclasses import replace
from statistics import median_low

from monitor.rules.federation.memory import BASELINE_ROUNDS, FederationMemory, Memory, extended
from monitor.rules.federation.rule_settings import FederationRuleSettings

_ROUNDS_AFTER_ABSENCE = 20  # sampling does not draw the same clients for so long


def regulars(memory: Memory) -> set[str]:
    """Resetting a client's memory also ends the wait for it."""
    return {name for name in memory.federation.regulars if name in memory.clients}


def expected(memory: Memory, settings: FederationRuleSettings) -> set[str]:
    return set(settings.expected_clients) or regulars(memory)


def is_usual_turnout(count: int, memory: FederationMemory) -> bool:
    return not memory.turnouts or count >= median_low(memory.turnouts)


def note_attendance(present: Set[str], memory: Memory) -> FederationMemory:
    """Clients become regulars together, once the same ones have come for long enough."""
    past, known = memory.federation, regulars(memory)
    if not present:
        return past
    candidates = present - known
    steady = past.steady_rounds + 1 if candidates == set(past.candidates) else 1
    sampled = past.sampled or not present >= set(past.candidates)
    if steady >= (_ROUNDS_AFTER_ABSENCE if sampled else BASELINE_ROUNDS):
        known, candidates, steady = known | candidates, set(), 0
    return replace(
        past,
        turnouts=extended(past.turnouts, len(present)),
        regulars=tuple(sorted(known)),
        candidates=tuple(sorted(candidates)),
        steady_rounds=steady,
        sampled=sampled,
    )
