"""What a rule reports."""

from dataclasses import dataclass
from typing import Literal

Severity = Literal["info", "warning", "critical"]
MAX_TENSORS = 100
"""A problem lists at most this many tensors. Its message has the full count."""


@dataclass(frozen=True, slots=True)
class Problem:
    rule: str
    message: str
    lasting: bool = True
    """A state, which is one finding for as long as it holds. Otherwise a one-off event."""
    subject: str = ""
    """Tells apart states of one rule that can hold at the same time."""
    covers: tuple[str, ...] = ()
    """Other subjects of the rule that it includes. Their findings stay open."""
    worsened: bool = False
    """It is new or has spread, so an earlier acknowledgement no longer covers it."""
    continued: bool = False
    """The last checkpoint's event goes on. That is no new finding, but this checkpoint is not good either."""
    tensors: tuple[str, ...] = ()
    """The tensors concerned, starting with those where it began."""
    severity: Severity | None = None
    """For a note or a critical case, in place of the rule's default. Read it through `Rules.severity_of`."""
    saves_ago: int = 0
    """How many saves before this one already held the fault. Later evidence can move the onset further back."""
    damages: bool = False
    """This checkpoint's weights are not fit to resume from. Never true of a note."""
    new_attempt: bool = False
    """The run has started again, so this checkpoint begins a new attempt."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "tensors", tuple(self.tensors[:MAX_TENSORS]))
