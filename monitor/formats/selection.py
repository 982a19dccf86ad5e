"""Renaming and filtering a checkpoint's tensors."""

import re
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from monitor.diff.columns import TensorColumns
from monitor.diff.names import bare, matches
from monitor.errors import Unsupported
from monitor.formats.checkpoint import Checkpoint, ReadOptions


def remapped(name: str, rules: Iterable[tuple[str, str]]) -> str:
    for pattern, replacement in rules:
        name = re.sub(pattern, replacement, name)
    return name


def is_wanted(name: str, options: ReadOptions) -> bool:
    spellings = {name, bare(name)}
    if options.include and not any(matches(spelling, options.include) for spelling in spellings):
        return False
    return not any(matches(spelling, options.exclude) for spelling in spellings)


def select(checkpoint: Checkpoint, options: ReadOptions) -> Checkpoint:
    """Rename first, so that filters speak of the names that are shown."""
    if not (options.remap or options.include or options.exclude):
        return checkpoint
    tensors = TensorColumns.of(checkpoint.tensors)
    rows: dict[str, int] = {}
    for row, original in enumerate(tensors.names):
        name = remapped(original, options.remap)
        if not is_wanted(name, options):
            continue
        if name in rows:
            cause = f"the remap rules turn both {tensors.names[rows[name]]} and {original} into {name}"
            raise Unsupported(checkpoint.path, cause, "make the rules more specific")
        rows[name] = row
    return replace(checkpoint, tensors=tensors.take(np.array(list(rows.values()), np.intp), list(rows)))
