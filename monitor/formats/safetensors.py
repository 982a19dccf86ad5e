"""safetensors: an 8-byte length, a JSON header, then the tensors' bytes with no gaps."""

import math
import re

import numpy as np

from monitor.diff.columns import Layout, Locations, TensorColumns
from monitor.diff.tensor import Contiguous
from monitor.errors import Corrupt
from monitor.formats import limits
from monitor.formats.binary.packed import Packed
from monitor.formats.binary.regions import OCTET, SAVE_AGAIN, Region
from monitor.formats.binary.safetensors_header import Description, Header, parse_header
from monitor.formats.checkpoint import Checkpoint, ReadOptions
from monitor.formats.metadata import stated_step
from monitor.formats.registry import Format
from monitor.storage.files import Files
from monitor.storage.paths import as_path

_WHOLE_BYTES = {
    "BOOL": "bool",
    "U8": "uint8",
    "I8": "int8",
    "U16": "uint16",
    "I16": "int16",
    "U32": "uint32",
    "I32": "int32",
    "U64": "uint64",
    "I64": "int64",
    "F16": "float16",
    "BF16": "bfloat16",
    "F32": "float32",
    "F64": "float64",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E8M0": "float8_e8m0fnu",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
}
# Each code's dtype and width in bits.
_DTYPES = {code: (name, np.dtype(name).itemsize * 8) for code, name in _WHOLE_BYTES.items()} | {
    "F4": ("float4_e2m1fn", 4),
    "F6_E2M3": ("float6_e2m3fn", 6),
    "F6_E3M2": ("float6_e3m2fn", 6),
}
_START = re.compile(rb".{5}\0\0\0\s*\{\s*(?:[\"}]|\Z)", re.DOTALL)


def recognises(head: bytes) -> bool:
    return _START.match(head) is not None


def read(region: Region, files: Files, options: ReadOptions) -> Checkpoint:
    path, size = as_path(region.path), region.size
    length = int.from_bytes(region.read(files, 0, 8), "little")
    limits.HEADER_BYTES.check(path, length)
    if 8 + length > size:
        raise Corrupt(path, "the file is cut short inside its header", SAVE_AGAIN)
    header = parse_header(region.path, region.read(files, 8, length))
    layouts = [_layout(region.path, description) for description in header.descriptions]
    if (promised := 8 + length + _data_size(region.path, header)) != size:
        problem = "is cut short" if size < promised else "has bytes after its last tensor"
        raise Corrupt(path, f"the file {problem} ({size:,} bytes where its header says {promised:,})", SAVE_AGAIN)
    tensors = TensorColumns(header.names, layouts, header.description, _locations(region.path, header, 8 + length))
    metadata = dict(sorted(header.metadata.items()))
    return Checkpoint(path, "safetensors", tensors, (path,), metadata, stated_step([header.metadata]))


def _layout(path: str, description: Description) -> Layout:
    name, code, shape, size = description
    if code not in _DTYPES:
        return Layout(shape, code, size, OCTET, f"the dtype {code} is unknown")
    dtype, bits = _DTYPES[code]
    if math.prod(shape) * bits != size * 8:
        raise Corrupt(path, f"{name} has {size:,} bytes, which do not fit its shape and dtype", SAVE_AGAIN)
    if bits == 6:
        return Layout(shape, dtype, size, OCTET, "the format does not say how 6-bit values are packed")
    return Layout(shape, dtype, size, np.dtype(dtype))


def _data_size(path: str, header: Header) -> int:
    """How many bytes the tensors take. Each must begin where the one before it ends."""
    order = np.lexsort((header.stops, header.starts))
    ends = np.append(0, header.stops[order])
    if len(misplaced := order[header.starts[order] != ends[:-1]]):
        name = header.names[misplaced[0]]
        raise Corrupt(path, f"the data of {name} overlaps another tensor's or leaves a gap", SAVE_AGAIN)
    return int(ends[-1])


def _locations(path: str, header: Header, data_start: int) -> Locations:
    offsets = header.starts + data_start
    is_packed = np.array([item.dtype == "F4" for item in header.descriptions], bool)[header.description]
    packed = {
        row: Packed(Contiguous(path, int(offsets[row]), OCTET), np.dtype(_DTYPES["F4"][0]), 4)
        for row in np.flatnonzero(is_packed).tolist()
    }
    return Locations([path], np.where(is_packed, -1, 0), offsets, packed)


FORMAT = Format(
    suffixes=(".safetensors",),
    read=lambda file, options: read(file.region, file.files, options) if recognises(file.head) else None,
)
