"""`update_spike`: an update far above the largest of the stream's recent ones.

The largest, not the mean: then warm-up and decay of the learning rate stay below the bar. A restart of the schedule
may come long after its peak has left the window, so the peak of the whole run is kept too.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from monitor.diff.names import bare, is_buffer
from monitor.diff.results import DiffKind, TensorDiff
from monitor.diff.tensor import Array, is_integral
from monitor.rules.problem import Problem
from monitor.rules.released import SpikeRule
from monitor.rules.stream.weights import watched
from monitor.util.text import some_of

WINDOW = 20
_ENOUGH = 3
"""Updates in which a tensor moved before its own past is trusted."""
_NEW_LEVEL = 3
"""So many spikes running are the run's new pace."""
_STANDS_OUT = 3.0
_RESTART = 2.0
"""Up to this many times the run's peak, an update is a return to a pace that the run has had."""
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
    peak: Array = field(default_factory=lambda: np.zeros(0, np.float32))
    """For each name, the largest sound update of the whole run, over the root of its span."""
    running: int = 0
    idle: float = 0.0
    """Training since the weights last moved. If stale weights were saved, the next update covers that too."""
    inflated: bool = False
    """Spikes have become the new pace, and the run has not come back to its old one."""


def update_spike(
    diffs: Sequence[TensorDiff], span: float, baseline: Baseline, rule: SpikeRule
) -> tuple[Problem | None, Baseline]:
    trained = [
        diff
        for diff in watched(diffs, rule)
        if diff.l2_distance is not None and not is_integral(diff.new_dtype or "") and not is_buffer(diff.name)
    ]
    now = np.minimum(np.array([diff.l2_distance for diff in trained], np.float64), 1e38)
    span += baseline.idle
    if not now.any():
        return None, replace(baseline, running=0, idle=span)
    past = _with_names(baseline, tuple(bare(diff.name) for diff in trained))
    message = _judge(trained, now, span, past, rule)
    if message is None:
        return None, _learn(past, now, span, rule, is_spike=False)
    running = baseline.running + 1
    kept = baseline if running < _NEW_LEVEL else _learn(past, now, span, rule, is_spike=True)
    problem = Problem("update_spike", message, lasting=False, continued=running > 1)
    return problem, replace(kept, running=running, idle=0.0)


def _with_names(baseline: Baseline, names: tuple[str, ...]) -> Baseline:
    table = np.vstack([baseline.distances, baseline.peak]).astype(np.float64)
    if names != baseline.names:
        where = {name: column for column, name in enumerate(baseline.names)}
        table = np.hstack([table, np.zeros((len(table), 1))])[:, [where.get(name, -1) for name in names]]
    return replace(baseline, names=names, distances=table[:-1], peak=table[-1])


def _learn(past: Baseline, now: Array, span: float, rule: SpikeRule, is_spike: bool) -> Baseline:
    distances, spans, peak = np.vstack([past.distances, now]), np.array([*past.spans, span]), past.peak
    paces = distances / np.sqrt(spans)[:, None]
    inflated = is_spike or past.inflated
    if inflated and not is_spike:
        # Back at its own pace, the run forgets a blow-up, which would otherwise hide the next one.
        is_sound = np.linalg.norm(paces[:, peak > 0], axis=1) <= rule.factor * np.linalg.norm(peak)
        if is_sound[-1]:
            distances, spans, inflated = distances[is_sound], spans[is_sound], False
    if not inflated:
        peak = np.minimum(np.maximum(peak, paces[-1]), 1e38)
    recent = distances[-WINDOW:].astype(np.float32)
    return Baseline(past.names, recent, tuple(spans[-WINDOW:].tolist()), peak.astype(np.float32), inflated=inflated)


def _judge(diffs: list[TensorDiff], now: Array, span: float, baseline: Baseline, rule: SpikeRule) -> str | None:
    # Over more steps a distance grows at most in proportion; over fewer it shrinks at least like a random walk's.
    stretch = span / np.array(baseline.spans)
    past = baseline.distances * np.maximum(stretch, np.sqrt(stretch))[:, None]
    known = np.count_nonzero(past, axis=0) >= _ENOUGH
    if not known.any():
        return None
    now = now * [diff.kind == DiffKind.VALUE_CHANGED for diff in diffs]
    usual, restart = past.max(axis=0), _RESTART * math.sqrt(span) * baseline.peak
    root_size = np.sqrt([float(max(math.prod(diff.new_shape or ()), 1)) for diff in diffs])
    usual_per_element = (usual / root_size)[known]
    rounding = np.array(
        [_ROUNDING.get(diff.new_dtype or "", _COARSE_ROUNDING) * (diff.old_norm or 0) for diff in diffs]
    )
    # A tensor that was frozen has no past, and may start to move like the liveliest of the others.
    usual = np.where(known, usual, np.maximum(usual, usual_per_element.max() * root_size))
    restart = np.where(known, restart, np.maximum(restart, (restart / root_size).max() * root_size))
    ratios = now / usual
    # A tensor that hardly moves can grow tenfold and still be nothing beside the rest.
    matters = (now / root_size > _STANDS_OUT * np.median(usual_per_element)) & (now > rounding) & (now > restart)
    spiking = matters & (ratios > rule.tensor_factor)
    size = np.linalg.norm(now[known])
    whole = float(size / np.linalg.norm(past[:, known], axis=1).max())
    is_overall = whole > rule.factor and size > np.linalg.norm(restart[known]) and (matters & known).any()
    if not (is_overall or spiking.any()):
        return None
    ranked = [i for i in np.argsort(-ratios) if spiking[i] or (is_overall and matters[i] and ratios[i] > rule.factor)]
    worst = some_of([f"{diffs[i].name} ({ratios[i]:.3g}x)" for i in ranked or [int(ratios.argmax())]])
    if is_overall:
        return f"the update is {whole:.3g} times the largest recent one, most of all in {worst}"
    return f"the update is far above the largest recent one in {worst}"
