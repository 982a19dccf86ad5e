"""Follows how norms and updates grow from save to save.

Each array here has an entry for each tensor, and a last one, at `MODEL`, for the whole model.
"""

import math
import sys
from dataclasses import dataclass

import numpy as np

from monitor.diff.tensor import Array
from monitor.rules.stream.measures import allowance, root_size
from monitor.rules.stream.rule import Context

MODEL = -1
GROWING = 1.1
"""A norm or update that exceeds the last by this factor continues a streak."""
_FIRST_UPDATES = 3


@dataclass(frozen=True, slots=True)
class Streak:
    """Unbroken growth of one quantity."""

    saves: Array
    factor: Array
    kept_rate: Array
    """The last rate of growth, as a share of the highest."""
    is_early: Array
    """It began within the stream's first updates."""


@dataclass(frozen=True, slots=True)
class Growth:
    span: float
    old_norm: Array
    new_norm: Array
    move: Array
    root_size: Array
    norms: Streak
    updates: Streak
    is_warming_up: bool
    """The model's updates have grown ever since its first save."""


def measure(context: Context, judged: Array) -> Growth | None:
    """Add this update of the `judged` tensors to the streaks. None if there was no update to measure."""
    table, state = context.table, context.state
    move = with_model(table.l2_distance, judged)
    # If stale weights were saved, the next update covers their training too.
    span = context.evidence.span and context.evidence.span + state.get("idle", 0)
    state["idle"] = span if span and judged.any() and not move[MODEL] else 0
    if not (span and move[MODEL]):
        if context.explained.all():
            keep(context, norm_saves=0 * move, update_saves=0 * move, move=0 * move)
        return None
    old, new = with_model(table.old_norm, judged), with_model(table.new_norm, judged)
    update_growth = move / (kept(context, "move") * allowance(span / state.get("span", span)))
    keep(context, move=move)
    state.update(span=span, updates=state.get("updates", 0) + 1)
    norms, updates = _streak(context, "norm", new / old, span), _streak(context, "update", update_growth, span)
    is_warming_up = _is_warming_up(context, float(update_growth[MODEL]))
    return Growth(span, old, new, move, with_model(root_size(table), judged), norms, updates, is_warming_up)


def _streak(context: Context, key: str, growth: Array, span: float) -> Streak:
    grows = np.isfinite(growth) & (growth > GROWING)
    saves = np.where(grows, kept(context, f"{key}_saves") + 1, 0)
    logarithm = np.where(grows, np.log(growth), 0)
    total = logarithm + (saves > 1) * kept(context, f"{key}_growth")
    # A streak often opens with its fastest growth, and one high rate must not hide steady growth for long.
    highest = np.maximum(logarithm / span, 0.95 * (saves > 2) * kept(context, f"{key}_rate"))
    keep(context, **{f"{key}_saves": saves, f"{key}_growth": total, f"{key}_rate": highest})
    return Streak(saves, np.exp(total), logarithm / span / highest, context.state["updates"] - saves < _FIRST_UPDATES)


def _is_warming_up(context: Context, growth: float) -> bool:
    """A warm-up is over once the updates have stopped growing, or their growth has slowed to almost nothing."""
    state = context.state
    has_levelled = growth < max(1.01, min(1.05, state.get("growth", 0)))
    state.update(has_levelled=state.get("has_levelled") or has_levelled, growth=growth if growth < np.inf else 0)
    return not state["has_levelled"]


def with_model(column: Array, judged: Array) -> Array:
    values = np.where(judged, column, 0)
    return _appended(values, math.sqrt(values @ values))


def per_tensor_and_model(context: Context, tensors: Array | float, model: float) -> Array:
    column = np.empty(len(context.table) + 1, np.result_type(tensors, model))
    column[:MODEL], column[MODEL] = tensors, model
    return column


def kept(context: Context, key: str) -> Array:
    return _appended(context.column(key), context.state.get("model", {}).get(key, 0))


def _appended(column: Array, model: float) -> Array:
    return np.concatenate((column, (model,)))


def keep(context: Context, **columns: Array) -> None:
    context.keep_magnitudes(**{key: column[:MODEL] for key, column in columns.items()})
    of_model = {key: _finite(float(column[MODEL])) for key, column in columns.items()}
    context.state["model"] = context.state.get("model", {}) | of_model


def _finite(value: float) -> float:
    """The nearest number that JSON can hold."""
    return 0.0 if math.isnan(value) else min(max(value, -sys.float_info.max), sys.float_info.max)
