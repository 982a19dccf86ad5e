"""Rules on sudden moves: `outlier` in a few values, and `update_spike` in whole tensors.

Both are suspicions. Healthy runs burst too, so each needs a second signal, or a score beyond them all.
"""

import math
import re
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from monitor.diff.names import Role, is_buffer
from monitor.diff.results import DiffKind
from monitor.diff.table import zero_for_nan
from monitor.diff.tensor import Array
from monitor.rules.rule import Problem, TensorRuleSettings, limit, weighed
from monitor.rules.stream.context import NO_USABLE_WEIGHTS, Context, StreamRule
from monitor.rules.stream.measures import (
    FEW,
    FLOAT16_MAX,
    HUGE,
    listed,
    magnitudes,
    median,
    named_among,
    names_of,
    ranked,
)
from monitor.util.text import counted

_NEAR_LIMIT = FLOAT16_MAX / 2
_MASK = re.compile(r"mask|attn\.bias$", re.IGNORECASE)


class OutlierSettings(TensorRuleSettings):
    move_factor: float = limit(
        6.0, "How many times the tensor's largest move so far.", why="A rare token's first steps are shorter.", gt=1
    )
    value_factor: float = limit(
        2.5, "How many times its largest value at the last checkpoint.", why="Healthy extremes grow slowly.", gt=1
    )
    far: float = limit(4.0, "The score that needs no second signal.", why="Leaps under 8-bit Adam are shorter.", ge=1)
    together: float = limit(
        4.0, "So many values that leap in one tensor are a second signal.", why="Harmless leaps come singly.", ge=1
    )
    absurd: float = limit(1e6, "A value above this that stands out is proof.", why="No weight trains to it.")
    stands_out: float = limit(
        20.0, "It stands out at so many times the root mean square.", why="A table of large numbers does not.", gt=1
    )
    hidden_factor: float = limit(
        10.0, "Rows that stay below the largest value must leap so much farther.", why="One signal is missing.", ge=1
    )
    most_tensors: float = limit(0.25, "A leap in this share of the tensors is a spike.", why="Bad bits are local.")
    least_elements: int = limit(8, "Smaller tensors are left out.", why="They are often counters and scales.")
    alone: float = limit(
        0.9, "A value that has this share of its tensor's norm stands alone.", why="Small tensors show no more.", lt=1
    )
    appeared: float = limit(
        1e4, "Outside weights, an absurd value must have come by this factor.", why="A sum grows slowly.", gt=1
    )
    flipped: float = limit(
        1e18, "In a numbered vector it must be above this.", why="That may be the variance of raw data."
    )
    shrunk: float = limit(
        3.0,
        "A leap is taken back once the value is so many times smaller than the leap,",
        why="Training goes on meanwhile.",
        gt=1,
    )
    left: float = limit(10.0, "and within this factor of its earlier size.", why="More is an outlier still.", gt=1)


def _outlier(context: Context, settings: OutlierSettings) -> Iterator[Problem]:
    """A tensor's L2 distance hardly shows a few bad elements, so this reads its largest move and its largest value."""
    table = context.table
    watched = context.watched(settings) & ~table.is_integral & ~table.is_role(Role.OPTIMIZER)
    leap, before = context.column("leap"), context.column("before")
    was_held = leap > 0
    scores = np.where(watched & ~was_held, _leap_scores(context, settings), 0)
    is_large = table.max_abs > min(settings.absurd, _NEAR_LIMIT)
    if not (was_held | (scores > 0) | is_large).any():
        context.forget()
        return
    held = was_held & watched & ~_is_gone(context, settings, leap, before)
    absurd, near_limit = (watched & rows for rows in _too_large(context, settings, held | (scores > 0)))
    leapt, was_near_limit = scores > 0, context.column("near_limit", bool)
    context.columns["near_limit"] = near_limit

    # An absurd value that no leap was seen for is held too, with the size at which it would be ordinary again.
    appeared = absurd & ~held & ~leapt
    ordinary = math.sqrt(settings.absurd)
    before = np.where(leapt, table.old_max_abs, np.where(appeared, np.fmin(table.old_max_abs, ordinary), before))
    leap = np.where(leapt, table.max_abs_diff, np.where(appeared, table.max_abs, leap * held))
    is_hit = held | leapt | appeared
    problem = None
    if (is_hit | near_limit).any():
        rows = ranked(is_hit | near_limit, absurd, is_hit, table.max_abs / before)

        def describe(row: int) -> str:
            name, value = table.names[row], table.max_abs[row]
            if is_hit[row] and value < 2 * before[row]:
                return f"{name} (moved by {leap[row]:.3g})"
            was_seen = is_hit[row] and before[row] < ordinary
            return f"{name} (largest {value:.3g}" + (f", was {before[row]:.3g})" if was_seen else ")")

        what = "an absurd value" if absurd.any() else "a few values have leapt" if is_hit.any() else "a value"
        what += f", near or past float16's limit of {FLOAT16_MAX}," * bool(near_limit.any() and not absurd.any())
        last = context.last_problem(OUTLIER.name) if held.any() else None
        usual = context.baseline.largest_update(context.span or 1)
        values = (usual > 0) * (table.l2_distance**2 - usual**2) / leap**2
        own = {
            "several values leapt together": np.any(leapt & (values > settings.together)),
            "float16 cannot hold much more": near_limit.any(),
            "the weights still hold an earlier leap": held.any() and not last,
        }
        problem = Problem(
            OUTLIER.name,
            f"{what} in {listed(rows, describe)}",
            subject="absurd" if absurd.any() else "",
            covers=("", "absurd"),
            worsened=bool(((is_hit & ~was_held) | (near_limit & ~was_near_limit)).any()),
            tensors=names_of(table, rows),
            severity="critical" if absurd.any() else None,
            damages=bool(is_hit.any()),
            grounds="proof" if absurd.any() or (last and last.grounds == "proof") else "suspicion",
            score=max(scores.max(), (last and last.score) or 1.0),
            far=settings.far,
            confirmed_by=last.confirmed_by if last else context.with_harm(own),
            measure="max_abs",
            value=table.max_abs[rows[0]],
            usual=before[rows[0]] if is_hit.any() else None,
            limit=settings.value_factor * before[rows[0]] if is_hit.any() else FLOAT16_MAX / 2,
        )
        if weighed(problem).is_note:  # a harmless leap is not held, and becomes usual
            problem, is_hit = replace(problem, lasting=False), held
        yield problem
    context.keep_magnitudes(leap=leap * is_hit, before=before * is_hit)
    # The step that puts such a value in or takes it out disturbs the other tensors too.
    context.mark_explained(is_hit | leapt | (is_hit != was_held).any())


def _leap_scores(context: Context, settings: OutlierSettings) -> Array:
    """0 for a tensor in which nothing leapt."""
    table, roles = context.table, context.roles
    move, size = table.max_abs_diff, table.root_size
    growth, is_far = table.max_abs / (settings.value_factor * table.old_max_abs), move > table.old_max_abs / 2
    if not ((growth > 1) | is_far).any():
        return np.zeros(len(table))
    peak = context.baseline.peak_move(context.span)
    moving = (roles.trained | (roles.copy & (table.max_abs > settings.absurd))) & (move > 0) & ~context.explained
    # A tensor that has hardly moved so far, as in a warm-up, may still move as the others do.
    usual = np.maximum(peak, max(median(peak[peak > 0]), median(move[moving]) if moving.sum() >= FEW else 0))
    # The largest of n normal values is about sqrt(2 ln n) times their root mean square. A tensor that is scaled as a
    # whole moves with the same ratio that its values have.
    ordinary_ratio = np.fmax(np.sqrt(2 * np.log(size**2)), table.old_max_abs / (table.old_norm / size))
    in_few_elements = move / (table.l2_distance / size) > np.minimum(
        context.common.near * ordinary_ratio, settings.alone * size
    )
    by_move = move / (settings.move_factor * usual)
    by_value = growth / np.where(peak > 0, 1, 2)
    scores = np.where((table.old_max_abs > 0) | (usual > 0), np.minimum(by_move, by_value), 0)
    # In a pretrained tensor with heavy tails, bad rows may stay below the largest value.
    scores = np.fmax(scores, (peak > 0) * is_far * by_move / settings.hidden_factor)
    leapt = moving & (table.numel >= settings.least_elements) & in_few_elements & (scores > 1)
    is_whole_model = leapt.sum() > max(FEW, settings.most_tensors * moving.sum())
    return np.where(leapt & (not is_whole_model), np.minimum(scores, HUGE), 0)


def _too_large(context: Context, settings: OutlierSettings, has_leapt: Array) -> tuple[Array, Array]:
    """The absurd values, and those near float16's limit. Constant masks and tables of large numbers are neither."""
    table, roles, value = context.table, context.roles, context.table.max_abs
    stands_out = (value > settings.alone * table.new_norm) | (
        value > settings.stands_out * table.new_norm / table.root_size
    )
    stands_out &= table.numel >= settings.least_elements
    is_weight = roles.trained | roles.copy | (roles.named & ~roles.bookkeeping & (value > settings.flipped))
    is_float16 = table.per_form(lambda form: form.new_dtype == "float16", bool)
    has_moved = (table.l2_distance > 0) | context.column("near_limit", bool)
    has_appeared = value > settings.appeared * np.maximum(table.old_max_abs, 1)
    absurd = (value > settings.absurd) & (has_leapt | (stands_out & (is_weight | has_appeared)))
    near_limit = (value > _NEAR_LIMIT) & ((stands_out & is_weight) | (is_float16 & has_moved))
    is_mask = named_among(table, (absurd | near_limit) & ~has_leapt, _MASK.search)
    return absurd & ~is_mask, near_limit & ~is_mask


def _is_gone(context: Context, settings: OutlierSettings, leap: Array, before: Array) -> Array:
    table = context.table
    moved_back, is_ordinary = (
        (table.max_abs_diff > leap / 2) | context.went_back,
        ~(table.max_abs > context.common.near * before),
    )
    has_shrunk = moved_back & (table.max_abs < np.minimum(leap / settings.shrunk, settings.left * before))
    # A leap that stayed below the tensor's largest value shows only when it is taken back.
    gone: Array = np.where(leap > 2 * context.common.near * before, is_ordinary | has_shrunk, is_ordinary & moved_back)
    return gone


OUTLIER: StreamRule[OutlierSettings] = StreamRule(
    name="outlier",
    settings=OutlierSettings,
    evaluate=_outlier,
    silenced_by=NO_USABLE_WEIGHTS,
    after=("structure_changed",),
    has_notes=True,
    summary="A few values in a tensor are far too large",
    raised_when="A few values leap or near float16's limit. Above 1e6 is critical",
    runbook="""
        One absurd value suggests a flipped bit: check the host for ECC and Xid errors, then resume. A few rows
        suggest rare tokens, a bad batch or too small an Adam epsilon. The loss may look normal, but float16 or
        quantisation will fail. It stays open while the value is there.
        """,
)

DAMAGE = "damage"
"""The subject of a spike that the weights still hold."""


class SpikeSettings(TensorRuleSettings):
    factor: float = limit(
        4.0, "How many times the largest recent update, overall.", why="Warm-up and decay stay below it.", gt=1
    )
    tensor_factor: float = limit(10.0, "The same, in one tensor.", why="Single tensors are less even.", gt=1)
    peak_factor: float = limit(
        2.0, "And how many times the whole run's largest.", why="A schedule's restart returns to that.", gt=1
    )
    far: float = limit(
        7.0, "So many times the run's largest need no second signal.", why="Healthy bursts reach about 5.", gt=1
    )
    broad: float = limit(
        3.0, "Nor do so many in nearly every tensor.", why="A rate acts on all, a healthy burst on a few.", gt=1
    )
    stands_out: float = limit(
        3.0, "A tensor counts at so many times the typical tensor's pace.", why="A slow one may catch up.", gt=1
    )
    least_history: int = limit(3, "How many updates make a tensor's past.", why="The first are in a warm-up.", ge=1)
    pruning: float = limit(
        0.9,
        "New zeros are pruning if the lost values' mean square and largest are below this share of the tensor's.",
        why="It removes the smallest values, and damage any.",
        lt=1,
    )
    statistics_factor: float = limit(
        10.0,
        "A running statistic leaps by this factor. Its square needs no second signal.",
        why="Settled ones drift.",
        gt=1,
    )
    displacement: float = limit(
        0.5, "A move of this share of the model's norm is lasting damage.", why="It outweighs what was learned."
    )
    unmoved: float = limit(
        0.25, "Nearly every tensor is all but this share.", why="Norms and rare rows move less.", lt=1
    )
    restored: float = limit(
        0.05,
        "Damage is undone when the norm is back to within about this share.",
        why="Training goes on meanwhile.",
        lt=1,
    )
    unseen_peak: float = limit(
        5.0,
        "A run first seen while it slows down may have peaked so many times higher.",
        why="A schedule may restart.",
        ge=1,
    )


def _update_spike(context: Context, settings: SpikeSettings) -> Iterator[Problem]:
    table = context.table
    if context.has_started_again:
        context.forget()
    judged = context.roles.trained & context.watched(settings) & ~context.explained
    moves = np.where(judged, np.minimum(zero_for_nan(table.l2_distance), HUGE), 0)
    is_way_back, spikes_before = _undo_damage(context, settings), context.baseline.spikes
    context.mark_explained(is_way_back)
    spike, hit = None, np.zeros(len(table), bool)
    if context.span and moves.any() and not is_way_back:
        spike, hit = _spike(context, settings, moves, context.span)
    is_pruned = _pruned(context, settings)
    if spike and moves[is_pruned] @ moves[is_pruned] > moves @ moves / 2:
        context.mark_explained()
        message = f"the smallest values of {counted(int(is_pruned.sum()), 'tensor')} were pruned: {spike.message}"
        yield replace(spike, message=message, grounds="change", confirmed_by=())
        spike = None
    if spike and weighed(spike).is_note and not spikes_before:  # a burst, which becomes usual
        yield spike
        spike = None
    context.remarks.is_spike = spike is not None
    followers = [*_statistics_leap(context, settings), *_copy_leaves(context, settings)]
    if not (spike or spikes_before or context.explained.all()):
        yield from followers

    is_damaged = _track_damage(context, moves, hit if spike else None)
    if is_damaged and (last := context.last_problem(UPDATE_SPIKE.name, DAMAGE)) and (spikes_before or not spike):
        yield last
    elif spike:
        if spikes_before:
            spike = replace(spike, confirmed_by=(*spike.confirmed_by, "the last update was a spike too"))
        if is_damaged:
            yield replace(spike, lasting=True, subject=DAMAGE, worsened=True, saves_ago=spikes_before)
        else:
            yield replace(spike, continued=spikes_before > 0)


def _spike(context: Context, settings: SpikeSettings, moves: Array, span: float) -> tuple[Problem | None, Array]:
    """The spike, and the tensors that it moved by about their own size."""
    table, baseline = context.table, context.baseline
    known = np.count_nonzero(baseline.distances, axis=0) >= settings.least_history
    if not known.any():
        return None, known
    moves, size, past = moves * table.is_kind(DiffKind.VALUE_CHANGED), table.root_size, baseline.updates(span)
    usual, peak = past.max(axis=0), baseline.peak_update(span)
    if not (is_above_peak := moves > settings.peak_factor * peak).any():
        return None, is_above_peak
    usual_per_element = (usual / size)[known]
    # A tensor that was frozen has no past, and may start to move like the fastest of the others.
    usual = np.where(known, usual, np.maximum(usual, usual_per_element.max() * size))
    peak = np.where(known, peak, np.maximum(peak, (peak / size).max() * size))
    ratios, old = moves / usual, zero_for_nan(table.old_norm) * (moves > 0)
    matters = (moves / size > settings.stands_out * median(usual_per_element)) & (moves > table.rounding * old)
    matters &= moves > settings.peak_factor * peak
    spiking = matters & (ratios > settings.tensor_factor)
    total, largest, highest = (float(np.linalg.norm(each[..., known], axis=-1).max()) for each in (moves, past, peak))
    is_overall = total > max(settings.factor * largest, settings.peak_factor * highest) and (matters & known).any()
    if not (is_overall or spiking.any()):
        return None, spiking
    named = spiking | (is_overall & matters & (ratios > settings.factor))
    rows = ranked(named, ratios) if named.any() else np.array([ratios.argmax()])

    is_whole = np.linalg.norm(moves) > settings.displacement * np.linalg.norm(old)
    # A bias that starts at zero moves by its own size all the time, so a small tensor is held to the typical one.
    own_size = np.maximum(old, median((old / size)[old > 0]) * size)
    hit = np.isin(np.arange(len(table)), rows) & (moves > own_size * (settings.displacement if is_whole else 1))
    # A part that has hardly moved so far may wake up, so one tensor is held to the fastest that any matrix has been.
    fastest = (np.maximum(usual, peak) / size)[context.roles.matrices if context.roles.matrices.any() else known].max()
    beyond = np.max((moves / np.maximum(np.maximum(usual, peak), fastest * size))[spiking], initial=0)
    beyond = max(beyond, total / max(largest, highest))
    value, normal, factor = (
        (total, largest, settings.factor) if is_overall else (moves[rows[0]], usual[rows[0]], settings.tensor_factor)
    )
    broadly = np.quantile((moves / np.maximum(usual, peak))[known], settings.unmoved)
    unseen = settings.unseen_peak if _may_be_cycle(context, past) else 1
    own = {
        "it is as large as the weights": np.any(hit & (context.roles.matrices | (moves > old))),
        "it lies far beyond the run's largest update": beyond > settings.far * unseen,
        "nearly every tensor leapt": broadly > settings.broad * unseen,
    }
    worst = listed(rows, lambda row: f"{table.names[row]} ({ratios[row]:.3g}x)")
    how_far = f"{total / largest:.3g} times the largest recent one, most of all" if is_overall else ""
    return Problem(
        UPDATE_SPIKE.name,
        f"the update is {how_far or 'far above the largest recent one'} in {worst}",
        lasting=False,
        tensors=names_of(table, rows),
        damages=True,
        grounds="suspicion",
        score=value / normal / factor,
        confirmed_by=context.with_harm(own),
        measure="l2_distance",
        value=value,
        usual=normal,
        limit=factor * normal,
    ), hit


def _may_be_cycle(context: Context, past: Array) -> bool:
    """The run was first seen in its middle, and has lately only slowed down, so its peak may be unknown."""
    evidence, totals = context.evidence, np.linalg.norm(past, axis=1)
    began_unseen = evidence.step > (evidence.serial + 1) * (evidence.span or math.inf)
    has_slowed = (np.diff(totals) < 0).all() and totals[0] > context.common.near * totals[-1]
    return bool(began_unseen and has_slowed)


def _statistics_leap(context: Context, settings: SpikeSettings) -> Iterator[Problem]:
    """Running statistics that had settled change their scale, while the weights go on as before."""
    table, calm = context.table, context.column("calm", int)
    is_calm = (table.l2_distance > 0) & (table.relative_change < 1 / context.common.near)
    context.columns["calm"] = np.where(is_calm, np.minimum(calm + 1, settings.least_history), 0).astype(np.uint8)
    if not context.roles.bookkeeping.any():
        return
    growth = table.new_norm / table.old_norm
    factor = np.maximum(growth, 1 / growth)
    leapt = context.roles.bookkeeping & context.watched(settings) & (table.numel > 1) & np.isfinite(factor)
    leapt &= (calm >= settings.least_history - 1) & (factor > settings.statistics_factor)
    if len(rows := ranked(named_among(table, leapt, is_buffer), factor)):
        where = listed(rows, lambda row: f"{table.names[row]} ({growth[row]:.3g}x)")
        yield Problem(
            UPDATE_SPIKE.name,
            f"running statistics have leapt in {where}. Check whether the inputs are still scaled as before",
            lasting=False,
            subject="statistics",
            tensors=names_of(table, rows),
            damages=True,
            grounds="suspicion",
            score=factor[rows[0]] / settings.statistics_factor,
            far=settings.statistics_factor,
            confirmed_by=context.harm(),
            measure="new_norm",
            value=table.new_norm[rows[0]],
            usual=table.old_norm[rows[0]],
            limit=table.old_norm[rows[0]] * settings.statistics_factor ** np.sign(growth[rows[0]] - 1),
        )


def _copy_leaves(context: Context, settings: SpikeSettings) -> Iterator[Problem]:
    """An average or a target network may jump towards what it follows, but never away from it."""
    table, lag = context.table, context.column("lag")
    if not (lag.any() or (table.lag > 0).any()):
        return
    context.keep_magnitudes(lag=table.lag)
    copies = context.roles.copy & context.watched(settings) & (table.rank > 1) & (lag > 0)
    left = (
        copies
        & (np.minimum(table.relative_change, table.lag) > settings.displacement)
        & (table.lag > context.common.near * lag)
    )
    if left.sum() > copies.sum() / 2:
        rows = ranked(left, table.relative_change)
        yield Problem(
            UPDATE_SPIKE.name,
            f"a copy has leapt away from the weights that it follows: {listed(rows, table.names.__getitem__)}. "
            "Check that a resume restores the average or target network too",
            lasting=False,
            subject="copy",
            tensors=names_of(table, rows),
            damages=True,
            grounds="suspicion",
            score=table.relative_change[rows[0]] / settings.displacement,
            confirmed_by=("its lag rose",),
            measure="relative_change",
            value=table.relative_change[rows[0]],
            limit=settings.displacement,
        )


def _pruned(context: Context, settings: SpikeSettings) -> Array:
    """The matrices whose smallest values were set to zero in this update."""
    table = context.table
    zeros = magnitudes(table.zero_share)
    before, context.columns["zeros"] = context.columns.get("zeros", zeros), zeros
    pruned: Array = table.relative_change**2 < settings.pruning * (zeros - before) / (1 - before)
    pruned &= context.roles.matrices & (table.max_abs_diff < settings.pruning * table.old_max_abs)
    return pruned


def _track_damage(context: Context, moves: Array, hit: Array | None) -> bool:
    """Whether the weights still hold a spike. It is trained away once ordinary updates have covered its distance."""
    table = context.table
    displaced, before = context.column("displaced"), context.column("norm_before")
    if hit is None and not displaced.any():
        for key in ("displaced", "norm_before", "spent"):
            context.columns.pop(key, None)
        return False
    if hit is None:
        spent = np.hypot(context.column("spent"), moves * (not context.baseline.is_inflated))
    else:
        before = np.where(hit & (displaced == 0), zero_for_nan(table.old_norm), before)
        displaced = np.where(hit, np.hypot(displaced, moves), displaced)
        spent = context.column("spent") * ~hit
    displaced *= (spent < displaced) & ~table.is_kind(DiffKind.REMOVED)
    context.keep_magnitudes(displaced=displaced, norm_before=before * (displaced > 0))
    context.columns["spent"] = spent * (displaced > 0)  # in full precision, since small updates must add up
    return bool(displaced.any())


def _undo_damage(context: Context, settings: SpikeSettings) -> bool:
    """Forget the displacements that this checkpoint takes back. Returns whether there were any."""
    table, displaced, before = context.table, context.column("displaced"), context.column("norm_before")
    if not displaced.any():
        return False
    moved_back = (table.l2_distance > displaced / context.common.near) | context.went_back
    undone = (
        (displaced > 0) & moved_back & (abs(table.new_norm - before) < settings.restored * (2 * before + displaced))
    )
    context.keep_magnitudes(displaced=displaced * ~undone)
    return bool(undone.any())


UPDATE_SPIKE: StreamRule[SpikeSettings] = StreamRule(
    name="update_spike",
    settings=SpikeSettings,
    evaluate=_update_spike,
    silenced_by=NO_USABLE_WEIGHTS,
    after=("diverging",),
    kind="event",
    has_notes=True,
    summary="An update is far above the recent ones",
    raised_when="An update, running statistics or an average leaps. A state if as large as the weights",
    runbook="""
        Check the loss and the rate around that step, and for a resume without optimizer state. Resume if the loss has
        not recovered. A spike as large as the weights stays open while they hold it.
        """,
)
