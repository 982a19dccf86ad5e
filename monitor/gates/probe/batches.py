"""Texts as validated batches of token ids."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader

from monitor.errors import Unsupported
from monitor.gates.probe.models import Model, blamed_on
from monitor.gates.probe.report import BatchTensor
from monitor.gates.probe.texts import Text
from monitor.gates.settings import ProbeSettings

_FIRST_VALUES = 8


@dataclass(frozen=True, slots=True)
class Batch:
    texts: list[Text]
    tensors: dict[str, torch.Tensor]
    lengths: list[int]
    """Each sequence's tokens without its padding, which is on the right."""


def batches(texts: Sequence[Text], tokenizer: Any, settings: ProbeSettings) -> Iterable[Batch]:
    dataset: Any = texts
    # With a generator of its own, the loader leaves the caller's random state alone.
    return DataLoader(
        dataset, settings.batch_size, collate_fn=partial(_collate, tokenizer, settings), generator=torch.Generator()
    )


def _collate(tokenizer: Any, settings: ProbeSettings, texts: list[Text]) -> Batch:
    truncating = settings.truncation != "none"
    what = f"the tokenizer failed on lines {texts[0].line} to {texts[-1].line}"
    with blamed_on(settings.texts, what, "try --truncation longest_first or a larger --max-length"):
        encoded = tokenizer(
            [text.first for text in texts],
            None if texts[0].second is None else [text.second for text in texts],
            padding=False if settings.padding == "none" else settings.padding,
            truncation=settings.truncation if truncating else False,
            max_length=settings.max_length if truncating or settings.padding == "max_length" else None,
            return_attention_mask=True,
            return_token_type_ids=settings.token_type_ids,
            return_special_tokens_mask=settings.special_tokens_mask,
        )
    ids = encoded["input_ids"]
    for text, row in zip(texts, ids, strict=True):
        if len(row) != len(ids[0]):
            cause = f"lines {texts[0].line} and {text.line} have {len(ids[0])} and {len(row)} tokens in one batch"
            raise Unsupported(settings.texts, cause, "use --padding longest or --batch-size 1")
    dtype = getattr(torch, settings.id_dtype)
    tensors = {name: torch.tensor(rows, dtype=dtype, device=settings.device) for name, rows in encoded.items()}
    return Batch(texts, tensors, tensors["attention_mask"].sum(-1).tolist())


def validate(batch: Batch, model: Model, settings: ProbeSettings) -> None:
    ids = batch.tensors["input_ids"]
    for name, tensor in batch.tensors.items():
        if tensor.shape != ids.shape:
            cause = f"the tokenizer made {name} {list(tensor.shape)} for ids {list(ids.shape)}"
            raise Unsupported(settings.texts, cause, "use another --tokenizer")
    most = model.longest_input
    for text, length in zip(batch.texts, batch.lengths, strict=True):
        if not length:
            raise Unsupported(settings.texts, f"line {text.line} gives no token", "mend or remove it")
        if most and length > most:
            cause = f"line {text.line} has {length:,} tokens and the model takes {most:,}"
            raise Unsupported(settings.texts, cause, "use --truncation longest_first")
    tables = {"input_ids": ("token id", model.network.get_input_embeddings().weight.shape[0])}
    if "token_type_ids" in batch.tensors and (types := getattr(model.network.config, "type_vocab_size", 0)):
        tables["token_type_ids"] = ("token type id", types)
    for name, (what, size) in tables.items():
        values = batch.tensors[name]
        if len(outside := ((values < 0) | (values >= size)).nonzero()):
            row, column = outside[0].tolist()
            cause = f"line {batch.texts[row].line} of the texts gives {what} {int(values[row, column]):,}"
            cause += f", outside the model's embedding table of {size:,}"
            raise Unsupported(model.location, cause, "name the model's own tokenizer with --tokenizer")


def described(batch: Batch) -> list[BatchTensor]:
    tensors = batch.tensors | {"lengths": torch.tensor(batch.lengths)}
    return [
        BatchTensor(
            name,
            tuple(tensor.shape),
            str(tensor.dtype).removeprefix("torch."),
            str(tensor.device),
            tensor.nbytes,
            tensor.flatten()[:_FIRST_VALUES].tolist(),
        )
        for name, tensor in tensors.items()
    ]
