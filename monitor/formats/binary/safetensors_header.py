"""The JSON header of a safetensors file, parsed straight into columns."""

from operator import attrgetter
from typing import Annotated, NamedTuple

import msgspec
import numpy as np

from monitor.diff.tensor import Array
from monitor.errors import Corrupt
from monitor.formats import limits
from monitor.formats.binary import jsontext
from monitor.formats.binary.regions import SAVE_AGAIN

_METADATA = "__metadata__"
_BYTES_PER_FIELD, _BYTES_PER_ITEM = 70, 16
_Size = Annotated[int, msgspec.Meta(ge=0, le=(1 << 63) - 1)]


class Description(NamedTuple):
    """What many entries have in common, and the name of the first of them."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    size_bytes: int


class Header(NamedTuple):
    metadata: dict[str, str]
    names: list[str]
    descriptions: list[Description]
    description: Array
    """Each entry's index into `descriptions`."""
    starts: Array
    stops: Array


class _Entry(msgspec.Struct, gc=False):
    """The metadata table is parsed as an entry too, so every field may be absent or a string."""

    dtype: str = ""
    shape: msgspec.Raw = msgspec.Raw(b"null")  # parsed once for each distinct text
    data_offsets: tuple[_Size, _Size] | str = ""


class _MetadataOnly(msgspec.Struct):
    table: dict[str, str] | None = msgspec.field(name=_METADATA)


_ENTRIES = msgspec.json.Decoder(dict[str, _Entry | None])
_SHAPE = msgspec.json.Decoder(tuple[_Size, ...])


def parse_header(path: str, text: bytes) -> Header:
    memory = (
        jsontext.memory_for_strings(text) + _BYTES_PER_FIELD * text.count(b":") + _BYTES_PER_ITEM * text.count(b",")
    )
    limits.JSON_MEMORY.check(path, memory)
    try:
        table = _entries(path, text)
        metadata = _metadata(path, text) if table.pop(_METADATA, None) else {}
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise Corrupt(path, "its header is not valid JSON", SAVE_AGAIN) from error
    limits.TENSORS.check(path, len(table))
    if text.count(b'"data_offsets"') > len(table):
        _refuse_repeated_names(path, text)
    names = list(table)
    entries = [entry for entry in table.values() if entry and entry.data_offsets.__class__ is tuple]
    if len(entries) < len(names):
        is_lacking = (name for name, entry in table.items() if not entry or isinstance(entry.data_offsets, str))
        raise _malformed(path, next(is_lacking))
    numbers = (number for entry in entries for number in entry.data_offsets)
    starts, stops = np.fromiter(numbers, np.int64, 2 * len(entries)).reshape(-1, 2).T
    shapes = map(bytes, map(attrgetter("shape"), entries))
    distinct: dict[tuple[str, bytes, int], int] = {}
    keys = zip(map(attrgetter("dtype"), entries), shapes, (stops - starts).tolist(), strict=True)
    description = np.array([distinct.setdefault(key, len(distinct)) for key in keys], np.int64)
    firsts = np.unique(description, return_index=True)[1].tolist()
    descriptions = [_described(path, names[row], *key) for row, key in zip(firsts, distinct, strict=True)]
    return Header(metadata, names, descriptions, description, starts, stops)


def _entries(path: str, text: bytes) -> dict[str, _Entry | None]:
    try:
        return _ENTRIES.decode(text)
    except msgspec.ValidationError:
        _refuse_repeated_names(path, text)
    # msgspec's error does not say which entry is at fault.
    for name, raw in msgspec.json.decode(text, type=dict[str, msgspec.Raw]).items():
        try:
            msgspec.json.decode(raw, type=_Entry | None)
        except msgspec.ValidationError:
            raise _malformed(path, name) from None
    raise Corrupt(path, "its header has the same name twice", SAVE_AGAIN)


def _metadata(path: str, text: bytes) -> dict[str, str]:
    try:
        return msgspec.json.decode(text, type=_MetadataOnly).table or {}
    except msgspec.ValidationError:
        raise _malformed(path, _METADATA) from None


def _refuse_repeated_names(path: str, text: bytes) -> None:
    """msgspec keeps the last of equal names. In a header too large for this check, the gap that is left shows them."""
    if jsontext.memory_to_parse(text) < limits.JSON_MEMORY.most // 2:
        jsontext.parse(path, text, "its header")


def _described(path: str, name: str, dtype: str, shape: bytes, size_bytes: int) -> Description:
    limits.DIMENSIONS.check(path, shape.count(b",") + 1)
    if not dtype.strip():
        raise Corrupt(path, f"the header's entry for {name} is malformed: it has no dtype", SAVE_AGAIN)
    if size_bytes < 0:
        raise _malformed(path, name)
    try:
        return Description(name, dtype, _SHAPE.decode(shape), size_bytes)
    except (msgspec.DecodeError, UnicodeError):
        raise _malformed(path, name) from None


def _malformed(path: str, name: str) -> Corrupt:
    if name == _METADATA:
        return Corrupt(path, "its metadata is not a table of strings", SAVE_AGAIN)
    return Corrupt(path, f"the header's entry for {name} is malformed", SAVE_AGAIN)
