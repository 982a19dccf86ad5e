"""The former home of `fit_step`."""

from monitor.rules.federation.fit import fit_step

__all__ = ["fit_step"]
