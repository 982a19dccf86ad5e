"""Rules about one diff: non-finite values, structure, zeros, and weights that were seen before."""

from collections.abc import Collection, Iterator, Sequence

from monitor.diff.hints import rename_hint
from monitor.diff.names import bare, is_buffer, matches
from monitor.diff.results import DiffKind, TensorDiff
from monitor.diff.tensor import is_integral
from monitor.rules.problem import Problem
from monitor.rules.released import StallRule
from monitor.rules.rule import TensorRuleSettings as TensorRule
from monitor.util.text import counted, some_of


def watched(diffs: Sequence[TensorDiff], rule: TensorRule) -> Sequence[TensorDiff]:
    if not rule.exclude:
        return diffs
    return [diff for diff in diffs if not (matches(diff.name, rule.exclude) or matches(bare(diff.name), rule.exclude))]


def non_finite(diffs: Sequence[TensorDiff], rule: TensorRule) -> Iterator[Problem]:
    def count(diff: TensorDiff) -> int:
        return (diff.nan_elements or 0) + (diff.inf_elements or 0)

    def is_new(diff: TensorDiff) -> bool:
        return diff.changed_elements is None or diff.nonfinite_changes >= count(diff)

    hit = sorted(filter(count, watched(diffs, rule)), key=lambda diff: (not is_new(diff), -count(diff)))
    if not hit:
        return
    nans, infs = sum(diff.nan_elements or 0 for diff in hit), sum(diff.inf_elements or 0 for diff in hit)
    amounts = " and ".join(f"{amount:,} {what}" for amount, what in ((nans, "NaN"), (infs, "infinite")) if amount)
    worst = some_of([f"{diff.name} ({count(diff):,})" for diff in hit])
    message = f"{amounts} value{'s' * (nans + infs > 1)} in {counted(len(hit), 'tensor')}: {worst}"
    yield Problem(
        "non_finite",
        message,
        subject="nan" if nans else "inf",
        covers=("inf",),
        worsened=hit[0].nonfinite_changes > 0 and is_new(hit[0]),
    )


def _retyped(diff: TensorDiff, is_client: bool) -> bool:
    if not (diff.old_dtype and diff.new_dtype) or diff.old_dtype == diff.new_dtype:
        return False
    # Averaging turns integer counters into floats, and often all else into float64.
    is_counter = is_buffer(diff.name) or diff.new_shape in ((), (1,))
    if is_counter and is_integral(diff.old_dtype) != is_integral(diff.new_dtype):
        return False
    return not (is_client and diff.old_dtype == "float64")


def structure_changed(diffs: Sequence[TensorDiff], rule: TensorRule, is_client: bool = False) -> Iterator[Problem]:
    diffs = watched(diffs, rule)
    removed = [diff.name for diff in diffs if diff.kind == DiffKind.REMOVED]
    added = [diff.name for diff in diffs if diff.kind == DiffKind.ADDED]
    changes = {
        "removed": removed,
        "added": added,
        "reshaped": [
            f"{diff.name} ({list(diff.old_shape or ())} to {list(diff.new_shape or ())})"
            for diff in diffs
            if diff.kind == DiffKind.SHAPE_CHANGED
        ],
        "retyped": [
            f"{diff.name} ({diff.old_dtype} to {diff.new_dtype})" for diff in diffs if _retyped(diff, is_client)
        ],
    }
    parts = [f"{counted(len(names), 'tensor')} {verb}: {some_of(names)}" for verb, names in changes.items() if names]
    if parts:
        hint = (
            rename_hint(removed, added, [d.name for d in diffs if d.old_dtype and d.new_dtype])
            if removed and added
            else None
        )
        # A client is held against the global model each round, so there a difference lasts.
        yield Problem(
            "structure_changed", "; ".join([*parts, *([hint.rstrip(".")] if hint else [])]), lasting=is_client
        )


def zeroed_names(diffs: Sequence[TensorDiff], rule: TensorRule, already: Collection[str]) -> list[str]:
    """Tensors that had values and are now all zeros, those that had most first."""
    zero = [
        diff
        for diff in watched(diffs, rule)
        if diff.new_norm == 0
        and (diff.old_norm or (already and bare(diff.name) in already))
        and not (diff.nan_elements or diff.inf_elements)
        and not (is_buffer(diff.name) or (is_integral(diff.new_dtype or "") and diff.new_shape in ((), (1,))))
    ]
    return [bare(diff.name) for diff in sorted(zero, key=lambda diff: -(diff.old_norm or 0))]


def zeroed(diffs: Sequence[TensorDiff], names: Sequence[str], already: Collection[str]) -> Iterator[Problem]:
    if all(diff.kind == DiffKind.REMOVED for diff in diffs):
        yield Problem("zeroed", "the checkpoint has no tensors", subject="empty")
    elif names:
        message = f"all zeros in {counted(len(names), 'tensor')} that had values: {some_of(names)}"
        yield Problem("zeroed", message, worsened=not set(names) <= set(already))


def stalled(repeats: int, rule: StallRule) -> Iterator[Problem]:
    if repeats + 1 >= rule.checkpoints:
        yield Problem("stalled", f"{repeats + 1} checkpoints in a row have exactly the same weights")


def rollback(same_as: str | None, continued: bool = False) -> Iterator[Problem]:
    if same_as:
        yield Problem("rollback", f"the weights are exactly those of {same_as}", lasting=False, continued=continued)
