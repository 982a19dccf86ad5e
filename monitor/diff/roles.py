"""What a tensor is for: a weight, a buffer or optimizer state."""

import re
from enum import StrEnum

from monitor.diff.names import is_buffer


class Role(StrEnum):
    WEIGHT = "weight"
    BUFFER = "buffer"
    """Part of the model that no optimizer trains: running statistics, counters, masks."""
    OPTIMIZER = "optimizer"


ROLES = tuple(Role)
"""A role's position here is its code in columns and in the database, so the order cannot change."""

_OPTIMIZER_SLOT = re.compile(r"(?:^|[./])(?:(?:max_)?exp_avg(?:_sq)?|momentum_buffer)(?:[./]|$)")
_OPTIMIZER_TABLE = re.compile(r"(?:optim(?:i[sz]ers?)?(?:_states?|_state_dict|_weights)?|opt_state)[./](.*)", re.DOTALL)
_OTHER_BUFFERS = re.compile(
    r"(?:^|[./_])(?:inv_freq|masked_bias|causal_mask|cos_cached|sin_cached)$|(?:^|[./])batch_stats[./]"
)
_UNNAMED = re.compile(r"(?:arr_)?\d+")

NAME_HINTS = ("opt", "exp_avg", "momentum_", "running_", "moving_", "batch", "inv_freq", "masked_", "_mask", "_cached")
"""A floating-point tensor of several elements is a weight unless its name contains one of these."""


def is_unnamed_counter(name: str, numel: int) -> bool:
    """A lone number without a name is most likely BatchNorm's counter, which averaging has turned into a float."""
    return numel == 1 and _UNNAMED.fullmatch(name) is not None


def infer_role(name: str, is_integral: bool, numel: int) -> Role:
    """The role of a tensor whose reader did not state one."""
    if _OPTIMIZER_SLOT.search(name) or _is_in_optimizer_table(name):
        return Role.OPTIMIZER
    if is_buffer(name) or _OTHER_BUFFERS.search(name) or is_unnamed_counter(name, numel):
        return Role.BUFFER
    is_quantised_weight = name.endswith(("weight", "kernel", "weight_packed"))
    return Role.BUFFER if is_integral and not is_quantised_weight else Role.WEIGHT


def _is_in_optimizer_table(name: str) -> bool:
    """A model may have a module called `optimizer`, so a layer's parameter under that key stays a weight."""
    found = _OPTIMIZER_TABLE.fullmatch(name)
    return found is not None and ("state" in name or not found[1].endswith(("weight", "bias")))
