"""The stored form of memories and profiles: a version byte, deflated JSON, then any raw bytes."""

import zlib
from typing import TypeVar

import msgspec

_MAX_JSON_BYTES = 64 << 20
_Stored = TypeVar("_Stored", bound=msgspec.Struct)


def pack(version: int, values: msgspec.Struct, raw: bytes = b"") -> bytes:
    return bytes([version]) + zlib.compress(msgspec.json.encode(values), 1) + raw


def unpack(stored: bytes, version: int, kind: type[_Stored]) -> tuple[_Stored, bytes]:
    """Keys that are absent get their defaults, so that a form can gain keys within one version."""
    inflater = zlib.decompressobj()
    try:
        if stored[:1] == bytes([version]):
            text = inflater.decompress(stored[1:], _MAX_JSON_BYTES)
            return msgspec.json.decode(text, type=kind), inflater.unused_data
    except (zlib.error, msgspec.DecodeError):
        pass
    raise ValueError("the stored baseline or profile is damaged, or from a newer version of ckptmon")
