"""Checkpoints that we never saw, and that the trainer must have saved."""

from collections.abc import Sequence
from itertools import pairwise

from monitor.rules.stream.timing import usual_interval

_MOST_INFERRED = 1000
_STEPS_THAT_SHOW_A_STRIDE = 4


def skipped_steps(known: Sequence[int], step: int, has_gaps: bool = False) -> range:
    """The saves that a regular stream must have made between its last known step and this one.

    `has_gaps` says that the known steps may lack some, as those of a file do that was overwritten unread.
    """
    recent = list(known[-_STEPS_THAT_SHOW_A_STRIDE:])
    strides = [later - earlier for earlier, later in pairwise(recent)]
    if not strides or (stride := min(strides)) <= 0:
        return range(0)
    is_regular = all(each % stride == 0 if has_gaps else each == stride for each in strides)
    is_shown = len(strides) > 1 or recent[0] == stride  # two saves show a stride only as the first two of a run
    if not (is_regular and is_shown) or (step - recent[-1]) % stride:
        return range(0)
    return range(recent[-1] + stride, step, stride)[-_MOST_INFERRED:]


def could_go_unnoticed(unwatched_seconds: float, save_times: Sequence[float], skipped: int) -> bool:
    """Whether saves could have come and gone while nothing watched. `save_times` end with the save after the gap.

    A save stays at least until the next one. If we watched more closely than that, the trainer skipped those steps,
    as one does that saves only when a metric improves.
    """
    in_gap = max(save_times[-1] - save_times[-2], 0) / (skipped + 1)
    return unwatched_seconds > min(in_gap, usual_interval(save_times[:-1]) or in_gap) / 2
