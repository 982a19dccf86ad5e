"""How a rule about clients is declared, and what it reports."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal

from monitor.rules.federation.context import RoundContext
from monitor.rules.rule import Rule, RuleSettings


@dataclass(frozen=True, slots=True)
class Suspicion:
    message: str
    """Worded to follow the client's name: "its update points against ..."."""
    strikes_needed: int = 1
    """In how many of the client's consecutive rounds the rule must suspect it before that is a finding."""
    layers: tuple[str, ...] = ()
    """The layers that carry it. By default, those that hold most of the update."""
    spoils_baseline: bool = True
    """The update must not become part of what is usual for the client."""
    partner: str | None = None
    twin: str | None = None
    """The other suspect, where the past does not show who copied whom."""
    outlier_kind: str | None = None
    stale_round: int | None = None


@dataclass(frozen=True, kw_only=True, eq=False)
class ClientRule(Rule[RuleSettings]):
    evaluate: Callable[[RoundContext], Mapping[str, Suspicion | None]]
    """By client. A client that is absent from the result, or None in it, looks sound."""
    silenced_by: tuple[str, ...] = ()
    """Rules that explain the same evidence better. While one of them suspects a client, this one does not judge it."""
    clears_slowly: bool = False
    """Its finding clears after two sound updates, and not after one."""
    scope: Literal["stream", "federation"] = "federation"
