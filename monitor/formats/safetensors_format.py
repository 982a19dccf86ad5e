"""Registers safetensors."""

from monitor.formats import safetensors
from monitor.formats.registry import Format

FORMAT = Format(
    suffixes=(".safetensors",),
    read=lambda file, options: (
        safetensors.read(file.region, file.files, options) if safetensors.recognises(file.head) else None
    ),
)
