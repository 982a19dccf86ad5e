"""A model's outputs for each text, without padding, and how far two of them lie apart."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch

from monitor.diff.exact import compare_exactly
from monitor.diff.results import DEFAULT_THRESHOLD
from monitor.diff.sums import Sums
from monitor.gates.probe.batches import Batch
from monitor.gates.probe.models import Model, Task, blamed_on

# The logits of 32 full texts are 3 GB for GPT-2, so a batch goes through a model in parts of about this many values.
_VALUES_AT_ONCE = 1 << 25
_DOUBLES_AT_ONCE = 1 << 20


@dataclass(frozen=True, slots=True)
class Movement:
    """One text's change."""

    sums: Sums
    nonfinite: int
    predictions: int = 0
    changed: int = 0
    divergence: float = 0.0
    """Summed over the predictions."""
    furthest: tuple[int, int, int] | None = None
    """The prediction that moved most, of those that changed if any did: its place, the old choice and the new."""


def outputs(model: Model, batch: Batch) -> Iterator[torch.Tensor]:
    """For each text a matrix, with a row for each prediction: its logits, or else hidden states or scores."""
    config, width = model.network.config, batch.tensors["input_ids"].shape[1]
    per_token = width * getattr(config, "num_attention_heads", 1)
    if model.task == Task.LANGUAGE_MODEL:
        per_token += model.network.get_input_embeddings().weight.shape[0]
    step = max(1, _VALUES_AT_ONCE // (width * per_token))
    for start in range(0, len(batch.texts), step):
        inputs = {
            name: tensor[start : start + step]
            for name, tensor in batch.tensors.items()
            if name in ("input_ids", "attention_mask") or model.accepts(name)
        }
        remedy = "check that it is a text model, or try a smaller --batch-size"
        with blamed_on(model.location, f"it failed on the batch from line {batch.texts[0].line}", remedy):
            values = _forward(model, inputs).cpu()
        for rows, length in zip(values, batch.lengths[start : start + step], strict=True):
            if model.task == Task.QUESTION_ANSWERING:
                yield rows[:, :length]
            elif model.task == Task.MULTI_LABEL:
                # Each label is a choice between no and yes, and softmax([0, x]) is the sigmoid.
                yield torch.stack([torch.zeros_like(rows), rows], dim=1)
            else:
                yield rows[:length] if rows.ndim == 2 else rows[None]


def _forward(model: Model, inputs: dict[str, torch.Tensor]) -> torch.Tensor:
    config, network = model.network.config, model.network
    if (
        config.is_encoder_decoder
        and model.task in (Task.LANGUAGE_MODEL, Task.ENCODER)
        and model.accepts("decoder_input_ids")
    ):
        # The decoder is given the text too, a step behind, so that each position predicts one of its tokens.
        ids = inputs["input_ids"]
        start = getattr(config, "decoder_start_token_id", None) or 0
        inputs["decoder_input_ids"] = torch.cat([torch.full_like(ids[:, :1], start), ids[:, :-1]], dim=1)
    with torch.inference_mode():
        result = network(**inputs, **({"use_cache": False} if model.accepts("use_cache") else {}), return_dict=True)
    if model.task == Task.QUESTION_ANSWERING:
        return torch.stack([result.start_logits, result.end_logits], dim=1)
    values: torch.Tensor = result[0]
    return values


def movement(old: torch.Tensor, new: torch.Tensor, task: Task) -> Movement:
    sums = compare_exactly(old.numpy().reshape(-1), new.numpy().reshape(-1), DEFAULT_THRESHOLD)
    # A model may rule a token out with a logit of minus infinity. Anything else that is not finite is a fault.
    usable = (old.isfinite() & new.isfinite()) | (old.isneginf() & new.isneginf())
    nonfinite = usable.numel() - int(usable.sum())
    if task in (Task.ENCODER, Task.REGRESSION):
        return Movement(sums, nonfinite)
    step = max(1, _DOUBLES_AT_ONCE // old.shape[1])
    divergences = torch.cat(
        [_divergence(*pair) for pair in zip(torch.split(old, step), torch.split(new, step), strict=True)]
    )
    before, after = old.argmax(1), new.argmax(1)
    changed = (before != after) | ~usable.all(1)
    at = int(np.lexsort((divergences.numpy(), changed.numpy()))[-1])
    furthest = (at, int(before[at]), int(after[at]))
    return Movement(sums, nonfinite, len(old), int(changed.sum()), float(divergences.sum()), furthest)


def _divergence(old: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
    """KL(old || new) of each row. What is not finite adds nothing here; it is counted apart."""
    before, after = old.double().log_softmax(1), new.double().log_softmax(1)
    return (before.exp() * (before - after)).nan_to_num(0, 0, 0).sum(1).clamp(min=0)
