"""Ultralytics YOLO. The model is under `ema` during training, and the last save moves it to `model`."""

from dataclasses import replace

from monitor.formats.checkpoint import Checkpoint, ReadOptions
from monitor.formats.pytorch import TorchFile
from monitor.formats.registry import Format
from monitor.formats.torch.tree import fields_of

_KEYS = {"model", "ema", "updates", "best_fitness"}


def _read(file: TorchFile, options: ReadOptions) -> Checkpoint | None:
    fields = fields_of(file.content)
    if options.subtree or not fields.keys() >= _KEYS:
        return None
    if fields["ema"] is None:
        return replace(file.checkpoint(options), is_final_rewrite=fields.get("epoch") == -1)
    as_finished = fields | {"model": fields["ema"], "ema": None}
    checkpoint = replace(file, content=as_finished).checkpoint(options)
    return replace(checkpoint, metadata={**checkpoint.metadata, "weights_under": "ema"})


FORMAT = Format(priority=1, read_torch=_read)
