"""`diverging`: norms or updates grow save after save, or the weights have grown manyfold.

Healthy growth slows down. A tensor that starts at zero doubles its norm early on, and updates grow through a warm-up,
but each by a smaller factor than the save before. So the rule looks for growth that keeps its rate.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from pydantic import Field

from monitor.diff.tensor import Array
from monitor.rules.problem import Problem
from monitor.rules.rule import TensorRuleSettings
from monitor.rules.stream.measures import allowance, listed, median, names_of, ranked, root_size
from monitor.rules.stream.rule import NO_USABLE_WEIGHTS, Context, StreamRule
from monitor.util.text import counted

_GROWING = 1.1
"""A norm or update that exceeds the last by this factor continues a streak."""
_MIN_STREAK = 3
_KEEPS_ITS_RATE = 0.9
"""The last rate of growth, as a share of the streak's highest."""
_FIRST_UPDATES = 3
"""A streak that starts within these may be a warm-up, and has to go further."""
_SMALL_WEIGHTS = 0.1
"""A root mean square up to this is ordinary for a whole model, however small it began."""
_RECOVERED = 1.5
"""Within this factor of its size before the growth, a norm or update is sound again."""


class DivergingSettings(TensorRuleSettings):
    norm_factor: float = Field(3.5, gt=1, description="How far a norm must grow, save after save.")
    update_factor: float = Field(4.0, gt=1, description="How far the updates must grow, save after save.")
    total_factor: float = Field(5.0, gt=1, description="How far the weights may grow from the first checkpoint.")


@dataclass(frozen=True, slots=True)
class _Streak:
    """Unbroken growth of one quantity. Each array has an entry for each tensor, and a last one for the whole model."""

    saves: Array
    factor: Array
    kept_rate: Array
    """The last rate of growth, as a share of the highest."""


def evaluate(context: Context, settings: DivergingSettings) -> Iterator[Problem]:
    table, span, state = context.table, context.evidence.span, context.state
    chosen = table.is_trainable & context.watched(settings) & (table.nonfinite == 0) & ~np.isnan(table.new_norm)
    if any(problem.new_attempt and problem.damages for problem in context.found):
        _forget(context)
    judged = chosen & ~context.explained & ~np.isnan(table.l2_distance)
    old, new, move = (_with_total(column, judged) for column in (table.old_norm, table.new_norm, table.l2_distance))
    size = _with_total(root_size(table), judged)
    state.setdefault("first_rms", median((table.new_norm / root_size(table))[chosen & (table.new_norm > 0)]))
    # If stale weights were saved, the next update covers their training too.
    span = span and span + state.get("idle", 0)
    state["idle"] = span if span and judged.any() and not move[-1] else 0
    if not (span and move[-1]):
        if context.explained.all():
            _keep(context, norm_saves=0 * new, update_saves=0 * new, move=0 * new)
            state.pop("origin", None)
        yield from _still_diverged(context, _with_total(table.new_norm, chosen), None)
        return

    last_move = _kept(context, "move") * allowance(span / state.get("span", span))
    norms = _streak(context, "norm", new / old, span)
    updates = _streak(context, "update", move / last_move, span)
    _keep(context, move=move)
    state.update(span=span, updates=state.get("updates", 0) + 1)
    # A warm-up is over once the updates have stopped growing, or their growth has slowed to almost nothing.
    growth = float(move[-1] / last_move[-1]) if last_move[-1] else None
    has_levelled = growth is not None and growth < max(1.01, min(1.05, state.get("growth") or 0))
    state.update(has_levelled=state.get("has_levelled") or has_levelled, growth=growth)
    growing = _growing_norms(context, settings, norms, new / size)
    speeding = _growing_updates(context, settings, updates, move, size, span)
    manyfold = _manyfold(context, settings, old[-1], new[-1], move[-1] / span, new[-1] / size[-1])
    if not (growing.any() or speeding.any() or manyfold) or context.last_problem(RULE.name):
        yield from _still_diverged(context, _with_total(table.new_norm, chosen), move / span, growing | speeding)
        return

    streak, hit = (norms, growing) if growing.any() else (updates, speeding)
    rows = ranked(hit[:-1], streak.saves[:-1], streak.factor[:-1]) if not (hit[-1] or manyfold) else None
    at = -1 if rows is None else int(rows[0])
    saves, factor = manyfold or (int(streak.saves[at]), float(streak.factor[at]))
    if rows is None:
        rows = ranked(judged & (move[:-1] > 0), streak.saves[:-1] * (new > old)[:-1], streak.factor[:-1])
    is_norm = bool(manyfold or growing.any())
    what = ("the weights have" if at < 0 else "a norm has") if is_norm else "the updates have"
    where = listed(rows, lambda row: f"{table.names[row]} ({streak.factor[row]:.3g}x)")
    message = f"{what} grown {factor:.3g} times in {counted(saves, 'save')}, {'most of all ' * (at < 0)}in {where}"
    # What it must come back to. Growing updates have only begun to show in the norm.
    hit = np.append(hit[:-1] & (at >= 0), at < 0)
    norm_before = new / (factor if manyfold else norms.factor)
    _keep(context, norm_before=hit * norm_before, pace_before=hit * move / span / updates.factor * (not is_norm))
    context.explained[:] = True
    tensors = names_of(table, rows)
    yield Problem(RULE.name, message, worsened=True, tensors=tensors, saves_ago=saves - 1, damages=True)


def _growing_norms(context: Context, settings: DivergingSettings, norms: _Streak, rms: Array) -> Array:
    # A tensor that starts at zero can grow at any rate until it is as large as the others.
    least = np.append(np.full(len(rms) - 1, 2 * context.state["first_rms"]), _SMALL_WEIGHTS)
    is_scaled = np.append(context.table.update_cosine > 0.98, False)
    is_early = (context.state["updates"] - norms.saves < _FIRST_UPDATES) & ~is_scaled
    growing: Array = (norms.saves >= _MIN_STREAK) & (norms.kept_rate > _KEEPS_ITS_RATE)
    growing &= norms.factor > settings.norm_factor * np.where(is_early, 2, 1)
    growing &= (rms > least) & np.append(context.table.numel > 1, True)
    return growing


def _growing_updates(
    context: Context, settings: DivergingSettings, updates: _Streak, move: Array, size: Array, span: float
) -> Array:
    # The peak is learned outside streaks. A schedule that warms up again returns to it, and goes no further.
    peak, pace = _kept(context, "peak"), move / np.sqrt(span)
    is_warm_up = (context.state["updates"] - updates.saves < _FIRST_UPDATES) | (not context.state["has_levelled"])
    _keep(context, peak=np.where((updates.saves == 0) | is_warm_up, np.maximum(peak, pace), peak))
    factor = settings.update_factor * np.where(is_warm_up, 8, 1) * np.append(np.full(len(move) - 1, 4), 1)
    speeding: Array = (updates.saves >= _MIN_STREAK) & (updates.factor > factor)
    speeding &= np.where(is_warm_up, updates.kept_rate > 0.8, (updates.kept_rate > 0.4) & (pace > 2 * peak))
    per_element = (move / size)[:-1]
    speeding[:-1] &= (per_element > 5 * median(per_element[per_element > 0])) & (context.table.numel > 1)
    return speeding


def _manyfold(
    context: Context, settings: DivergingSettings, old: float, new: float, pace: float, rms: float
) -> tuple[int, float] | None:
    """For how many saves, and by what factor, the whole model has outgrown its first checkpoint."""
    evidence = context.evidence
    span = evidence.span or 1
    start = {"norm": old, "trained": max(evidence.step - span, span), "since": 0, "saves": 0, "grown": 0, "pace": 0}
    origin = dict(context.state.get("origin") or start)
    context.state["began_at_zero"] = context.state.get("began_at_zero") or not origin["norm"]
    if not origin["norm"] or context.last_problem("update_spike", "damage"):
        context.state["origin"] = None
        return None
    factor = new / origin["norm"]
    origin["since"] += span
    origin["saves"] += 1
    origin["grown"] = origin["grown"] + 1 if factor > _RECOVERED else 0
    origin["pace"] = max(origin["pace"], pace) if origin["saves"] <= 3 else origin["pace"]
    context.state["origin"] = origin
    # Healthy weights grow like a random walk at most. A model of a few tensors, such as a linear one, may begin at
    # zero, and then grows in proportion to its training.
    training = 1 + origin["since"] / min(origin["trained"], origin["since"] / origin["saves"])
    is_ordinary = factor < 1.2 * training**0.5 or (len(context.table) < 8 and 0.6 < factor / training < 2)
    speeds_up = pace > 3 * origin["pace"] and new > old
    if origin["grown"] < 2 or rms < _SMALL_WEIGHTS:  # a sudden jump is for `update_spike` to report first
        return None
    # Early growth that has all but stopped gets twice the room.
    limit = settings.total_factor * (1 if speeds_up or new > _GROWING * old else 2)
    is_unusual = speeds_up or not (is_ordinary or context.state["began_at_zero"])
    return (origin["grown"], factor) if factor > limit and is_unusual else None


def _still_diverged(
    context: Context, norm: Array, pace: Array | None, growing: Array | None = None
) -> Iterator[Problem]:
    """The last checkpoint's problem, unless the norm and the updates are back where they were."""
    if (last := context.last_problem(RULE.name)) is None:
        return
    norm_before, pace_before = _kept(context, "norm_before"), _kept(context, "pace_before")
    holds = norm > _RECOVERED * norm_before
    if not context.went_back:
        holds |= (pace_before > 0) & (True if pace is None else pace > 2 * _RECOVERED * pace_before)
    context.explained[:] = True  # the way back is no spike either
    if (holds & (norm_before > 0)).any() or (growing is not None and growing.any()):
        yield Problem(RULE.name, last.message, tensors=last.tensors, damages=True)


def _streak(context: Context, key: str, growth: Array, span: float) -> _Streak:
    grows = np.isfinite(growth) & (growth > _GROWING)
    saves = _kept(context, f"{key}_saves")
    goes_on = grows & (saves > 0)
    saves = np.where(grows, saves + 1, 0)
    total = np.where(grows, np.log(growth), 0) + goes_on * _kept(context, f"{key}_growth")
    rate = np.where(grows, np.log(growth) / span, 0)
    # A streak often opens with its fastest growth, and one outlying rate must not hide steady growth for long.
    highest = np.maximum(rate, 0.95 * (saves > 2) * _kept(context, f"{key}_rate"))
    _keep(context, **{f"{key}_saves": saves, f"{key}_growth": total, f"{key}_rate": highest})
    return _Streak(saves, np.exp(total), rate / highest)


def _with_total(column: Array, judged: Array) -> Array:
    values = np.where(judged, column, 0)
    return np.append(values, np.linalg.norm(values))


def _kept(context: Context, key: str) -> Array:
    return np.append(context.column(key), context.state.get("totals", {}).get(key, 0))


def _keep(context: Context, **columns: Array) -> None:
    context.keep_magnitudes(**{key: column[:-1] for key, column in columns.items()})
    totals = {key: float(np.nan_to_num(column[-1])) for key, column in columns.items()}
    context.state["totals"] = context.state.get("totals", {}) | totals


def _forget(context: Context) -> None:
    context.state.clear()
    context.columns.clear()


RULE: StreamRule[DivergingSettings] = StreamRule(
    name="diverging",
    settings=DivergingSettings,
    evaluate=evaluate,
    silenced_by=NO_USABLE_WEIGHTS,
    after=("outlier",),
    summary="The weights or their updates keep growing",
    raised_when="Norms or updates grow save after save, overall or in one tensor, or the weights grow manyfold",
    runbook="""
        The weights or their updates grow save after save without slowing down, overall or in the named tensors. The
        loss may not show it yet. Check the learning rate and its schedule, the sign and size of weight decay, gradient
        clipping, and any scaling that is applied at each save or merge. Resume from the last good checkpoint, which
        lies before the growth began. The finding stays open until the weights are back near their earlier size. If the
        growth is intended, run `ckptmon ack ID --reset-baseline`.
        """,
)
