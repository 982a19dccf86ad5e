"""`diverging`: weights or updates that keep growing. Healthy ones grow too, but their growth slows down."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from monitor.diff.tensor import Array
from monitor.rules.rule import Problem, TensorRuleSettings, limit, weighed
from monitor.rules.stream.context import NO_USABLE_WEIGHTS, Context, StreamRule, signals
from monitor.rules.stream.leaps import DAMAGE, UPDATE_SPIKE
from monitor.rules.stream.measures import allowance, listed, magnitudes, median, named_among, names_of, ranked
from monitor.util.text import counted

_BIAS = re.compile("bias", re.IGNORECASE)
_MODEL = -1
"""The arrays of `diverging` have an entry for each tensor, and this last one for the whole model."""


class DivergingSettings(TensorRuleSettings):
    norm_factor: float = limit(
        3.5, "How far a norm must grow at a steady rate.", why="Healthy growth slows down before that.", gt=1
    )
    update_factor: float = limit(
        4.0, "How far the updates must grow at a steady rate.", why="Healthy updates drift less.", gt=1
    )
    total_factor: float = limit(
        5.0, "How far the weights may grow from the first checkpoint.", why="Few healthy runs grow more.", gt=1
    )
    least_saves: int = limit(3, "How many saves make a streak.", why="Two can be one burst.", ge=2)
    long_streak: int = limit(12, "So many are a second signal.", why="A run leaves a plateau in fewer.", ge=2)
    norm_growth: float = limit(1.02, "A norm's streak grows this much a save,", why="Less is drift.", gt=1)
    norm_rate: float = limit(
        0.85, "at this share of its mean rate.", why="Growth by a power of the step falls below it.", le=1
    )
    update_growth: float = limit(1.1, "The updates' streak grows this much a save,", why="Less is noise.", gt=1)
    update_rate: float = limit(0.65, "at this share of its mean rate.", why="Updates are noisier than norms.", le=1)
    peak_factor: float = limit(2.0, "It must reach so many times the run's peak.", why="A cycle returns to that.", ge=1)
    small_start: float = limit(
        0.25, "Growth from below this share of the typical size counts from that size.", why="Heads start near zero."
    )
    warm_up: float = limit(
        8.0, "Until they first level off, updates may grow so many times farther.", why="A warm-up does.", ge=1
    )
    least_turn: float = limit(
        0.25,
        "Weights that turn by fewer radians for each e-fold of growth are scaled.",
        why="Training turns them more.",
    )
    new_rate: float = limit(4.0, "So many times its mean rate begins a new streak.", why="That dates the onset.", gt=1)
    small_weights: float = limit(
        0.1, "A model may grow to this root mean square.", why="That is ordinary, however small it began."
    )
    small_bias: float = limit(
        1.0, "A gain, or a bias that turns, may grow to this.", why="Activations are of that size."
    )
    far: float = limit(8.0, "The score that needs no second signal.", why="No healthy run that we have nears it.", ge=1)
    shallow: int = limit(
        3, "A model of up to so many matrices may grow in step with its training.", why="It can begin near zero.", ge=0
    )


class _Streak(NamedTuple):
    saves: Array
    factor: Array


class _Growth(NamedTuple):
    """One way in which the run may be diverging."""

    what: str
    measure: str
    where: Array
    streak: _Streak
    value: Array
    limit: Array | float
    signals: Mapping[str, Array | bool]


def _diverging(context: Context, settings: DivergingSettings) -> Iterator[Problem]:
    table, state = context.table, context.state
    if context.has_started_again:
        context.forget()
    watched = context.roles.trained & context.watched(settings) & (table.nonfinite == 0) & ~np.isnan(table.new_norm)
    state["typical_size"] = state.get("typical_size") or _typical_size(context, watched)
    judged = watched & ~context.explained & ~np.isnan(table.l2_distance)
    old, new, move = (_with_model(column, judged) for column in (table.old_norm, table.new_norm, table.l2_distance))
    found, span = [], context.span
    if span and move[_MODEL]:
        growths = _growths(context, settings, old, new, move, _with_model(table.root_size, judged), span)
        found = [(weighed(_divergence(context, settings, each)), each) for each in growths if each.where.any()]
    elif context.explained.all():
        _keep(context, norm_saves=0 * move, update_saves=0 * move, move=0 * move)
        state.pop("origin", None)
    warnings = [each for each in found if not each[0].is_note]

    if (last := context.last_problem(DIVERGING.name)) and not last.is_note:
        context.mark_explained()  # the way back is no spike either
        norm_before, pace_before = _kept(context, "norm_before"), _kept(context, "pace_before")
        is_large = (norm_before > 0) & (_with_model(table.new_norm, watched) > context.common.near * norm_before)
        is_fast = (pace_before > 0) & ~((move > 0) & (move / (span or 1) <= 2 * context.common.near * pace_before))
        if warnings or is_large.any() or (is_fast.any() and not context.went_back):
            yield last
    elif warnings:
        problem, growth = warnings[0]
        context.mark_explained()
        where = np.append(growth.where[:_MODEL] & ~growth.where[_MODEL], growth.where[_MODEL])
        before = where * growth.value / growth.streak.factor
        if growth.measure == "new_norm":
            _keep(context, norm_before=before, pace_before=0 * before)
        else:
            _keep(context, norm_before=where * old, pace_before=before / (span or 1))
        yield problem
    elif found:
        yield replace(found[0][0], worsened=False)
    elif last and not (span and move[_MODEL]):
        yield last


def _growths(
    context: Context, settings: DivergingSettings, old: Array, new: Array, move: Array, size: Array, span: float
) -> Iterator[_Growth]:
    """Add this update to the streaks. Healthy growth slows down, so they last only while growth keeps its rate."""
    table, state = context.table, context.state
    turn = np.arccos(np.clip((new**2 + old**2 - move**2) / (2 * old * new), -1, 1))
    speed_up = move / (_kept(context, "move") * allowance(span / state.get("span", span)))
    norms = _streak(context, "norm", new / old, span, settings.norm_growth, settings.norm_rate, settings.new_rate)
    updates = _streak(
        context, "update", speed_up, span, settings.update_growth, settings.update_rate, settings.new_rate
    )
    state.update(span=span, has_levelled=bool(state.get("has_levelled") or speed_up[_MODEL] < 1))
    peak = _with_model(context.baseline.peak_update(1.0), True)
    peak = np.where(updates.saves > 1, _kept(context, "peak"), peak)  # as it was before the streak
    _keep(context, move=move, peak=peak)
    overall = _overall_growth(context, settings, float(old[_MODEL]), float(new[_MODEL]), float(turn[_MODEL]))
    if not overall and max(norms.saves.max(), updates.saves.max()) < settings.least_saves:
        return
    is_scaled = _is_scaled(new / old, turn, settings)
    is_many, rms, typical = np.append(table.numel > 1, True), new / size, state["typical_size"]

    # A tensor that starts small can grow at any rate until it is as large as the others.
    # A gain that starts at zero grows straight towards 1, but a bias turns as it grows.
    vectors = table.rank < 2
    is_vector = np.append(vectors & ~named_among(table, vectors & is_scaled[:_MODEL], _BIAS.search), False)
    floor = np.append(np.full(len(table), 2 * typical), settings.small_weights)
    is_large = is_many & (rms > np.maximum(floor, is_vector * settings.small_bias))
    began_small = rms / norms.factor < settings.small_start * typical
    factor = np.where(began_small, rms / typical, norms.factor)
    since = _Streak(np.ceil(norms.saves * np.log(factor) / np.log(norms.factor)), factor)
    grows = is_large & (norms.saves >= settings.least_saves) & (factor > settings.norm_factor)
    is_long = (norms.saves >= settings.long_streak) & (factor > settings.total_factor)
    is_long[:_MODEL] = False  # a head may grow like that while the rest is still learning its features
    own = {
        "it is scaled, not trained": is_scaled,
        "the whole model has long kept its rate": is_long,
    }
    yield _Growth("the weights have", "new_norm", grows, since, new, settings.norm_factor, own)

    pace, moves = move / math.sqrt(span) / peak, move / size
    most = settings.update_factor * (1 if state["has_levelled"] else settings.warm_up)
    # One tensor has to grow as much farther, and to outrun the others by as much.
    limits = np.append(np.full(len(table), most * settings.update_factor), most)
    outruns = np.append(moves[:_MODEL] > settings.update_factor * median(moves[moves > 0]), True)
    grows = (
        is_many
        & outruns
        & (updates.saves >= settings.least_saves)
        & (updates.factor > limits)
        & (pace > settings.peak_factor)
    )
    own = {"the pace is far beyond the run's earlier peak": pace > limits}
    yield _Growth("the updates have", "l2_distance", grows, updates, move, limits, own)

    if overall:
        saves, total, total_turn = overall
        grows, streak = np.append(0 * is_many[:_MODEL], is_large[_MODEL]) > 0, _Streak(0 * new + saves, 0 * new + total)
        own = {"it is scaled, not trained": _is_scaled(total, total_turn, settings)}
        yield _Growth("the weights have", "new_norm", grows, streak, new, settings.total_factor, own)


def _is_scaled(factor: Array | float, turn: Array | float, settings: DivergingSettings) -> Array:
    is_scaled: Array = turn < settings.least_turn * np.log(factor)
    return is_scaled


def _overall_growth(
    context: Context, settings: DivergingSettings, old: float, new: float, turn: float
) -> tuple[int, float, float] | None:
    """If the model has outgrown its first checkpoint: for how many saves, how far, and by what angle it has turned."""
    state = context.state
    state["began_at_zero"] = state.get("began_at_zero") or not old
    if state["began_at_zero"] or context.last_problem(UPDATE_SPIKE.name, DAMAGE):
        state.pop("origin", None)
        return None
    origin = state["origin"] = {"norm": old, "saves": 0, "grown": 0, "turn": 0.0} | state.get("origin", {})
    factor = new / origin["norm"]
    origin["saves"] += 1
    origin["grown"] = origin["grown"] + 1 if factor > context.common.near else 0
    origin["turn"] += turn if math.isfinite(turn) else math.pi
    # A shallow model may begin near zero, and then grows in proportion to its training.
    is_proportional = (
        context.roles.matrices.sum() <= settings.shallow
        and 1 / context.common.near < factor / (origin["saves"] + 1) < 2
    )
    # A sudden jump is for `update_spike` to report first.
    if factor <= settings.total_factor or origin["grown"] < 2 or is_proportional:
        return None
    return origin["grown"], factor, origin["turn"]


def _divergence(context: Context, settings: DivergingSettings, growth: _Growth) -> Problem:
    table, streak, is_overall = context.table, growth.streak, growth.where[_MODEL]
    at = _MODEL if is_overall else int(ranked(growth.where, streak.saves)[0])
    factor, saves, most = streak.factor[at], int(streak.saves[at]), np.broadcast_to(growth.limit, len(table) + 1)[at]
    named = context.roles.trained & (table.l2_distance > 0) if is_overall else growth.where[:_MODEL]
    rows = ranked(named, streak.saves, streak.factor, np.append(table.new_norm / table.old_norm, 0))
    what = "a tensor's norm has" if growth.measure == "new_norm" and not is_overall else growth.what
    message = f"{what} grown {factor:.3g} times in {counted(saves, 'save')}{', first in' if is_overall else ':'} "
    own = {words: np.any(rows & growth.where) for words, rows in growth.signals.items()}
    # Over a whole run's growth, the loss is bound to rise at some save by chance.
    is_recent = most != settings.total_factor or growth.measure != "new_norm"
    return Problem(
        DIVERGING.name,
        message + listed(rows, table.names.__getitem__),
        worsened=True,
        tensors=names_of(table, rows),
        saves_ago=saves - 1,
        damages=True,
        grounds="suspicion",
        score=factor / most,
        far=settings.far,
        confirmed_by=context.with_harm(own) if is_recent else signals(own),
        measure=growth.measure,
        value=growth.value[at],
        usual=growth.value[at] / factor,
        limit=growth.value[at] / factor * most,
    )


def _streak(context: Context, key: str, growth: Array, span: float, least: float, *rates: float) -> _Streak:
    grows = np.isfinite(growth) & (growth > least)
    logarithm = np.where(grows, np.log(growth), 0)
    saves, total, steps = (_kept(context, f"{key}_{part}") for part in ("saves", "growth", "steps"))
    rate = logarithm / span / (total / steps)
    goes_on = grows & (saves > 0) & (rate >= rates[0]) & (rate < rates[1])
    saves, total, steps = goes_on * saves + grows, goes_on * total + logarithm, goes_on * steps + grows * span
    _keep(context, **{f"{key}_saves": saves, f"{key}_growth": total, f"{key}_steps": steps})
    return _Streak(saves, np.exp(total))


def _typical_size(context: Context, watched: Array) -> float:
    """The tensors' median root mean square, by count or by elements, whichever is larger.

    Tensors that start at zero would decide the former if they are biases, and the latter if they are LoRA's B.
    """
    table = context.table
    chosen = watched & (table.new_norm > 0)
    sizes = (table.new_norm / table.root_size)[chosen]
    order = np.argsort(sizes)
    elements = np.cumsum(table.numel[chosen][order])
    by_elements = float(sizes[order][np.searchsorted(elements, elements[-1] / 2)]) if chosen.any() else 0.0
    return max(by_elements, median(sizes))


def _with_model(column: Array, rows: Array | bool) -> Array:
    values = np.where(rows, column, 0)
    return np.concatenate((values, (math.sqrt(values @ values),)))


def _kept(context: Context, key: str) -> Array:
    return np.concatenate((context.column(key), (context.state.get("model", {}).get(key, 0),)))


def _keep(context: Context, **columns: Array) -> None:
    kept = magnitudes(np.array(list(columns.values()), np.float64))
    context.columns.update(zip(columns, kept[:, :_MODEL], strict=True))
    context.state["model"] = context.state.get("model", {}) | dict(zip(columns, kept[:, _MODEL].tolist(), strict=True))


DIVERGING: StreamRule[DivergingSettings] = StreamRule(
    name="diverging",
    settings=DivergingSettings,
    evaluate=_diverging,
    silenced_by=NO_USABLE_WEIGHTS,
    after=("outlier",),
    has_notes=True,
    summary="The weights or their updates keep growing",
    raised_when="Norms or updates grow steadily, or the weights manyfold",
    runbook="""
        The loss may not show it yet. Check the rate's schedule, weight decay's sign and size, gradient clipping, and
        any scaling at saves or merges, then resume. It stays open until the weights are near their earlier size.
        """,
)
