"""`overdue`, and what else follows from when and at which steps a stream saves."""

from collections.abc import Sequence
from itertools import pairwise
from statistics import median

from monitor.rules.problem import Problem
from monitor.rules.settings import OverdueRule
from monitor.util.text import duration

_MOST_INFERRED = 1000


def _gaps(times: Sequence[float]) -> list[float]:
    return [later - earlier for earlier, later in pairwise(times) if later > earlier]


def usual_interval(times: Sequence[float]) -> float | None:
    gaps = _gaps(times)
    return median(gaps) if len(gaps) >= 2 else None


def patience(times: Sequence[float], rule: OverdueRule) -> float | None:
    """How long after the last save the next is overdue.

    A pause that the stream has lately made twice is a habit. A single one may have been a crash, and excuses no second.
    """
    usual = usual_interval(times)
    return None if usual is None else max(rule.factor * usual, 1.5 * sorted(_gaps(times))[-2], 60 * rule.min_minutes)


def overdue(silence: float, times: Sequence[float], last: str) -> Problem:
    usual = duration(usual_interval(times) or 0)
    return Problem(
        "overdue", f"No checkpoint for {duration(silence)}; one used to come every {usual}. The last was {last}."
    )


def skipped_steps(steps: Sequence[int], step: int) -> range:
    """The saves that a strictly regular stream must have made between its last known step and this one."""
    strides = {later - earlier for earlier, later in pairwise(steps[-4:])}
    if len(steps) < 3 or len(strides) != 1 or (stride := strides.pop()) <= 0 or (step - steps[-1]) % stride:
        return range(0)
    return range(steps[-1] + stride, step, stride)[-_MOST_INFERRED:]
