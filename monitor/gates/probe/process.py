"""The probe as a gate of the daemon."""

from pathlib import Path

from monitor.diff.compare import Progress
from monitor.gates.probe import probe
from monitor.gates.settings import ProbeSettings, Verdict

_FIGURES = (
    "changed_share",
    "kl_divergence",
    "max_abs_diff",
    "relative_change",
    "cosine_similarity",
    "nonfinite_outputs",
)


def probe_gate(old: Path, new: Path, settings: ProbeSettings, progress: Progress | None = None) -> Verdict:
    """Runs the probe in this process. Raises UserError if it cannot give a verdict.

    It imports torch and loads both models. The daemon therefore calls it in a reader process, which it ends afterwards
    or at `settings.timeout_seconds`.
    """
    report = probe(old, new, settings, progress)
    figures = {name: value for name in _FIGURES if (value := getattr(report, name)) is not None}
    return Verdict(report.passed, report.summary, figures)
