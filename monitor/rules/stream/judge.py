"""All the rules of a stream, applied to one checkpoint."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from monitor.diff.results import DiffKind
from monitor.rules.problem import Problem
from monitor.rules.registry import RULES
from monitor.rules.settings import Rules
from monitor.rules.stream import weights
from monitor.rules.stream.rule import Context, Evidence, StreamRule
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


StreamState = Memory
STATE_RULES = (*JUDGED, *(name for name, rule in RULES.items() if isinstance(rule, StreamRule)))
__all__ = ["JUDGED", "STATE_RULES", "Evidence", "Memory", "StreamState", "judge", "released_saves"]


def released_saves(stored: bytes | None) -> tuple[list[float], list[int]]:
    """The save times and steps in a state that version 0.1 stored."""
    memory = Memory.from_bytes(stored)
    return list(memory.times), list(memory.steps)


def judge(evidence: Evidence, memory: Memory, rules: Rules) -> tuple[list[Problem], Memory]:
    """One cause gives one problem, so each rule keeps quiet about what an earlier one explains."""
    diffs: Any
    diffs, problems = getattr(evidence.comparison, "diffs", evidence.comparison), list[Problem]()

    def note(found: Iterable[Problem]) -> bool:
        enabled = [problem for problem in found if rules.named(problem.rule).enabled]
        problems.extend(enabled)
        return bool(enabled)

    note(weights.non_finite(diffs, rules.non_finite))
    if evidence.is_client:  # the rest is for the federation's rules, which know the round
        note(weights.structure_changed(diffs, rules.structure_changed, is_client=True) if evidence.has_base else ())
        return problems, memory
    for rule in RULES.values():
        if isinstance(rule, StreamRule):
            note(rule.evaluate(Context(evidence), rules.of(rule)))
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
