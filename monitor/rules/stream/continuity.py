"""Rules on whether a save continues the last: `rollback`, `restarted` and `structure_changed`.

Earlier saves are usually deleted by then, so they are remembered as sketches: short vectors whose distances
approximate those of the weights.
"""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypedDict

import numpy as np

from monitor.diff.names import is_buffer
from monitor.diff.results import DiffKind
from monitor.diff.table import DiffTable, Form
from monitor.diff.tensor import Array, is_integral, precision
from monitor.evidence import Evidence
from monitor.rules.rule import Problem, RuleSettings, TensorRuleSettings, limit
from monitor.rules.stream.context import NO_USABLE_WEIGHTS, Context, StreamRule
from monitor.rules.stream.measures import FEW, allowance, listed, named_among, names_of
from monitor.util.text import counted, some_of


def _rollback(context: Context, settings: RuleSettings) -> Iterator[Problem]:
    continued = context.last_problem(ROLLBACK.name) is not None
    context.mark_explained(continued)
    if context.evidence.same_as and not context.can_only_repeat:
        context.mark_explained()
        yield Problem(
            ROLLBACK.name,
            f"the weights are exactly those of {context.evidence.same_as}",
            lasting=False,
            continued=continued,
            damages=True,
            grounds="change",
            confirmed_by=("the step has gone on",),
        )


ROLLBACK: StreamRule[RuleSettings] = StreamRule(
    name="rollback",
    settings=RuleSettings,
    evaluate=_rollback,
    after=("non_finite", "zeroed"),
    kind="event",
    summary="The weights went back to an earlier checkpoint's",
    raised_when="The weights equal an older save's",
    runbook="""
        Unless the trainer reloaded its best model, a restart has loaded an old checkpoint and lost the steps since.
        """,
)

RUNS = "runs"
"""The subject of the one finding on a stream whose saves are of several runs, or are separate models."""
_MAX_SKETCHES, _MAX_RUNS, _LISTED_RUNS = 32, 1000, 8
_DISPLACING = ("non_finite", "zeroed", "invalid_tensor", "outlier", "diverging", "update_spike", "rollback")
"""Faults that move the weights off the run's path, so that their end is a jump back."""
_UNITS = r"(?:epochs?|ep|steps?|iter(?:ation)?s?|rounds?|episodes?)"


class RestartSettings(RuleSettings):
    related: float = limit(
        0.8, "A run's saves are closely related from this cosine on.", why="Nearly all healthy updates keep it.", lt=1
    )
    unrelated: float = limit(
        0.3, "In such a run, a cosine below this is another run.", why="Two runs on the same data stay below it.", lt=1
    )
    independent: float = limit(
        0.1, "The same where no close pair came just before.", why="Fast training leaves more in rare saves.", lt=1
    )
    alike: float = limit(0.6, "No single matrix may then be more alike than this.", why="A run keeps its head.", lt=1)
    most_growth: float = limit(
        4.0, "Unrelated weights that are so many times larger are a blow-up.", why="Two runs are of like size.", gt=1
    )
    retained: float = limit(
        0.6, "So are those that still hold this share of the old ones.", why="A large update only buries them.", lt=1
    )
    chance: float = limit(
        3.0, "Chance explains a cosine of so many standard errors.", why="Tiny models have few values."
    )
    sketch_error: float = limit(0.05, "Saves this close in distance are not told apart.", why="A sketch errs by that.")
    drowned: float = limit(
        0.9, "No jump back is sought if this share of the squared norm is bookkeeping.", why="The sketch takes it in."
    )
    nearer: float = limit(
        0.8,
        "An old save counts within this share of the distance to the last.",
        why="That is well beyond the error.",
        lt=1,
    )
    jump: float = limit(1.5, "A jump is so many times the recent updates.", why="An oscillating run's never are.", gt=1)
    far: float = limit(
        3.0, "Far is so many ordinary updates, or saves.", why="A walk does not come back from there by chance.", gt=1
    )
    resume_saves: int = limit(
        2, "A resume may lose so many saves unremarked.", why="The last saves of a killed job are often cut.", ge=0
    )
    agreeing: float = limit(
        0.666,
        "This share of the matrices must be unrelated.",
        why="One table may be new, and two runs' heads alike.",
        gt=0,
        le=1,
    )


class _Save(TypedDict):
    step: int
    number: int
    """Counts the saves, which steps cannot do where they start again."""
    move: float | None
    """The size of an ordinary update at that time."""
    span: float | None


class _Likeness(NamedTuple):
    """Of the matrices that moved, to their last values. Vectors are left out: a norm's are near 1 in every model."""

    cosine: float = math.nan
    highest: float = math.nan
    """Of any one matrix, less what chance gives."""
    chance: float = math.nan
    growth: float = math.nan


def _restarted(context: Context, settings: RestartSettings) -> Iterator[Problem]:
    evidence, state, table = context.evidence, context.state, context.table
    sketch = evidence.weight_sketch
    if sketch is None or not np.isfinite(sketch).all() or evidence.repeats:
        return
    saves: list[_Save] = list(state.get("saves", []))
    sketches = context.arrays.get("sketches", np.zeros((0, len(sketch))))
    distances, likeness = np.linalg.norm(sketches - sketch, axis=1), _likeness(context, settings)
    save = _Save(step=evidence.step, number=saves[-1]["number"] + 1 if saves else 0, move=None, span=None)
    faults = (each for each in context.previous if each.rule in _DISPLACING and not each.is_note)
    displaced = max((each.saves_ago + 1 for each in faults), default=0)
    others, own = (np.nansum(table.new_norm[table.is_trainable & rows] ** 2) for rows in (~context.roles.trained, True))
    is_reshaped = _is_reshaped(context) or context.roles.is_merge
    is_comparable = not is_reshaped and others < settings.drowned * own

    nearest = _earlier_save(context, settings, saves, distances) if is_comparable else None
    why = _why_other_run(context, settings, saves, distances, likeness, displaced) if saves else None
    # Small new weights are nearer to an early save than to the last by their size alone.
    if nearest is not None and (not why or distances[nearest] < distances[-1] / settings.far):
        yield from _went_back(context, settings, saves, nearest, displaced)
        context.mark_explained()
        # After a single old save the run may go on from where it was, so a rollback forgets nothing.
        kept = len(saves) if context.went_back else nearest + 1
        save["move"], save["span"] = saves[nearest + 1]["move"], saves[nearest + 1]["span"]
        saves, sketches = saves[:kept], sketches[:kept]
    elif why:
        yield _other_run(context, settings, saves, sketch, sketches[-1], why, likeness)
        context.remarks.is_other_run = True
        saves, sketches, likeness = [], sketches[:0], _Likeness()
        state["cosine"] = None
    elif is_reshaped:
        saves, sketches = [], sketches[:0]
    elif saves and not context.explained.all():
        # While a fault lasts, the ordinary update is the one from before it.
        save["move"] = saves[-1]["move"] if displaced else float(distances[-1])
        save["span"] = saves[-1]["span"] if displaced else evidence.span
    if likeness.cosine > settings.unrelated + likeness.chance and not state.get("is_run"):
        # Models of a sweep that share a seed are related too, so one such pair outweighs only two separate ones.
        state["pairs"] = state.get("pairs", 0) + 1
        state["is_run"] = 2 * state["pairs"] >= len(state.get("begins", ())) - 1
        if state["is_run"] and state.get("begins"):
            yield _several_runs(context, revises=True)
    if not (displaced or math.isnan(likeness.cosine)):
        state["cosine"] = likeness.cosine
    state["writer"] = [*state.get("writer", [])[-1:], [evidence.facts.run_id, evidence.facts.max_steps]]
    state["saves"], context.arrays["sketches"] = _thinned([*saves, save], np.vstack([sketches, sketch]))


def _is_reshaped(context: Context) -> bool:
    return not context.is_first and bool(np.any(context.roles.trained & np.isnan(context.table.l2_distance)))


def _likeness(context: Context, settings: RestartSettings) -> _Likeness:
    table = context.table
    moved = context.roles.trained & (table.l2_distance > 0) & (table.numel > 1) & ~np.isnan(table.cosine_similarity)
    chosen = moved & context.roles.matrices if context.roles.matrices.any() else moved
    if not chosen.any():
        return _Likeness()
    old, new, cosines = table.old_norm[chosen], table.new_norm[chosen], table.cosine_similarity[chosen]
    cosine, sizes = np.sort(abs(cosines))[math.ceil(settings.agreeing * len(cosines)) - 1], table.numel[chosen]
    figures = cosine, np.max(cosines - settings.chance / np.sqrt(sizes)), settings.chance / np.sqrt(sizes.sum())
    return _Likeness(*map(float, (*figures, np.linalg.norm(new) / np.linalg.norm(old))))


def _earlier_save(context: Context, settings: RestartSettings, saves: list[_Save], distances: Array) -> int | None:
    """The index of the save that the weights have jumped back to."""
    if len(saves) < FEW:
        return None
    nearest = int(np.flatnonzero(distances[:-1] <= (1 + settings.sketch_error) * distances[:-1].min())[-1])
    last, step, span = saves[-1], context.evidence.step, context.evidence.span
    if distances[nearest] >= settings.nearer * distances[-1]:
        return None
    stretch = span / last["span"] if span and last["span"] and step >= last["step"] else 1
    moves = [save["move"] for save in saves[-context.baseline.settings.witness_saves :] if save["move"]]
    is_much_nearer = distances[nearest] < distances[-1] / settings.far
    if not is_much_nearer and len(saves) <= settings.far and step >= last["step"]:
        return None  # so few updates do not show how far the run swings
    least = (1 if is_much_nearer else settings.jump) * max(moves, default=math.inf) * allowance(stretch)
    is_far_back = is_much_nearer and last["number"] - saves[nearest]["number"] >= settings.far
    return nearest if distances[-1] > least or (is_far_back and step < last["step"]) else None


def _went_back(
    context: Context, settings: RestartSettings, saves: list[_Save], nearest: int, displaced: int
) -> Iterator[Problem]:
    """A jump back is no fault if it loses little, or only the `displaced` saves that held another fault."""
    step, old, last = context.evidence.step, saves[nearest], saves[-1]
    lost, is_resume = last["number"] - old["number"], saves[0]["step"] < step < last["step"]
    was_damaged = any(problem.damages for problem in context.previous)
    if context.went_back or (is_resume and lost <= settings.resume_saves and not was_damaged):
        return  # `rollback` reports the former
    if is_resume and (was_damaged or lost <= old["number"]):
        what, signals = "has resumed from an earlier checkpoint", []
    elif lost > displaced + 1 or (lost > displaced and step < last["step"]):
        what = "has started again" if nearest == 0 else "goes on from an old checkpoint"
        signals = ["most of the run is lost" if step < last["step"] else "the step has gone on"]
    else:
        return
    yield Problem(
        RESTARTED.name,
        f"the run {what}: the weights are nearer to those of step {old['step']} than to the last checkpoint's "
        f"(step {last['step']})",
        lasting=False,
        damages=True,
        new_attempt=True,
        grounds="change",
        confirmed_by=tuple(signals),
        measure="saves lost",
        value=lost,
    )


def _why_other_run(
    context: Context, settings: RestartSettings, saves: list[_Save], distances: Array, like: _Likeness, displaced: int
) -> str | None:
    evidence, state, last = context.evidence, context.state, saves[-1]
    has_several = bool(state.get("begins"))
    if (context.went_back and not has_several) or context.roles.is_merge or context.last_problem("zeroed", "empty"):
        return None
    if has_several and not state.get("is_run") and not (like.cosine > settings.related and not _is_reshaped(context)):
        return "it is one more separate model"
    moves = [save["move"] for save in saves if save["move"]]
    is_far_from_all = bool(moves) and distances.min() > settings.far * max(moves[-FEW:])
    stretch = max(evidence.span / last["span"], 1) if evidence.span and last["span"] else 1
    if (state["cosine"] ** stretch > settings.related) if state.get("cosine") else has_several:
        is_unrelated = like.cosine < settings.unrelated
    else:
        is_unrelated = like.cosine < max(settings.independent, like.chance) and like.highest < settings.alike
        is_unrelated &= like.growth > 1 / settings.most_growth and (state.get("cosine") or 1) > settings.unrelated
    retained = (like.cosine + like.chance / settings.chance) * like.growth
    is_unrelated &= like.growth < settings.most_growth and retained < settings.retained
    # Sound weights are unrelated to damaged ones too, so after a fault the earlier saves must agree.
    if is_unrelated and (is_far_from_all or not displaced):
        return f"the weights are unrelated to the last checkpoint's (cosine {like.cosine:.2f})"
    if not like.cosine > settings.unrelated and _is_other_model(context):
        return "the tensors are those of another model"
    # When the step goes back, the diff is against an earlier step or nothing, so only the sketches show the jump.
    if (
        evidence.step < last["step"]
        and is_far_from_all
        and (context.table.overall.l2_distance or 0) < distances[-1] / 2
    ):
        return "the weights are far from those of every earlier save"
    # Runs from one seed are related. A resume changes what the files say of their job too, but the weights go on.
    writers, writer = state.get("writer", []), [evidence.facts.run_id, evidence.facts.max_steps]
    is_other_writer = len(writers) == 2 and writers[0] == writers[1] != writer and any(writer) and any(writers[1])
    if is_other_writer and context.span and not displaced:
        peak = np.linalg.norm(context.baseline.peak_update(context.span))
        if 0 < settings.jump * peak < np.linalg.norm(np.nan_to_num(context.table.l2_distance[context.roles.trained])):
            return "another job wrote this save, and its weights do not go on from the last"
    return None


def _is_other_model(context: Context) -> bool:
    """Most matrices have no partner in the last save. In a run, that may also be a renaming or an emptying."""
    table = context.table
    matrices = table.per_form(lambda form: len(form.new_shape or form.old_shape or ()) > 1, bool)
    matrices &= table.is_trainable & ~context.roles.bookkeeping
    old, new = (matrices & ~table.is_kind(kind) for kind in (DiffKind.ADDED, DiffKind.REMOVED))
    paired = matrices & ~np.isnan(table.l2_distance)
    if table.is_unread.any() or not (old.any() and new.any()) or paired.sum() > min(old.sum(), new.sum()) / 2:
        return False
    if np.any(paired & (table.l2_distance == 0)) or table.per_form(_has_empty_side, bool)[matrices].any():
        return False
    is_renamed = _shapes(table, old, "old_shape") == _shapes(table, new, "new_shape")
    return not (is_renamed and (context.state.get("is_run") or _counts_training(context.evidence)))


def _other_run(
    context: Context,
    settings: RestartSettings,
    saves: list[_Save],
    sketch: Array,
    last: Array,
    why: str,
    like: _Likeness,
) -> Problem:
    """A run that starts again at an earlier step is an event of its own. All other runs of a stream share a finding."""
    evidence, state = context.evidence, context.state
    if evidence.step < saves[-1]["step"] and state.get("is_run"):
        return Problem(
            RESTARTED.name,
            f"the run has started again: the step has gone back from {saves[-1]['step']}, and {why}",
            lasting=False,
            damages=True,
            new_attempt=True,
            grounds="change",
            confirmed_by=("the step has gone back",),
        )
    # The steps of several runs may interleave, so the last sketch of each is kept, to know it again.
    ends = context.arrays.get("ends", np.zeros((0, len(last))))
    distances = np.linalg.norm(np.vstack([ends, last]) - sketch, axis=1)
    if_unrelated = np.hypot(np.linalg.norm(ends, axis=1), np.linalg.norm(sketch))
    is_known = distances[:-1] < settings.nearer * np.minimum(distances[-1], if_unrelated)
    is_known &= distances[:-1] == distances.min()
    context.arrays["ends"] = np.vstack([ends[~is_known], last])[-_MAX_SKETCHES:]
    revises, begins = bool(state.get("begins")), state.get("begins") or [saves[0]["step"]]
    state["begins"] = begins if is_known.any() else [*begins, evidence.step][:_MAX_RUNS]
    state["is_run"] = bool(state.get("is_run") or _counts_training(evidence))
    state.setdefault("why", [why, None if math.isnan(like.cosine) else like.cosine])
    return _several_runs(context, revises)


def _several_runs(context: Context, revises: bool) -> Problem:
    begins, is_run, (why, cosine) = (context.state[key] for key in ("begins", "is_run", "why"))
    steps = some_of([str(step) for step in begins], _LISTED_RUNS)
    message = (
        f"the saves are of {len(begins):,} different runs, which begin at steps {steps}; each is judged on its own"
    )
    sweep = "the files are separate models, as in a sweep, so they are not judged as a run"
    return Problem(
        RESTARTED.name,
        f"{why}: {message if is_run else sweep}",
        lasting=False,
        subject=RUNS,
        damages=not revises,
        new_attempt=begins[-1] == context.evidence.step,
        grounds="change",
        confirmed_by=("the number counts a run's training",) if is_run else (),
        measure="cosine_similarity",
        value=cosine,
        revises=revises,
        begins=tuple(begins),
    )


def _counts_training(evidence: Evidence) -> bool:
    """Whether the save's number is its step or epoch, by what it holds or is called. A sweep's is a seed or a size."""
    facts, step = evidence.facts, evidence.step
    if any(count is not None and abs(count - step) <= 1 for count in (facts.trainer_step, facts.epoch)):
        return True
    counter = re.compile(rf"(?<![a-z]){_UNITS}[-_=. ]?0*{step}(?!\d)|(?<!\d)0*{step}[-_]steps", re.IGNORECASE)
    return any(map(counter.search, facts.files))


def _thinned(saves: list[_Save], sketches: Array) -> tuple[list[_Save], Array]:
    """Drop the save that leaves the smallest gap for its distance from the run's start or end, whichever is nearer."""
    if len(saves) <= _MAX_SKETCHES:
        return saves, sketches
    numbers = np.array([save["number"] for save in saves])
    from_an_end = np.minimum(numbers - numbers[0], numbers[-1] - numbers)[1:-1]
    drop = 1 + int(((numbers[2:] - numbers[:-2]) / from_an_end).argmin())
    return saves[:drop] + saves[drop + 1 :], np.delete(sketches, drop, axis=0)


RESTARTED: StreamRule[RestartSettings] = StreamRule(
    name="restarted",
    settings=RestartSettings,
    evaluate=_restarted,
    silenced_by=NO_USABLE_WEIGHTS,
    after=("rollback",),
    kind="event",
    has_notes=True,
    summary="The run went on from earlier or unrelated weights",
    raised_when="The weights return to a much earlier save, or several runs share the folder. Note: a resume or sweep",
    runbook="""
        If several runs share the folder, separate them; the finding says where each begins. If a requeued job did not
        resume, stop it before it overwrites earlier saves, check `resume_from_checkpoint` or `ckpt_path`, and resume.
        `ckptmon history` keeps the attempts apart.
        """,
)


def _structure_changed(context: Context, settings: TensorRuleSettings) -> Iterator[Problem]:
    table, evidence, roles = context.table, context.evidence, context.roles
    if not (table.dtype_changed | ~table.is_kind(DiffKind.VALUE_CHANGED, DiffKind.UNCHANGED)).any():
        return
    follows_empty = context.last_problem("zeroed", "empty") is not None
    if not evidence.has_base or (not evidence.is_client and (follows_empty or table.is_kind(DiffKind.ADDED).all())):
        return
    watched = context.watched(settings)
    if not evidence.is_client:  # a client's counters and statistics are averaged with the rest
        watched &= ~roles.bookkeeping | named_among(table, roles.bookkeeping & np.isnan(table.l2_distance), is_buffer)
    removed, added, reshaped = (
        watched & table.is_kind(kind) for kind in (DiffKind.REMOVED, DiffKind.ADDED, DiffKind.SHAPE_CHANGED)
    )
    if any(problem.rule == "invalid_tensor" for problem in (*context.found, *context.previous)):
        reshaped &= ~table.per_form(_has_empty_side, bool)
    retyped = watched & _retyped(table, evidence.is_client)

    def with_form(describe: Callable[[Form], str]) -> Callable[[int], str]:
        return lambda row: table.names[row] + describe(table.forms[table.form[row]])

    changes = {
        "removed": (removed, with_form(lambda _: "")),
        "added": (added, with_form(lambda _: "")),
        "reshaped": (reshaped, with_form(lambda f: f" ({list(f.old_shape or ())} to {list(f.new_shape or ())})")),
        "retyped": (retyped, with_form(lambda form: f" ({form.old_dtype} to {form.new_dtype})")),
    }
    rows = {verb: np.flatnonzero(mask) for verb, (mask, _) in changes.items() if mask.any()}
    if not rows:
        return
    parts = [f"{counted(len(each), 'tensor')} {verb}: {listed(each, changes[verb][1])}" for verb, each in rows.items()]
    if removed.any() and added.any():
        from monitor.diff.hints import rename_hint  # few runs need it, and it is slow to load

        sides = removed, added, watched & ~removed & ~added
        if hint := rename_hint(*map(table.names_where, sides)):
            parts.append(hint.rstrip("."))
    context.mark_explained()
    # Tensors that are added, grow, or come back under a wrapper's name take nothing away from the run.
    known = roles.trained | roles.copy | roles.bookkeeping | roles.named
    is_replaced = _shapes(table, removed & known, "old_shape") <= _shapes(table, added, "new_shape")
    signals = {
        "it differs from the global model": evidence.is_client,
        "weights are gone": not is_replaced or not np.any(watched & ~removed & ~added),
        "a shape has shrunk": np.any(reshaped & known & ~table.per_form(_has_grown, bool)),
        "precision was lost": np.any(retyped & known & table.per_form(_is_coarser, bool)),
    }
    yield Problem(
        STRUCTURE_CHANGED.name,
        "; ".join(parts),
        lasting=evidence.is_client,  # a client is compared with the global model each round, so its difference lasts
        tensors=names_of(table, np.concatenate(list(rows.values()))),
        damages=True,
        grounds="change",
        confirmed_by=tuple(words for words, holds in signals.items() if holds),
        measure="tensors changed",
        value=sum(map(len, rows.values())),
    )


def _shapes(table: DiffTable, rows: Array, side: str) -> Counter[tuple[int, ...]]:
    return Counter(getattr(table.forms[form], side) for form in table.form[rows].tolist())


def _has_empty_side(form: Form) -> bool:
    return 0 in (*(form.old_shape or ()), *(form.new_shape or ()))


def _has_grown(form: Form) -> bool:
    old, new = form.old_shape or (), form.new_shape or ()
    return len(old) == len(new) and all(before <= after for before, after in zip(old, new, strict=True))


def _is_coarser(form: Form) -> bool:
    return precision(form.new_dtype) > max(precision(form.old_dtype), precision("float32"))


def _retyped(table: DiffTable, is_client: bool) -> Array:
    """Averaging turns integer counters into floats, and often all else into float64. Neither counts."""
    retyped = table.dtype_changed & ~table.per_form(lambda f: is_client and f.old_dtype == "float64", bool)
    crosses = retyped & table.per_form(lambda f: is_integral(f.old_dtype or "") != is_integral(f.new_dtype or ""), bool)
    counts: Array = retyped & ~(crosses & (table.numel == 1)) & ~named_among(table, crosses, is_buffer)
    return counts


STRUCTURE_CHANGED: StreamRule[TensorRuleSettings] = StreamRule(
    name="structure_changed",
    settings=TensorRuleSettings,
    evaluate=_structure_changed,
    silenced_by=("zeroed:empty",),
    after=("invalid_tensor", "restarted"),
    judges_clients=True,
    kind="event",
    has_notes=True,
    summary="Tensors were added, removed, reshaped or retyped",
    raised_when="Weights are removed, shrink or lose precision. Note: they are added or grow",
    runbook="""
        Unless you resized, merged or cast the model, look for a save that omits parts, or a client with another
        model. For renamed tensors, set `tensors.remap`.
        """,
)
