"""The smallest value of each running variance. Only these few small tensors need one, so they are read apart."""

import re

import numpy as np

from monitor.diff.pairing import Pairing
from monitor.diff.roles import Role
from monitor.diff.tensor import CHUNK, Array, Tensor
from monitor.storage.files import Files

_RUNNING_VARIANCE = re.compile(r"(?:running|moving)_var|batch_normalization.*/vars/3$|batch_stats.*[./]var$")


def smallest_variances(pairing: Pairing) -> Array:
    """For each row, the smallest finite value if the new tensor is a running variance, and otherwise NaN."""
    smallest = np.full(len(pairing.names), np.nan)
    with Files() as files:
        for row in np.flatnonzero(pairing.has_role(Role.BUFFER)[: len(pairing.new)]).tolist():
            if _RUNNING_VARIANCE.search(pairing.names[row]):
                smallest[row] = _smallest_finite(pairing.new.tensor(row), files)
    return smallest


def _smallest_finite(tensor: Tensor, files: Files) -> float:
    smallest = np.inf
    if tensor.source is not None and not tensor.undecodable:
        for start in range(0, tensor.numel, CHUNK):
            chunk = np.empty(min(CHUNK, tensor.numel - start), tensor.source.dtype)
            tensor.source.read(files, start, chunk)
            values = chunk.real.astype(np.float64)
            smallest = values.min(where=np.isfinite(values), initial=smallest)
    return smallest if np.isfinite(smallest) else np.nan
