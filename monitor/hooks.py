"""For trainers: save a federation's rounds where ckptmon can watch them. Imports only NumPy and safetensors."""

from monitor.integrations.flower import save_flower_rounds
from monitor.integrations.writer import RoundWriter

__all__ = ["RoundWriter", "save_flower_rounds"]
