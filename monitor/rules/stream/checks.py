"""What the checks of a save share: one warning for one fault, and what a save shows of its network and its age."""

import math
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import numpy as np

from monitor.diff.names import may_be_tokens
from monitor.diff.table import Form
from monitor.diff.tensor import Array
from monitor.evidence import OptimizerGroup, OptimizerStatus
from monitor.rules.rule import Problem, SettingsT, TensorRuleSettings, weighed
from monitor.rules.stream.context import Context
from monitor.rules.stream.measures import FINE, median

STREAM_RULES = ("update_spike", "stalled", "not_training", "frozen_changed", "optimizer_reset")
"""The last of the rules that hold a run against its past. They date a fault best, so they speak first."""
HEAD = re.compile(r"(?:^|[./])(?:\w*head|classifier|score|fc|logits?|out(?:put)?)(?:[./]\w+)?[./](?:weight|kernel)$")
_CUSTOMARY_DEVIATIONS = (0.02, 1.0)
"""Of a transformer's matrices, and of PyTorch's embeddings."""
_ADAM_BETAS = (0.9, 0.999)
_MOST_LAYERS = 500


def one_cause(
    name: str, *checks: Callable[[Context, SettingsT], Iterable[Problem]]
) -> Callable[[Context, SettingsT], Iterator[Problem]]:
    """A rule's `evaluate`. The checks come with causes before their consequences.

    While another warning stands, a new suspicion is most likely its consequence, and is only a note.
    """

    def evaluate(context: Context, settings: SettingsT) -> Iterator[Problem]:
        if context.went_back:
            context.forget()
        was_open = [each for each in context.previous if each.rule == name and each.lasting and not each.is_note]
        before = {} if context.went_back else {each.subject: replace(each, worsened=False) for each in was_open}
        is_explained = any(not each.is_note for each in context.found)
        is_explained |= any(each.lasting and not each.is_note for each in context.previous)
        absent = {subject: context.state.get("absent", {}).get(subject, 0) + 1 for subject in before}
        for problem in (each for check in checks for each in check(context, settings)):
            last = before.pop(problem.subject, None)
            absent.pop(problem.subject, None)
            if last and weighed(problem).is_note:
                problem = replace(problem, confirmed_by=last.confirmed_by or ("it has not ended",))
            elif is_explained and not last and problem.grounds != "proof":
                problem = replace(problem, confirmed_by=(), far=None)
            is_explained |= not weighed(problem).is_note
            yield problem
        context.state["absent"] = absent
        grace = context.common.grace
        yield from (each for key, each in before.items() if each.grounds != "proof" and absent[key] <= grace)

    return evaluate


def streak(context: Context, key: str, holds: object) -> int:
    """For how many saves in a row, up to this one, something has held."""
    context.state[key] = saves = int(context.state.get(key, 0)) + 1 if holds else 0
    return saves


def named(context: Context, key: str, test: Callable[[str], object]) -> Array:
    """The rows whose name passes a test, whatever their layer's number. It is kept under `key` for the next save."""
    known = context.columns.get(key)
    if known is None or np.count_nonzero(known) < len(known):
        known = context.columns[key] = np.where(context.table.is_named(test), 1, -1).astype(np.int8)
    passes: Array = known > 0
    return passes


def steps_taken(context: Context) -> int | None:
    """How many updates the weights have had, if the save says so."""
    facts = context.evidence.facts
    counts = (facts.optimizer.step_count if facts.optimizer else None, facts.updates, facts.trainer_step)
    return next((count for count in counts if count is not None), None)


def groups_of(context: Context) -> list[OptimizerGroup]:
    report = context.evidence.facts.optimizer
    return list(report.groups) if report and report.status is OptimizerStatus.CHECKED else []


def betas_of(group: OptimizerGroup) -> tuple[float, float]:
    """Adam's two rates of decay, below 1. Its defaults stand in for those that the save does not give."""
    first, second = _ADAM_BETAS[0] if group.beta1 is None else group.beta1, group.beta2 or _ADAM_BETAS[1]
    return min(max(first, 0), 1 - FINE), min(second, 1 - FINE)


def rate_of(context: Context) -> float | None:
    """The highest learning rate of the optimizer's groups, or else the logged one."""
    rates = [group.learning_rate for group in groups_of(context) if group.learning_rate is not None]
    return max(rates, default=context.evidence.facts.learning_rate)


def has_rate_sunk(context: Context) -> bool:
    """Whether a schedule has taken the rate below rounding. One of exactly zero has not sunk, but run out."""
    groups = groups_of(context)
    return bool(groups) and all(
        0 < (each.learning_rate or 0) < FINE * (each.initial_learning_rate or 0) for each in groups
    )


def matrices(context: Context, settings: TensorRuleSettings) -> Array:
    """The trained matrices that are there and finite, without adapters and those that the user froze."""
    table, roles = context.table, context.roles
    chosen: Array = roles.matrices & ~roles.adapter & context.watched(settings) & ~context.frozen
    chosen &= table.has_finite_values
    return chosen


def dense(context: Context, settings: TensorRuleSettings) -> Array:
    """Those of them that are large enough for statistics, and are no tables of tokens."""
    chosen: Array = matrices(context, settings) & (context.table.numel >= context.common.least_elements)
    without_tokens: Array = chosen & ~named(context, "tokens", may_be_tokens)
    return without_tokens if without_tokens.any() else chosen


def sizes(context: Context) -> Array:
    """The root mean square of each tensor."""
    size: Array = context.table.new_norm / context.table.root_size
    return size


def widths(context: Context) -> Array:
    """About how many inputs a matrix's units have. Frameworks order the axes differently, so it is the lesser count."""

    def width(form: Form) -> float:
        shape = form.new_shape or (1,)
        return form.numel / max(shape[0], shape[-1], 1)

    return context.table.per_form(width)


def gain(context: Context, rows: Array) -> float:
    """By what factor the typical one of these matrices scales a signal. Initialisations aim at 1 or less."""
    return median((sizes(context) * np.sqrt(widths(context)))[rows])


def is_random(context: Context) -> Array:
    """The matrices that look as they were drawn: uniform, or normal with one of the customary deviations."""
    table, limits = context.table, context.common
    drawn: Array = table.max_abs < limits.uniform_most * table.std
    drawn &= table.max_abs > limits.uniform_least * table.std
    for deviation in (*_CUSTOMARY_DEVIATIONS, context.evidence.facts.config.get("initializer_range")):
        if isinstance(deviation, float) and deviation > 0:
            # The largest of n normal values lies within a deviation of the root of 2 ln n.
            is_normal = abs(table.max_abs / table.std - np.sqrt(2 * np.log(table.numel))) < 1
            drawn |= is_normal & (abs(table.std / deviation - 1) < limits.drawn_error + 2 / table.root_size)
    return drawn


def is_untrained(context: Context, rows: Array) -> bool:
    """Whether the model is as it was initialised: most of these matrices, or all of its norms and biases."""
    table, limits = context.table, context.common
    vectors = context.roles.trained & (table.rank == 1)
    is_plain = (abs(table.mean - 1) < limits.plain_spread) | (table.max_abs < limits.plain_bias)
    are_plain = vectors.any() and (is_plain & (table.std < limits.plain_spread))[vectors].all()
    return bool(rows.any() and (are_plain or is_random(context)[rows].mean() > limits.drawn_share))


def classes_of(context: Context) -> list[int]:
    """How many classes or tokens the model may choose from: as declared, or else the widths that no layer takes in."""
    config, table = context.evidence.facts.config, context.table
    if declared := [count for key in ("vocab_size", "num_labels") if type(count := config.get(key)) is int]:
        return [max(count, 2) for count in declared] + [2] * ("Classification" in str(config.get("architectures")))
    found: set[int] = set()
    rows = np.flatnonzero(context.roles.matrices & ~context.roles.adapter)
    shapes = [table.forms[form].new_shape or (0, 0) for form in np.unique(table.form[rows]).tolist()]
    biases = set(table.numel[context.roles.trained & (table.rank < 2)].tolist())
    for outputs, inputs in ((0, 1), (-1, -2)):  # as PyTorch orders the axes, and as Keras does
        ends = {shape[outputs] for shape in shapes} - {shape[inputs] for shape in shapes}
        found |= ends & biases
    found |= set(table.row_count[context.roles.trained & named(context, "head", HEAD.search)].tolist())
    return sorted({max(count, 2) for count in found})


def output_layer(context: Context) -> tuple[int, int, int] | None:
    """The row, inputs and outputs of the one matrix that narrows to a width which no layer takes in."""
    table, layers = context.table, []
    has_axes = table.per_form(lambda form: len(form.new_shape or ()) > 1, bool)  # also a layer with one output
    for row in np.flatnonzero(has_axes & table.is_trainable & ~context.roles.copy)[:_MOST_LAYERS].tolist():
        shape = table.forms[table.form[row]].new_shape or (0, 0)
        layers.append((row, len(shape), *(shape[-2:] if is_keras(table.names[row]) else shape[1::-1])))
    taken = {inputs for _, _, inputs, _ in layers}
    biases = set(table.numel[context.roles.trained & (table.rank == 1)].tolist()) - taken
    ends = [(row, inputs, outputs) for row, axes, inputs, outputs in layers if axes == 2 and inputs > outputs in biases]
    return ends[0] if len(ends) == 1 and 1 < len(layers) < _MOST_LAYERS else None


def is_keras(name: str) -> bool:
    """Keras and Flax put a matrix's outputs last, and PyTorch first."""
    return "/vars/" in name or "kernel" in name


def chance_near(context: Context, loss: float, below: float, above: float) -> int | None:
    """The number of classes for which this loss lies between these shares of a blind guess's."""
    near = (count for count in classes_of(context) if below <= loss / math.log(count) <= above)
    return min(near, key=lambda count: abs(loss - math.log(count)), default=None)
