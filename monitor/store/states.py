"""The states that rows can be in. Each value is the stored form, and users see most of them in the views."""

from enum import StrEnum


class Status(StrEnum):
    """What became of a checkpoint."""

    OK = "ok"
    DUPLICATE = "duplicate"
    CORRUPT = "corrupt"
    UNREADABLE = "unreadable"
    UNSUPPORTED = "unsupported"
    MISSED = "missed"
    SUPERSEDED = "superseded"

    @property
    def was_read(self) -> bool:
        return self in (Status.OK, Status.DUPLICATE)


class Cause(StrEnum):
    """Whether what a finding reports is still so, whether or not someone has acknowledged it."""

    HOLDS = "holds"
    PASSED = "passed"
    """A one-off event that a later checkpoint has followed. It stays open for `event_hold_minutes`."""
    OVER = "over"


class Resolution(StrEnum):
    """Why a finding was closed."""

    PASSED = "passed"
    WORSENED = "worsened"
    FINISHED = "finished"
    SUPERSEDED = "superseded"
    ACKNOWLEDGED = "acknowledged"


class FollowUpKind(StrEnum):
    """Work on a checkpoint that is done after its row has been committed."""

    CHECK = "check"
    VERIFY = "verify"
    PROBE = "probe"
    TRAINING_STATE = "training_state"
