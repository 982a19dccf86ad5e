"""The little that the judge keeps from round to round, and its stored form."""

import json
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Self, TypeVar

import numpy as np

from monitor.diff.sketch import SKETCH_SIZE, Update
from monitor.diff.tensor import Array

BASELINE_ROUNDS = 5
"""How many sound rounds make a baseline, and how many of a client's updates are kept."""
_KEPT_NUMBERS = 10
_VERSION = 1
_Item = TypeVar("_Item")


def extended(series: tuple[_Item, ...], value: _Item | None) -> tuple[_Item, ...]:
    return series if value is None else (*series, value)[-_KEPT_NUMBERS:]


@dataclass(frozen=True, slots=True, eq=False)
class ClientMemory:
    """The series hold only updates that looked right, the oldest first."""

    round: int | None = None
    recent: Array = field(default_factory=lambda: np.empty((0, SKETCH_SIZE), np.float16))
    """Sketches of length 1."""
    norms: tuple[float, ...] = ()
    ratios: tuple[float, ...] = ()
    cosines: tuple[float, ...] = ()
    likeness: Mapping[str, tuple[float, ...]] = field(default_factory=dict)
    """For each thing that it could copy, one less the cosine to it."""
    strikes: Mapping[str, int] = field(default_factory=dict)
    """For each rule, the rounds running in which the update looked wrong."""
    flagged: tuple[str, ...] = ()
    """The rules whose findings hold."""
    twin: str | None = None
    """The client with which it last shared an update, where the past did not show whose that was."""

    def to_bytes(self) -> bytes:
        return _pack(self, "recent", self.recent.astype("<f2").tobytes())

    @classmethod
    def from_bytes(cls, stored: bytes) -> Self:
        values, rest = _unpack(stored)
        return cls(recent=np.frombuffer(rest, "<f2").reshape(-1, SKETCH_SIZE), **values)


@dataclass(frozen=True, slots=True, eq=False)
class FederationMemory:
    round: int | None = None
    last_step: Update | None = None
    residuals: tuple[float, ...] = ()
    unexplained_since: int | None = None
    """The round since which the residual has been too high."""
    turnouts: tuple[int, ...] = ()
    regulars: tuple[str, ...] = ()
    """Clients that have been learnt to report in every round."""
    candidates: tuple[str, ...] = ()
    """The other clients of the last round."""
    steady_rounds: int = 0
    """For how long the candidates have been the same."""
    sampled: bool = False
    """A candidate has stayed away before."""

    def to_bytes(self) -> bytes:
        return _pack(self, "last_step", self.last_step.to_bytes() if self.last_step else b"")

    @classmethod
    def from_bytes(cls, stored: bytes) -> Self:
        values, rest = _unpack(stored)
        return cls(last_step=Update.from_bytes(rest) if rest else None, **values)


@dataclass(frozen=True, slots=True)
class Memory:
    federation: FederationMemory = field(default_factory=FederationMemory)
    clients: Mapping[str, ClientMemory] = field(default_factory=dict)
    """The judge looks up the round's clients and `federation.regulars`. One that is absent here starts afresh."""

    def updated(self, changes: "Memory") -> "Memory":
        return Memory(changes.federation, {**self.clients, **changes.clients})


def _pack(memory: ClientMemory | FederationMemory, binary_field: str, binary: bytes) -> bytes:
    """A version byte, the plain fields as deflated JSON, then the binary field."""
    values = {each.name: getattr(memory, each.name) for each in fields(memory) if each.name != binary_field}
    return bytes([_VERSION]) + zlib.compress(json.dumps(values).encode(), 1) + binary


def _unpack(stored: bytes) -> tuple[dict[str, Any], bytes]:
    inflater = zlib.decompressobj()
    try:
        if stored[:1] == bytes([_VERSION]):
            return json.loads(inflater.decompress(stored[1:]), object_hook=_with_tuples), inflater.unused_data
    except zlib.error:
        pass
    raise ValueError("the stored baseline is damaged, or from a newer version of ckptmon")


def _with_tuples(values: dict[str, Any]) -> dict[str, Any]:
    return {key: tuple(value) if isinstance(value, list) else value for key, value in values.items()}
