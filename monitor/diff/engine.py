"""The public diff engine, for tensors that are already in memory."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from monitor.diff.compare import checked_threshold, compare
from monitor.diff.results import DEFAULT_THRESHOLD, DiffSummary, TensorDiff, summarize
from monitor.diff.tensor import Array, InMemory, Tensor


@dataclass(frozen=True, init=False, eq=False)
class TensorSnapshot:
    """A named tensor with flat, row-major data."""

    name: str
    shape: tuple[int, ...]
    data: Array

    def __init__(self, name: str, shape: Sequence[int], data: ArrayLike) -> None:
        sizes, values = tuple(int(size) for size in shape), np.asarray(data).reshape(-1)
        if not np.can_cast(values.dtype, np.complex128):
            raise ValueError(f"{name}: the data must be numbers of at most 64 bits, not {values.dtype}")
        if sizes and (min(sizes) < 0 or math.prod(sizes) != len(values)):
            raise ValueError(f"{name}: {len(values)} values do not fit the shape {list(sizes)}")
        object.__setattr__(self, "name", name)
        object.__setattr__(self, "shape", sizes)
        object.__setattr__(self, "data", values)

    def numel(self) -> int:
        return len(self.data)

    def is_compatible(self, other: "TensorSnapshot") -> bool:
        return self.shape == other.shape


Snapshots = Iterable[TensorSnapshot] | Mapping[str, TensorSnapshot]


@dataclass(frozen=True)
class TensorDiffEngine:
    threshold: float = DEFAULT_THRESHOLD

    def __post_init__(self) -> None:
        checked_threshold(self.threshold)

    def diff_tensors(self, old: TensorSnapshot, new: TensorSnapshot) -> TensorDiff:
        """Compare two tensors, whatever their names. The result carries the new one's."""
        return self.diff_snapshots({new.name: old}, {new.name: new})[0]

    def diff_snapshots(self, old: Snapshots, new: Snapshots) -> list[TensorDiff]:
        """Pair tensors by name and compare them. The results are sorted by name."""
        before, after = _by_name(old), _by_name(new)
        # Without a shape, the data's length is free; the shorter of two such tensors ends in zeros.
        lengths = {
            name: max(before[name].numel(), after[name].numel())
            for name in before.keys() & after.keys()
            if before[name].shape == after[name].shape
        }
        sides = (
            {name: _tensor(name, snapshot, lengths.get(name, snapshot.numel())) for name, snapshot in side.items()}
            for side in (before, after)
        )
        return [
            replace(diff, old_shape=_given(diff.old_shape), new_shape=_given(diff.new_shape))
            for diff in compare(next(sides), next(sides), self.threshold).diffs
        ]

    def summarize(self, diffs: Iterable[TensorDiff]) -> DiffSummary:
        return summarize(diffs)

    def significant_diffs(self, diffs: Iterable[TensorDiff]) -> list[TensorDiff]:
        return [diff for diff in diffs if diff.is_significant(self.threshold)]


def _by_name(snapshots: Snapshots) -> Mapping[str, TensorSnapshot]:
    if isinstance(snapshots, Mapping):
        return snapshots
    named: dict[str, TensorSnapshot] = {}
    for snapshot in snapshots:
        if snapshot.name in named:
            raise ValueError(f"two tensors are named {snapshot.name}; give each its own name")
        named[snapshot.name] = snapshot
    return named


def _tensor(name: str, snapshot: TensorSnapshot, length: int) -> Tensor:
    """The shape gains a first dimension, which holds the length where the given shape is empty."""
    values = snapshot.data
    if length > len(values):
        values = np.concatenate([values, np.zeros(length - len(values), values.dtype)])
    shape = (1, *snapshot.shape) if snapshot.shape else (length,)
    return Tensor(name, shape, values.dtype.name, values.nbytes, InMemory(values))


def _given(shape: tuple[int, ...] | None) -> tuple[int, ...] | None:
    return None if shape is None else shape[1:]
