"""safetensors: an 8-byte length, a JSON header, then the tensors' bytes with no gaps."""

import json
import math
import os
from pathlib import Path
from typing import Any

import numpy as np

from monitor.diff.tensor import Contiguous, Source, Tensor
from monitor.errors import Corrupt
from monitor.formats import limits
from monitor.formats.checkpoint import Checkpoint, ReadOptions, open_file
from monitor.formats.packed import Packed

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
_REMEDY = "save or copy it again"


def recognises(head: bytes) -> bool:
    return head[8:].lstrip()[:1] == b"{" and head[5:8] == b"\0\0\0"


def read(path: Path, options: ReadOptions) -> Checkpoint:
    with open_file(path) as file:
        size = os.fstat(file.fileno()).st_size
        length = int.from_bytes(file.read(8), "little")
        limits.HEADER_BYTES.check(path, length)
        if 8 + length > size:
            raise Corrupt(path, "the file is cut short inside its header", _REMEDY)
        header = _parse(path, file.read(length))
    metadata = header.pop("__metadata__", None) or {}
    if not isinstance(metadata, dict) or not all(isinstance(value, str) for value in metadata.values()):
        raise Corrupt(path, "its metadata is not a table of strings", _REMEDY)
    tensors = {name: _tensor(path, name, entry, 8 + length) for name, entry in header.items()}
    end = 0
    for (start, stop), name in sorted((entry["data_offsets"], name) for name, entry in header.items()):
        if start != end:
            raise Corrupt(path, f"the data of {name} overlaps another tensor's or leaves a gap", _REMEDY)
        end = stop
    if (promised := 8 + length + end) != size:
        problem = "is cut short" if size < promised else "has bytes after its last tensor"
        raise Corrupt(path, f"the file {problem} ({size:,} bytes where its header says {promised:,})", _REMEDY)
    return Checkpoint(path, "safetensors", tensors, (path,), metadata)


def _parse(path: Path, text: bytes) -> dict[str, Any]:
    limits.TENSORS.check(path, text.count(b'"data_offsets"'))

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        table = dict(pairs)
        if len(table) < len(pairs):
            raise Corrupt(path, "its header has the same name twice", _REMEDY)
        return table

    try:
        header: dict[str, Any] = json.loads(text.decode(), object_pairs_hook=unique)
    except (ValueError, RecursionError) as error:
        raise Corrupt(path, "its header is not valid JSON", _REMEDY) from error
    return header


def _sizes(values: object) -> bool:
    return isinstance(values, list) and all(type(value) is int and 0 <= value < 1 << 63 for value in values)


def _tensor(path: Path, name: str, entry: object, data_start: int) -> Tensor:
    match entry:
        case {"dtype": str(code), "shape": shape, "data_offsets": [start, stop]} if (
            _sizes(shape) and _sizes([start, stop]) and start <= stop
        ):
            limits.DIMENSIONS.check(path, len(shape))
        case _:
            raise Corrupt(path, f"the header's entry for {name} is malformed", _REMEDY)
    size = stop - start
    raw = Contiguous(str(path), data_start + start, np.dtype(np.uint8))
    if code not in _DTYPES:
        return Tensor(name, tuple(shape), code, size, raw, f"the dtype {code} is unknown")
    dtype, bits = _DTYPES[code]
    if math.prod(shape) * bits != size * 8:
        raise Corrupt(path, f"{name} has {size:,} bytes, which do not fit its shape and dtype", _REMEDY)
    if bits == 6:
        return Tensor(name, tuple(shape), dtype, size, raw, "the format does not say how 6-bit values are packed")
    source: Source = Packed(raw, np.dtype(dtype), 4) if bits == 4 else Contiguous(raw.path, raw.offset, np.dtype(dtype))
    return Tensor(name, tuple(shape), dtype, size, source)
