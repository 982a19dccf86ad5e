"""`not_training`: a part of the model stands still, or only decays, while the rest trains.

Parts are tensors, and the single experts of fused expert tensors.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, MutableMapping
from dataclasses import dataclass

import numpy as np
from pydantic import Field

from monitor.diff.results import DiffKind
from monitor.diff.tensor import Array
from monitor.rules.problem import Problem, Severity
from monitor.rules.rule import TensorRuleSettings
from monitor.rules.stream.grouping import by_module
from monitor.rules.stream.measures import median, names_of, root_size, rounding
from monitor.rules.stream.rule import NO_USABLE_WEIGHTS, Context, StreamRule
from monitor.util.text import counted, some_of

_ONLY_DECAY = -0.99
"""The cosine between an update and the weights, below which it is weight decay and nothing else."""
_MIN_DECAY_ELEMENTS = 16
"""A few values that all shrink have that cosine by chance."""
_MIN_PACE = 0.02
"""Below this share of the median move, a tensor gets rounding noise for a gradient, as a bias before a norm does."""
_EXPECTED_CHANGES = 50
_LORA_B = re.compile(r"lora[._]?(?:b|up|embedding_a)(?![a-z0-9])", re.IGNORECASE)


class NotTrainingSettings(TensorRuleSettings):
    updates: int = Field(3, ge=1, description="How many updates in a row must leave out a part that trained before.")


@dataclass(frozen=True, slots=True)
class _Idleness:
    """For each part."""

    updates: Array
    """For how many updates in a row it has not trained."""
    has_trained: Array
    is_long: Array


def evaluate(context: Context, settings: NotTrainingSettings) -> Iterator[Problem]:
    table, evidence = context.table, context.evidence
    watched = table.is_trainable & (table.numel > 0) & context.watched(settings) & ~table.matching(evidence.frozen)
    watched &= ~table.is_kind(DiffKind.REMOVED)
    seen = table.is_trainable & ~np.isnan(table.l2_distance) & ~context.explained & (evidence.span is not None)
    still, decays = seen & (table.l2_distance == 0), seen & _only_decays(context)
    moves = table.l2_distance / root_size(table)
    trains = seen & ~still & ~decays
    pace = median(moves[trains])
    is_zero_b = still & (table.new_norm == 0)
    is_zero_b[is_zero_b] = [_LORA_B.search(name) is not None for name in table.names_where(is_zero_b)]
    # If nothing at all moves, that is for `stalled`. But LoRA's B at zero is the reason why.
    idle = (still | decays) if (trains | decays).any() else is_zero_b
    is_learning = trains & (moves > _MIN_PACE * pace) & ~(table.update_cosine < -0.9)
    parts = _track(context.columns, idle, trains, is_learning, settings)
    is_rounded_away = _is_rounded_away(context, still, trains, moves, pace)

    long = watched & parts.is_long
    meant_to_train = long & table.matching(evidence.trainable)
    if (long != context.column("long", bool)).any():
        is_b = long.copy()
        is_b[long] = [_LORA_B.search(name) is not None for name in table.names_where(long)]
        context.columns.update(long=long, lora_b=is_b)
    meant_to_train |= long & context.column("lora_b", bool)
    stopped = long & parts.has_trained & (table.numel > 1) & ~is_rounded_away
    warned = stopped | (meant_to_train & ~parts.has_trained) | (long & context.column("warned", bool))
    if not trains.any() and decays.any():  # no gradient reaches the model, so nothing was frozen on purpose
        warned |= long & decays
    noted = long & ~warned & ~parts.has_trained

    experts = _idle_experts(context, settings, watched & ~long, seen & ~idle)
    for key, chosen, severity in (("warned", warned, None), ("noted", noted, "info")):
        own = {name: found for name, found in experts.items() if found.has_trained == (severity is None)}
        yield from _problem(context, key, chosen, own, parts, decays, severity)  # type: ignore[arg-type]


def _only_decays(context: Context) -> Array:
    table = context.table
    # Under decay alone the largest value moves most. In a table of which only a few rows train, one of those does.
    is_even = table.max_abs_diff < 1.5 * table.relative_change * table.old_max_abs
    decays: Array = (table.update_cosine < _ONLY_DECAY) & is_even & (table.numel >= _MIN_DECAY_ELEMENTS)
    return decays


def _track(
    kept: MutableMapping[str, Array], idle: Array, trains: Array, is_learning: Array, settings: NotTrainingSettings
) -> _Idleness:
    """Count each part's idle updates. A part that is neither idle nor training keeps its count."""
    zeros = np.zeros(len(idle), np.uint16)
    updates, pause = kept.get("idle", zeros), kept.get("longest_pause", zeros)
    has_trained = kept.get("has_trained", zeros) > 0
    # A part that has paused and gone on, such as a target network, may pause for twice as long.
    pause = np.where(trains & has_trained, np.maximum(pause, updates), pause)
    updates = np.where(trains, 0, np.minimum(updates.astype(int) + idle, 60_000)).astype(np.uint16)
    has_trained |= is_learning
    kept.update(idle=updates, longest_pause=pause, has_trained=has_trained)
    needed = np.where(has_trained, np.maximum(settings.updates, 2 * pause.astype(int) + 1), min(settings.updates, 2))
    return _Idleness(updates, has_trained, updates >= needed)


def _is_rounded_away(context: Context, still: Array, trains: Array, moves: Array, pace: float) -> Array:
    """The tensors whose update, at the pace that the rest has now, could be too small for their dtype."""
    table = context.table
    # Its usual share of the pace. That falls slowly, since momentum fades out after a tensor's last gradient.
    share = context.column("share")
    share = np.where(trains, np.maximum(moves / pace, share / 2), share)
    context.keep_magnitudes(share=share)
    size, precision = root_size(table), rounding(table)
    rms = table.new_norm / size
    is_coarse = precision > 1e-6
    units = np.where(is_coarse, np.minimum(share, 1), 1) * pace / (precision * rms)
    # Values near zero have finer units, so a tensor of spread values changes in proportion. A norm's weights are all
    # about 1, and in pure bfloat16 they stop at once when a single step falls below half a unit.
    is_spread = table.max_abs > 2 * rms
    would_change = ((units > 4) & ~is_coarse) | (is_spread & (table.numel * units**2 > _EXPECTED_CHANGES))
    is_hidden: Array = still & ~would_change & ~((units > 4) & is_spread) & trains.any()
    return is_hidden


@dataclass(frozen=True, slots=True)
class _Experts:
    numbers: list[int]
    of: int
    updates: int
    has_trained: bool


def _idle_experts(
    context: Context, settings: NotTrainingSettings, watched: Array, judged: Array
) -> dict[str, _Experts]:
    table = context.table
    layout = [[name, len(slices.l2_distance)] for name, slices in sorted(table.slices.items())]
    if not layout:
        return {}
    if layout != context.state.get("experts"):
        context.arrays.clear()
        context.state["experts"] = layout
    fused = sorted(table.slices.items())
    counts = [len(slices.l2_distance) for _, slices in fused]
    rows = np.repeat([table.row(name) for name, _ in fused], counts)
    distance, norm, cosine = (np.concatenate(column) for column in zip(*(slices for _, slices in fused), strict=True))
    idle = (distance == 0) | (cosine < _ONLY_DECAY)
    trains = judged[rows] & ~idle
    # An expert that stands still counts only where the moves of its neighbours are clear of the rounding.
    elements = table.numel[rows] / np.repeat(counts, counts)
    units = table.relative_change[rows] / rounding(table)[rows]
    idle &= judged[rows] & ((distance > 0) | (norm == 0) | (elements * units**2 > 10 * _EXPECTED_CHANGES))
    parts = _track(context.arrays, idle, trains, trains & ~(cosine < -0.9), settings)
    numbers = np.concatenate([np.arange(count) for count in counts])
    found: defaultdict[int, list[int]] = defaultdict(list)
    for index in np.flatnonzero(parts.is_long & watched[rows]).tolist():
        found[int(rows[index])].append(index)
    return {
        table.names[row]: _Experts(
            numbers[indices].tolist(),
            len(table.slices[table.names[row]].l2_distance),
            int(parts.updates[indices].max()),
            bool(parts.has_trained[indices].any()),
        )
        for row, indices in found.items()
    }


def _problem(
    context: Context,
    key: str,
    chosen: Array,
    experts: dict[str, _Experts],
    parts: _Idleness,
    decays: Array,
    severity: Severity | None,
) -> Iterator[Problem]:
    table, subject = context.table, "note" if severity else ""
    before, experts_before = context.column(key, bool), context.state.get(key, 0)
    expert_count = sum(len(found.numbers) for found in experts.values())
    context.columns[key], context.state[key] = chosen, expert_count
    if not (chosen.any() or experts):
        return
    last = context.last_problem(RULE.name, subject)
    if last and expert_count == experts_before and (chosen == before).all():
        yield Problem(
            RULE.name, last.message, subject=subject, tensors=last.tensors, severity=severity, damages=not severity
        )
        return
    rows = np.flatnonzero(chosen)
    rows = rows[np.argsort(-parts.updates[rows].astype(int), kind="stable")]
    updates = max([*parts.updates[rows[:1]].tolist(), *(found.updates for found in experts.values())])
    trained = bool(parts.has_trained[rows].any()) or any(found.has_trained for found in experts.values())
    sentences = []
    if (zero := chosen & (table.new_norm == 0)).any():
        sentences.append(f"{counted(zero.sum(), 'tensor')} still all zeros: {by_module(table, zero)}")
    for mask, what in (
        (chosen & ~zero & ~decays, "unchanged"),
        (chosen & ~zero & decays, "changed only by weight decay"),
    ):
        if mask.any():
            sentences.append(f"{counted(mask.sum(), 'tensor')} {what}: {by_module(table, mask)}")
    if experts:
        places = [f"{name} ({some_of(list(map(str, each.numbers)), 8)} of {each.of})" for name, each in experts.items()]
        sentences.append(f"{counted(expert_count, 'expert')} unchanged or only decaying: {some_of(places)}")
    yield Problem(
        RULE.name,
        f"{'stopped training' if trained else 'not trained'} for {updates} saves; " + "; ".join(sentences),
        subject=subject,
        worsened=bool((chosen & ~before).any()) or expert_count > experts_before,
        tensors=(*names_of(table, rows), *experts),
        severity=severity,
        saves_ago=updates - trained,
        damages=not severity,
    )


RULE: StreamRule[NotTrainingSettings] = StreamRule(
    name="not_training",
    settings=NotTrainingSettings,
    evaluate=evaluate,
    silenced_by=NO_USABLE_WEIGHTS,
    after=("outlier",),
    summary="A part of the model does not train",
    raised_when="A tensor or expert stands still, or only decays, while the rest trains. "
    "A note, unless it trained before, is LoRA's B or is in `tensors.trainable`",
    runbook="""
        The named tensors or experts get no gradient, or the optimizer does not apply it. The loss still falls, because
        the rest of the model trains.

        | What you see | Look for |
        |---|---|
        | A module is unchanged | `requires_grad = False`, or an optimizer that was built before the module was added |
        | It only decays | A `detach()`, a `no_grad` block or a loss weight of zero on its path |
        | LoRA's B is all zeros | An adapter that is off or never called, or a save of other tensors than were trained |
        | Norm weights stay at 1 | Training in pure bfloat16, which rounds small steps away. Train in float32 |
        | Experts only decay | A router that has collapsed. Check its balancing loss |
        | An EMA copy is unchanged | Its update is never called, or is rounded away in half precision |

        A part that never trained is only a note, since it may be frozen on purpose. List such parts in `tensors.frozen`
        to silence it, and parts that must train in `tensors.trainable` to get a warning.
        """,
)
