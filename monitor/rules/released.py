"""Declarations of released rules whose own modules do not declare them yet."""

from typing import Any

from monitor.rules.rule import Rule, RuleSettings

RULES: list[Rule[Any]] = [
    Rule(
        name="client_norm",
        settings=RuleSettings,
        scope="federation",
        summary="A client's update is far from its usual size",
        raised_when="A client's update is far from its usual size",
        runbook="""
        The client's update is far larger or smaller than it used to be, relative to the round's median. Ask what
        changed there: learning rate, local epochs, amount of data or clipping. A large update dominates an average,
        so leave the client out until you know.
        """,
    ),
    Rule(
        name="client_direction",
        settings=RuleSettings,
        scope="federation",
        summary="A client's updates have changed direction",
        raised_when="A client's updates have changed direction",
        runbook="""
        The client's updates oppose its own recent ones, or no longer resemble them. Look for a sign error, changed
        labels or data, or a stale global model as its start. It may also be an attack. Leave the client out, and
        evaluate the global models since the named round.
        """,
    ),
    Rule(
        name="client_duplicate",
        settings=RuleSettings,
        scope="federation",
        summary="A client sent a copy of another update",
        raised_when="A client sent a copy of another update",
        runbook="""
        The update repeats another client's, an earlier one of its own, or the last global step. Look for two
        clients with the same data and seed, a cached result, or a client that does not train.
        """,
    ),
    Rule(
        name="client_idle",
        settings=RuleSettings,
        scope="federation",
        summary="A client sent the global model back unchanged",
        raised_when="A client sent the global model back unchanged",
        runbook="""
        The client sent the global model back unchanged. Look for an empty data loader, a swallowed exception, or
        weights that are taken before training.
        """,
    ),
    Rule(
        name="client_missing",
        settings=RuleSettings,
        scope="federation",
        summary="An expected client did not report",
        raised_when="An expected client did not report",
        runbook="""
        An expected client did not report. Check the client and, if another site watches it, that site's daemon. If
        it has left for good, take it out of `federation.expected_clients` or reset its baseline.
        """,
    ),
    Rule(
        name="aggregation_mismatch",
        settings=RuleSettings,
        scope="federation",
        summary="The clients' updates do not explain the global step",
        raised_when="The clients' updates do not explain the global step",
        runbook="""
        The global step is no longer a weighted sum of the saved updates. Look for a new strategy, a client whose
        files are not saved, or something else that changes the global model. The view `client_history` has each
        client's recovered weight, and `round_history` the residual.
        """,
    ),
]
