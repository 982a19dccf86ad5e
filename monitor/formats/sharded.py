"""Shards and the JSON index that lists them, read as one checkpoint."""

import json
import os
from collections.abc import Callable
from pathlib import Path

from monitor.diff.tensor import Tensor
from monitor.errors import CheckpointError, Corrupt
from monitor.formats import limits
from monitor.formats.checkpoint import Checkpoint, ReadOptions, member, open_file

_REMEDY = "save or copy the whole checkpoint again"


def read(index: Path, options: ReadOptions, read_file: Callable[[Path, ReadOptions], Checkpoint]) -> Checkpoint:
    weight_map = _weight_map(index)
    files = [member(index, name, options) for name in sorted(set(weight_map.values()))]
    tensors: dict[str, Tensor] = {}
    metadata: dict[str, object] = {}
    for path in files:
        try:
            shard = read_file(path, options)
        except CheckpointError as error:
            raise type(error)(index, f"shard {path.name}: {error.cause}", error.remedy) from error
        if repeated := tensors.keys() & shard.tensors.keys():
            raise Corrupt(index, f"{min(repeated)} is in two shards", _REMEDY)
        tensors.update(shard.tensors)
        metadata.update(shard.metadata)
        limits.TENSORS.check(index, len(tensors))
    if absent := weight_map.keys() - tensors.keys():
        name = min(absent)
        raise Corrupt(index, f"the index lists {name}, which {weight_map[name]} does not hold", _REMEDY)
    return Checkpoint(index, shard.format, tensors, (index, *files), metadata | {"shards": len(files)})


def _weight_map(index: Path) -> dict[str, str]:
    with open_file(index) as file:
        limits.HEADER_BYTES.check(index, os.fstat(file.fileno()).st_size)
        try:
            content = json.load(file)
        except (ValueError, RecursionError) as error:
            raise Corrupt(index, "the index is not valid JSON", _REMEDY) from error
    match content:
        case {"weight_map": dict(names)} if names and all(isinstance(shard, str) for shard in names.values()):
            return names
    raise Corrupt(index, "the index has no weight_map from tensor names to files", _REMEDY)
