"""What a checkpoint says of itself: small, plain values, and its step."""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import islice
from typing import Any

from monitor.diff.tensor import Tensor, chunks

# The finest count first, so that two saves within one epoch differ.
STEP_KEYS = (
    *("global_step", "global_steps", "step", "steps", "train_step", "num_updates", "ss_steps"),
    *("iteration", "iterations", "iter", "iter_num"),
    *("round", "current_round", "server_round", "round_num", "epoch", "current_epoch", "ss_epoch"),
)
STEP_TABLES = ("meta_props", "meta", "metadata", "trainer_state", "train_state", "training_state", "extra_state")

_MOST_ENTRIES = 100
_MOST_CHARACTERS = 1000


def plain(table: Mapping[Any, Any], nested: bool = True) -> dict[str, Any]:
    """The first entries that are JSON values, with long texts cut."""
    entries = ((key, _value(value, nested)) for key, value in islice(table.items(), _MOST_ENTRIES))
    return {_text(key): value for key, value in entries if isinstance(key, str) and value is not None}


def _value(value: object, nested: bool) -> object:
    if isinstance(value, str):
        return _text(value)
    if isinstance(value, int):
        return value if abs(value) < 1 << 64 else None
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if nested and isinstance(value, dict):
        return plain(value, nested=False) or None
    if nested and isinstance(value, list):
        return [item for given in value[:_MOST_ENTRIES] if (item := _value(given, False)) is not None]
    return None


def _text(text: str) -> str:
    return text if len(text) <= _MOST_CHARACTERS else f"{text[:_MOST_CHARACTERS]}..."


def stated_step(tables: Sequence[Mapping[Any, Any]], resolve: Callable[[Any], object] = lambda v: v) -> int | None:
    for key in STEP_KEYS:
        for table in tables:
            if key in table and (step := _count(resolve(table[key]))) is not None:
                return step
    return None


def number_in(tensor: Tensor) -> int | float | None:
    """The value of a tensor that has just one."""
    if tensor.numel != 1 or tensor.undecodable or tensor.source is None or tensor.source.dtype.kind not in "iuf":
        return None
    value: int | float = list(chunks(tensor))[0].item()  # noqa: RUF015  (to the end, which closes the file)
    return value


def _count(value: object) -> int | None:
    if isinstance(value, Tensor):
        value = number_in(value)
    if isinstance(value, str) and value.isascii() and value.isdigit() and len(value) < 20:
        value = int(value)
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return value if type(value) is int and 0 <= value < 1 << 63 else None
