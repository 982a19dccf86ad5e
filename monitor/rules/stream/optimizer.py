"""Rules on the optimizer's state: damage, `optimizer_reset`, and the slips in a loop that `optimizer_setup` names."""

import math
import re
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from monitor.diff.names import FOLLOWER, is_buffer
from monitor.evidence import NonFiniteState, OptimizerGroup, OptimizerReport, OptimizerStatus
from monitor.rules.rule import Problem, RuleSettings, TensorRuleSettings, limit
from monitor.rules.stream.checks import (
    HEAD,
    betas_of,
    dense,
    gain,
    groups_of,
    has_rate_sunk,
    is_random,
    matrices,
    named,
    one_cause,
    steps_taken,
    streak,
)
from monitor.rules.stream.context import NO_USABLE_WEIGHTS, Context, StreamRule, signals
from monitor.rules.stream.measures import TINY, by_module, median, named_among, names_of, ranked
from monitor.rules.stream.state import RuleState, StreamState
from monitor.util.text import counted, some_of

OPTIMIZER_SUBJECT = "optimizer"
"""Keeps the optimizer's `non_finite` finding apart from the weights'."""
_LISTED = 3
_UNDERFLOW = 1e-20
"""Float32 loses the single squares of a second moment that is smaller than this."""


def optimizer_damage(report: OptimizerReport | None, was_hit: bool) -> Iterator[Problem]:
    if report and report.status == OptimizerStatus.CUT_SHORT:
        message = f"its optimizer state, {report.path}, is cut short or damaged ({report.reason}), so a resume fails"
        yield Problem("bad_checkpoint", message, lasting=False, subject=OPTIMIZER_SUBJECT, damages=True)
    elif report and report.status == OptimizerStatus.CHECKED and report.non_finite_tensors:
        counts = [(report.nan_elements, "NaN value"), (report.inf_elements, "infinite value")]
        values = " and ".join(counted(count, noun) for count, noun in counts if count)
        places = list(map(_describe, report.non_finite[:_LISTED]))
        if (more := report.non_finite_tensors - _LISTED) > 0:
            places.append(f"and {counted(more, 'more tensor')}")
        yield Problem(
            "non_finite",
            f"the optimizer state has {values}, in {'; '.join(places)}",
            subject=OPTIMIZER_SUBJECT,
            worsened=not was_hit,
            tensors=tuple(dict.fromkeys(each.candidates[0] for each in report.non_finite if len(each.candidates) == 1)),
            damages=True,
            measure="nonfinite_elements",
            value=report.nan_elements + report.inf_elements,
            limit=0,
        )


def _describe(state: NonFiniteState) -> str:
    if len(state.candidates) == 1:
        return f"{state.slot} of {state.candidates[0]} ({state.file})"
    what = state.slot if state.parameter in (None, state.slot) else f"{state.slot} of parameter {state.parameter}"
    details = [state.file]
    if state.shape is not None:
        details.append(f"shape {list(state.shape)}")
    if 1 < len(state.candidates) <= _LISTED + 1:
        details.append(f"one of {some_of(state.candidates, _LISTED + 1)}")
    return f"{what} ({', '.join(details)})"


class ResetSettings(RuleSettings):
    skipped_steps: int = limit(
        20, "The optimizer's count may lag by so many steps,", why="A loss scaler skips them to find its scale."
    )
    skipped_share: float = limit(0.1, "and by this share of the run.", why="It skips a few more at each overflow.")
    decay_margin: float = limit(
        0.5, "The second moment may fall to this share of what its decay leaves.", why="bfloat16 rounds it.", lt=1
    )


def _optimizer_reset(context: Context, settings: ResetSettings) -> Iterator[Problem]:
    evidence, state = context.evidence, context.state
    report = evidence.facts.optimizer
    if report is None or report.status != OptimizerStatus.CHECKED:
        return
    before, step_before = OptimizerReport.from_json(state["report"]) if state else None, state.get("step")
    state.update(report=report.to_json(), step=evidence.step)
    if before and not (context.roles.is_merge or context.has_found("restarted", "rollback")):
        last = context.last_problem(OPTIMIZER_RESET.name)
        for problem in _reset(report, before, evidence.step, step_before, settings):
            yield replace(problem, continued=last is not None and not last.is_note)


def remembering(state: StreamState, report: OptimizerReport, step: int | None) -> StreamState:
    """The state with this as its last report, unless it has one. Release 0.2 kept that elsewhere."""
    last = RuleState(values={"report": report.to_json(), "step": step})
    return replace(state, rules={OPTIMIZER_RESET.name: last, **state.rules})


def judge_optimizer(
    report: OptimizerReport, previous: OptimizerReport | None, step: int | None, previous_step: int | None
) -> list[Problem]:
    """Judge a report apart from its weights. The steps are the run's own, or None where they are unknown."""
    problems = list(optimizer_damage(report, was_hit=bool(previous and previous.non_finite_tensors)))
    if previous and report.status == previous.status == OptimizerStatus.CHECKED:
        problems += _reset(report, previous, step, previous_step, ResetSettings())
    return problems


def _reset(
    now: OptimizerReport, before: OptimizerReport, step: int | None, previous_step: int | None, settings: ResetSettings
) -> Iterator[Problem]:
    if not (sign := _sign_of_reset(now, before, step, previous_step, settings)):
        return
    # State for other parameters than before cannot have been loaded: that is a new stage, and no failed resume.
    is_new_stage = bool(now.elements and before.elements) and now.elements != before.elements
    cause = (
        "it holds other parameters now" if is_new_stage else "the run seems to have resumed without its optimizer state"
    )
    yield Problem(
        OPTIMIZER_RESET.name,
        f"{sign}; {cause}",
        lasting=False,
        grounds="change",
        confirmed_by=() if is_new_stage else ("the optimizer holds the same parameters",),
        measure="optimizer_step",
        value=now.step_count,
        usual=before.step_count,
    )


def _sign_of_reset(
    now: OptimizerReport, before: OptimizerReport, step: int | None, previous_step: int | None, settings: ResetSettings
) -> str | None:
    # A run that goes back to an earlier checkpoint rightly takes its optimizer back too.
    went_on = step is None or previous_step is None or step > previous_step
    if went_on and before.elements and not now.elements:
        return "the optimizer's state is empty again"
    if now.step_count is None or not before.step_count:
        is_zero = now.elements and not (now.norm or now.non_finite_tensors or now.unread_tensors)
        return "the optimizer's state is all zeros again" if went_on and before.norm and is_zero else None
    count, count_before = now.step_count, before.step_count
    if went_on and count < count_before:
        return f"the optimizer's step count fell from {count_before:,} to {count:,}"
    if (count, now.step_count_sum) == (count_before, before.step_count_sum):
        if now.norm == before.norm:
            return None  # a loss scaler has skipped every step
        if went_on:
            return f"the optimizer's step count is {count:,} again, although its state has changed"
    if step is not None and previous_step is not None and _fell_behind(count, step, before, previous_step, settings):
        was = f"{count_before:,} at step {previous_step:,}"
        return f"the optimizer has counted {count:,} steps at step {step:,}, after {was}"
    return _second_moment_fell(now, before, count - count_before, settings) if went_on else None


def _fell_behind(count: int, step: int, before: OptimizerReport, previous_step: int, settings: ResetSettings) -> bool:
    """Whether a count that followed the run's step so far now covers only the steps since a resume."""
    count_before = before.step_count or 0
    if not 0 <= previous_step - count_before <= settings.skipped_share * previous_step:
        return False  # the run counts something else, such as epochs
    if step <= previous_step:
        return step - count > settings.skipped_steps + 2 * settings.skipped_share * step
    return count == step - previous_step or (count < step - previous_step and count_before > settings.skipped_steps)


def _second_moment_fell(
    now: OptimizerReport, before: OptimizerReport, steps: int, settings: ResetSettings
) -> str | None:
    """Each step multiplies Adam's second moment by beta2 and adds to it, so it cannot fall faster than that."""
    if now.beta2 is None or before.beta2 is None or now.elements != before.elements or now.non_finite_tensors:
        return None
    least = before.second_moment_norm * min(now.beta2, before.beta2) ** steps
    if least < _UNDERFLOW or now.second_moment_norm >= settings.decay_margin * least:
        return None
    return (
        f"the optimizer's second moment fell from {before.second_moment_norm:.3g} to {now.second_moment_norm:.3g}, "
        f"faster than {counted(steps, 'step')} can decay it"
    )


OPTIMIZER_RESET: StreamRule[ResetSettings] = StreamRule(
    name="optimizer_reset",
    settings=ResetSettings,
    evaluate=_optimizer_reset,
    after=("restarted",),
    kind="event",
    has_notes=True,
    summary="The optimizer's state was reset",
    raised_when="The optimizer's count or state fell back. Note: it holds other parameters",
    runbook="""
        The run resumed without its optimizer state, and the loss often jumps. Load the optimizer and scheduler too
        (the Trainer's `resume_from_checkpoint`, Lightning's `ckpt_path`), from the checkpoint before.
        """,
)


_LONGEST_MEMORY = 100
_MEAN = re.compile(r"(?:running|moving)_mean\b|(?<=vars/)2$")
_OUTERMOST = re.compile(r"(?:(?:model|net|network)\.)?[^.]+\.[^.]+")


class SetupSettings(TensorRuleSettings):
    norm_ratio: float = limit(
        1.08,
        "Gradients pile up if Adam's first moment is this many times the root of its second, in two saves.",
        why="It is 1 for a gradient that never changes, and less with noise.",
    )
    growing: float = limit(
        0.8,
        "That is a note while the updates point along the weights by this cosine.",
        why="A network that grows towards large targets has growing gradients too.",
        le=1,
    )
    l2: float = limit(0.01, "Adam's L2 from this strength on was meant for AdamW.", why="As L2, 1e-3 is strong.")
    decay_per_step: float = limit(
        0.005,
        "Decay must not take this share of a weight each step.",
        why="Healthy runs stay below 0.004.",
        gt=0,
        lt=1,
    )
    vector_decay: float = limit(0.05, "Decay of norms and biases is noted from here.", why="AdamW's default is 0.01.")
    moment_margin: float = limit(
        3.0, "Moments may be so many times beyond what Adam can make.", why="Betas may follow a schedule.", gt=1
    )
    idle_steps: int = limit(
        15, "For so many steps all gradients may be zero.", why="A few batches may be solved.", ge=1
    )
    shrinking: float = limit(
        0.6, "Without an optimizer, decay shows in updates against the weights by this cosine,", why="It is rare.", lt=1
    )
    least_gain: float = limit(
        0.15, "that leave a matrix scaling its input by less than this.", why="Healthy decay levels off above it."
    )
    updates: int = limit(2, "How many updates show that a part is left out.", why="One may be a pause.", ge=1)
    coasting: float = limit(
        0.02,
        "Gradients are zero if the first moment is within this share of what its decay leaves.",
        why="bfloat16 rounds it.",
        lt=1,
    )
    least_beta: float = limit(
        0.8, "Piling up is not sought below this first beta.", why="A short memory follows single batches.", lt=1
    )
    straight: float = limit(
        0.6, "Two saves suffice if the updates point along the weights by less,", why="Growth points along them.", le=1
    )
    evenly: float = limit(
        3.0, "and no tensor's ratio is so many times lower.", why="On leaving a plateau, the last bias's is.", gt=1
    )
    against: float = limit(
        0.5,
        "Updates against the weights by this cosine confirm a strong decay.",
        why="Learning is nearly orthogonal.",
        lt=1,
    )
    far: float = limit(
        4.0, "The score of a decay that needs no second signal.", why="The weights then forget within 50 steps.", ge=1
    )
    shrunk: float = limit(
        0.9,
        "Without an optimizer, it must leave less than this share at each save.",
        why="Healthy decay takes less.",
        lt=1,
    )
    cut_off: float = limit(
        0.25, "This share of the matrices without a gradient is a slip.", why="A few heads may be unused.", le=1
    )


def _adam(context: Context) -> OptimizerGroup | None:
    """The largest group of Adam's kind."""
    groups = (each for each in groups_of(context) if each.kind == "adam" and each.step_count)
    return max(groups, key=lambda each: each.with_state - each.vectors, default=None)


def _no_gradient(context: Context, settings: SetupSettings) -> Iterator[Problem]:
    """Without a gradient, Adam's first moment falls by exactly its beta at each step."""
    group, state = _adam(context), context.state
    if not (group and group.step_count and group.first_moment_norm is not None):
        return
    moment = math.hypot(*(each.first_moment_norm or 0 for each in groups_of(context)))
    count, (count_before, before, steps) = group.step_count, state.get("moment", (0, 0, 0))
    if count == count_before:
        return
    left = before * betas_of(group)[0] ** max(count - count_before, 0)
    coasts = count > max(count_before, 1) and (
        abs(moment - left) < settings.coasting * left or max(moment, left) < TINY
    )
    steps = (steps + count - count_before) * coasts
    state["moment"], saves = [count, moment, steps], streak(context, "coasting", coasts)
    if saves and (group.second_moment_root == 0 or (saves > 1 and steps >= settings.idle_steps)):
        yield Problem(
            OPTIMIZER_SETUP.name,
            f"Adam's moments show that every gradient of the last {counted(steps, 'step')} was zero. Look for "
            "zero_grad() before step(), masked labels, dead units, or logits given to a loss that clips probabilities",
            subject="no gradient",
            saves_ago=saves - 1,
            damages=True,
            grounds="suspicion",
            score=max(steps / settings.idle_steps, 1),
            far=1,
            measure="first_moment_norm",
            value=moment,
        )


def _uncleared(context: Context, settings: SetupSettings) -> Iterator[Problem]:
    """A sum of all gradients so far hardly changes from step to step, and grows."""
    table, group, state = context.table, _adam(context), context.state
    if not (group and group.step_count and group.usual_norm_ratio and group.second_moment_root):
        return
    (beta1, beta2), count = betas_of(group), group.step_count
    warmed = math.sqrt(1 - beta2**count)
    ratio, gradient = group.usual_norm_ratio * warmed / (1 - beta1**count), group.second_moment_root / warmed
    count_before, gradient_before = state.get("gradient", (0, 0))
    state["gradient"] = [count, gradient]
    if count == count_before or beta1 < settings.least_beta:
        return
    if (saves := streak(context, "piling", ratio > settings.norm_ratio and gradient > gradient_before)) > 1:
        moved = matrices(context, settings) & (table.l2_distance > 0)
        along = median(table.update_cosine[moved])
        ratios = table.first_moment_norm / table.second_moment_root * ratio / group.usual_norm_ratio
        is_plain = along < settings.straight and not (ratios < ratio / settings.evenly).any()
        is_sure = along < settings.growing and (saves > 2 or is_plain)
        yield Problem(
            OPTIMIZER_SETUP.name,
            f"the gradients keep their direction and grow from step to step (Adam's first moment is {ratio:.2f} times "
            "the root of its second). Is optimizer.zero_grad() missing?",
            subject="uncleared",
            saves_ago=context.onset(saves),
            damages=True,
            grounds="suspicion",
            score=ratio / settings.norm_ratio,
            confirmed_by=signals({"the gradient norm keeps rising": is_sure}),
            measure="first moment over the root of the second",
            value=ratio,
            limit=settings.norm_ratio,
        )


def _decay_per_step(group: OptimizerGroup) -> float:
    share = (group.learning_rate or 0) * (group.weight_decay or 0)
    if group.kind == "sgd":  # its momentum adds the decay up, over a memory that is taken to end somewhere
        return share / max(1 - (group.beta1 or 0), 1 / _LONGEST_MEMORY)
    return share * (group.is_decoupled is not False)


def _decay(context: Context, settings: SetupSettings) -> Iterator[Problem]:
    table, groups = context.table, [each for each in groups_of(context) if each.with_state and each.weight_decay]
    if not groups:
        return
    rows = context.roles.trained & context.watched(settings) & (table.l2_distance > 0) & ~(table.weight_decay == 0)
    strongest = max((each for each in groups if each.kind != "other"), key=_decay_per_step, default=None)
    rows &= context.roles.matrices ^ bool(strongest and strongest.vectors == strongest.with_state)
    shrinks = {"the updates mostly shrink the weights": median(table.update_cosine[rows]) < -settings.against}
    tensors, name = names_of(table, ranked(rows, -table.update_cosine)), OPTIMIZER_SETUP.name
    l2 = max(
        (each.weight_decay or 0 for each in groups if each.kind == "adam" and each.is_decoupled is False), default=0
    )
    share = _decay_per_step(strongest) if strongest else 0
    saves = streak(context, "decay", l2 >= settings.l2 or share >= settings.decay_per_step)
    if l2 >= settings.l2:
        yield Problem(
            name,
            f"Adam has a weight_decay of {l2:.3g}, which it adds to the gradient, where it drowns the loss's. "
            "Was AdamW meant?",
            subject="decay",
            tensors=tensors,
            saves_ago=saves - 1,
            damages=True,
            grounds="suspicion",
            score=l2 / settings.l2,
            confirmed_by=signals(shrinks),
            measure="weight_decay",
            value=l2,
            limit=settings.l2,
        )
    elif strongest and share >= settings.decay_per_step:
        what = "norms and biases" if strongest.vectors == strongest.with_state else "weights"
        yield Problem(
            name,
            f"a weight decay of {strongest.weight_decay:.3g} takes {share:.1%} of the {what} at each step, so they "
            f"forget within {counted(math.ceil(1 / share), 'step')}. Lower it, or the learning rate",
            subject="decay",
            tensors=tensors,
            saves_ago=saves - 1,
            damages=True,
            grounds="suspicion",
            score=share / settings.decay_per_step,
            far=settings.far,
            confirmed_by=signals(shrinks),
            measure="decay for each step",
            value=share,
            limit=settings.decay_per_step,
        )
    elif (decay := max((each.weight_decay or 0) * bool(each.vectors) for each in groups)) >= settings.vector_decay:
        message = f"a weight decay of {decay:.3g} also acts on norms and biases, which most recipes leave out"
        yield Problem(name, message, subject="vectors", grounds="change", measure="weight_decay", value=decay)


def _shrinking(context: Context, settings: SetupSettings) -> Iterator[Problem]:
    """Where no optimizer is saved, the weights alone show that decay has the upper hand."""
    table, rows = context.table, dense(context, settings) & (context.table.l2_distance > 0) & ~context.explained
    is_against = median(table.update_cosine[rows]) < -settings.shrinking
    saves = streak(
        context, "shrinking", is_against and median((table.new_norm / table.old_norm)[rows]) < settings.shrunk
    )
    last = context.last_problem(OPTIMIZER_SETUP.name, "shrinking")
    if not groups_of(context) and (saves > 2 or last) and 0 < (scale := gain(context, rows)) < settings.least_gain:
        yield Problem(
            OPTIMIZER_SETUP.name,
            f"the weights shrink save after save, and the typical matrix now scales its input by {scale:.2g}. "
            "Is the weight decay too strong, or given to Adam where AdamW was meant?",
            subject="shrinking",
            tensors=names_of(table, ranked(rows, -table.update_cosine)),
            saves_ago=saves,
            damages=True,
            grounds="suspicion",
            score=settings.least_gain / scale,
            confirmed_by=("the updates point against the weights",),
            measure="gain",
            value=scale,
            limit=settings.least_gain,
        )


def _moments(context: Context, settings: SetupSettings) -> Iterator[Problem]:
    """Adam's arithmetic bounds how fast a second moment falls, and how far a first one exceeds it."""
    table, group = context.table, _adam(context)
    if not (group and group.step_count):
        return
    (beta1, beta2), before = betas_of(group), context.column("root")
    steps = group.step_count - context.state.get("count", group.step_count)
    context.state["count"] = group.step_count
    context.keep_magnitudes(root=table.second_moment_root)
    if steps < 0 or context.roles.is_merge or any(each.rule == "optimizer_reset" for each in context.found):
        return
    beta2 = min(betas_of(each)[1] for each in groups_of(context))
    watched, least = context.watched(settings) & (group.beta2 is not None), before * beta2 ** (steps / 2)
    fell = watched & (least**2 > _UNDERFLOW) & (table.second_moment_root * math.sqrt(settings.moment_margin) < least)
    most = (1 - beta1) / math.sqrt((1 - beta2) * (1 - beta1**2 / beta2)) if beta1**2 < beta2 else math.inf
    apart = watched & (table.moment_ratio > settings.moment_margin * most)
    # Moments in eight bits break the bound in a few tensors.
    apart &= apart.sum() > np.count_nonzero(table.moment_ratio > 0) / 2
    was_apart = streak(context, "apart", apart.any()) > 1
    if fell.sum() > 1 or (apart.any() and not was_apart):
        rows = ranked(fell | apart, least / table.second_moment_root)
        yield Problem(
            OPTIMIZER_SETUP.name,
            f"Adam's moments cannot have come from the earlier ones in {by_module(table, fell | apart)}. "
            "Did a resume load them for parameters in another order, or only in part?",
            lasting=False,
            subject="moments",
            tensors=names_of(table, rows),
            grounds="change",
            confirmed_by=signals({"the optimizer's count goes on": steps > 0}),
            measure="second_moment_root",
            value=table.second_moment_root[rows[0]],
            usual=before[rows[0]] or None,
        )


def _batch_norm(context: Context, settings: SetupSettings) -> Iterator[Problem]:
    """Fine-tunes keep a base's statistics on purpose. Those of this run, or none at all, are kept by mistake."""
    table, state = context.table, context.state
    means = named(context, "mean", lambda name: is_buffer(name) and _MEAN.search(name))
    means &= context.watched(settings) & ~context.frozen & ~named(context, "follower", FOLLOWER.search)
    if not means.any():
        return
    counters = named(context, "counter", lambda name: name.endswith("num_batches_tracked"))
    steps = steps_taken(context) or context.evidence.step
    is_own = (table.l2_distance[means] > 0).any() or (steps > 1 and (abs(table.mean[counters] - steps) <= 1).any())
    state["is_own"] = bool(state.get("is_own") or is_own)

    def trains(name: str) -> bool:
        scales = (table.row(_MEAN.sub(part, name)) for part in ("weight", "gamma", "0"))
        return any(row is not None and table.l2_distance[row] > 0 for row in scales)

    still = named_among(table, means & (table.l2_distance == 0), trains)
    if (saves := streak(context, "eval", still.any())) >= settings.updates:
        is_unset = (table.new_norm[still] == 0).all()
        is_whole = not (table.l2_distance[means] > 0).any()
        yield Problem(
            OPTIMIZER_SETUP.name,
            f"BatchNorm's statistics stand still while its weights train: {by_module(table, still)}. "
            "Is model.train() missing, as after an evaluation?",
            subject="batch norm",
            tensors=names_of(table, np.flatnonzero(still)),
            saves_ago=saves if is_unset else context.onset(saves),
            damages=True,
            grounds="change",
            confirmed_by=signals(
                {"they were never set": is_unset, "they followed this run before": state["is_own"] and is_whole}
            ),
            measure="l2_distance",
            value=0,
        )


def _left_out(context: Context, settings: SetupSettings) -> Iterator[Problem]:
    """A part that never moves may be frozen on purpose. These are the cases in which the save shows that it is not."""
    table, facts, rows = context.table, context.evidence.facts, matrices(context, settings)
    moved = context.columns["moved"] = context.column("moved", bool) | (table.l2_distance > 0)
    still, goes_on = rows & ~moved & (table.l2_distance == 0), (moved & context.roles.matrices).any()
    if facts.base and facts.base.paired:  # a tied head or a pooler may be new and unused
        is_used = ~named(context, "unused", re.compile("pooler|emb|lm_head").search)
        context.columns["new"] = np.isnan(table.base_cosine) & is_used
    if not still.any():
        streak(context, "left out", False)
        return
    random, heads = still & is_random(context), context.roles.matrices & named(context, "head", HEAD.search)
    stateless = sum(each.parameters - each.with_state for each in groups_of(context) if each.kind == "adam")
    is_trainers = any(name.endswith("training_args.bin") for name in facts.files)
    # A learner may rest until it has data. One that logs a loss, or steps its schedule, is not resting.
    is_running = (
        facts.loss or facts.scheduler_step or facts.max_steps or (facts.trainer_step and facts.epoch is not None)
    )
    is_at_rest = facts.updates is not None or not is_running or has_rate_sunk(context)
    cases = {
        "It is a head that is still random. Was it added or replaced after the optimizer was made?": (
            named_among(table, random & heads & (table.has_optimizer_state == 0), _OUTERMOST.fullmatch)
            & (goes_on and not (heads & ~random).any())
        ),
        "It is not in the base, so it is still random. Was it frozen with the rest?": (
            random & context.column("new", bool) & goes_on
        ),
        "The Trainer's optimizer holds it, but no gradient has reached it. Look for a detach() or a no_grad block": (
            still
            & (goes_on and is_trainers and stateless >= still.sum() >= settings.cut_off * rows.sum())
            & ~named(context, "expert", re.compile("expert").search)
        ),
        "Nothing else does either. Does the optimizer hold the parameters of another copy of the model?": (
            still & (not (goes_on or is_at_rest or context.can_only_repeat))
        ),
    }
    cause, part = next(((cause, part) for cause, part in cases.items() if part.any()), ("", still))
    if (saves := streak(context, "left out", cause)) >= settings.updates:
        yield Problem(
            OPTIMIZER_SETUP.name,
            f"{by_module(table, part)} has never trained. {cause}",
            subject="left out",
            tensors=names_of(table, np.flatnonzero(part)),
            saves_ago=saves,
            damages=True,
            grounds="change",
            confirmed_by=("it cannot have been frozen on purpose",),
            measure="l2_distance",
            value=0,
        )


OPTIMIZER_SETUP: StreamRule[SetupSettings] = StreamRule(
    name="optimizer_setup",
    settings=SetupSettings,
    evaluate=one_cause(
        "optimizer_setup", _no_gradient, _uncleared, _decay, _shrinking, _moments, _batch_norm, _left_out
    ),
    silenced_by=NO_USABLE_WEIGHTS,
    after=("step_size",),
    has_notes=True,
    summary="The training loop or the optimizer is set up wrongly",
    raised_when="Gradients pile up or are zero, decay outweighs learning, moments are mixed up, BatchNorm is frozen, "
    "or a new head is left out",
    runbook="""
        The finding names the likely slip. Check the loop's order (`model.train()`, `zero_grad()`, `backward()`,
        `step()`), and make the optimizer last, from the final model.
        """,
)
