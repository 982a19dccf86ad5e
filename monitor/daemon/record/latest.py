"""The figures of a stream's current checkpoint, which its row holds for the metrics and for `status`."""

import numpy as np

from monitor.diff.results import DiffKind
from monitor.diff.table import DiffTable
from monitor.store.rows import CheckpointRow, Latest
from monitor.util.text import printable


def kind_counts(table: DiffTable) -> dict[str, int]:
    return {kind.value: getattr(table.summary, kind.value) for kind in DiffKind}


def latest_figures(table: DiffTable, row: CheckpointRow, occurred_at: float, before: Latest, max_layers: int) -> Latest:
    whole = table.overall
    return Latest(
        version=2,
        step=row.position[1],
        at=occurred_at,
        kinds=kind_counts(table),
        changed_elements=table.summary.total_changed_elements,
        max_abs_diff=whole.max_abs_diff,
        l2_distance=whole.l2_distance,
        relative_change=whole.relative_change,
        cosine_similarity=whole.cosine_similarity,
        nonfinite_elements=whole.nonfinite_elements,
        new_norm=whole.new_norm,
        max_abs=whole.max_abs,
        unread_tensors=row.unread_tensors or 0,
        layers=_layers_that_moved_most(table, max_layers) if max_layers else {},
        gates=before.get("gates", {}),
    )


def _layers_that_moved_most(table: DiffTable, most: int) -> dict[str, float]:
    """Each such layer's relative change."""
    compared = table.take(table.is_trainable & ~np.isnan(table.l2_distance))
    layers, index = np.unique(np.array(compared.layers, object), return_inverse=True)
    with np.errstate(all="ignore"):
        change = np.sqrt(np.bincount(index, compared.l2_distance**2) / np.bincount(index, compared.old_norm**2))
    ranked = [at for at in np.argsort(-change, kind="stable") if np.isfinite(change[at])]
    return {printable(layers[at]): float(change[at]) for at in ranked[:most]}
