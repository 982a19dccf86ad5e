"""What a rule about one stream's saves is given, each tensor's role among it, and how such a rule is declared.

The optimizer's state, the values and how they have changed say more of a role than a name does. Only a trained
parameter raises a suspicion or counts in the run's norm. Any tensor can prove damage.
"""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from monitor.diff.names import FOLLOWER, Role
from monitor.diff.results import DiffKind
from monitor.diff.table import DiffTable
from monitor.diff.tensor import Array
from monitor.evidence import Evidence
from monitor.rules.rule import Problem, Rule, SettingsT, TensorRuleSettings, limit
from monitor.rules.stream.baseline import Baseline, figures_of
from monitor.rules.stream.measures import FINE, magnitudes, median
from monitor.rules.stream.state import RuleState
from monitor.util.setting_types import Section

_END = r"(?::0|/\.ATTRIBUTES/VARIABLE_VALUE)?$"
_NAMES = {
    "named": re.compile(
        r"(?:^|[./_])(?:weights?|bias(?:es)?|kernel|embeddings?|gamma|beta|[wb]\d*)(?:_[gv]|_orig|_[ih]h\w*|_\d+)?"
        + _END
    ),
    "numbered": re.compile(r"(?:/vars/\d+|^(?:arr_)?[\d.]+)" + _END),
    "follower": FOLLOWER,
    "adapter": re.compile(r"lora", re.I),
}
_FLAGS = (*_NAMES, "seen", "tally", "mask", "held", "unheld", "copy")


class CommonSettings(Section):
    """The limits that several rules go by."""

    near: float = limit(
        1.5, "Within this factor, a value or a norm is near an earlier one.", why="Healthy ones drift so.", gt=1
    )
    least_move: float = limit(
        1e-4, "A tensor that moves by a smaller share hardly moves.", why="No run learns at that pace.", lt=1
    )
    least_elements: int = limit(
        256, "Smaller matrices say nothing of the network.", why="Their statistics are chance.", ge=1
    )
    grace: int = limit(
        2, "A suspicion stays open while it is absent for so many saves.", why="It may hover at its limit.", ge=0
    )
    sum_size: float = limit(
        100.0, "A tensor that begins with this root mean square is a running sum,", why="No weights begin so large."
    )
    sum_alone: float = limit(0.99, "unless one value has this share of its norm.", why="That is an outlier.", lt=1)
    renewed: float = limit(
        0.5, "An adapter was made anew if its cosine to its last values is lower.", why="Training turns it less.", lt=1
    )
    uniform_least: float = limit(
        1.5,
        "A matrix is as it was drawn if its largest value is from so many deviations,",
        why="Signs alone give 1.",
        gt=1,
    )
    uniform_most: float = limit(
        1.82, "up to so many,", why="Uniform values reach 1.73, and a little training passes this.", gt=1
    )
    drawn_error: float = limit(
        0.02, "or if its deviation is within this share of a customary one.", why="Training soon moves it more.", lt=1
    )
    drawn_share: float = limit(
        0.7, "A model is untrained if this share of its matrices are so,", why="A few are drawn otherwise.", lt=1
    )
    plain_spread: float = limit(
        0.003, "or if its norms' weights are within this of 1,", why="They start at exactly 1.", lt=1
    )
    plain_bias: float = limit(0.01, "and its biases within this of 0.", why="They start at exactly 0.", lt=1)


@dataclass(frozen=True, slots=True)
class Roles:
    """Masks over a table's rows. A tensor that is in none of the first three is unknown."""

    trained: Array
    """Parameters, frozen ones too."""
    copy: Array
    """Averages and target networks."""
    bookkeeping: Array
    """Running statistics, sums, counters, masks, logged arrays and optimizer state."""
    matrices: Array
    """The trained tensors of two or more axes."""
    named: Array
    """Named as parameters are, or only numbered."""
    adapter: Array
    """Parts of a low-rank adapter."""
    is_merge: bool
    """In this update the adapters went into their base and started again, so its moves are not training."""


def roles_of(table: DiffTable, kept: RuleState, declared: Array, limits: CommonSettings) -> tuple[Roles, RuleState]:
    """The roles, and what to keep for the next save. The user has `declared` some rows to be parameters."""
    unset = np.zeros(len(table), bool)
    flags = {key: kept.columns.get(key, unset).astype(bool) for key in _FLAGS}
    is_new, is_matrix = ~flags["seen"], table.rank > 1
    if is_new.any():
        for key, pattern in _NAMES.items():
            flags[key][is_new] = table.is_named(pattern.search)[is_new]
    named = flags["named"] | flags["numbered"]
    flags["seen"][:] = True
    flags["held"] |= table.has_optimizer_state == 1
    flags["copy"] |= _is_copy(table, flags["follower"])
    if not named.all():
        flags["tally"] |= ~named & (
            (is_new & _is_sum(table, limits)) | (table.is_kind(DiffKind.SHAPE_CHANGED) & named.any())
        )
    stays_mask = flags["mask"] & (table.is_kind(DiffKind.REMOVED) | table.is_constant)
    may_be_mask = is_new | ~named | flags["mask"]
    flags["mask"] = stays_mask | (_is_mask(table, named) & may_be_mask) if may_be_mask.any() else stays_mask

    is_sure = table.is_trainable & (declared | flags["held"])
    bookkeeping = ~is_sure & (~table.is_role(Role.WEIGHT) | flags["tally"] | flags["mask"])
    copy = table.is_trainable & flags["copy"] & ~is_sure & ~bookkeeping
    possible = table.is_trainable & ~bookkeeping & ~copy
    # A numbered vector may be a running statistic. Where the optimizer says what it trains, a matrix needs a name.
    is_likely = flags["named"] | (is_matrix & (flags["numbered"] | ~(table.has_optimizer_state == 0)))
    trained = is_sure | (possible & is_likely & ~flags["unheld"])
    if not trained.any():
        trained = possible
    is_merge = _is_merge(table, flags["adapter"] & is_matrix, ~flags["adapter"] & is_matrix & possible, limits.renewed)
    # What keeps moving although the optimizer does not hold it, such as a codebook, is no parameter from now on.
    moves_alone = (table.has_optimizer_state == 0) & (table.l2_distance > 0) & (flags["held"].any() and not is_merge)
    flags["unheld"] = moves_alone | (flags["unheld"] & (table.has_optimizer_state != 0))
    roles = Roles(trained, copy, bookkeeping, trained & is_matrix, named, flags["adapter"], is_merge)
    return roles, RuleState(columns=flags)


def _is_sum(table: DiffTable, limits: CommonSettings) -> Array:
    """A count, or large throughout. A single large value among others is an outlier."""
    is_large = (table.new_norm > limits.sum_size * table.root_size) & (
        table.max_abs < limits.sum_alone * table.new_norm
    )
    is_sum: Array = is_large | table.is_count
    return is_sum


def _is_mask(table: DiffTable, named: Array) -> Array:
    """Zeros and ones, a fill value of one or infinity, or one of the unit vectors that a spectral norm iterates."""
    is_fill = ~named & ~(table.std > 0) & ((table.inf_elements > 0) | ((table.mean == 1) & (table.rank > 1)))
    is_unit = (table.rank == 1) & (abs(table.new_norm - 1) < FINE) & (table.std > 0)
    is_mask: Array = table.is_binary | is_fill | is_unit
    return is_mask


def _is_copy(table: DiffTable, is_follower: Array) -> Array:
    """It has the values that another tensor has just left, or is named as a follower and has one to follow."""
    lags: Array = (table.l2_distance == 0) & (table.rank > 0) & ~table.is_constant
    if lags.any():
        moved = table.is_trainable & (table.l2_distance > 0) & (table.old_norm > table.old_max_abs)
        now, before = table.new_norm + 1j * table.max_abs, table.old_norm + 1j * table.old_max_abs
        lags[lags] = np.isin(now[lags], before[moved & (now != before)])
    if is_follower.any():
        lags |= is_follower & np.isin(table.numel, table.numel[table.is_trainable & ~is_follower])
    return lags


def _is_merge(table: DiffTable, adapters: Array, base: Array, alike: float) -> bool:
    renewed, moved = adapters & (table.l2_distance > 0) & ~(table.cosine_similarity > alike), table.l2_distance > 0
    if not renewed.any() or renewed.sum() < adapters.sum() / 2 or (base & moved).sum() < adapters.sum() / 2:
        return False
    return median(table.cosine_similarity[base & moved]) > alike


@dataclass(slots=True)
class Remarks:
    """What the rules tell one another, and the baseline, about a save."""

    explained: Array
    observed: dict[str, float] = field(default_factory=dict)
    is_spike: bool = False
    is_other_run: bool = False
    """It does not continue the last save, so it is judged again as the first of its run."""


@dataclass(frozen=True, slots=True, eq=False)
class Context:
    """What one rule sees. `state`, `columns` and `arrays` are its own copies, and what it leaves in them is kept."""

    evidence: Evidence
    roles: Roles
    baseline: Baseline
    common: CommonSettings
    frozen: Array
    """The rows in `tensors.frozen`."""
    trainable: Array
    """The rows in `tensors.trainable`."""
    previous: Sequence[Problem]
    """What all rules found in the last checkpoint."""
    remarks: Remarks
    found: Sequence[Problem] = ()
    """What the rules before this one found in this checkpoint."""
    state: dict[str, Any] = field(default_factory=dict)
    """JSON values."""
    columns: dict[str, Array] = field(default_factory=dict)
    """Arrays whose last axis follows the table's rows, as tensors come and go. Replace them, never change them."""
    arrays: dict[str, Array] = field(default_factory=dict)

    @property
    def table(self) -> DiffTable:
        return self.evidence.table

    @property
    def is_first(self) -> bool:
        """It was compared with no earlier save of its run."""
        return not self.evidence.has_base

    @property
    def span(self) -> float | None:
        """How much training the update covers."""
        return self.baseline.span_of(self.evidence.span)

    @property
    def explained(self) -> Array:
        """Rows whose move is not training, such as a tensor that was zeroed."""
        return self.remarks.explained

    def mark_explained(self, rows: Array | bool = True) -> None:
        """Later rules, and the baseline, leave out the move of these rows."""
        self.remarks.explained = self.remarks.explained | rows

    def observe(self, name: str, value: float) -> None:
        """Give the baseline a figure of this save. It learns it unless the save is damaged."""
        self.remarks.observed[name] = value

    def harm(self) -> tuple[str, ...]:
        """Second signals from the log and the optimizer, for a problem's `confirmed_by`."""
        return self.baseline.harm(figures_of(self.evidence.facts))

    def with_harm(self, own: Mapping[str, object]) -> tuple[str, ...]:
        """Those of a rule's own second signals that hold, and then `harm`."""
        return (*signals(own), *self.harm())

    def onset(self, updates: int) -> int:
        """The `saves_ago` of a fault that so many updates in a row have shown.

        If all of the run's updates have, nothing clears its first save, and the fault was there from the start.
        """
        return int(updates) - 1 + (int(updates) == self.evidence.serial - 1)

    def column(self, key: str, dtype: DTypeLike = np.float64) -> Array:
        """A copy of a kept column, or zeros."""
        return self.columns[key].astype(dtype) if key in self.columns else np.zeros(len(self.table), dtype)

    def keep_magnitudes(self, **columns: Array) -> None:
        """Keep columns for which two or three significant digits are enough."""
        self.columns.update((key, magnitudes(column)) for key, column in columns.items())

    def watched(self, settings: TensorRuleSettings) -> Array:
        return ~self.table.matching(settings.exclude)

    def last_problem(self, rule: str, subject: str = "") -> Problem | None:
        """What the rule found in the last checkpoint, ready to be reported again."""
        same = (each for each in self.previous if (each.rule, each.subject) == (rule, subject))
        return next((replace(each, worsened=False) for each in same), None)

    def last_warning(self, rule: str, subject: str = "") -> Problem | None:
        """The same, unless it was a note. One that is only reported again would never become a warning."""
        last = self.last_problem(rule, subject)
        return None if last is None or last.is_note else last

    def has_found(self, *keys: str) -> bool:
        """Whether an earlier rule has raised a warning, given as `rule` or `rule:subject`."""
        warnings = (each for each in self.found if not each.is_note)
        return any(each.rule in keys or f"{each.rule}:{each.subject}" in keys for each in warnings)

    def forget(self) -> None:
        """Drop all that this rule has kept."""
        for kept in (self.state, self.columns, self.arrays):
            kept.clear()

    @property
    def has_started_again(self) -> bool:
        """The run has lost its progress, so what was usual in it no longer is."""
        return any(problem.new_attempt and problem.damages for problem in self.found)

    @property
    def can_only_repeat(self) -> bool:
        """The weights were reported as NaN or as all zeros, which explains why they were seen before."""
        return self.has_found("non_finite:nan") or (self.has_found("zeroed") and not (self.table.new_norm > 0).any())

    @property
    def went_back(self) -> bool:
        """The run goes on from other weights than the last checkpoint's."""
        return any(problem.new_attempt or problem.rule == "rollback" for problem in self.found)


def signals(holding: Mapping[str, object]) -> tuple[str, ...]:
    """The words of those that hold, for a problem's `confirmed_by`."""
    return tuple(words for words, holds in holding.items() if holds)


@dataclass(frozen=True, kw_only=True, eq=False)
class StreamRule(Rule[SettingsT]):
    evaluate: Callable[[Context, SettingsT], Iterable[Problem]]
    silenced_by: tuple[str, ...] = ()
    """Warnings, as `rule` or `rule:subject`, during which this rule is not evaluated. Its damage stays open."""
    follows_from: tuple[str, ...] = ()
    """Rules whose lasting warning, once it is open, is the likely cause. What this rule then newly finds is a note."""
    after: tuple[str, ...] = ()
    """Other rules that must be evaluated first, because it reads what they found or explained."""
    state_version: int = 1
    """Raise it when the state's keys change their meaning. State of another version is dropped."""
    judges_clients: bool = False
    """Whether it applies to a federation's clients too, which are compared with the global model."""


NO_USABLE_WEIGHTS = ("non_finite:nan", "zeroed:empty")
"""These silence the rules that judge how the weights move."""
