"""Checkpoints that we never saw, and that the trainer must have saved."""

from collections import Counter
from collections.abc import Collection, Sequence
from itertools import pairwise

from monitor.rules.stream.timing import usual_interval

_MOST_INFERRED = 1000
_STEPS_THAT_SHOW_A_STRIDE = 4


def skipped_steps(known: Sequence[int], step: int) -> range:
    """The saves that a regular stream must have made between its last known step and this one."""
    recent = known[-_STEPS_THAT_SHOW_A_STRIDE:]
    strides = [later - earlier for earlier, later in pairwise(recent)]
    return _between(recent, step, strides[0], len(strides)) if len(set(strides)) == 1 else range(0)


def skipped_versions(read: Sequence[tuple[int, int]], missed_steps: Collection[int], step: int) -> range:
    """The same for an overwritten file, given the number and the stated step of each version that was read.

    A version that was overwritten unread has a number but no step, and one that was inferred a step but no number.
    """
    strides: Counter[int] = Counter()
    for (number, first), (later_number, last) in pairwise(read):
        saves = later_number - number + sum(first < each < last for each in missed_steps)
        if saves > 0 and (last - first) % saves == 0:
            strides[(last - first) // saves] += 1
    # Events can miscount a version, so the usual stride is taken and not the least.
    stride, support = min(strides.items(), key=lambda each: (-each[1], each[0]), default=(0, 0))
    recent = [each for _, each in read[-_STEPS_THAT_SHOW_A_STRIDE:]]
    is_regular = stride > 0 and all(b > a and (b - a) % stride == 0 for a, b in pairwise(recent))
    return _between(recent, step, stride, support) if is_regular else range(0)


def _between(recent: Sequence[int], step: int, stride: int, times_seen: int) -> range:
    is_shown = times_seen > 1 or recent[0] == stride  # two saves show a stride only as the first two of a run
    if stride <= 0 or not is_shown or (step - recent[-1]) % stride:
        return range(0)
    return range(recent[-1] + stride, step, stride)[-_MOST_INFERRED:]


def could_go_unnoticed(unwatched_seconds: float, save_times: Sequence[float], skipped: int) -> bool:
    """Whether saves could have come and gone while nothing watched. `save_times` end with the save after the gap.

    A save stays at least until the next one. If we watched more closely than that, the trainer skipped those steps,
    as one does that saves only when a metric improves.
    """
    in_gap = max(save_times[-1] - save_times[-2], 0) / (skipped + 1)
    return unwatched_seconds > min(in_gap, usual_interval(save_times[:-1]) or in_gap) / 2
