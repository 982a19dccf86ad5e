"""Rules on what stands still: `stalled`, `not_training` and `frozen_changed`. A part is a tensor or a slice of one."""

import re
from collections import defaultdict
from collections.abc import Iterator, MutableMapping, Sequence
from typing import NamedTuple

import numpy as np

from monitor.diff.names import Role, is_buffer, is_fused_experts
from monitor.diff.results import DiffKind
from monitor.diff.table import DiffTable
from monitor.diff.tensor import Array
from monitor.evidence import OptimizerStatus
from monitor.rules.rule import Problem, RuleSettings, TensorRuleSettings, limit
from monitor.rules.stream.checks import has_rate_sunk
from monitor.rules.stream.context import NO_USABLE_WEIGHTS, Context, StreamRule
from monitor.rules.stream.measures import (
    by_module,
    counted_on,
    is_fine,
    magnitudes,
    median,
    named_among,
    names_of,
    ranked,
)
from monitor.util.text import counted, some_of

_LISTED_SLICES = 64
_MOST_UPDATES = np.iinfo(np.uint16).max
_SAME_NORM = 1e-12
"""Two sums of the same values differ by less, in whatever order they are taken."""


class StallSettings(RuleSettings):
    checkpoints: int = limit(
        3, "How many in a row must have the same weights.", why="A run's last save often repeats the one before.", ge=2
    )
    roundings: float = limit(
        100.0,
        "Updates have faded once the last was below this many rounding steps of float32, or one of a narrower dtype.",
        why="A schedule's end rounds away step by step.",
    )
    far: float = limit(
        4.0, "The score at which a run that has not begun is a warning.", why="A replay buffer fills sooner.", ge=1
    )


def _stalled(context: Context, settings: StallSettings) -> Iterator[Problem]:
    evidence, state, table, trained = context.evidence, context.state, context.table, context.roles.trained
    count, count_before = evidence.facts.updates, state.get("updates")
    state["updates"], repeats = count, evidence.repeats
    moved = table.l2_distance > 0
    if not repeats and evidence.span and trained.any() and (table.l2_distance[trained] == 0).all():
        # BatchNorm's statistics go on although no weight does.
        repeats = state.get("repeats", 0) + 1 if named_among(table, moved, is_buffer).any() else 0
    if not repeats and (moved & trained).any():
        step = np.where(is_fine(table), settings.roundings, 1) * table.rounding * table.old_norm
        state["has_faded"] = bool(np.all((table.l2_distance < step)[moved & trained]))
        state["longest"] = max(state.get("longest", 0), state.get("repeats", 0))
    is_rest = count is not None and count == count_before
    state.update(repeats=repeats, rests=state.get("rests", 0) + is_rest if repeats else 0)
    # Saves between two updates do not count, and a run that has rested and gone on may rest twice as long.
    same, most = repeats - state["rests"] + 1, settings.checkpoints
    if state.get("longest"):
        most = max(most, 2 * (state["longest"] + 1) + 1)
    if same < most or context.can_only_repeat:
        return
    optimizer, cause, far = evidence.facts.optimizer, "", None
    is_unused = optimizer and optimizer.status is OptimizerStatus.CHECKED and not optimizer.elements
    if state.get("has_faded", has_rate_sunk(context)):
        cause = "; the updates had faded below rounding"
    elif "has_faded" not in state and is_unused and not evidence.facts.loss:
        cause, far = "; training seems not to have begun", settings.far
    yield Problem(
        STALLED.name,
        f"{repeats + 1} checkpoints in a row have exactly the same weights{cause}",
        saves_ago=repeats - 1,
        damages=True,
        grounds="suspicion",
        score=same / most,
        far=far,
        confirmed_by=() if cause else ("the updates did not fade out first",),
        measure="saves with the same weights",
        value=same,
        limit=most,
    )


STALLED: StreamRule[StallSettings] = StreamRule(
    name="stalled",
    settings=StallSettings,
    evaluate=_stalled,
    follows_from=("inconsistent_save", "step_size"),
    after=("non_finite", "zeroed", "restarted"),
    has_notes=True,
    summary="The weights have stopped changing",
    raised_when="Three saves have the same weights although updates were due. Note: they had faded below rounding",
    runbook="""
        Look for a rate of zero, a scaler that skips every step, an optimizer on other parameters, or a stale copy
        being saved.
        """,
)

_LORA_B = re.compile(r"lora[._]?(?:b|up|embedding_a)(?![a-z0-9])", re.IGNORECASE)
_EXPERT = re.compile(r"experts?[._/]\d", re.IGNORECASE)
_WARNING, _NOTE = "warning", "note"


class NotTrainingSettings(TensorRuleSettings):
    updates: int = limit(
        3, "How many updates in a row must leave out a part that trained.", why="Rare parts miss one or two.", ge=1
    )
    only_decay: float = limit(
        0.99, "An update is only decay at this cosine against the weights.", why="Any gradient turns it.", lt=1
    )
    mostly_decay: float = limit(
        0.9, "From this cosine on, a part may be coasting on its momentum.", why="That dates the onset.", lt=1
    )
    fading: float = limit(0.1, "So it may below this share of its usual pace.", why="That dates it too.", lt=1)
    least_pace: float = limit(
        0.02, "A part has trained once it moved this share of the others' pace.", why="Rounding noise moves less."
    )
    unused_experts: float = limit(
        0.5, "This share of experts that never trained is a warning.", why="A few may wait for their tokens.", le=1
    )
    cut_off: float = limit(
        0.5, "This share of matrices still as initialised is a warning.", why="Only pretrained ones are frozen.", le=1
    )
    evenness: float = limit(
        1.5, "Under decay no value moves so many times farther than the largest.", why="A row that trains does.", gt=1
    )
    roundings: float = limit(
        4.0, "Stillness counts if the usual move is so many rounding steps.", why="Less may vanish."
    )
    least_elements: int = limit(
        16, "Decay is judged in tensors of so many elements.", why="A few values all shrink by chance."
    )
    expected_changes: float = limit(
        50.0, "It also counts if so many elements should have changed.", why="Otherwise it may be rounding."
    )
    slice_changes: float = limit(
        500.0, "The same for one expert of a stack.", why="Its share of the move is not known."
    )
    most_decay: float = limit(
        0.5, "Decay takes less than this share between two saves.", why="More is a scaling.", le=1
    )
    fresh_reach: float = limit(
        0.95,
        "A matrix is as initialised if it reaches this share of PyTorch's bound,",
        why="So many draws come near it.",
        lt=1,
    )
    fresh_share: float = limit(
        0.34, "and a body if this share of its tensors are.", why="Other initialisations do not show.", lt=1
    )


class _Idleness(NamedTuple):
    """Each array has an entry for each part."""

    updates: Array
    """For how many updates in a row it has not trained."""
    has_trained: Array
    is_long: Array
    usual_pace: Array
    """Its recent move as a share of the others', at most 1."""


class _IdleSlices(NamedTuple):
    """Of one tensor that stacks experts or layers."""

    name: str
    numbers: list[int]
    total: int
    updates: int
    has_trained: bool


def _not_training(context: Context, settings: NotTrainingSettings) -> Iterator[Problem]:
    table, roles = context.table, context.roles
    watched = roles.trained & (table.numel > 0) & ~table.is_kind(DiffKind.REMOVED)
    watched &= context.watched(settings) & ~context.frozen
    judged = roles.trained & ~np.isnan(table.l2_distance) & ~context.explained & (context.span is not None)
    still, decays = judged & (table.l2_distance == 0), judged & _only_decays(table, settings)
    trains, moves = judged & ~still & ~decays, table.l2_distance / table.root_size
    pace = median(moves[trains])
    # If nothing at all moves, that is for `stalled`, unless LoRA's B at zero is the reason.
    idle = (still | decays) if (trains | decays).any() else _lora_b(table, still & (table.new_norm == 0))
    parts = _track(context.columns, idle, trains, moves / pace, table.update_cosine, settings)

    long, warned = watched & parts.is_long, context.column(_WARNING, bool)
    if not (long.any() or table.slices):
        for subject in (_WARNING, _NOTE):
            context.columns[subject], context.state[subject] = long, 0
        return
    never = long & ~parts.has_trained
    is_certain = decays | (still & _would_show(table, parts.usual_pace * pace, settings))
    stopped = long & parts.has_trained & is_certain & (table.numel > 1)  # a lone scale often rests at a clamp
    slices = _idle_slices(context, watched & ~long, trains, settings)
    signals = {
        "a whole module stopped while the rest goes on": _whole_modules(context, stopped),
        "an adapter cannot work without it": _lora_b(table, never & ~context.column(_NOTE, bool)),
        "it is in tensors.trainable": (never | stopped) & context.trainable,
        "the router leaves many experts out": _unused_experts(context, never, trains, parts, settings),
        "most of the model is still as initialised": never & _is_cut_off(context, never, settings),
        "no gradient reaches the model": long & decays & (not trains.any()),
    }
    warned = (long & warned) | np.any([*signals.values()], axis=0)
    warned |= stopped & (warned.any() or any(each.has_trained for each in slices))
    confirmed_by = tuple(words for words, rows in signals.items() if rows.any()) or tuple(signals)[:1]
    grave = [each for each in slices if each.has_trained or _are_unused_experts(each, settings)]
    yield from _idle_problem(context, warned, grave, parts, confirmed_by)
    yield from _idle_problem(context, never & ~warned, [each for each in slices if each not in grave], parts, ())


def _track(
    kept: MutableMapping[str, Array],
    idle: Array,
    trains: Array,
    pace: Array,
    cosine: Array,
    limits: NotTrainingSettings,
) -> _Idleness:
    """Count each part's idle updates in `kept`. A part that is neither idle nor training keeps its count."""
    zeros = np.zeros(len(idle), np.uint16)
    updates, pause = kept.get("idle", zeros).astype(int), kept.get("longest_pause", zeros).astype(int)
    has_trained, usual = kept.get("has_trained", zeros) > 0, kept.get("usual_pace", zeros)
    coasts = cosine < -limits.mostly_decay
    is_fading = trains & has_trained & ((pace < limits.fading * usual) | coasts)
    goes_on = trains & ~is_fading
    # A part that has paused and gone on may pause for twice as long. One jump after a rest is not yet training.
    pause = np.where(goes_on & has_trained, np.maximum(pause, updates), pause)
    has_trained |= goes_on & (updates == 0) & (pace > limits.least_pace) & ~coasts
    updates = np.where(goes_on, 0, np.minimum(updates + (idle | is_fading), _MOST_UPDATES))
    usual = magnitudes(np.where(goes_on, np.minimum(np.maximum(pace, usual / 2), 1), usual))
    needed = np.where(has_trained, np.maximum(limits.updates, 2 * pause + 1), min(limits.updates, 2))
    is_long = (updates >= needed) & (idle | (kept.get("is_long", zeros) > 0))
    kept.update(idle=updates.astype(np.uint16), longest_pause=pause.astype(np.uint16))
    kept.update(has_trained=has_trained, usual_pace=usual, is_long=is_long)
    return _Idleness(updates, has_trained, is_long, usual)


def _only_decays(table: DiffTable, settings: NotTrainingSettings) -> Array:
    is_even = table.max_abs_diff < settings.evenness * table.relative_change * table.old_max_abs
    decays: Array = (
        (table.update_cosine < -settings.only_decay) & is_even & (table.relative_change < settings.most_decay)
    )
    decays &= table.numel >= settings.least_elements
    return decays


def _would_show(table: DiffTable, move: Array, settings: NotTrainingSettings) -> Array:
    """Whether a move of this root mean square would change each tensor, or might be rounded away by its dtype."""
    precision, rms = table.rounding, table.new_norm / table.root_size
    units = move / (precision * rms)
    # Values near zero have finer units, so a tensor of spread values changes in proportion to the move. A norm's
    # weights are all about 1, and stop at once when each single step falls below half a unit.
    is_spread = table.max_abs > 2 * rms
    shows: Array = is_spread & ((units > settings.roundings) | (table.numel * units**2 > settings.expected_changes))
    shows |= is_fine(table) & (units > settings.expected_changes)
    return shows


def _whole_modules(context: Context, stopped: Array) -> Array:
    """The matrices among these rows, and the vectors of whose module nothing else trains."""
    whole: Array = stopped & context.roles.matrices
    if (vectors := stopped & ~whole).any():
        module = re.compile(r"[^./]*$")
        going_on = {module.sub("", name) for name in context.table.names_where(context.roles.trained & ~stopped)}
        whole |= named_among(context.table, vectors, lambda name: module.sub("", name) not in going_on)
    return whole


def _unused_experts(
    context: Context, never: Array, trains: Array, parts: _Idleness, settings: NotTrainingSettings
) -> Array:
    unused = named_among(context.table, never & (parts.updates >= settings.updates), _EXPERT.search)
    used = named_among(context.table, trains & unused.any(), _EXPERT.search).sum()
    # Layers that are frozen as a whole have no expert that trains.
    layers = set(map(_layer_of_expert, context.table.names_where(trains & unused.any())))
    unused = named_among(context.table, unused, lambda name: _layer_of_expert(name) in layers)
    many: Array = unused & (used > 0 and unused.sum() >= settings.unused_experts * (unused.sum() + used))
    return many


def _is_cut_off(context: Context, never: Array, settings: NotTrainingSettings) -> bool:
    """Whether most matrices were given to the optimizer, have had no gradient, and were never trained before either."""
    table, matrices, optimizer = context.table, context.roles.matrices, context.evidence.facts.optimizer
    groups = optimizer.groups if optimizer else ()
    waiting = sum(group.parameters - group.with_state for group in groups if group.with_state)
    if not settings.cut_off * matrices.sum() < (never & matrices).sum() <= waiting:
        return False
    # Norms and biases start as constants, and torch draws a matrix evenly up to one over the root of its inputs.
    reach = table.max_abs * np.sqrt(table.numel / table.row_count)
    is_fresh = table.is_constant | ((reach > settings.fresh_reach) & (reach <= 1))
    return bool((never & is_fresh).sum() > settings.fresh_share * never.sum())


def _layer_of_expert(name: str) -> str:
    return _EXPERT.split(name)[0]


def _are_unused_experts(slices: _IdleSlices, settings: NotTrainingSettings) -> bool:
    is_many = len(slices.numbers) >= settings.unused_experts * slices.total
    return is_many and slices.updates >= settings.updates and is_fused_experts(slices.name)


def _lora_b(table: DiffTable, among: Array) -> Array:
    return named_among(table, among, _LORA_B.search)


def _idle_slices(context: Context, watched: Array, trains: Array, settings: NotTrainingSettings) -> list[_IdleSlices]:
    """The experts or layers that have long been idle inside stacked tensors that train."""
    table = context.table
    stacked = sorted(table.slices.items())
    if not stacked:
        return []
    counts = [len(slices.l2_distance) for _, slices in stacked]
    if counts != context.state.get("expert_counts"):
        context.arrays.clear()
        context.state["expert_counts"] = counts
    starts = np.cumsum([0, *counts[:-1]])
    rows = np.repeat([table.row(name) or 0 for name, _ in stacked], counts)
    distance, norm, cosine = (np.concatenate(column) for column in zip(*(each for _, each in stacked), strict=True))
    idle = (distance == 0) | (cosine < -settings.only_decay)
    # A slice that stands still counts only where the tensor's move is well clear of its rounding.
    units = (table.relative_change / table.rounding)[rows]
    is_clear = table.numel[rows] / np.repeat(counts, counts) * units**2 > settings.slice_changes
    pace = distance / np.repeat(np.maximum.reduceat(distance, starts), counts)
    is_idle = trains[rows] & idle & ((distance > 0) | (norm == 0) | is_clear)
    parts = _track(context.arrays, is_idle, trains[rows] & ~idle, pace, cosine, settings)

    found: defaultdict[tuple[int, bool], list[int]] = defaultdict(list)
    tensor_of = np.repeat(np.arange(len(stacked)), counts)
    for index in np.flatnonzero(parts.is_long & watched[rows]).tolist():
        found[int(tensor_of[index]), bool(parts.has_trained[index])].append(index)
    return [
        _IdleSlices(stacked[at][0], (each - starts[at]).tolist(), counts[at], int(parts.updates[each].max()), trained)
        for (at, trained), each in found.items()
    ]


def _idle_problem(
    context: Context, chosen: Array, slices: Sequence[_IdleSlices], parts: _Idleness, confirmed_by: tuple[str, ...]
) -> Iterator[Problem]:
    table, subject = context.table, _WARNING if confirmed_by else _NOTE
    before, slices_before = context.column(subject, bool), context.state.get(subject, 0)
    slice_count = sum(len(each.numbers) for each in slices)
    context.columns[subject], context.state[subject] = chosen, slice_count
    if not (chosen.any() or slices):
        return
    last = context.last_problem(NOT_TRAINING.name, subject)
    if last and last.is_note != bool(confirmed_by) and slice_count == slices_before and (chosen == before).all():
        yield last
        return
    rows = ranked(chosen, parts.updates)
    updates = max([*parts.updates[rows[:1]].tolist(), *(each.updates for each in slices)])
    has_trained = bool(parts.has_trained[rows].any()) or any(each.has_trained for each in slices)
    since = f"has not trained for {counted(updates, 'save')}" if has_trained else "is not training"
    yield Problem(
        NOT_TRAINING.name,
        f"part of the model {since}; " + "; ".join(_describe(table, chosen, slices)),
        subject=subject,
        worsened=bool((chosen & ~before).any()) or slice_count > slices_before,
        tensors=(*names_of(table, rows), *(each.name for each in slices)),
        saves_ago=updates - has_trained,
        damages=True,
        grounds="change",
        confirmed_by=confirmed_by,
        measure="updates without training",
        value=updates,
    )


def _describe(table: DiffTable, chosen: Array, slices: Sequence[_IdleSlices]) -> Iterator[str]:
    zero, moved = _lora_b(table, chosen & (table.new_norm == 0)), table.l2_distance > 0
    for kind, what in ((zero, "still all zeros"), (~zero & ~moved, "unchanged"), (~zero & moved, "only decaying")):
        if count := np.count_nonzero(chosen & kind):
            yield f"{counted(int(count), 'tensor')} {what}: {by_module(table, chosen & kind)}"
    if slices:
        places = [
            f"{each.name} ({some_of(list(map(str, each.numbers)), _LISTED_SLICES)} of {each.total})" for each in slices
        ]
        what = "experts" if is_fused_experts(slices[0].name) else "layers"
        yield f"{what} unchanged or only decaying in {some_of(places)}"


NOT_TRAINING: StreamRule[NotTrainingSettings] = StreamRule(
    name="not_training",
    settings=NotTrainingSettings,
    evaluate=_not_training,
    silenced_by=NO_USABLE_WEIGHTS,
    follows_from=("inconsistent_save", "step_size", "degenerate_weights", "optimizer_setup"),
    after=("outlier",),
    has_notes=True,
    summary="A part of the model does not train",
    raised_when="A part stops or only decays, or LoRA's B, half the experts or a fresh body never trains. Note: "
    "another never trains",
    runbook="""
        The named parts get no gradient, or it is not applied, although the loss still falls.

        | What you see | Look for |
        |---|---|
        | A module is unchanged | `requires_grad = False`, or a module added after the optimizer |
        | It only decays | `detach()`, `no_grad` or a zero loss weight |
        | LoRA's B is all zeros | An adapter that is off or never called, or other tensors saved than trained |
        | Norm weights stay at 1 | Pure bfloat16; train in float32 |
        | Experts only decay | A collapsed router; check its balancing loss |

        A part that never trained is a note: `tensors.frozen` silences it, and `tensors.trainable` makes it a warning.
        """,
)


class FrozenSettings(TensorRuleSettings):
    updates: int = limit(
        5, "A part that stood still for so many updates has been frozen.", why="Shorter rests are common.", ge=1, le=255
    )


def _frozen_changed(context: Context, settings: FrozenSettings) -> Iterator[Problem]:
    table = context.table
    watched = context.watched(settings) & ~table.is_role(Role.OPTIMIZER)
    moved = watched & (table.l2_distance > 0) & ~table.dtype_changed
    frozen = context.frozen & ~(table.is_integral & (table.numel == 1))
    if frozen.any() or "changed" in context.columns:
        yield from _changed_though_declared(context, frozen, watched, moved)
    if context.span is not None and not context.explained.all() and (moved & context.roles.trained).any():
        yield from _thawed(context, settings, moved & ~frozen)


def _changed_though_declared(context: Context, frozen: Array, watched: Array, moved: Array) -> Iterator[Problem]:
    """The change stays in the weights after the tensor has stopped again, until it has exactly its old norm."""
    table, was_changed, before = context.table, context.column("changed", bool), context.column("norm_before")
    is_restored = was_changed & (abs(table.new_norm - before) <= _SAME_NORM * before) & (moved | context.went_back)
    is_new = frozen & moved & ~was_changed & (not any(problem.new_attempt for problem in context.found))
    changed = is_new | (was_changed & frozen & watched & ~is_restored)
    context.columns.update(changed=changed, norm_before=np.where(is_new, table.old_norm, before * changed))
    last = context.last_problem(FROZEN_CHANGED.name)
    if last and changed.any() and not is_new.any():
        yield last
    elif changed.any():
        rows = ranked(changed, was_changed, table.relative_change)
        yield Problem(
            FROZEN_CHANGED.name,
            f"{counted(len(rows), 'tensor')} in tensors.frozen changed: {by_module(table, changed)}",
            worsened=bool(is_new.any()),
            tensors=names_of(table, rows),
            damages=True,
            grounds="change",
            confirmed_by=("it is in tensors.frozen",),
            measure="relative_change",
            value=table.relative_change[rows[0]],
            limit=0,
        )


def _thawed(context: Context, settings: FrozenSettings, moved: Array) -> Iterator[Problem]:
    table, still = context.table, context.column("still", int)
    # Now and then a few elements of a slow bfloat16 tensor cross a rounding step. That is no thaw.
    is_clear = is_fine(table) | (table.changed_elements > table.numel / 2)
    thawed = moved & context.roles.trained & (still >= settings.updates) & is_clear & ~context.explained
    thawed &= ~context.trainable
    context.columns["still"] = counted_on(still, table.l2_distance == 0)
    if thawed.any():
        rows = ranked(thawed, still)
        yield Problem(
            FROZEN_CHANGED.name,
            f"{counted(len(rows), 'tensor')} that had long stood still began to move: {by_module(table, thawed)}",
            lasting=False,
            subject=_NOTE,
            tensors=names_of(table, rows),
            grounds="change",
            measure="updates without training",
            value=still[rows[0]],
            limit=settings.updates,
        )


FROZEN_CHANGED: StreamRule[FrozenSettings] = StreamRule(
    name="frozen_changed",
    settings=FrozenSettings,
    evaluate=_frozen_changed,
    silenced_by=NO_USABLE_WEIGHTS,
    after=("outlier",),
    has_notes=True,
    summary="A frozen tensor has changed",
    raised_when="A tensor in `tensors.frozen` changes. Note: another moves after five still saves",
    runbook="""
        Look for a resume or wrapper that sets `requires_grad`, and for decay or momentum on a gradient that is only
        zeroed. BatchNorm's statistics change outside `eval()` mode; if intended, list them in
        `rules.frozen_changed.exclude`. It stays open until the old values are back.
        """,
)
