"""How a rule is declared. Its settings, alert, runbook entry, dashboard place and docs row follow from this."""

from dataclasses import dataclass
from typing import Generic, Literal, TypeVar

from pydantic import Field

from monitor.rules.problem import Severity
from monitor.util.setting_types import Section, Strings


class RuleSettings(Section):
    """The keys under `[rules.NAME]`. A rule subclasses this to add keys, or to change its default severity."""

    enabled: bool = True
    severity: Severity = "warning"


class TensorRuleSettings(RuleSettings):
    exclude: Strings = Field((), description="Globs of tensors that this rule ignores.")


class CriticalTensorRuleSettings(TensorRuleSettings):
    severity: Severity = "critical"


SettingsT = TypeVar("SettingsT", bound=RuleSettings)


@dataclass(frozen=True, kw_only=True, eq=False)
class Rule(Generic[SettingsT]):
    """Assign one to a name in a module under `monitor.rules`, and the registry finds it."""

    name: str
    settings: type[SettingsT]
    summary: str
    """The alert's title: a short sentence without a full stop."""
    raised_when: str
    """The condition, for the table of rules in the docs."""
    runbook: str
    """What it means and what to do, in Markdown."""
    kind: Literal["state", "event"] = "state"
    scope: Literal["stream", "federation"] = "stream"
    """Which alert group, runbook section and dashboard it belongs to."""
    has_notes: bool = False
    """Some of its findings are notes by default. Its alert leaves those out."""

    @property
    def severity(self) -> Severity:
        return self.settings().severity
