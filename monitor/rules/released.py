"""Declarations of released rules whose own modules do not declare them yet."""

from typing import Any

from pydantic import Field

from monitor.rules.rule import CriticalTensorRuleSettings, Rule, RuleSettings, TensorRuleSettings


class SpikeRule(TensorRuleSettings):
    factor: float = Field(4.0, gt=1, description="How many times the largest recent update, overall.")
    tensor_factor: float = Field(10.0, gt=1, description="The same, in one tensor.")


class StallRule(RuleSettings):
    checkpoints: int = Field(3, ge=2, description="How many in a row must have the same weights.")


RULES: list[Rule[Any]] = [
    Rule(
        name="non_finite",
        settings=CriticalTensorRuleSettings,
        scope="stream",
        summary="NaN or infinity in the weights",
        raised_when="NaN or infinity in the weights",
        runbook="""
        A tensor holds NaN or infinity. Training seldom recovers: stop it and resume from the last good checkpoint.
        The tensors that were hit first point to the cause, often a float16 overflow, too high a learning rate or a
        bad batch. If the stream is a client, keep its update out of the aggregate. Put a constant mask of `-inf` in
        `rules.non_finite.exclude`.
        """,
    ),
    Rule(
        name="structure_changed",
        settings=TensorRuleSettings,
        scope="stream",
        summary="Tensors were added, removed, reshaped or retyped",
        raised_when="Tensors were added, removed, reshaped or retyped",
        runbook="""
        Tensors were added, removed or reshaped, or changed dtype. If you resized, merged or cast the model,
        acknowledge it. Otherwise look for a second job that writes to the same folder, or a client with another
        version of the model. For tensors that were only renamed, set `tensors.remap`.
        """,
    ),
    Rule(
        name="zeroed",
        settings=CriticalTensorRuleSettings,
        scope="stream",
        summary="Weights have turned to zeros",
        raised_when="Weights have turned to zeros",
        runbook="""
        A tensor that had values is all zeros, or the checkpoint has no tensors. Suspect the save first: a file that
        was sized and never filled, or sharded weights (ZeRO-3, FSDP) that were not gathered. Copy the last good
        checkpoint away before rotation deletes it. Put tensors that you reset on purpose in `rules.zeroed.exclude`.
        """,
    ),
    Rule(
        name="update_spike",
        settings=SpikeRule,
        scope="stream",
        summary="An update is far above the recent ones",
        raised_when="An update is far above the recent ones",
        runbook="""
        The update per step is far above the stream's largest recent one, overall or in the named tensors. Look at
        the loss and the learning rate around that step, and for a resume without optimizer state. If the loss has
        not recovered, go back to the last good checkpoint. For a run that is this uneven by nature, raise
        `rules.update_spike.factor` and `tensor_factor`.
        """,
    ),
    Rule(
        name="stalled",
        settings=StallRule,
        scope="stream",
        summary="The weights have stopped changing",
        raised_when="The weights have stopped changing",
        runbook="""
        Three checkpoints in a row have exactly the same weights. Check for a learning rate of zero, a gradient
        scaler that skips every step, an optimizer that holds other parameters than the model, or code that saves a
        stale copy.
        """,
    ),
    Rule(
        name="rollback",
        settings=RuleSettings,
        scope="stream",
        summary="The weights went back to an earlier checkpoint's",
        raised_when="The weights went back to an earlier checkpoint's",
        runbook="""
        The weights equal those of an earlier checkpoint, which the message names. If the trainer reloaded its best
        model, acknowledge it. Otherwise a restart has loaded an old checkpoint, and the steps since are lost.
        """,
    ),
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
