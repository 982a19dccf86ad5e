"""Compare two sets of tensors: pair them by name, plan the work, run it and collect the results."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from monitor.diff.collecting import Collector
from monitor.diff.columns import TensorColumns
from monitor.diff.execution import ExecutionOptions as ExecutionOptions
from monitor.diff.execution import Progress as Progress
from monitor.diff.execution import run_all
from monitor.diff.fingerprint import fingerprint_of
from monitor.diff.measure import Method
from monitor.diff.pairing import pair_up
from monitor.diff.planning import plan
from monitor.diff.results import DEFAULT_THRESHOLD
from monitor.diff.sketch import SketchSpec, Update
from monitor.diff.table import DiffTable
from monitor.diff.tensor import Array, Tensor
from monitor.diff.variances import smallest_variances


@dataclass(frozen=True, slots=True, eq=False)
class Comparison:
    """All but `diffs` are computed only on request."""

    diffs: DiffTable
    fingerprint: str | None = None
    """Of the new side's names, types, shapes and values, whatever the format or sharding."""
    update: Update | None = None
    """Over the trainable tensors that both sides have. None if there are none, or if the change is not finite."""
    weight_sketch: Array | None = None
    """Of the new side's weights. The distance between two such sketches estimates that between the weights."""


def checked_threshold(threshold: float) -> float:
    if not 0 <= threshold < math.inf:
        raise ValueError(f"the threshold must be a finite number, 0 or more, not {threshold}")
    return threshold


def compare(
    old: Mapping[str, Tensor],
    new: Mapping[str, Tensor],
    threshold: float = DEFAULT_THRESHOLD,
    execution: ExecutionOptions | None = None,
    *,
    fingerprint: bool = False,
    sketch: SketchSpec | None = None,
    weight_sketch: bool = False,
    progress: Progress | None = None,
) -> Comparison:
    execution = execution or ExecutionOptions()
    method = Method(checked_threshold(threshold), compiled=False, fingerprint=fingerprint, sketch=sketch)
    pairing = pair_up(TensorColumns.of(old), TensorColumns.of(new))
    pieces = plan(pairing, method, execution, weight_sketch)
    collector = Collector(pairing)
    with np.errstate(all="ignore"):
        for piece, result in zip(pieces, run_all(pieces, execution, progress), strict=True):
            collector.add(piece, result)
        return Comparison(
            collector.table(smallest_variances(pairing)),
            fingerprint_of(pairing, collector.digests) if fingerprint else None,
            collector.update(sketch) if sketch else None,
            collector.weight_sketch if weight_sketch else None,
        )
