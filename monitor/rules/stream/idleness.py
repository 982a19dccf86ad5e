"""Follows which parts of a model train, and for how long the others have not. A part is a tensor or a fused expert."""

from collections import defaultdict
from collections.abc import MutableMapping
from dataclasses import dataclass

import numpy as np

from monitor.diff.table import DiffTable
from monitor.diff.tensor import Array
from monitor.rules.stream.measures import root_size, rounding
from monitor.rules.stream.rule import Context

_ONLY_DECAY, _MOSTLY_DECAY = -0.99, -0.9
"""Cosines between an update and the weights."""
_MIN_DECAY_ELEMENTS = 16
"""A few values that all shrink have such a cosine by chance."""
_MIN_PACE = 0.02
"""A part that moves less than this has only rounding noise for a gradient, as a bias before a norm does."""
_FADING = 0.1
"""Momentum keeps a part moving after its last gradient. Below this share of its usual pace, that has begun."""
_EXPECTED_CHANGES = 50
"""Stillness is no chance if this many elements should have crossed a rounding step."""
_MAX_COUNT = 60_000


@dataclass(frozen=True, slots=True)
class Idleness:
    """Each array has an entry for each part."""

    updates: Array
    """For how many updates in a row it has not trained."""
    has_trained: Array
    is_long: Array
    """It has been idle for long enough to report."""
    usual_pace: Array
    """Its recent move as a share of the others', at most 1."""


def track(
    kept: MutableMapping[str, Array], idle: Array, trains: Array, pace: Array, cosine: Array, patience: int
) -> Idleness:
    """Count each part's idle updates in `kept`. `pace` is its move relative to the others'.

    A part that is neither idle nor training could not be judged, and keeps its count.
    """
    zeros = np.zeros(len(idle), np.uint16)
    updates, pause = kept.get("idle", zeros).astype(int), kept.get("longest_pause", zeros).astype(int)
    has_trained, usual = kept.get("has_trained", zeros) > 0, kept.get("usual_pace", zeros)
    is_fading = trains & has_trained & ((pace < _FADING * usual) | (cosine < _MOSTLY_DECAY))
    goes_on = trains & ~is_fading
    # A part that has paused and gone on, such as a target network, may pause for twice as long.
    pause = np.where(goes_on & has_trained, np.maximum(pause, updates), pause)
    updates = np.where(goes_on, 0, np.minimum(updates + (idle | is_fading), _MAX_COUNT))
    has_trained |= goes_on & (pace > _MIN_PACE) & ~(cosine < _MOSTLY_DECAY)
    usual = np.where(goes_on, np.clip(np.maximum(pace, usual / 2), 0, 1), usual).astype(np.float32)
    needed = np.where(has_trained, np.maximum(patience, 2 * pause + 1), min(patience, 2))
    is_long = (updates >= needed) & (idle | (kept.get("is_long", zeros) > 0))
    kept.update(idle=updates.astype(np.uint16), longest_pause=pause.astype(np.uint16))
    kept.update(has_trained=has_trained, usual_pace=usual, is_long=is_long)
    return Idleness(updates, has_trained, is_long, usual)


def only_decays(table: DiffTable) -> Array:
    # Under decay alone the largest value moves most. In a table of which only a few rows train, one of those does.
    is_even = table.max_abs_diff < 1.5 * table.relative_change * table.old_max_abs
    decays: Array = (table.update_cosine < _ONLY_DECAY) & is_even & (table.numel >= _MIN_DECAY_ELEMENTS)
    decays &= table.relative_change < 0.5
    return decays


def would_show(table: DiffTable, move: Array) -> Array:
    """Whether a move of this root mean square would change each tensor, or might be rounded away by its dtype."""
    precision, rms = rounding(table), table.new_norm / root_size(table)
    units = move / (precision * rms)
    # Values near zero have finer units, so a tensor of spread values changes in proportion to the move. A norm's
    # weights are all about 1, and in pure bfloat16 they stop at once when a single step falls below half a unit.
    is_spread = table.max_abs > 2 * rms
    shows: Array = (units > 4) & (is_spread | (precision < 1e-6))
    shows |= is_spread & (table.numel * units**2 > _EXPECTED_CHANGES)
    return shows


@dataclass(frozen=True, slots=True)
class IdleExperts:
    """Of one fused tensor."""

    name: str
    numbers: list[int]
    total: int
    updates: int
    has_trained: bool


def idle_experts(context: Context, watched: Array, trains: Array, patience: int) -> list[IdleExperts]:
    """The experts that have long been idle inside fused tensors that train."""
    table = context.table
    fused = sorted(table.slices.items())
    if not fused:
        return []
    counts = [len(slices.l2_distance) for _, slices in fused]
    if counts != context.state.get("expert_counts"):
        context.arrays.clear()
        context.state["expert_counts"] = counts
    starts = np.cumsum([0, *counts[:-1]])
    rows = np.repeat([table.row(name) or 0 for name, _ in fused], counts)
    distance, norm, cosine = (np.concatenate(column) for column in zip(*(slices for _, slices in fused), strict=True))
    idle = (distance == 0) | (cosine < _ONLY_DECAY)
    # An expert that stands still counts only where the tensor's move is well clear of its rounding.
    units = (table.relative_change / rounding(table))[rows]
    is_clear = table.numel[rows] / np.repeat(counts, counts) * units**2 > 10 * _EXPECTED_CHANGES
    pace = distance / np.repeat(np.maximum.reduceat(distance, starts), counts)
    is_idle = trains[rows] & idle & ((distance > 0) | (norm == 0) | is_clear)
    parts = track(context.arrays, is_idle, trains[rows] & ~idle, pace, cosine, patience)

    found: defaultdict[tuple[int, bool], list[int]] = defaultdict(list)
    tensor_of = np.repeat(np.arange(len(fused)), counts)
    for index in np.flatnonzero(parts.is_long & watched[rows]).tolist():
        found[int(tensor_of[index]), bool(parts.has_trained[index])].append(index)
    return [
        IdleExperts(
            name=fused[tensor][0],
            numbers=[index - int(starts[tensor]) for index in indices],
            total=counts[tensor],
            updates=int(parts.updates[indices].max()),
            has_trained=has_trained,
        )
        for (tensor, has_trained), indices in found.items()
    ]
