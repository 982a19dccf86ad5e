"""All the rules of a stream, applied to one checkpoint."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from monitor.diff.results import TensorDiff
from monitor.rules import weights
from monitor.rules.problem import Problem
from monitor.rules.settings import Rules
from monitor.rules.spike import Baseline, update_spike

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

    def after_save(self, time: float, step: int) -> Self:
        return replace(self, times=[*self.times, time][-_KEPT_SAVES:], steps=[*self.steps, step][-_KEPT_SAVES:])

    def to_bytes(self) -> bytes:
        past = self.baseline
        plain = {"zeroed": self.zeroed, "times": self.times, "steps": self.steps}
        plain |= {"baseline": [past.names, past.spans, past.running]}
        return json.dumps(plain).encode() + b"\n" + past.distances.astype("<f4").tobytes()

    @classmethod
    def from_bytes(cls, stored: bytes | None) -> Self:
        if not stored:
            return cls()
        text, _, numbers = stored.partition(b"\n")
        plain = json.loads(text)
        names, spans, running = plain.pop("baseline")
        distances = np.frombuffer(numbers, "<f4").reshape(len(spans), len(names))
        return cls(Baseline(tuple(names), distances, tuple(spans), running), **plain)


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
    diffs = evidence.diffs
    problems = list(weights.non_finite(diffs, rules.non_finite))
    if evidence.has_base:
        problems += weights.structure_changed(diffs, rules.structure_changed, evidence.is_client)
    if evidence.is_client:
        return problems, memory  # the rest is for the federation's rules, which know the round
    already = set(memory.zeroed)
    zeros = weights.zeroed_names(diffs, rules.zeroed, already)
    problems += weights.zeroed(diffs, zeros, already)
    problems += weights.stalled(evidence.repeats, rules.stalled)
    problems += weights.rollback(evidence.same_as)
    baseline = memory.baseline
    # One cause, one finding: these explain a large update by themselves.
    explained = already != set(zeros) or any(problem.worsened or problem.rule == "rollback" for problem in problems)
    if evidence.span and not explained:
        spike, baseline = update_spike(diffs, evidence.span, baseline, rules.update_spike)
        problems += [spike] if spike else []
    return problems, replace(memory, baseline=baseline, zeroed=zeros)
