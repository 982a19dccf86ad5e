"""Comparing a client's file, which may hold its weights or only their change."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from monitor.diff.compare import Comparison
from monitor.diff.names import rewrapped
from monitor.diff.table import DiffTable
from monitor.diff.tensor import Array, Tensor
from monitor.storage.files import Files


def compare_as_saved(
    against: Callable[[Mapping[str, Tensor], bool], Comparison],
    old: Mapping[str, Tensor] | None,
    new: Mapping[str, Tensor],
    deltas: bool | None,
) -> tuple[Comparison, int]:
    """Compare `new` with `old` or, if it is a delta, with zeros. Where `deltas` is None, also returns a vote."""
    vote = 0
    if not deltas:
        comparison = against(old or {}, False)
        vote = _delta_vote(comparison.diffs) if deltas is None else 0
        if vote <= 0:
            return comparison, vote
    # Of the global model only the structure counts, and a delta may leave tensors out.
    like = new if old is None else old
    sent = new.keys() | set(rewrapped(like, new).values())
    zeros = {name: replace(tensor, source=_Zeros()) for name, tensor in like.items() if name in sent}
    return against(zeros, True), vote


def _delta_vote(table: DiffTable) -> int:
    """-1 for weights, which lie near the model that they started from, 1 for a delta, and 0 where it is unclear."""
    whole = table.take((table.old_norm > 0) & ~np.isnan(table.cosine_similarity) & ~(table.nan_elements > 0)).overall
    if whole.relative_change is None or whole.cosine_similarity is None:
        return 0
    if whole.relative_change < 0.5:
        return -1
    return int(whole.relative_change < 1.5 and abs(whole.cosine_similarity) < 0.5)


@dataclass(frozen=True, slots=True)
class _Zeros:
    sequential = False

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(np.float32)

    def paths(self) -> tuple[str, ...]:
        return ()

    def read(self, files: Files, start: int, out: Array) -> None:
        out[:] = 0
