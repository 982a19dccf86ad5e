"""safetensors: an 8-byte length, a JSON header, then the tensors' bytes with no gaps."""

import math
import re
from pathlib import Path
from typing import Any

import numpy as np

from monitor.diff.tensor import Contiguous, Tensor
from monitor.errors import Corrupt
from monitor.formats import limits
from monitor.formats.binary import jsontext
from monitor.formats.binary.packed import Packed
from monitor.formats.binary.regions import OCTET, SAVE_AGAIN, Region
from monitor.formats.checkpoint import Checkpoint, ReadOptions
from monitor.formats.metadata import stated_step
from monitor.storage.files import Files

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
_AS_READ = {code: np.dtype(name) for code, name in _WHOLE_BYTES.items()}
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
    path, size = Path(region.path), region.size
    length = int.from_bytes(region.read(files, 0, 8), "little")
    limits.HEADER_BYTES.check(path, length)
    if 8 + length > size:
        raise Corrupt(path, "the file is cut short inside its header", SAVE_AGAIN)
    header = jsontext.load(region.part(8, length), files, "its header")
    metadata = header.pop("__metadata__", None) or {}
    if not isinstance(metadata, dict) or not all(isinstance(value, str) for value in metadata.values()):
        raise Corrupt(path, "its metadata is not a table of strings", SAVE_AGAIN)
    tensors = {name: _tensor(region.path, name, entry, 8 + length) for name, entry in header.items()}
    end = 0
    for (start, stop), name in sorted((entry["data_offsets"], name) for name, entry in header.items()):
        if start != end:
            raise Corrupt(path, f"the data of {name} overlaps another tensor's or leaves a gap", SAVE_AGAIN)
        end = stop
    if (promised := 8 + length + end) != size:
        problem = "is cut short" if size < promised else "has bytes after its last tensor"
        raise Corrupt(path, f"the file {problem} ({size:,} bytes where its header says {promised:,})", SAVE_AGAIN)
    return Checkpoint(path, "safetensors", tensors, (path,), dict(sorted(metadata.items())), stated_step([metadata]))


def _tensor(path: str, name: str, entry: Any, data_start: int) -> Tensor:
    try:
        code, listed, (start, stop) = entry["dtype"], entry["shape"], entry["data_offsets"]
    except (KeyError, TypeError, ValueError):
        raise _malformed(path, name) from None
    if not (type(code) is str and type(listed) is list):
        raise _malformed(path, name)
    for number in (start, stop, *listed):
        if type(number) is not int or not 0 <= number < 1 << 63:
            raise _malformed(path, name)
    if start > stop:
        raise _malformed(path, name)
    limits.DIMENSIONS.check(path, len(listed))
    shape, size, offset = tuple(listed), stop - start, data_start + start
    if code not in _DTYPES:
        return Tensor(name, shape, code, size, Contiguous(path, offset, OCTET), f"the dtype {code} is unknown")
    dtype, bits = _DTYPES[code]
    if math.prod(shape) * bits != size * 8:
        raise Corrupt(path, f"{name} has {size:,} bytes, which do not fit its shape and dtype", SAVE_AGAIN)
    if bits >= 8:
        return Tensor(name, shape, dtype, size, Contiguous(path, offset, _AS_READ[code]))
    raw = Contiguous(path, offset, OCTET)
    if bits == 6:
        return Tensor(name, shape, dtype, size, raw, "the format does not say how 6-bit values are packed")
    return Tensor(name, shape, dtype, size, Packed(raw, np.dtype(dtype), 4))


def _malformed(path: str, name: str) -> Corrupt:
    return Corrupt(path, f"the header's entry for {name} is malformed", SAVE_AGAIN)
