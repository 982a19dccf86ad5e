"""Where earlier global models lie, relative to the current one.

Sketches are linear, so the difference between two global models is the sum of the steps between them.
"""

import numpy as np

from monitor.diff.sketch import Update
from monitor.rules.federation.memory import FederationMemory
from monitor.rules.federation.verdict import RoundInput

_RECENT_MODELS = 8
_LARGEST_STEP = 1e150  # larger ones would overflow


def earlier_models(given: RoundInput, memory: FederationMemory, last_step: Update | None) -> dict[int, Update]:
    """Move the remembered global models on by one round. They are lost if a step is unknown."""
    if last_step is None or last_step.norm > _LARGEST_STEP:
        return {}
    previous = given.base_round - 1
    remembered = memory.earlier_models if memory.round == given.number - 1 else {}
    oldest = min(remembered, default=None)
    kept = {
        number: offset.sketch + last_step.sketch
        for number, offset in remembered.items()
        if _is_kept(number, previous - number) or number == oldest or number in memory.stale_rounds.values()
    }
    return {number: Update.of(float(np.linalg.norm(at)), at) for number, at in kept.items()} | {previous: last_step}


def _is_kept(number: int, age: int) -> bool:
    """All recent models, and ever fewer of the older ones: about two for each doubling of the age."""
    return age < _RECENT_MODELS or number % (1 << age.bit_length() - 2) == 0
