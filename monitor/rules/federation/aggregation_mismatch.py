"""aggregation_mismatch: the global step is no longer a weighted sum of the clients' updates."""

from msgspec.structs import replace

from monitor.rules.federation.memory import BASELINE_ROUNDS, FederationMemory, extended
from monitor.rules.federation.rule_settings import FederationRuleSettings
from monitor.rules.federation.verdict import MISMATCH
from monitor.rules.rule import Rule, RuleSettings

_NEGLIGIBLE = 0.02
_GROSS = 0.05
_GROSS_FACTOR = 10  # on top of residual_factor
_ROUNDS_BEFORE_GROSS = 2


def is_explained(residual: float, memory: FederationMemory, settings: FederationRuleSettings) -> bool:
    if len(memory.residuals) < BASELINE_ROUNDS:
        return not _is_gross(residual, memory, settings)
    return residual <= max(_NEGLIGIBLE, settings.residual_factor * max(memory.residuals))


def _is_gross(residual: float, memory: FederationMemory, settings: FederationRuleSettings) -> bool:
    if len(memory.residuals) < _ROUNDS_BEFORE_GROSS:
        return False
    return residual > max(_GROSS, _GROSS_FACTOR * settings.residual_factor * max(memory.residuals))


def judge_step(
    number: int, residual: float, complete: bool, memory: FederationMemory, settings: FederationRuleSettings
) -> tuple[str | None, FederationMemory]:
    """The finding's message, if one holds, and the new memory. An update that we lack explains any residual."""
    if is_explained(residual, memory, settings):
        learnt = extended(memory.residuals, residual) if complete else memory.residuals
        return None, replace(memory, residuals=learnt, unexplained_since=None)
    if not complete:
        return None, memory
    message = (
        f"no weighted sum of the clients' updates explains the global step: the residual is {residual:.2g}, "
        f"and was at most {max(memory.residuals):.2g}; the aggregation has changed, or an update was not saved"
    )
    if memory.unexplained_since is None:
        return message if _is_gross(residual, memory, settings) else None, replace(memory, unexplained_since=number)
    return message, memory


RULE = Rule(
    name=MISMATCH,
    settings=RuleSettings,
    scope="federation",
    summary="The global step does not match the clients' updates",
    raised_when="The global step is no longer a weighted sum of the clients' updates",
    runbook="""
    The global step is no longer a weighted sum of the saved updates. Look for a new strategy, a client whose
    files are not saved, or something else that changes the global model. The view `client_history` has each
    client's recovered weight, and `round_history` the residual.
    """,
)
