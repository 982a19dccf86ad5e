"""What a rule reports."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Problem:
    rule: str
    message: str
    lasting: bool = True
    """A state, which is one finding for as long as it holds. Otherwise a one-off event."""
    subject: str = ""
    """Tells apart states of one rule that can hold at the same time."""
    covers: tuple[str, ...] = ()
    """Lesser subjects that it hides. Their findings stay as they are."""
    worsened: bool = False
    """It has spread, so an acknowledgement of it as it was no longer covers it."""
    continued: bool = False
    """The last checkpoint's event goes on. That is no new finding, but this checkpoint is not good either."""
