"""The lengths and angles of one round's updates."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from statistics import median

import numpy as np

from monitor.diff.sketch import SKETCH_SIZE, Update
from monitor.diff.sums import bounded
from monitor.diff.tensor import Array
from monitor.rules.federation.memory import ClientMemory

PEER, OWN, STEP = "peer", "own", "step"
"""What an update can be a copy of."""

_IDLE_RATIO = 1e-4  # leaves room for a global model that the client has rounded to float32
_ROWS = 512  # of the clients-by-clients product that are held at once


@dataclass(frozen=True, slots=True)
class Measured:
    norm: float
    ratio: float | None = None
    unit: Array | None = None
    """The sketch at length 1. None for an idle client, which has no angles either."""
    own_cosine: float | None = None
    repeat_cosine: float | None = None
    """To the one of its recent updates that is most like this one."""
    nearest: str | None = None
    nearest_cosine: float | None = None
    step_cosine: float | None = None

    @property
    def gaps(self) -> dict[str, float]:
        """One less the cosine to each thing that it could have copied."""
        step = None if self.step_cosine is None else abs(self.step_cosine)
        cosines = {PEER: self.nearest_cosine, OWN: self.repeat_cosine, STEP: step}
        return {kind: 1 - cosine for kind, cosine in cosines.items() if cosine is not None}


def unit(vectors: Array) -> Array:
    """Scaled to length 1 along the last axis. Zeros stay zeros."""
    wide = vectors.astype(np.float64)
    lengths = np.sqrt(np.einsum("...i,...i", wide, wide))[..., None]
    wide /= np.where(lengths > 0, lengths, 1)
    return wide


def median_norm(updates: Iterable[Update | None]) -> float | None:
    """Of the updates that moved. Of two it is the smaller, as neither could ever be more than twice their mean."""
    norms = [update.norm for update in updates if update and update.norm]
    return bounded(median(norms)) if len(norms) > 2 else min(norms, default=None)


def others_median(values: Mapping[str, float], high: bool = True, at_least: int = 2) -> dict[str, float]:
    """For each client, the median of the other clients' values. Empty if there are fewer than `at_least` others.

    Of two middle values it is the higher or the lower one, so that among three clients, one that is wrong cannot
    make another look wrong.
    """
    if len(values) <= at_least:
        return {}
    ranked = sorted(values, key=values.__getitem__)
    middle = (len(ranked) - (1 if high else 2)) // 2
    return {name: values[ranked[middle + (rank <= middle)]] for rank, name in enumerate(ranked)}


def measure(
    updates: Mapping[str, Update | None],
    last_step: Update | None,
    memories: Mapping[str, ClientMemory],
) -> dict[str, Measured]:
    """Measure the usable updates against one another, the last global step and each client's own past."""
    usable = {name: update for name, update in sorted(updates.items()) if update}
    middle = median_norm(usable.values())
    ratios = {name: bounded(update.norm / middle) if middle else None for name, update in usable.items()}
    moving = [name for name, ratio in ratios.items() if ratio and ratio > _IDLE_RATIO]
    units = unit(np.array([usable[name].direction for name in moving]).reshape(-1, SKETCH_SIZE))
    step = unit(last_step.direction) if last_step and last_step.norm else None

    measured = {name: Measured(usable[name].norm, ratios[name]) for name in usable}
    for row, nearest in enumerate(_nearest(units)):
        name, own = moving[row], units[row]
        recent = unit(memories[name].recent) if name in memories else units[:0]
        measured[name] = Measured(
            norm=usable[name].norm,
            ratio=ratios[name],
            unit=own,
            own_cosine=_cosine(unit(recent.sum(axis=0)) @ own) if len(recent) else None,
            repeat_cosine=_cosine((recent @ own).max()) if len(recent) else None,
            nearest=moving[nearest] if len(moving) > 1 else None,
            nearest_cosine=_cosine(units[nearest] @ own) if len(moving) > 1 else None,
            step_cosine=None if step is None else _cosine(step @ own),
        )
    return measured


def _nearest(units: Array) -> list[int]:
    found: list[int] = []
    for at in range(0, len(units), _ROWS):
        some = range(len(units))[at : at + _ROWS]
        cosines = units[at : at + _ROWS] @ units.T
        cosines[range(len(some)), some] = -np.inf
        found += cosines.argmax(axis=1).tolist()
    return found


def _cosine(product: float | Array) -> float:
    return max(-1.0, min(1.0, float(product)))
