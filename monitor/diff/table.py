"""The results of a comparison as NumPy columns, with one row for each tensor."""

import math
import re
import sys
from bisect import bisect_left
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import translate
from functools import cached_property
from typing import Any, NamedTuple, Self, overload

import numpy as np
from numpy.typing import DTypeLike

from monitor.diff.names import ROLES, Role, bare_all, infer_role, layers_of, unnumbered
from monitor.diff.results import DiffKind, DiffSummary, Overall, TensorDiff
from monitor.diff.sums import bounded, cosine_of
from monitor.diff.tensor import Array, is_integral, precision

KINDS = tuple(DiffKind)
"""A kind's position here is its code in columns and in the database, so the order cannot change."""

_COUNTS = ("changed_elements", "nan_elements", "inf_elements", "nonfinite_changes", "old_nonfinite_elements")
STATISTICS = (
    *_COUNTS,
    *("max_abs_diff", "mean_abs_diff", "l2_distance", "relative_change", "cosine_similarity"),
    *("old_norm", "new_norm", "max_abs", "old_max_abs", "update_cosine"),
)
"""The float64 columns that `TensorDiff` has as fields."""
FIGURES = (
    *("mean", "std", "zero_share", "zero_rows", "identical_rows", "still_rows", "decayed_rows", "stable_rank"),
    *("twin", "leader", "lag", "last_update_cosine", "base_cosine"),
    *("first_moment_norm", "second_moment_root", "moment_ratio", "starved_rows"),
    *("has_optimizer_state", "weight_decay", "learning_rate"),
)
"""The float64 columns that a table may be made without. They are then NaN."""
_CODED, _MEASURED = ("kind", "role", "form"), (*STATISTICS, "paired_old_norm", "paired_new_norm", "min_value", *FIGURES)
COLUMNS = (*_CODED, *_MEASURED)
_ROWS_AT_ONCE = 4096
_NAN = np.float64("nan").tobytes()


class Form(NamedTuple):
    """The shapes, dtypes and note of a row. Most tensors share them with many others."""

    old_shape: tuple[int, ...] | None
    new_shape: tuple[int, ...] | None
    old_dtype: str | None
    new_dtype: str | None
    note: str | None

    @property
    def numel(self) -> int:
        return math.prod((self.old_shape if self.new_shape is None else self.new_shape) or ())

    @property
    def is_integral(self) -> bool:
        return is_integral(self.old_dtype or "") or is_integral(self.new_dtype or "")


class Slices(NamedTuple):
    """How each slice along a tensor's first axis moved. A slice is one expert, or one of stacked layers."""

    l2_distance: Array
    old_norm: Array
    update_cosine: Array


Runs = tuple[tuple[int, int], ...]
"""Ranges of rows, each as its first row and the one after its last."""


class TokenRows(NamedTuple):
    """Which rows of a table of tokens are odd. Each kind lists its last few ranges."""

    zero: Runs = ()
    identical: Runs = ()
    still: Runs = ()
    """In a table of which other rows changed. A row that only decayed counts as still."""


def _unknown() -> Array:
    return np.empty(0)


@dataclass(frozen=True, eq=False, repr=False)
class DiffTable(Sequence[TensorDiff]):
    """Every tensor's change, sorted by name. A statistic is NaN where its field in `TensorDiff` is None.

    Indexing and iterating make `TensorDiff` objects, which is slow for many tensors: prefer the columns.
    """

    names: list[str]
    forms: tuple[Form, ...]
    form: Array
    """Each row's index into `forms`."""
    kind: Array
    role: Array
    changed_elements: Array
    nan_elements: Array
    inf_elements: Array
    nonfinite_changes: Array
    old_nonfinite_elements: Array
    max_abs_diff: Array
    mean_abs_diff: Array
    l2_distance: Array
    relative_change: Array
    cosine_similarity: Array
    old_norm: Array
    new_norm: Array
    max_abs: Array
    old_max_abs: Array
    update_cosine: Array
    paired_old_norm: Array
    """Over the elements that are finite on both sides, as the distance and the cosines are."""
    paired_new_norm: Array
    min_value: Array
    """The new side's smallest finite value. It is measured only for running variances."""
    slices: Mapping[str, Slices] = field(default_factory=dict)
    """For each stack of experts or of layers that was compared."""
    mean: Array = field(default_factory=_unknown)
    """Of the new side's finite values, like `std`."""
    std: Array = field(default_factory=_unknown)
    zero_share: Array = field(default_factory=_unknown)
    zero_rows: Array = field(default_factory=_unknown)
    """How many of a weight's slices along its first axis are zeros, or under 1e-4 of the usual slice.

    Like the next three, it is counted where there are at most 2**20 slices, each of at least 16 values.
    """
    identical_rows: Array = field(default_factory=_unknown)
    """How many begin with the same 16 values as another, of which at least 8 are distinct."""
    still_rows: Array = field(default_factory=_unknown)
    """How many have not changed by a bit."""
    decayed_rows: Array = field(default_factory=_unknown)
    """How many have only shrunk, as under weight decay without a gradient. Half precision hides that."""
    stable_rank: Array = field(default_factory=_unknown)
    """Of 16 columns of up to 256 rows: about 10 for noise, and 1 where all rows point one way. NaN if unchanged."""
    twin: Array = field(default_factory=_unknown)
    """The row of another tensor that is equal to the bit. Constant tensors have none."""
    leader: Array = field(default_factory=_unknown)
    """For a tensor that is named as an average or a target, the row of the nearest other tensor of its shape."""
    lag: Array = field(default_factory=_unknown)
    """Its distance from the leader over the leader's norm, from samples of both."""
    last_update_cosine: Array = field(default_factory=_unknown)
    """Between this update and the one before, from sketches of both."""
    base_cosine: Array = field(default_factory=_unknown)
    """To the same tensor of the model that the run was meant to start from. NaN where that has none, or zeros."""
    first_moment_norm: Array = field(default_factory=_unknown)
    second_moment_root: Array = field(default_factory=_unknown)
    """The root of the second moment's sum, which is the usual norm of the tensor's gradient."""
    moment_ratio: Array = field(default_factory=_unknown)
    """The largest first moment over the root of its second, among sampled elements."""
    starved_rows: Array = field(default_factory=_unknown)
    """The `zero_rows` of its first moment. At a decay of 0.9, they have had no gradient for some 90 steps."""
    has_optimizer_state: Array = field(default_factory=_unknown)
    """1 or 0."""
    weight_decay: Array = field(default_factory=_unknown)
    learning_rate: Array = field(default_factory=_unknown)
    token_rows: Mapping[str, TokenRows] = field(default_factory=dict)
    """For each embedding, head or stack of experts that has odd rows."""

    def __post_init__(self) -> None:
        if absent := [name for name in FIGURES if not len(getattr(self, name))]:
            unknown = np.ndarray(len(self.names), np.float64, _NAN, strides=(0,))  # read-only, and it takes no room
            self.__dict__.update(dict.fromkeys(absent, unknown))

    @classmethod
    def of(cls, diffs: Iterable[TensorDiff]) -> "DiffTable":
        if isinstance(diffs, DiffTable):
            return diffs
        rows = sorted(diffs, key=lambda row: row.name)
        forms: dict[Form, int] = {}
        described = [Form(row.old_shape, row.new_shape, row.old_dtype, row.new_dtype, row.note) for row in rows]
        form = np.array([forms.setdefault(item, len(forms)) for item in described], np.int32)
        roles = [
            row.role or infer_role(row.name, f.is_integral, f.numel) for row, f in zip(rows, described, strict=True)
        ]
        statistics: dict[str, Any] = {
            name: np.array([getattr(row, name) for row in rows], np.float64) for name in STATISTICS
        }
        return cls(
            names=[row.name for row in rows],
            forms=tuple(forms),
            form=form,
            kind=np.array([KINDS.index(row.kind) for row in rows], np.int8),
            role=np.array([ROLES.index(role) for role in roles], np.int8),
            paired_old_norm=statistics["old_norm"],
            paired_new_norm=statistics["new_norm"],
            min_value=np.full(len(rows), np.nan),
            **statistics,
        )

    def __len__(self) -> int:
        return len(self.names)

    @overload
    def __getitem__(self, index: int) -> TensorDiff: ...
    @overload
    def __getitem__(self, index: slice) -> list[TensorDiff]: ...
    def __getitem__(self, index: int | slice) -> TensorDiff | list[TensorDiff]:
        chosen = range(len(self))[index]
        return self.rows(chosen) if isinstance(chosen, range) else self.rows([chosen])[0]

    def __iter__(self) -> Iterator[TensorDiff]:
        for start in range(0, len(self), _ROWS_AT_ONCE):
            yield from self[start : start + _ROWS_AT_ONCE]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)

    __hash__ = None  # type: ignore[assignment]

    def __repr__(self) -> str:
        return f"<DiffTable of {len(self):,} tensors>"

    def __reduce__(self) -> tuple[Any, ...]:
        """Without the cached helpers and the unknown figures. The rest are one array, which is quicker."""
        known = [name for name in _MEASURED if name not in FIGURES or not is_unknown(getattr(self, name))]
        others = {name: getattr(self, name) for name in ("names", "forms", *_CODED, "slices", "token_rows")}
        return _unpickled, (known, self._stacked(known), others)

    def _stacked(self, columns: Collection[str]) -> Array:
        return np.array([getattr(self, name) for name in columns], np.float64).reshape(len(columns), len(self))

    def rows(self, indices: Sequence[int] | Array) -> list[TensorDiff]:
        """These rows as objects, in the order given."""
        at = np.asarray(indices, np.intp)
        statistics = zip(*(self.optional(name, at) for name in STATISTICS), strict=True)
        codes = zip(at.tolist(), self.kind[at].tolist(), self.role[at].tolist(), self.form[at].tolist(), strict=True)
        return [
            TensorDiff(
                self.names[row],
                KINDS[kind],
                role=ROLES[role],
                **self.forms[form]._asdict(),
                **dict(zip(STATISTICS, values, strict=True)),
            )
            for (row, kind, role, form), values in zip(codes, statistics, strict=True)
        ]

    def optional(self, statistic: str, indices: Array) -> list[Any]:
        """Some rows of a statistic as Python numbers, with None where it is undefined."""
        column: Array = getattr(self, statistic)[indices]
        undefined = np.isnan(column)
        if statistic in _COUNTS:
            column = np.where(undefined, 0, column).astype(np.int64)
        if undefined.any():
            column = column.astype(object)
            column[undefined] = None
        values: list[Any] = column.tolist()
        return values

    def row(self, name: str) -> int | None:
        at = bisect_left(self.names, name)
        return at if at < len(self) and self.names[at] == name else None

    def take(self, chosen: Array) -> Self:
        """The rows that a mask, or an array of indices, picks. They stay sorted by name."""
        at = np.flatnonzero(chosen) if chosen.dtype == bool else np.unique(chosen)
        if len(at) == len(self):
            return self
        names = [self.names[row] for row in at.tolist()]
        slices = {name: self.slices[name] for name in names if name in self.slices} if self.slices else {}
        tokens = {name: self.token_rows[name] for name in names if name in self.token_rows} if self.token_rows else {}
        columns = {name: getattr(self, name)[at] for name in COLUMNS}
        moved = np.full(len(self) + 1, np.nan)
        moved[at] = np.arange(len(at))
        for name in ("twin", "leader"):
            columns[name] = moved[np.where(np.isnan(columns[name]), -1, columns[name]).astype(np.intp)]
        return type(self)(names, self.forms, slices=slices, token_rows=tokens, **columns)

    def rounded(self, bits: Mapping[str, int]) -> Self:
        """With so many significant bits in each of these columns. The others cost nothing in stored evidence."""
        if not (names := [name for name in bits if not is_unknown(getattr(self, name))]):
            return self
        exact, units = self._stacked(names), np.array([[1 << 53 - bits[name]] for name in names])
        rounded = (exact.view(np.int64) + units // 2 & -units).view(np.float64)
        np.copyto(exact, rounded, where=np.isfinite(rounded) & np.isfinite(exact))
        return replace(self, **dict(zip(names, exact, strict=True)))

    def names_where(self, mask: Array) -> list[str]:
        return [self.names[row] for row in mask.nonzero()[0].tolist()]

    def per_form(self, value_of: Callable[[Form], object], dtype: DTypeLike = np.float64) -> Array:
        """A column that follows from shapes, dtypes and notes. `value_of` runs once for each distinct form."""
        column: Array = np.array([value_of(form) for form in self.forms], dtype)[self.form]
        return column

    def is_kind(self, *kinds: DiffKind) -> Array:
        return _is_among(self.kind, map(KINDS.index, kinds))

    def is_role(self, *roles: Role) -> Array:
        return _is_among(self.role, map(ROLES.index, roles))

    def matching(self, patterns: Collection[str]) -> Array:
        """The rows whose name, with or without wrappers, equals one of the patterns or matches it as a glob."""
        mask = np.zeros(len(self.names), bool)
        if patterns:
            choices = (choice for pattern in patterns for choice in (translate(pattern), rf"{re.escape(pattern)}\Z"))
            match = re.compile("|".join(choices)).match
            for names in (self.names,) if self.bare_names is self.names else (self.names, self.bare_names):
                mask |= np.fromiter(map(bool, map(match, names)), bool, len(names))
        return mask

    def is_named(self, test: Callable[[str], object]) -> Array:
        """The rows whose bare name passes a test, which must not depend on the number of a layer or an expert."""
        distinct, index = self._unnumbered
        mask: Array = np.array([bool(test(name)) for name in distinct], bool)[index]
        return mask

    @cached_property
    def _unnumbered(self) -> tuple[list[str], Array]:
        """A model of very many tensors has few names that differ in more than their numbers."""
        distinct: dict[str, int] = {}
        index = [distinct.setdefault(name, len(distinct)) for name in unnumbered(self.bare_names)]
        return list(distinct), np.array(index, np.intp)

    @cached_property
    def bare_names(self) -> list[str]:
        return bare_all(self.names)

    @cached_property
    def layers(self) -> list[str]:
        return layers_of(self.bare_names)

    @cached_property
    def numel(self) -> Array:
        """Of the new side, or of the old one where the tensor was removed."""
        return self.per_form(lambda form: form.numel, np.int64)

    @cached_property
    def root_size(self) -> Array:
        """Divides a norm or distance into the root mean square of one element."""
        size: Array = np.sqrt(np.maximum(self.numel, 1))
        return size

    @cached_property
    def rank(self) -> Array:
        """How many axes are longer than 1: none for a scalar, one for a vector, more for a matrix."""
        return self.per_form(lambda f: len(shape := f.new_shape or f.old_shape or ()) - shape.count(1), np.int8)

    @cached_property
    def rounding(self) -> Array:
        """The relative change that the new dtype's rounding alone can make."""
        return self.per_form(lambda form: precision(form.new_dtype))

    @cached_property
    def row_count(self) -> Array:
        """The length of the new side's first axis, or 0."""
        return self.per_form(lambda form: form.new_shape[0] if form.new_shape else 0, np.int64)

    @cached_property
    def is_constant(self) -> Array:
        """All finite values are equal."""
        mask: Array = self.std == 0
        return mask

    @cached_property
    def is_binary(self) -> Array:
        """It holds zeros and ones, and nothing else."""
        mask: Array = (self.max_abs == 1) & (self.zero_share > 0) & (np.abs(self.mean + self.zero_share - 1) < 1e-6)
        return mask

    @cached_property
    def is_saturated(self) -> Array:
        """It holds float16's largest value, to which some trainers clamp an infinity."""
        mask: Array = (self.max_abs == 65504) & self.per_form(lambda form: form.new_dtype == "float16", bool)
        return mask

    @cached_property
    def is_count(self) -> Array:
        """It is a single whole number above 1."""
        mask: Array = (self.numel == 1) & (self.mean > 1) & (self.mean == np.floor(self.mean))
        return mask

    @cached_property
    def is_integral(self) -> Array:
        """Either side holds integers or booleans."""
        return self.per_form(lambda form: form.is_integral, bool)

    @cached_property
    def is_trainable(self) -> Array:
        """Floating-point weights."""
        mask: Array = self.is_role(Role.WEIGHT) & ~self.is_integral
        return mask

    @cached_property
    def is_unread(self) -> Array:
        """The new side's values were not decoded, so they may hold anything."""
        mask: Array = np.isnan(self.nan_elements) & ~self.is_kind(DiffKind.REMOVED)
        return mask

    @cached_property
    def has_finite_values(self) -> Array:
        """The new side has values, and all are finite."""
        mask: Array = (self.nan_elements == 0) & (self.nonfinite == 0) & (self.numel > 0)
        return mask

    @cached_property
    def dtype_changed(self) -> Array:
        return self.per_form(lambda f: bool(f.old_dtype and f.new_dtype and f.old_dtype != f.new_dtype), bool)

    @cached_property
    def nonfinite(self) -> Array:
        """How many of the new side's elements are NaN or infinite."""
        counts: Array = (zero_for_nan(self.nan_elements) + zero_for_nan(self.inf_elements)).astype(np.int64)
        return counts

    @property
    def lacks_values(self) -> Array:
        """The values of either side were not decoded."""
        mask: Array = self.is_unread | (self.is_kind(DiffKind.VALUE_CHANGED) & np.isnan(self.l2_distance))
        return mask

    @property
    def unread_tensors(self) -> int:
        return int(np.count_nonzero(self.is_unread))

    @cached_property
    def summary(self) -> DiffSummary:
        added, removed, reshaped, changed, unchanged = np.bincount(self.kind, minlength=len(KINDS)).tolist()
        return DiffSummary(added, removed, reshaped, changed, unchanged, int(zero_for_nan(self.changed_elements).sum()))

    @cached_property
    def overall(self) -> Overall:
        """The change of the floating-point weights. Other roles count only in a table that has no such weights."""
        chosen = self.is_trainable if self.is_trainable.any() else ~self.is_integral
        measured, compared = chosen & ~np.isnan(self.new_norm), chosen & ~np.isnan(self.l2_distance)
        nonfinite = int(self.nonfinite.sum())
        norm = _norm(self.new_norm[measured]) if measured.any() else None
        largest = float(_finite(self.max_abs[measured]).max()) if measured.any() else None
        if not compared.any():
            return Overall(None, None, None, None, nonfinite, norm, largest)
        old, new = (_finite(norms[compared]) for norms in (self.paired_old_norm, self.paired_new_norm))
        distance, old_norm, new_norm = _norm(self.l2_distance[compared]), _norm(old), _norm(new)
        cosine = None
        if old_norm and new_norm:
            old, new = old / old_norm, new / new_norm
            dot = float((old * new * zero_for_nan(self.cosine_similarity[compared])).sum())
            cosine = cosine_of(dot, float((old * old).sum()), float((new * new).sum()))
        relative = bounded(distance / old_norm) if old_norm else None
        largest_move = float(_finite(self.max_abs_diff[compared]).max())
        return Overall(largest_move, distance, relative, cosine, nonfinite, norm, largest)


def _unpickled(known: Sequence[str], columns: Array, others: Mapping[str, Any]) -> DiffTable:
    return DiffTable(**others, **dict(zip(known, columns, strict=True)))


def _is_among(column: Array, codes: Iterator[int]) -> Array:
    mask: Array = column == next(codes)
    for code in codes:
        mask |= column == code
    return mask


def is_unknown(column: Array) -> bool:
    """Whether a column has no value at all. Most that have one show it in their first row."""
    return not len(column) or (math.isnan(column[0]) and (column.strides == (0,) or bool(np.isnan(column).all())))


def zero_for_nan(column: Array) -> Array:
    """A column with 0 where it has no value. On short columns, `np.nan_to_num` takes five times as long."""
    filled: Array = np.where(np.isnan(column), 0, column)
    return filled


def _finite(magnitudes: Array) -> Array:
    finite: Array = np.minimum(np.fmax(magnitudes, 0), sys.float_info.max)
    return finite


def _norm(values: Array) -> float:
    return bounded(math.hypot(*values.tolist()))
