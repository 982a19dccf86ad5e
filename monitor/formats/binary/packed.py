"""Values narrower than a byte."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np

from monitor.diff.tensor import Array, Source, paths_of
from monitor.storage.files import Files


@dataclass(frozen=True, slots=True)
class Packed:
    """Several values to a byte of `octets`, the first in the lowest bits."""

    octets: Source
    dtype: np.dtype[Any]
    bits: int

    @property
    def sequential(self) -> bool:
        return self.octets.sequential

    def paths(self) -> Collection[str] | None:
        return paths_of([self.octets])

    def read(self, files: Files, start: int, out: Array) -> None:
        packed = np.empty(-(-len(out) * self.bits // 8), np.uint8)
        self.octets.read(files, start * self.bits // 8, packed)
        if 8 % self.bits:  # values straddle bytes
            bits = np.unpackbits(packed, count=len(out) * self.bits, bitorder="little").reshape(-1, self.bits)
            out.view(np.uint8)[:] = np.packbits(bits, axis=1, bitorder="little")[:, 0]
            return
        per_byte = 8 // self.bits
        for place in range(per_byte):
            values = out.view(np.uint8)[place::per_byte]
            values[:] = (packed[: len(values)] >> (place * self.bits)) & ((1 << self.bits) - 1)
