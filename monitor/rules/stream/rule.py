"""What a rule about one stream's checkpoints is given, and how it is declared."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from monitor.diff.compare import Comparison
from monitor.diff.results import TensorDiff
from monitor.rules.problem import Problem
from monitor.rules.rule import Rule, SettingsT


@dataclass(frozen=True, slots=True)
class Evidence:
    """All that the rules know about one checkpoint."""

    comparison: Comparison | Sequence[TensorDiff]
    has_base: bool
    """It was compared with a predecessor."""
    step: int = 0
    serial: int = 0
    """Counts the stream's saves. Steps cannot order them, because they may start again each epoch."""
    span: float | None = None
    """How much training the diff covers. None where that is not known."""
    repeats: int = 0
    """How many checkpoints just before this one have the same weights."""
    same_as: str | None = None
    """An earlier checkpoint, not the last, with the same weights."""
    is_client: bool = False
    frozen: Sequence[str] = ()
    """The globs of `tensors.frozen`."""
    trainable: Sequence[str] = ()
    """The globs of `tensors.trainable`."""
    learning_rate: float | None = None
    replicas: Any = None
    """What the reader found on comparing the ranks' copies of replicated tensors."""


@dataclass(frozen=True, slots=True)
class Context:
    evidence: Evidence
    state: dict[str, Any] = field(default_factory=dict)
    """A copy of the JSON values that this rule kept at the last checkpoint. What it leaves here is kept."""


@dataclass(frozen=True, kw_only=True, eq=False)
class StreamRule(Rule[SettingsT]):
    evaluate: Callable[[Context, SettingsT], Iterable[Problem]]
    silenced_by: tuple[str, ...] = ()
    """Rules that are evaluated first. While one of them reports a problem, this one reports none."""
    state_version: int = 1
    """Raise it when the state's keys change their meaning. State of another version is dropped."""
    judges_clients: bool = False
    """Whether it applies to a federation's clients too, which are compared with the global model."""
