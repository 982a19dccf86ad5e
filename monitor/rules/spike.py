"""`update_spike`: an update far above the largest of the stream's recent ones.

The largest, not the mean: then warm-up, decay and restarts of the learning rate all stay below the bar.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from monitor.diff.names import bare, is_buffer
from monitor.diff.results import DiffKind, TensorDiff
from monitor.diff.tensor import Array, is_integral
from monitor.rules.problem import Problem
from monitor.rules.settings import SpikeRule
from monitor.rules.weights import watched
from monitor.text import some_of

WINDOW = 20
_ENOUGH = 3
"""Updates in which a tensor moved before its own past is trusted."""
_NEW_LEVEL = 3
"""So many spikes running are the run's new pace."""
_STANDS_OUT = 3.0
# A change of one unit in the last place, relative to the value: rounding alone can make this much.
_ROUNDING = {"bfloat16": 2.0**-7, "float16": 2.0**-10, "float32": 2.0**-23, "float64": 0.0}
_COARSE_ROUNDING = 2.0**-4


@dataclass(frozen=True, slots=True, eq=False)
class Baseline:
    names: tuple[str, ...] = ()
    distances: Array = field(default_factory=lambda: np.zeros((0, 0), np.float32))
    """A row for each recent update, a column for each name."""
    spans: tuple[float, ...] = ()
    """How much training each row covers."""
    running: int = 0


def update_spike(
    diffs: Sequence[TensorDiff], span: float, baseline: Baseline, rule: SpikeRule
) -> tuple[Problem | None, Baseline]:
    trained = [
        diff
        for diff in watched(diffs, rule)
        if diff.l2_distance is not None and not is_integral(diff.new_dtype or "") and not is_buffer(diff.name)
    ]
    names = tuple(bare(diff.name) for diff in trained)
    now = np.minimum(np.array([diff.l2_distance for diff in trained], np.float64), 1e38)
    if not now.any():
        return None, baseline
    past = _columns(baseline, names)
    message = _judge(trained, now, past, span / np.array(baseline.spans), rule) if len(past) >= _ENOUGH else None
    running = baseline.running + 1 if message else 0
    if 0 < running < _NEW_LEVEL:
        kept = Baseline(baseline.names, baseline.distances, baseline.spans, running)
    else:
        kept = Baseline(names, np.vstack([past, now]).astype(np.float32)[-WINDOW:], (*baseline.spans, span)[-WINDOW:])
    return (Problem("update_spike", message, lasting=False) if message else None), kept


def _columns(baseline: Baseline, names: tuple[str, ...]) -> Array:
    if names == baseline.names:
        return baseline.distances.astype(np.float64)
    where = {name: column for column, name in enumerate(baseline.names)}
    padded = np.hstack([baseline.distances, np.zeros((len(baseline.spans), 1))])
    return padded[:, [where.get(name, -1) for name in names]]


def _judge(diffs: list[TensorDiff], now: Array, past: Array, stretch: Array, rule: SpikeRule) -> str | None:
    # Over more steps a distance grows at most in proportion; over fewer it shrinks at least like a random walk's.
    past = past * np.maximum(stretch, np.sqrt(stretch))[:, None]
    known = np.count_nonzero(past, axis=0) >= _ENOUGH
    if not known.any():
        return None
    now = now * [diff.kind == DiffKind.VALUE_CHANGED for diff in diffs]
    usual = past.max(axis=0)
    root_size = np.sqrt([max(np.prod(diff.new_shape or (), dtype=float), 1) for diff in diffs])
    usual_per_element = (usual / root_size)[known]
    rounding = np.array(
        [_ROUNDING.get(diff.new_dtype or "", _COARSE_ROUNDING) * (diff.old_norm or 0) for diff in diffs]
    )
    # A tensor that was frozen has no past, and may start to move like the liveliest of the others.
    usual = np.where(known, usual, np.maximum(usual, usual_per_element.max() * root_size))
    ratios = now / usual
    # A tensor that hardly moves can grow tenfold and still be nothing beside the rest.
    matters = (now / root_size > _STANDS_OUT * np.median(usual_per_element)) & (now > rounding)
    spiking = matters & (ratios > rule.tensor_factor)
    whole = float(np.linalg.norm(now[known]) / np.linalg.norm(past[:, known], axis=1).max())
    is_overall = whole > rule.factor and (matters & known).any()
    if not (is_overall or spiking.any()):
        return None
    ranked = [i for i in np.argsort(-ratios) if spiking[i] or (is_overall and matters[i] and ratios[i] > rule.factor)]
    worst = some_of([f"{diffs[i].name} ({ratios[i]:.3g}x)" for i in ranked or [int(ratios.argmax())]])
    if is_overall:
        return f"the update is {whole:.3g} times the largest recent one, most of all in {worst}"
    return f"the update is far above the largest recent one in {worst}"
