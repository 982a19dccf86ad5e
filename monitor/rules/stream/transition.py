"""The state with save times and steps, for callers that do not keep those themselves yet."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from monitor.rules.stream.state import StreamState, released_saves


@dataclass(frozen=True, slots=True, eq=False)
class Memory(StreamState):
    times: Sequence[float] = ()
    steps: Sequence[int] = ()
    baseline: Any = None

    def after_save(self, time: float, step: int) -> Self:
        return replace(self, times=[*self.times, time][-12:], steps=[*self.steps, step][-12:])

    def to_bytes(self) -> bytes:
        text, _, data = StreamState.to_bytes(self.without_baselines() if self.baseline else self).partition(b"\n")
        return json.dumps(json.loads(text) | {"times": self.times, "steps": self.steps}).encode() + b"\n" + data

    @classmethod
    def from_bytes(cls, stored: bytes | None) -> Self:
        state = StreamState.from_bytes(stored)
        return cls(state.names, state.rules, state.problems, *released_saves(stored))
