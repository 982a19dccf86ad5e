"""torch.distributed.checkpoint: a pickled `.metadata` that lists each tensor's chunks in the ranks' files.

A chunk is a whole `torch.save` zip. It is looked into only when its values are read.
"""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from monitor.diff.tensor import Array, Tensor
from monitor.errors import Corrupt, Unsupported
from monitor.formats import limits, metadata, pytorch
from monitor.formats.binary import strided
from monitor.formats.binary.archive import open_archive
from monitor.formats.binary.conversions import by_bytes
from monitor.formats.binary.regions import OCTET, Region, whole
from monitor.formats.binary.strided import Shape
from monitor.formats.checkpoint import Checkpoint, ReadOptions, member
from monitor.formats.torch import unpickle
from monitor.formats.torch.pickled_tensors import CARRIERS, Builder, View, dtype_name, is_tensor, sizes, typed
from monitor.formats.torch.tree import fields_of
from monitor.formats.torch.unpickle import Instance
from monitor.formats.torch.weights import find_weights
from monitor.storage.files import Files

_REMEDY = "save or copy the whole checkpoint again"
_BYTES_PER_UNIT, _MOST_TIMES_USUAL = 1000, 10


class Tile(NamedTuple):
    corner: Shape
    shape: Shape
    blob: Region


class _Blob(NamedTuple):
    region: Region
    transformed: bool


class _Views(dict[Tile, View]):
    def close(self) -> None:
        self.clear()


@dataclass(frozen=True, slots=True)
class Tiled:
    name: str
    shape: Shape
    dtype: np.dtype[Any]
    tiles: tuple[Tile, ...]
    sequential = False

    def read(self, files: Files, start: int, out: Array) -> None:
        views = files.resource(_Views, _Views)
        for corner, box in strided.boxes(self.shape, start, out):
            covered = np.zeros(box.shape, bool)
            for tile in self.tiles:
                place, inside = [], []
                for first, size, tile_first, tile_size in zip(corner, box.shape, tile.corner, tile.shape, strict=True):
                    low, high = max(first, tile_first), min(first + size, tile_first + tile_size)
                    if low >= high:
                        break
                    place.append(slice(low - first, high - first))
                    inside.append(low - tile_first)
                else:
                    view = views.get(tile) or views.setdefault(tile, self._view(files, tile))
                    part: Any = (*place, ...)  # the dots keep a scalar's box a view
                    offset = strided.offset_of(inside, view.strides)
                    strided.gather(files, view.storage, offset, view.strides, box[part])
                    covered[part] = True
            if not covered.all():
                raise Corrupt(self.tiles[0].blob.path, f"the chunks of {self.name} overlap and leave a gap", _REMEDY)

    def _view(self, files: Files, tile: Tile) -> View:
        builder = pytorch.new_builder(tile.blob.path, files)
        content = pytorch.load_zip(open_archive(tile.blob, files), builder.budget)
        if isinstance(content, Instance) and "_rebuild_tensor" in content.kind:
            view = builder.view(self.name, content)
            if view.shape == tile.shape and view.storage.dtype == self.dtype:
                return view
        raise Corrupt(tile.blob.path, f"a chunk of {self.name} is not what .metadata says", _REMEDY)


def recognises(head: bytes) -> bool:
    return pytorch.recognises_pickle(head) and b".checkpoint.metadata" in head[:80]


def read(index: Region, files: Files, options: ReadOptions) -> Checkpoint:
    path = Path(index.path)
    builder = pytorch.new_builder(index.path, files)
    builder.budget.limit = _work_allowed(path.parent)
    match fields_of(unpickle.load(index, files, builder.budget)[0]):
        case {"state_dict_metadata": dict(entries), "storage_data": dict(storage)} as content:
            blobs, parts = _blobs(path, storage, files, builder.budget, options)
        case _:
            raise Corrupt(path, "it does not list tensors and where they are stored", _REMEDY)
    paths = fields_of(content.get("planner_data"))
    root: dict[str, Any] = {}
    for name, entry in entries.items():
        if type(name) is not str:
            raise Corrupt(path, "it has a name that is not text", _REMEDY)
        value = _tensor(name, entry, blobs, builder) if fields_of(entry) else blobs.get((name, None))
        _place(root, name, paths.get(name), value, builder)
    weights = find_weights(root, builder, options)

    def resolve(value: object) -> object:
        if isinstance(value, _Blob) and not value.transformed:
            value = pytorch.load_zip(open_archive(value.region, files), builder.budget)
        return metadata.number_in(builder.tensor("a number", value)) if is_tensor(value) else value

    facts, step = pytorch.describe(weights, resolve)
    facts = {"version": content.get("version"), "shards": len(parts)} | facts
    return Checkpoint(path, "pytorch-dcp", weights.tensors, (path, *sorted(parts)), facts, step)


def _work_allowed(folder: Path) -> limits.Limit:
    """.metadata grows with tensors times ranks, so the checkpoint of a large job earns more work by its size."""
    usual = limits.PICKLE_WORK
    earned = sum(part.lstat().st_size for part in folder.glob("*.distcp")) // _BYTES_PER_UNIT
    return replace(usual, most=min(max(usual.most, earned), _MOST_TIMES_USUAL * usual.most))


def _blobs(
    path: Path, storage: dict[Any, Any], files: Files, budget: limits.Budget, options: ReadOptions
) -> tuple[dict[tuple[str, str | None], _Blob], set[Path]]:
    """Each item's bytes, by its name and its offsets as text, and the files that hold them."""
    blobs: dict[tuple[str, str | None], _Blob] = {}
    parts: dict[str, Region] = {}
    last: dict[str, _Blob] = {}
    for key, value in storage.items():
        budget.spend(25)
        where, info = fields_of(key), fields_of(value)
        name, file, span = where.get("fqn"), info.get("relative_path"), sizes((info.get("offset"), info.get("length")))
        if type(name) is not str or type(file) is not str or span is None:
            raise Corrupt(path, "its list of chunks is malformed", _REMEDY)
        if file not in parts:
            limits.PARTS.check(path, len(parts) + 1)
            parts[file] = whole(member(path, file, options))
        if sum(span) > parts[file].size:
            raise Corrupt(path, f"its part {file} is cut short", _REMEDY)
        corner = sizes(where.get("offset"))
        blob = _Blob(parts[file].part(*span), bool(info.get("transform_descriptors")))
        blobs[name, None if corner is None else str(corner)] = blob
        if file not in last or blob.region.offset > last[file].region.offset:
            last[file] = blob
    for file, blob in last.items():  # a copy may have its full size before it has its content
        if not any(blob.region.read(files, max(0, blob.region.size - 32), 32)) and not blob.transformed:
            raise Corrupt(path, f"its part {file} ends in zeros", _REMEDY)
    return blobs, {Path(part.path) for part in parts.values()}


def _tensor(name: str, entry: object, blobs: dict[tuple[str, str | None], _Blob], builder: Builder) -> Tensor:
    malformed = Corrupt(builder.path, f"the chunks of {name} do not make up the whole tensor", _REMEDY)
    match fields_of(entry):
        case {"properties": Instance(state=(given, *_) | {"dtype": given}), "size": size, "chunks": list(chunks)}:
            dtype, shape = dtype_name(given), sizes(size)
        case _:
            raise malformed
    if shape is None:
        raise malformed
    builder.budget.spend(25 + len(chunks) * (20 + 4 * len(shape)))
    tiles: dict[str, Tile] = {}
    transformed = False
    for chunk in map(fields_of, chunks):
        corner, extent = sizes(chunk.get("offsets")), sizes(chunk.get("sizes"))
        if corner is None or extent is None or not len(corner) == len(extent) == len(shape):
            raise malformed
        if 0 in extent:
            continue
        blob = blobs.get((name, str(corner)))
        if blob is None or any(first + size > most for first, size, most in zip(corner, extent, shape, strict=True)):
            raise malformed
        if dtype in CARRIERS and blob.region.size == math.prod(extent) * CARRIERS[dtype].itemsize:
            remedy = "save it in the default serialization format"
            raise Unsupported(builder.path, "its chunks are not in torch.save's format", remedy)
        tiles[str(corner)] = Tile(corner, extent, blob.region)
        transformed |= blob.transformed
    ordered = tuple(sorted(tiles.values(), key=lambda tile: tile.corner))
    if sum(math.prod(tile.shape) for tile in ordered) != math.prod(shape):
        raise malformed
    if transformed or dtype not in CARRIERS or dtype.startswith("q"):
        why = "its chunks are compressed by an extension" if transformed else f"the dtype {dtype} is not decoded"
        return by_bytes(name, shape, dtype, why, [(tile.blob.values(OCTET), tile.blob.size) for tile in ordered])
    return typed(name, shape, dtype, Tiled(name, shape, CARRIERS[dtype], ordered), None)


def _place(root: dict[str, Any], name: str, keys: object, value: object, builder: Builder) -> None:
    """Put a value back where it was before the planner flattened the state dict."""
    if not isinstance(keys, tuple | list) or not keys:
        keys = (name,)
    limits.DEPTH.check(builder.path, len(keys))
    builder.budget.spend(15 * len(keys))
    *outer, innermost = (key if type(key) is str else unpickle.key_text(key) for key in keys)
    table = root
    for key in outer:
        table = table.setdefault(key, {})
        if type(table) is not dict:
            break
    if type(table) is not dict or innermost in table:
        raise Corrupt(builder.path, f"{name} has the same place as another entry", _REMEDY)
    table[innermost] = value
