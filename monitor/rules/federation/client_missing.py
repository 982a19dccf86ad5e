"""client_missing: who is expected in a round."""

from collections.abc import Set
from statistics import median_low

from msgspec.structs import replace

from monitor.rules.federation.memory import BASELINE_ROUNDS, FederationMemory, Memory, extended
from monitor.rules.federation.rule_settings import FederationRuleSettings
from monitor.rules.federation.verdict import MISSING, RoundFinding, RoundInput
from monitor.rules.rule import Rule, RuleSettings

_ROUNDS_AFTER_ABSENCE = 20  # sampling does not draw the same clients for so long
_ROUNDS_FOR_A_LATE_FILE = 10


def regulars(memory: Memory) -> set[str]:
    """Resetting a client's memory also ends the wait for it."""
    return {name for name in memory.federation.regulars if name in memory.clients}


def find_missing(given: RoundInput, memory: Memory, settings: FederationRuleSettings) -> list[RoundFinding]:
    missing = (set(settings.expected_clients) or regulars(memory)) - given.updates.keys()
    why = "the settings expect it" if settings.expected_clients else "it used to report in every round"
    return [
        RoundFinding(name, MISSING, f"it did not report in round {given.number}; {why}") for name in sorted(missing)
    ]


def is_usual_turnout(count: int, memory: FederationMemory) -> bool:
    return not memory.turnouts or count >= median_low(memory.turnouts)


def note_attendance(number: int, present: Set[str], memory: Memory) -> FederationMemory:
    """Clients become regulars together, once the same ones have come for long enough."""
    past, known = memory.federation, regulars(memory)
    if not present:
        return past
    candidates = present - known
    steady = past.steady_rounds + 1 if candidates == set(past.candidates) else 1
    past = _note_absences(number, set(past.candidates) - present, past)
    if steady >= (_ROUNDS_AFTER_ABSENCE if past.is_sampled else BASELINE_ROUNDS):
        known, candidates, steady = known | candidates, set(), 0
    return replace(
        past,
        turnouts=extended(past.turnouts, len(present)),
        regulars=tuple(sorted(known)),
        candidates=tuple(sorted(candidates)),
        steady_rounds=steady,
    )


def note_late_file(number: int, client: str, memory: FederationMemory) -> FederationMemory:
    """Take back the client's absence from that round: it took part, so this was no sign of sampling."""
    absences = memory.absences | {number: tuple(name for name in memory.absences.get(number, ()) if name != client)}
    return replace(memory, absences={each: names for each, names in absences.items() if names})


def _note_absences(number: int, absent: Set[str], memory: FederationMemory) -> FederationMemory:
    if memory.sampled or any(number - each >= _ROUNDS_FOR_A_LATE_FILE for each in memory.absences):
        return replace(memory, sampled=True, absences={})
    return replace(memory, absences=memory.absences | {number: tuple(sorted(absent))}) if absent else memory


RULE = Rule(
    name=MISSING,
    settings=RuleSettings,
    scope="federation",
    summary="An expected client did not report",
    raised_when="An expected client did not report",
    runbook="""
    An expected client did not report. Check the client and, if another site watches it, that site's daemon. If
    it has left for good, take it out of `federation.expected_clients` or reset its baseline.
    """,
)
