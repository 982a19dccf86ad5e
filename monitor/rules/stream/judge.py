"""All the rules of a stream, applied to one checkpoint."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from monitor.diff.results import DiffKind, TensorDiff
from monitor.rules.problem import Problem
from monitor.rules.settings import Rules
from monitor.rules.stream import weights
from monitor.rules.stream.spike import Baseline, update_spike

JUDGED = ("non_finite", "structure_changed", "zeroed", "stalled", "overdue")
"""States that have passed when a stream's newest checkpoint does not show them."""
_KEPT_SAVES = 12


@dataclass(frozen=True, slots=True)
class Memory:
    """What a stream's rules keep from one checkpoint to the next."""

    baseline: Baseline = field(default_factory=Baseline)
    zeroed: Sequence[str] = ()
    times: Sequence[float] = ()
    steps: Sequence[int] = ()
    rolled_back: bool = False

    def after_save(self, time: float, step: int) -> Self:
        return replace(self, times=[*self.times, time][-_KEPT_SAVES:], steps=[*self.steps, step][-_KEPT_SAVES:])

    def to_bytes(self) -> bytes:
        past = self.baseline
        plain = {"zeroed": self.zeroed, "times": self.times, "steps": self.steps, "rolled_back": self.rolled_back}
        baseline = [past.names, past.spans, past.running, past.idle, past.inflated]
        numbers = np.vstack([past.distances, past.peak]).astype("<f4")
        return json.dumps({**plain, "baseline": baseline}).encode() + b"\n" + numbers.tobytes()

    @classmethod
    def from_bytes(cls, stored: bytes | None) -> Self:
        if not stored:
            return cls()
        text, _, numbers = stored.partition(b"\n")
        plain = json.loads(text)
        names, spans, *state = plain.pop("baseline")
        table = np.frombuffer(numbers, "<f4").reshape(len(spans) + 1, len(names))
        return cls(Baseline(tuple(names), table[:-1], tuple(spans), table[-1], *state), **plain)


@dataclass(frozen=True, slots=True)
class Evidence:
    diffs: Sequence[TensorDiff]
    has_base: bool
    span: float | None = None
    """How much training the diff covers. None where that is not known."""
    repeats: int = 0
    """How many checkpoints just before this one have the same weights."""
    same_as: str | None = None
    """An earlier checkpoint, not the last, with the same weights."""
    is_client: bool = False


def judge(evidence: Evidence, memory: Memory, rules: Rules) -> tuple[list[Problem], Memory]:
    """One cause gives one problem, so each rule keeps quiet about what an earlier one explains."""
    diffs, problems = evidence.diffs, list[Problem]()

    def note(found: Iterable[Problem]) -> bool:
        enabled = [problem for problem in found if rules.named(problem.rule).enabled]
        problems.extend(enabled)
        return bool(enabled)

    note(weights.non_finite(diffs, rules.non_finite))
    if evidence.is_client:  # the rest is for the federation's rules, which know the round
        note(weights.structure_changed(diffs, rules.structure_changed, is_client=True) if evidence.has_base else ())
        return problems, memory
    already = set(memory.zeroed)
    zeros = weights.zeroed_names(diffs, rules.zeroed, already)
    is_blank = note(weights.zeroed(diffs, zeros, already)) and not any(diff.new_norm for diff in diffs)
    # A side without any tensors is for `zeroed` to report.
    has_empty_side = {diff.kind for diff in diffs} in ({DiffKind.ADDED}, {DiffKind.REMOVED})
    restructured = rolled_back = False
    if evidence.has_base and not (has_empty_side and rules.zeroed.enabled):
        restructured = note(weights.structure_changed(diffs, rules.structure_changed))
    # Weights that are NaN or blank can only repeat themselves.
    if not (is_blank or any(problem.subject == "nan" for problem in problems)):
        note(weights.stalled(evidence.repeats, rules.stalled))
        rolled_back = note(weights.rollback(evidence.same_as, continued=memory.rolled_back))
    jumped = restructured or rolled_back or memory.rolled_back or already != set(zeros)
    baseline = memory.baseline
    if evidence.span and not (jumped or any(problem.worsened for problem in problems)):
        spike, baseline = update_spike(diffs, evidence.span, baseline, rules.update_spike)
        note([spike] if spike else [])
    elif baseline.running:
        baseline = replace(baseline, running=0)
    return problems, replace(memory, baseline=baseline, zeroed=zeros, rolled_back=rolled_back)
