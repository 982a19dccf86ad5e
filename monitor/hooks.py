"""For trainers: save a federation's rounds where ckptmon can watch them, and screen updates before averaging them.

Importing this loads only NumPy and safetensors. `NVFlareRoundSaver` imports NVFlare when it is first used.
"""

from typing import Any

from monitor.integrations.flower import save_flower_rounds
from monitor.integrations.screen import RoundScreen
from monitor.integrations.writer import RoundWriter

__all__ = ["RoundScreen", "RoundWriter", "save_flower_rounds"]


def __getattr__(name: str) -> Any:
    if name != "NVFlareRoundSaver":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from monitor.integrations.nvflare import NVFlareRoundSaver

    return NVFlareRoundSaver
