"""Did a model's behaviour change? Only `batches`, `models`, `outputs` and `run` import torch."""

import os
from typing import Any

from monitor.api import Location
from monitor.diff.compare import Progress
from monitor.errors import import_extra
from monitor.gates.probe.report import ProbeReport
from monitor.gates.probe.texts import read_texts
from monitor.gates.settings import ProbeSettings, settings_from


def probe_checkpoints(old: Location, new: Location, texts: Location, **settings: Any) -> ProbeReport:
    """Run two Hugging Face checkpoint folders on a file of texts, in this process. Raises CheckpointError.

    The settings are tokenizer, device, id_dtype, batch_size, max_length, padding, truncation, token_type_ids,
    special_tokens_mask, max_changed, max_kl and max_relative_change.
    """
    if settings.get("tokenizer") is not None:
        settings["tokenizer"] = os.fspath(settings["tokenizer"])
    return probe(old, new, settings_from(ProbeSettings, texts=texts, **settings))


def probe(
    old: Location, new: Location, settings: ProbeSettings, progress: Progress | None = None, *, show_batch: bool = False
) -> ProbeReport:
    texts = read_texts(settings.texts)
    for module in ("torch", "transformers"):
        import_extra(module, "probe", new)
    from monitor.gates.probe.run import run

    return run(os.fspath(old), os.fspath(new), texts, settings, progress, show_batch)
