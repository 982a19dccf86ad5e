"""One tensor out of the blocks that several ranks hold."""

import math
from bisect import bisect_right
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from monitor.diff.tensor import Array, Contiguous, InMemory, Source, paths_of
from monitor.errors import Corrupt
from monitor.formats.binary import strided
from monitor.formats.binary.strided import Shape
from monitor.storage.files import Files

WHOLE_AGAIN = "save or copy the whole checkpoint again"


class Tile(NamedTuple):
    corner: Shape
    shape: Shape
    source: Source
    """The block's row-major values. It must be able to start at any element."""


def locate(source: Source, files: Files, start: int, most: int) -> tuple[Contiguous, int] | None:
    """Where the element `start` lies in a file, and how many of the next `most` follow it there."""
    if isinstance(source, Contiguous):
        return Contiguous(source.path, source.offset + start * source.dtype.itemsize, source.dtype), most
    found = source.locate(files, start) if hasattr(source, "locate") else None
    return found and (found[0], min(found[1], most))


@dataclass(frozen=True, slots=True)
class Concatenated:
    """Sources of one dtype, one after another."""

    parts: tuple[Source, ...]
    starts: tuple[int, ...]
    """Each part's first element, and last the total length."""

    @staticmethod
    def of(parts: Iterable[tuple[Source, int]]) -> "Concatenated":
        sources, lengths = zip(*parts, strict=True)
        return Concatenated(sources, tuple(accumulate(lengths, initial=0)))

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.parts[0].dtype

    @property
    def sequential(self) -> bool:
        return self.parts[0].sequential

    def read(self, files: Files, start: int, out: Array) -> None:
        while len(out):
            index = bisect_right(self.starts, start) - 1
            count = min(len(out), self.starts[index + 1] - start)
            self.parts[index].read(files, start - self.starts[index], out[:count])
            start, out = start + count, out[count:]

    def locate(self, files: Files, start: int) -> tuple[Contiguous, int] | None:
        index = bisect_right(self.starts, start) - 1
        return locate(self.parts[index], files, start - self.starts[index], self.starts[index + 1] - start)

    def paths(self) -> Collection[str] | None:
        return paths_of(self.parts)


@dataclass(frozen=True, slots=True)
class Tiled:
    """Blocks that split more than the first dimension, so that their rows interleave."""

    path: str
    name: str
    shape: Shape
    tiles: tuple[Tile, ...]
    sequential = False

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.tiles[0].source.dtype

    def read(self, files: Files, start: int, out: Array) -> None:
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
                    strides = strided.row_major(tile.shape)
                    strided.gather(files, tile.source, strided.offset_of(inside, strides), strides, box[tuple(place)])
                    covered[tuple(place)] = True
            if not covered.all():
                raise _overlap(self.path, self.name)

    def paths(self) -> Collection[str] | None:
        return paths_of(tile.source for tile in self.tiles)


def assemble(path: str, name: str, shape: Shape, dtype: np.dtype[Any], tiles: Iterable[Tile]) -> Source:
    """The source of a whole tensor. Raises Corrupt if the tiles do not make it up, as when a rank is missing."""
    ordered = sorted((tile for tile in tiles if 0 not in tile.shape), key=lambda tile: tile.corner)
    if sum(math.prod(tile.shape) for tile in ordered) != math.prod(shape) or not all(
        _fits(tile, shape) for tile in ordered
    ):
        raise Corrupt(path, f"the chunks of {name} do not make up the whole tensor", WHOLE_AGAIN)
    if len(ordered) < 2:
        return ordered[0].source if ordered else InMemory(np.empty(0, dtype))
    if any(tile.shape[1:] != shape[1:] for tile in ordered):
        return Tiled(path, name, shape, tuple(ordered))
    rows = Concatenated.of((tile.source, math.prod(tile.shape)) for tile in ordered)
    width = math.prod(shape[1:])
    if any(tile.corner[0] * width != start for tile, start in zip(ordered, rows.starts, strict=False)):
        raise _overlap(path, name)
    return rows


def _fits(tile: Tile, shape: Shape) -> bool:
    if not len(tile.corner) == len(tile.shape) == len(shape):
        return False
    return all(first + size <= most for first, size, most in zip(tile.corner, tile.shape, shape, strict=True))


def _overlap(path: str, name: str) -> Corrupt:
    return Corrupt(path, f"the chunks of {name} overlap and leave a gap", WHOLE_AGAIN)
