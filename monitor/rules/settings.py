"""What users can set about each rule."""

from typing import Literal

from pydantic import Field

from monitor.util.setting_types import Section, Strings

Severity = Literal["info", "warning", "critical"]


class Rule(Section):
    enabled: bool = True
    severity: Severity = "warning"


class TensorRule(Rule):
    exclude: Strings = Field((), description="Globs of tensors that this rule ignores.")


class CriticalTensorRule(TensorRule):
    severity: Severity = "critical"


class SpikeRule(TensorRule):
    factor: float = Field(4.0, gt=1, description="How many times the largest recent update, overall.")
    tensor_factor: float = Field(10.0, gt=1, description="The same, in one tensor.")


class StallRule(Rule):
    checkpoints: int = Field(3, ge=2, description="How many in a row must have the same weights.")


class OverdueRule(Rule):
    factor: float = Field(3.0, gt=1, description="How many times the usual interval.")
    min_minutes: float = Field(30.0, ge=0, description="Never sooner than this.")


class Rules(Section):
    non_finite: CriticalTensorRule = CriticalTensorRule()
    structure_changed: TensorRule = TensorRule()
    zeroed: CriticalTensorRule = CriticalTensorRule()
    update_spike: SpikeRule = SpikeRule()
    stalled: StallRule = StallRule()
    rollback: Rule = Rule()
    overdue: OverdueRule = OverdueRule()
    bad_checkpoint: Rule = Rule()
    snapshot_space: Rule = Rule()
    client_norm: Rule = Rule()
    client_direction: Rule = Rule()
    client_duplicate: Rule = Rule()
    client_idle: Rule = Rule()
    client_missing: Rule = Rule()
    aggregation_mismatch: Rule = Rule()
    verify_failed: Rule = Rule()
    check_failed: Rule = Rule()
    probe_failed: Rule = Rule()

    def named(self, name: str) -> Rule:
        rule: Rule = getattr(self, name)
        return rule
