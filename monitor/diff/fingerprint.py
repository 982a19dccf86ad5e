"""A checkpoint's fingerprint. Fingerprints are stored, so the text that is hashed cannot change."""

from collections.abc import Sequence

import numpy as np
from xxhash import xxh3_128

from monitor.diff.names import bare_all
from monitor.diff.pairing import Pairing
from monitor.diff.roles import Role


def fingerprint_of(pairing: Pairing, digests: Sequence[int]) -> str:
    """Hash `ascii((bare name, dtype, shape, digest))` of each new tensor, in sorted order.

    Optimizer state is left out, unless there is nothing else.
    """
    new = pairing.new
    is_model = ~pairing.has_role(Role.OPTIMIZER)[: len(new)]
    rows = np.flatnonzero(is_model | (not is_model.any())).tolist()
    names, layout = bare_all(new.names), new.layout.tolist()
    if names is new.names:
        rows.sort(key=names.__getitem__)
    else:  # two names may be equal without their wrappers
        rows.sort(key=lambda i: (names[i], new.layouts[layout[i]].dtype, new.layouts[layout[i]].shape, digests[i]))
    middles = [f"{item.dtype!a}, {item.shape!a}" for item in new.layouts]
    whole = xxh3_128()
    for row in rows:
        whole.update(f"({names[row]!a}, {middles[layout[row]]}, {digests[row]})".encode())
    return whole.hexdigest()
