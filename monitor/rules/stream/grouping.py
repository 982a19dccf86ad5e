"""Names many tensors in few words, by the modules that they fill."""

import re
from bisect import bisect_left
from collections import Counter

import numpy as np

from monitor.diff.table import DiffTable
from monitor.diff.tensor import Array
from monitor.util.text import some_of

_SEPARATOR = re.compile(r"[./]")
_NUMBER = re.compile(r"(?<![^./])\d+(?![^./])")
_MAX_GROUPS = 5
_MAX_SEARCHED = 2000


def by_module(table: DiffTable, chosen: Array) -> str:
    """'encoder.* (96), head.bias'. Where that is too long, layer numbers become `*`."""
    names = table.names
    others_before = np.append(0, np.cumsum(table.is_trainable & ~chosen))
    rows = np.flatnonzero(chosen)
    groups: Counter[str] = Counter()
    at = 0
    while at < len(rows) and len(groups) < _MAX_SEARCHED:
        name = names[rows[at]]
        label, count = name, 1
        for separator in _SEPARATOR.finditer(name):
            prefix = name[: separator.end()]
            start, end = bisect_left(names, prefix), bisect_left(names, prefix[:-1] + chr(ord(prefix[-1]) + 1))
            if others_before[start] == others_before[end]:
                count = int(np.searchsorted(rows, end)) - at
                label = prefix + "*" if count > 1 else name
                break
        groups[label] += count
        at += count
    if len(groups) > _MAX_GROUPS:
        numbered, groups = groups, Counter()
        for label, count in numbered.items():
            groups[_NUMBER.sub("*", label)] += count
    parts = [label + f" ({count:,})" * (count > 1) for label, count in groups.most_common()]
    return some_of(parts, _MAX_GROUPS) + ", among others" * (at < len(rows))
