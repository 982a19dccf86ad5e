"""When the server judges a round that several sites take part in. These functions are pure."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from monitor.config.settings import Federation
from monitor.store.sites import SiteRow

GRACE_SECONDS = 30.0
LONGEST_WAIT_SECONDS = 300.0
"""For a site that is behind. It is also how long a site may have been silent and still be waited for."""


@dataclass(frozen=True, slots=True)
class WaitingRound:
    number: int
    first_at: float
    """When its first update that is not judged yet arrived, or the server started if that was later."""
    last_at: float
    is_closed: bool
    """The global model that ends it has arrived."""


def is_due(waiting: WaitingRound, has_sites_behind: bool, settings: Federation, now: float) -> bool:
    """However a site keeps sending, it delays a closed round only by the longest wait."""
    grace = GRACE_SECONDS if settings.grace_seconds is None else settings.grace_seconds
    age, has_rested = now - waiting.first_at, now - waiting.last_at >= grace
    if age > settings.deadline_minutes * 60 + grace:
        return True
    return waiting.is_closed and ((has_rested and not has_sites_behind) or age > max(LONGEST_WAIT_SECONDS, grace))


def sites_behind(
    members: Iterable[SiteRow], past_it: Collection[str], waiting: WaitingRound, started_at: float, now: float
) -> list[str]:
    """The sites that may still hold updates of this round. Those in `past_it` have sent one of the next."""
    return [
        site.name
        for site in members
        if site.name not in past_it and not site.has_left and (site.caught_up_at or 0) < waiting.last_at
        if now - max(site.contact_at, started_at) < LONGEST_WAIT_SECONDS
    ]


def is_plausible(number: int, follows: int, sites_near_it: int, members: int) -> bool:
    """Whether a round may be judged at all. One site alone must not be able to move a federation far ahead."""
    return number <= follows + 1 or sites_near_it >= min(2, members)
