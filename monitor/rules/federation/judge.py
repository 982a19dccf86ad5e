"""Judge a round: statistics and findings from its updates and a bounded memory. Pure functions.

A client's findings are worded to follow its name: "client-3: its update points against ...".
"""

from collections.abc import Mapping
from dataclasses import replace
from statistics import median_high

from monitor.diff.sketch import Update
from monitor.rules.federation import attendance
from monitor.rules.federation.aggregation import Fit, fit_step, is_explained, judge_step
from monitor.rules.federation.client_rules import ClientVerdict, judge_client, steadiness
from monitor.rules.federation.duplicates import find_copies
from monitor.rules.federation.measures import Measured, measure, median_norm, unit
from monitor.rules.federation.memory import ClientMemory, Memory
from monitor.rules.federation.rule_settings import FederationRuleSettings
from monitor.rules.federation.verdict import (
    MISMATCH,
    MISSING,
    ClientStatistics,
    RoundFinding,
    RoundInput,
    RoundStatistics,
    Verdict,
)

_SMALLEST_CROWD = 3
_SAME = 1 - 1e-6


def judge_round(given: RoundInput, memory: Memory, settings: FederationRuleSettings) -> Verdict:
    """Call it once for each round, in order."""
    pasts = _pasts(given, memory)
    measured = measure(given.updates, given.last_step or memory.federation.last_step, pasts)
    judged = _judge_clients(given.number, measured, pasts, settings)
    findings = [RoundFinding(name, *finding) for name, each in judged.items() for finding in each.findings.items()]
    clean: set[tuple[str | None, str]] = {(name, rule) for name, each in judged.items() for rule in each.clean}

    missing = sorted(attendance.expected(memory, settings) - given.updates.keys())
    why = "the settings expect it" if settings.expected_clients else "it used to report in every round"
    findings += [RoundFinding(name, MISSING, f"it did not report in round {given.number}; {why}") for name in missing]
    clean.update((name, MISSING) for name in given.updates)

    fit = fit_step(given.updates, given.step)
    federation = replace(
        attendance.note_attendance(given.updates.keys(), memory), round=given.number, last_step=given.step
    )
    if (residual := fit.residual) is not None:
        all_usable = len(measured) == len(given.updates)
        complete = all_usable and not missing and attendance.is_usual_turnout(len(measured), memory.federation)
        if is_explained(residual, federation, settings):
            clean.add((None, MISMATCH))
        elif not complete:
            fit = replace(fit, note="an update is missing or unusable, so the residual is not judged")
        message, federation = judge_step(given.number, residual, complete, federation, settings)
        if message:
            findings.append(RoundFinding(None, MISMATCH, message))

    memories = {name: judged[name].memory if name in judged else past for name, past in pasts.items()}
    statistics = {name: _statistics(name, measured, fit) for name in pasts}
    return Verdict(_round(given, fit), statistics, tuple(findings), frozenset(clean), Memory(federation, memories))


def judge_straggler(client: str, given: RoundInput, memory: Memory, settings: FederationRuleSettings) -> Verdict:
    """Judge a client whose file came after its round was judged. Nothing changes for the other clients.

    `given` is that round as stored, now with this client's update and, if known, its `last_step`. `memory` is the
    present one; the other clients' may be left out, at the price of knowing less surely who copied whom. The round's
    statistics are returned anew, with the straggler counted.
    """
    pasts = _pasts(given, memory)
    past = pasts[client]
    overtaken = past.round is not None and past.round >= given.number
    measured = measure(given.updates, given.last_step, {client: past}, only=[client])
    own = measured.get(client)
    if own and own.nearest is not None:
        before = {own.nearest: _without(pasts[own.nearest], given.updates[own.nearest])}
        measured |= measure(given.updates, given.last_step, before, only=[own.nearest])
    if own and overtaken:
        # What is remembered is then this update's future, or this very update: no evidence of a repeat.
        measured[client] = replace(own, repeat_cosine=None)
        pasts[client] = replace(past, strikes={}, flagged=())
    judged = _judge_clients(given.number, measured, pasts, settings).get(client)

    clean: set[tuple[str | None, str]] = set()
    if memory.federation.round in (None, given.number):  # else it may have missed later rounds too
        clean.add((client, MISSING))
    if judged and not overtaken:
        clean.update((client, rule) for rule in judged.clean)
    fit, federation = fit_step(given.updates, given.step), memory.federation
    counted = federation.unexplained_since is not None and federation.unexplained_since <= given.number
    if counted and fit.residual is not None and is_explained(fit.residual, federation, settings):
        # The round may have counted as a mismatch only for want of this file.
        federation = replace(federation, unexplained_since=None)
        clean.add((None, MISMATCH))
    return Verdict(
        _round(given, fit),
        {client: _statistics(client, measured, fit)},
        tuple(RoundFinding(client, *finding) for finding in judged.findings.items()) if judged else (),
        frozenset(clean),
        Memory(federation, {client: judged.memory} if judged and not overtaken else {}),
    )


def _pasts(given: RoundInput, memory: Memory) -> dict[str, ClientMemory]:
    return {name: memory.clients.get(name) or ClientMemory() for name in sorted(given.updates)}


def _without(past: ClientMemory, update: Update | None) -> ClientMemory:
    """An update that has been learnt since is no proof that it continues the client's past."""
    return replace(past, recent=past.recent[unit(past.recent) @ unit(update.direction) < _SAME]) if update else past


def _judge_clients(
    number: int, measured: Mapping[str, Measured], pasts: Mapping[str, ClientMemory], settings: FederationRuleSettings
) -> dict[str, ClientVerdict]:
    copies = find_copies(measured, pasts, settings)
    shares = [share for name, now in measured.items() if (share := steadiness(now, pasts[name])) is not None]
    crowd = median_high(shares) if len(shares) >= _SMALLEST_CROWD else None
    return {
        name: judge_client(number, now, pasts[name], copies.get(name), crowd, settings)
        for name, now in measured.items()
    }


def _round(given: RoundInput, fit: Fit) -> RoundStatistics:
    return RoundStatistics(len(given.updates), median_norm(given.updates.values()), fit.residual, fit.note)


def _statistics(name: str, measured: Mapping[str, Measured], fit: Fit) -> ClientStatistics:
    if (now := measured.get(name)) is None:
        return ClientStatistics()
    return ClientStatistics(
        now.norm, now.ratio, now.own_cosine, now.nearest, now.nearest_cosine, now.step_cosine, fit.weights.get(name)
    )
