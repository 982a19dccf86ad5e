"""Limits that hold for any network: `step_size`, on how far it moves, and `degenerate_weights`, on what it holds."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from monitor.diff.names import may_be_tokens
from monitor.diff.table import zero_for_nan
from monitor.rules.rule import Problem, TensorRuleSettings, limit
from monitor.rules.stream.checks import (
    betas_of,
    classes_of,
    dense,
    gain,
    groups_of,
    is_random,
    is_untrained,
    matrices,
    named,
    one_cause,
    rate_of,
    sizes,
    steps_taken,
    streak,
    widths,
)
from monitor.rules.stream.context import NO_USABLE_WEIGHTS, Context, StreamRule, signals
from monitor.rules.stream.measures import (
    FINE,
    STACK,
    TINY,
    by_module,
    counted_on,
    is_fine,
    listed,
    median,
    names_of,
    ranked,
)
from monitor.util.text import counted


class StepSettings(TensorRuleSettings):
    adam_rate: float = limit(0.025, "Adam's rate is too high from here,", why="Healthy runs reach 0.01.")
    wide_rate: float = limit(
        0.35, "or from this over the root of the layers' width,", why="A step is then as large as a new weight."
    )
    blown_up: float = limit(
        1.5, "once the typical matrix scales its input by this.", why="Initialisations aim at 1 or less."
    )
    large_update: float = limit(
        0.8, "Without a rate, updates of this share of the weights are noted.", why="Healthy ones reach 0.6."
    )
    least_pace: float = limit(
        2e-4, "An untrained model must move by this share a step,", why="Healthy starts move by 4e-4 or more."
    )
    least_travel: float = limit(0.02, "or by this share in all,", why="Less leaves it as it was drawn.")
    least_steps: int = limit(40, "within so many steps.", why="A few steps show nothing.", ge=1)
    saves: int = limit(3, "How many updates show that steps are too small or too large.", why="One may be odd.", ge=1)
    dead_rate: float = limit(
        1e-4, "A schedule has run out at this share of its highest rate.", why="Nothing is learned below it.", lt=1
    )
    spent: float = limit(
        0.02, "One with a round factor for each step has at this share.", why="Until then it may be meant.", lt=1
    )
    wasted: float = limit(
        6.0, "If it sank there slowly, the run may go on to so many times that step.", why="Few end so late.", gt=1
    )
    related: float = limit(
        0.2, "Large updates count only between saves of this cosine.", why="Below it they may be of two runs.", lt=1
    )
    faster_part: float = limit(
        0.75, "Small steps are measured at this quantile of the matrices.", why="A few that learn are enough.", le=1
    )
    lagging: float = limit(
        5.0,
        "A scheduler counts epochs if the run has so many times its steps.",
        why="Accumulation explains a few.",
        gt=1,
    )
    warm_up: float = limit(0.34, "No warm-up lasts beyond this share of the run.", why="Most end by a tenth.", le=1)
    round_error: float = limit(
        1e-3,
        "A factor is round if the rate is within this share of its power.",
        why="Chance seldom comes so near.",
        lt=1,
    )
    abrupt: float = limit(
        1e-3,
        "A rate ran out at once if it fell to this share of the last save's.",
        why="Step schedules fall to a tenth.",
        lt=1,
    )


def _too_high(context: Context, settings: StepSettings) -> Iterator[Problem]:
    table, rows = context.table, dense(context, settings) & ~(context.table.has_optimizer_state == 0)
    groups = [each for each in groups_of(context) if each.kind == "adam" and each.with_state > each.vectors]
    # The rate has done its harm even if the schedule has lowered it since.
    rate = min((each.learning_rate or 0 for each in groups), default=0)
    context.state["highest"] = rate = max(rate, context.state.get("highest", 0))
    moved = rows & (table.l2_distance > 0) & ~context.explained
    update = median(table.relative_change[moved])
    saves = streak(
        context, "large", update > settings.large_update and median(table.cosine_similarity[moved]) > settings.related
    )
    if not rows.any():
        return
    most, scale = (
        min(settings.adam_rate, settings.wide_rate / math.sqrt(median(widths(context)[rows]))),
        gain(context, rows),
    )
    if rate >= most:
        is_network = matrices(context, settings).sum() > 1
        yield Problem(
            STEP_SIZE.name,
            f"a learning rate of {rate:.3g} is far too high for Adam in layers of this width: the typical matrix now "
            f"scales its input by {scale:.2g}. Try a tenth to a hundredth of it, with a warm-up",
            subject="high",
            tensors=names_of(table, ranked(rows, sizes(context))),
            damages=True,
            grounds="suspicion",
            score=rate / most,
            confirmed_by=signals({"the weights are blown up": is_network and scale > settings.blown_up}),
            measure="learning_rate",
            value=rate,
            limit=most,
        )
    elif saves >= settings.saves:
        order = ranked(moved, table.relative_change)
        yield Problem(
            STEP_SIZE.name,
            f"save after save, the weights move by {update:.0%} of their size. Is the learning rate too high?",
            subject="high",
            tensors=names_of(table, order),
            saves_ago=context.onset(saves),
            damages=True,
            grounds="suspicion",
            score=update / settings.large_update,
            confirmed_by=signals({"the weights are blown up": scale > 2 * settings.blown_up}),
            measure="relative_change",
            value=table.relative_change[order[0]],
            limit=settings.large_update,
        )


def _too_low(context: Context, settings: StepSettings) -> Iterator[Problem]:
    """Small steps are right for a model that has learned something. So this holds only for one that is still random."""
    table, state, facts, rows = context.table, context.state, context.evidence.facts, dense(context, settings)
    steps, rate = steps_taken(context), rate_of(context)
    steps_before, rate_before = state.get("last", (None, None))
    state["last"] = [steps, rate]
    span = steps - steps_before if steps and steps_before else context.span
    moved = (rows | (context.roles.matrices & context.roles.adapter)) & (table.l2_distance > 0)
    if not (span and span > 0 and moved.any()):
        return
    changes = table.relative_change[moved]
    update = max(median(changes), float(np.quantile(changes, settings.faster_part)))
    update = min(update, 1.0) if math.isfinite(update) else 1.0
    first, fastest, travel, saves = state.get("moves", (update / span, 0, 0, 0))
    fastest, travel, saves = max(fastest, update / span), travel + update, saves + 1
    state["moves"] = [first, fastest, travel, saves]
    # A warm-up is slow too, unless its scheduler counts epochs where it was made for steps.
    is_warming = (
        rate > rate_before if rate is not None and rate_before is not None else fastest > context.common.near * first
    )
    lags = facts.scheduler_step is not None and settings.lagging * facts.scheduler_step < (steps or 0)
    is_late = facts.max_steps is not None and (facts.trainer_step or 0) > settings.warm_up * facts.max_steps
    is_slow = fastest < settings.least_pace and travel < settings.least_travel and (lags or is_late or not is_warming)
    is_due = saves >= settings.saves and (steps is None or steps >= settings.least_steps)
    was_found = context.last_problem(STEP_SIZE.name, "low") and fastest < settings.least_pace
    if not (was_found or (is_slow and is_due and is_untrained(context, rows & moved))):
        return
    if lags and (is_warming or not facts.scheduler_step):
        cause = f"The scheduler has counted {facts.scheduler_step:,} of {steps:,} steps: step it with each batch"
    elif median(table.rounding[moved]) > FINE:
        cause = "Half precision rounds small steps away: keep the weights in float32, or raise the learning rate"
    else:
        cause = f"Look at the learning rate{f' ({rate:.3g})' if rate else ''}, gradient clipping and Adam's epsilon"
    order = ranked(moved, -table.relative_change)
    yield Problem(
        STEP_SIZE.name,
        f"the weights are still as they were initialised, and moved by only {travel:.2%} in {counted(saves, 'save')}. "
        + cause,
        subject="low",
        tensors=names_of(table, order),
        saves_ago=saves,
        damages=True,
        grounds="suspicion",
        score=settings.least_pace / max(fastest, TINY),
        confirmed_by=("the values are still random",),
        measure="relative_change",
        value=table.relative_change[order[0]],
        limit=settings.least_pace * span,
    )


def _negative(context: Context, settings: StepSettings) -> Iterator[Problem]:
    """A linear schedule that runs past its end turns the steps round. Its last step may round to just below 0."""
    rate, state = rate_of(context), context.state
    earlier = [each.learning_rate or 0 for each in context.evidence.facts.log]
    earlier += [each.initial_learning_rate or 0 for each in groups_of(context)]
    peak = max([state.get("peak", 0), *filter(math.isfinite, earlier)])
    if saves := streak(context, "negative", rate is not None and rate < -settings.dead_rate * peak):
        yield Problem(
            STEP_SIZE.name,
            f"the learning rate is negative ({rate:.3g}), so each step raises the loss. "
            "Does the schedule run past its last step?",
            subject="negative",
            saves_ago=saves - 1,
            damages=True,
            grounds="change",
            confirmed_by=context.with_harm({"it was positive before": peak > 0}),  # some climb on purpose
            measure="learning_rate",
            value=rate,
            usual=peak or None,
            limit=0,
        )


def _stepped_by_batch(context: Context, settings: StepSettings) -> Iterator[Problem]:
    """A factor such as 0.9 is meant for epochs. One that is meant for steps has more digits."""
    if last := context.last_warning(STEP_SIZE.name, "schedule"):
        yield from [last] if (rate_of(context) or 0) < (last.limit or 0) else []
        return
    for group in groups_of(context)[:1]:
        rate, first, steps = group.learning_rate or 0, group.initial_learning_rate or 0, group.step_count or 0
        if steps >= settings.least_steps and 0 < rate < settings.spent * first:
            factor = (rate / first) ** (1 / steps)
            if 0 < round(factor, 2) < 1 and abs(math.log(factor / round(factor, 2))) * steps < settings.round_error:
                yield Problem(
                    STEP_SIZE.name,
                    f"the learning rate falls by a factor of {factor:.2f} with every step, and is down from "
                    f"{first:.3g} to {rate:.3g}. Is a scheduler that counts epochs stepped by batch?",
                    subject="schedule",
                    damages=True,
                    grounds="suspicion",
                    score=settings.spent * first / rate,
                    confirmed_by=("the factor is one for epochs",),
                    measure="learning_rate",
                    value=rate,
                    usual=first,
                    limit=settings.spent * first,
                )


def _ran_out(context: Context, settings: StepSettings) -> Iterator[Problem]:
    state, step, rate = context.state, context.evidence.step, rate_of(context)
    if rate is None:
        return
    logged = [(entry.step or step, x) for entry in context.evidence.facts.log if (x := entry.learning_rate) is not None]
    peak = max([state.get("peak", 0), *(each.initial_learning_rate or 0 for each in groups_of(context))])
    since, fall, steps = state.get("sunk", (None, 1, 1))
    step_before, rate_before = state.get("rate_at", (0, None))
    for at, each in [pair for pair in (*logged, (step, rate)) if math.isfinite(pair[1])]:
        peak = max(peak, each)
        if each >= settings.dead_rate * peak:
            since = None
        elif since is None:
            since, fall, steps = at, max(each, 0) / (rate_before or peak or 1), max(at - step_before, 1)
    state.update(peak=peak, sunk=[since, fall, steps], rate_at=[step, rate if math.isfinite(rate) else peak])
    # Before the first save that is left, the rate may have had many saves' time to sink.
    is_abrupt = min(abs(fall), 1) ** min((context.evidence.span or steps) / steps, 1) < settings.abrupt
    saves = streak(context, "dead_saves", since is not None)
    # A cycle may meet each save at its foot, but then the weights move in between.
    moves = median(context.table.relative_change[context.roles.trained & ~np.isnan(context.table.relative_change)])
    is_long = (
        since is not None and saves > 1 and (step >= settings.wasted * since or (is_abrupt and saves >= settings.saves))
    )
    if is_long and moves < context.common.least_move and not context.last_warning(STEP_SIZE.name, "schedule"):
        yield Problem(
            STEP_SIZE.name,
            f"since step {since:,} the learning rate has been next to nothing ({rate:.3g}, from {peak:.3g}). "
            "Is the scheduler stepped by batch where it counts epochs, never stepped, or made for a shorter run?",
            subject="schedule",
            saves_ago=saves - 1,
            damages=True,
            grounds="suspicion",
            score=max(saves / settings.saves, 1),
            confirmed_by=("the weights hardly move",),
            measure="learning_rate",
            value=rate,
            usual=peak,
            limit=settings.dead_rate * peak,
        )


STEP_SIZE: StreamRule[StepSettings] = StreamRule(
    name="step_size",
    settings=StepSettings,
    evaluate=one_cause("step_size", _negative, _too_high, _stepped_by_batch, _ran_out, _too_low),
    silenced_by=NO_USABLE_WEIGHTS,
    after=("counts_disagree",),
    has_notes=True,
    summary="The steps are far too large or too small",
    raised_when="The rate is far too high or low, negative, or mostly zero",
    runbook="""
        Print the optimizer's rate at a few steps. Look for a wrong exponent, SGD's rate given to Adam, and a
        scheduler that confuses batches and epochs or runs past its end. If no save is good, start again.
        """,
)

_QUERY_OR_KEY = re.compile(
    r"(?P<module>.*)[./](?:(?P<query>q_proj|query|wq|to_q|q_lin|query_dense)|k_proj|key|wk|to_k|k_lin|key_dense"
    r"|(?P<fused>qkv|qkv_proj|c_attn|query_key_value|in_proj_weight))(?:[./](?:weight|kernel|vars/0))?$"
)
_QK_NORM = re.compile(r"(?:\b[qk]|query|key)_?(?:layer_?)?norm|norm_[qk]\b")


class DegenerateSettings(TensorRuleSettings):
    vanished: float = limit(
        1e-4, "A matrix that halves to below this root mean square is gone.", why="Healthy ones stay above 1e-3."
    )
    dead_share: float = limit(
        0.8, "This share of a layer's units must not be dead.", why="Healthy ReLU layers lose up to 0.7.", gt=0, le=1
    )
    all_dead: float = limit(0.95, "This share needs no second signal.", why="Next to nothing passes then.", le=1)
    identical_share: float = limit(
        0.5, "Nor this share copies of each other.", why="Healthy ones have none.", gt=0, le=1
    )
    least_rank: float = limit(
        1.002, "Matrices below this stable rank have only one unit.", why="Training keeps it above 1.01.", gt=1
    )
    initial_gain: float = limit(
        4.0, "Random matrices must not scale their input by this.", why="Initialisations aim at 1 or less."
    )
    large_gradient: float = limit(
        8.0, "A gradient norm above this confirms that.", why="Layers that scale their weights down have small ones."
    )
    attention_spread: float = limit(
        12.0, "Attention is one-hot once its logits spread this far.", why="Healthy runs stay below 4."
    )
    nothing: float = limit(
        1e-12, "Below this it is gone even in a single save.", why="A layer that starts at zero passes it in one step."
    )
    noise_rank: float = limit(
        7.0, "Matrices of a higher stable rank are still noise.", why="Training leaves a few strong directions.", gt=1
    )
    large_loss: float = limit(
        1.5,
        "A loss of so many times a guess's confirms too large a start.",
        why="A sound one begins at a guess's.",
        gt=1,
    )
    least_rows: int = limit(
        8, "Identical units are sought among so many rows.", why="A few may be equal by design.", ge=2
    )
    least_width: int = limit(
        16,
        "Dead units, and a rank of one, are sought from this width on.",
        why="Narrow layers have both by chance.",
        ge=2,
    )
    pruned: float = limit(
        0.1, "A matrix with this share of zeros is pruned.", why="Its rows may rest on purpose.", le=1
    )
    alive: float = limit(
        0.33, "A layer was alive while less than this share was dead.", why="Healthy units die slowly.", le=1
    )
    dead_bias: float = limit(1.0, "Biases this far below zero confirm dead units.", why="Activations are of that size.")
    attention_growth: float = limit(
        4.0,
        "With harm, a spread that grew so many times is a warning.",
        why="Some pretrained layers begin sharp.",
        gt=1,
    )


def _vanished(context: Context, settings: DegenerateSettings) -> Iterator[Problem]:
    table, size, rows = context.table, sizes(context), matrices(context, settings)
    has_trained = not context.is_first or bool(steps_taken(context))
    if rows.sum() > 1 and (size[rows] == 0).all() and has_trained:
        gone, what = rows, "all zeros, so no gradient passes. Initialise them at random"
    else:
        # A layer that starts at zero is small too, but grows.
        shrinks = (table.new_norm < table.old_norm / 2) | context.column("gone", bool)
        gone = rows & (size > 0) & (size < np.where(shrinks, settings.vanished, settings.nothing))
        what = "shrunk to nothing, and no signal passes. Decay outweighs their gradient: lower it, or use AdamW"
    sinking = counted_on(context.column("sinking"), table.new_norm * context.common.near < table.old_norm)
    context.columns.update(gone=gone, sinking=sinking)
    if gone.any() and not context.has_found("zeroed"):
        order = ranked(gone, -size)
        yield Problem(
            DEGENERATE_WEIGHTS.name,
            f"{listed(order, lambda row: f'{table.names[row]} ({size[row]:.2g})')}: {what}",
            subject="vanished",
            tensors=names_of(table, order),
            saves_ago=context.onset(sinking[gone].max()) if sinking[gone].any() else 0,
            damages=True,
            grounds="suspicion",
            score=settings.vanished / max(size[order[0]], TINY),
            far=1,
            measure="new_norm",
            value=table.new_norm[order[0]],
            limit=settings.vanished * math.sqrt(table.numel[order[0]]),
        )


def _large_start(context: Context, settings: DegenerateSettings) -> Iterator[Problem]:
    table, rows = context.table, dense(context, settings)
    scale, is_early = gain(context, rows), streak(context, "seen", True) <= 2  # the first has no stable rank
    if not scale > settings.initial_gain:
        return
    # Adam moves a value by up to its rate a step, and values that have drifted so far can look drawn.
    may_have_grown = (rate_of(context) or 0) * (steps_taken(context) or 0) > median(sizes(context)[rows]) / 2
    looks_drawn = is_random(context)[rows].sum() > rows.sum() / 2 and not may_have_grown
    is_noise = is_early and (looks_drawn or median(table.stable_rank[rows]) > settings.noise_rank)
    is_noise = is_noise or context.last_problem(DEGENERATE_WEIGHTS.name, "initialisation") is not None
    if not (is_noise and matrices(context, settings).sum() > 1):
        return
    loss, steps = context.evidence.facts.loss, steps_taken(context)
    roots = [
        each.second_moment_root / math.sqrt(1 - betas_of(each)[1] ** (steps or math.inf))
        for each in groups_of(context)
        if each.second_moment_root and each.beta2 != 1
    ]
    guess = math.log(max(classes_of(context), default=2))
    yield Problem(
        DEGENERATE_WEIGHTS.name,
        f"the matrices are random, and the typical one scales its input by {scale:.2g}, so activations explode or "
        "saturate. Initialise with a deviation of about 1 over the root of a layer's width",
        subject="initialisation",
        saves_ago=context.onset(1),
        tensors=names_of(table, ranked(rows, sizes(context))),
        damages=True,
        grounds="suspicion",
        score=scale / settings.initial_gain,
        confirmed_by=signals(
            {
                "the gradients are large": math.hypot(*roots) > settings.large_gradient,
                "the loss is worse than a guess": loss is not None and loss > settings.large_loss * guess,
            }
        ),
        measure="gain",
        value=scale,
        limit=settings.initial_gain,
    )


def _identical_units(context: Context, settings: DegenerateSettings) -> Iterator[Problem]:
    """Units that start equal get equal gradients for ever."""
    table = context.table
    if not ((table.identical_rows > 0) | (table.stable_rank < settings.least_rank)).any():
        return
    rows = dense(context, settings) & ~named(context, "tokens", may_be_tokens)
    rows &= (table.rank != STACK) & (table.row_count >= settings.least_rows)
    rows &= (table.l2_distance > 0) | (table.has_optimizer_state == 1)
    share = zero_for_nan(table.identical_rows) / table.row_count
    is_flat = rows & (table.stable_rank < settings.least_rank) & (widths(context) >= settings.least_width)
    same = rows & ((share >= settings.identical_share) | (is_flat & (is_flat.sum() > rows.sum() / 2)))
    if same.any() and (steps_taken(context) or not context.is_first):
        order = ranked(same, share)
        yield Problem(
            DEGENERATE_WEIGHTS.name,
            f"the units of {by_module(table, same)} are copies of one another. Were they initialised with a constant?",
            subject="identical",
            tensors=names_of(table, order),
            saves_ago=context.onset(1),
            damages=True,
            grounds="suspicion",
            score=max(share[order[0]] / settings.identical_share, 1),
            far=1,
            measure="identical_rows",
            value=table.identical_rows[order[0]],
            limit=settings.identical_share * table.row_count[order[0]],
        )


def _dead_units(context: Context, settings: DegenerateSettings) -> Iterator[Problem]:
    """A row is a unit if some bias has its length. Rows of inputs or of tokens may well be unused."""
    table, trained = context.table, context.roles.trained
    # A layer that stands still as a whole may be frozen, unless the optimizer holds state for it.
    is_fed = (table.has_optimizer_state == 1) & (table.second_moment_root == 0)
    dead = np.fmax(zero_for_nan(table.still_rows) + zero_for_nan(table.decayed_rows), table.starved_rows)
    is_moving = (table.relative_change > context.common.least_move) & (dead < table.row_count)
    hit = (is_moving | is_fed) & (dead >= settings.dead_share * table.row_count)
    if hit.any():
        hit &= matrices(context, settings) & ~named(context, "tokens", may_be_tokens) & ~context.explained
        hit &= np.isin(table.row_count, table.numel[trained & (table.rank == 1)])
        hit &= table.row_count >= settings.least_width
        hit &= is_fine(table) & ~(table.zero_share > settings.pruned)  # neither rounded away nor pruned
    saves = counted_on(context.column("dead"), hit)
    was_alive = np.where(hit, context.column("alive", bool), is_moving & (dead < settings.alive * table.row_count))
    context.columns.update(dead=saves, alive=was_alive)
    if (saves > 1).any():
        order = ranked(saves > 1, saves, dead / table.row_count)
        biases = (table.row(name.removesuffix("weight") + "bias") for name in table.names_where(hit))
        own = {
            "it has happened at once": (was_alive & hit).any(),
            "their biases are far below zero": any(
                row is not None and table.mean[row] < -settings.dead_bias for row in biases
            ),
        }
        places = listed(order, lambda row: f"{table.names[row]} ({dead[row]:.0f} of {table.row_count[row]})")
        yield Problem(
            DEGENERATE_WEIGHTS.name,
            f"most units get no gradient in {places}. Too high a rate, a negative bias or inputs that are constant or "
            "not normalised have killed them",
            subject="dead",
            tensors=names_of(table, order),
            saves_ago=context.onset(saves[order[0]]),
            damages=True,
            grounds="suspicion",
            score=dead[order[0]] / table.row_count[order[0]] / settings.dead_share,
            far=settings.all_dead / settings.dead_share,
            confirmed_by=context.with_harm(own),
            measure="rows without a gradient",
            value=dead[order[0]],
            limit=settings.dead_share * table.row_count[order[0]],
        )


def _attention(context: Context, settings: DegenerateSettings) -> Iterator[Problem]:
    """On normalised inputs, the logits' deviation is the width times the sizes of the query's and key's weights."""
    table, is_attention = context.table, named(context, "attention", _QUERY_OR_KEY.match)
    if not is_attention.any() or named(context, "qk_norm", _QK_NORM.search).any():
        return
    rows, size = np.flatnonzero(matrices(context, settings) & is_attention), sizes(context)
    if not len(rows):
        return
    modules: defaultdict[str, list[int]] = defaultdict(list)
    for row in rows.tolist():
        if found := _QUERY_OR_KEY.match(table.bare_names[row]):
            modules[found["module"]] += [row, row] if found["fused"] else [row]
    is_norm = context.roles.trained & (table.rank == 1) & (table.mean > 2 * table.std)
    damping = min(median(size[is_norm]), 1) ** 2 if is_norm.any() else 1
    spread, width = np.zeros(len(table)), widths(context)
    for pair in (each for each in modules.values() if len(each) == 2):
        spread[pair] = size[pair].prod() * width[pair].max() * damping
    first = np.where(context.column("spread") > 0, context.column("spread"), spread)
    context.keep_magnitudes(spread=first)
    if (hot := spread > settings.attention_spread).any():
        order = ranked(hot, spread)
        yield Problem(
            DEGENERATE_WEIGHTS.name,
            f"queries and keys are so large that attention is one-hot: its logits spread by about {spread.max():.0f} "
            f"in {by_module(table, hot)}. Lower the rate or their initial size, or add weight decay or QK-norm",
            subject="attention",
            tensors=names_of(table, order),
            damages=True,
            grounds="suspicion",
            score=spread.max() / settings.attention_spread,
            confirmed_by=signals(
                {
                    "they grew so, and harm followed": (spread > settings.attention_growth * first)[hot].any()
                    and context.harm(),
                    "they were initialised so": is_random(context)[hot].all()
                    and spread.max() > 2 * settings.attention_spread,
                }
            ),
            measure="spread of attention logits",
            value=spread.max(),
            usual=first[order[0]],
            limit=settings.attention_spread,
        )


def _tokens(context: Context, settings: DegenerateSettings) -> Iterator[Problem]:
    """Tables are padded and hold unused tokens, so odd rows are worth a note only if the end token is among them."""
    table, watched, found = context.table, context.watched(settings), []
    for name, odd in table.token_rows.items():
        for runs, what in ((odd.zero, "all zeros"), (odd.identical, "a copy of other tokens' rows")):
            ends = [each for each in context.evidence.facts.end_tokens if any(a <= each < b for a, b in runs)]
            if ends and may_be_tokens(name) and watched[table.row(name) or 0]:
                found.append((name, f"in {name} the row of end token {ends[0]} is {what}"))
    if found:
        yield Problem(
            DEGENERATE_WEIGHTS.name,
            "; ".join(words for _, words in found) + ". It is untrained, so the model may never stop generating",
            subject="end token",
            tensors=tuple(dict(found)),
            grounds="change",
        )


DEGENERATE_WEIGHTS: StreamRule[DegenerateSettings] = StreamRule(
    name="degenerate_weights",
    settings=DegenerateSettings,
    evaluate=one_cause(
        "degenerate_weights", _vanished, _large_start, _identical_units, _dead_units, _attention, _tokens
    ),
    silenced_by=NO_USABLE_WEIGHTS,
    after=("optimizer_setup",),
    has_notes=True,
    summary="A layer has weights with which no network can learn",
    raised_when="A matrix vanished or began far too large, most units are dead or identical, or attention is one-hot. "
    "Note: an untrained end token",
    runbook="""
        Such layers seldom recover. In a first save, check the initialisation and the inputs' scale. Later, check the
        learning rate and weight decay, and resume.
        """,
)
