"""Stretches of bytes, in a file or inside an encoded stream, that can be read at any offset."""

import codecs
import io
import os
import zlib
from bisect import bisect_right
from collections.abc import Callable, Collection
from copy import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from monitor.diff.tensor import Array, Contiguous, InMemory, Source, paths_of
from monitor.errors import Corrupt
from monitor.formats import filesystem
from monitor.storage.files import Files

OCTET = np.dtype(np.uint8)
SAVE_AGAIN = "save or copy it again"

_INPUT_BYTES = 1 << 16
_BLOCK_BYTES = 1 << 19
_MOST_MARKS = 128


class Decoder(Protocol):
    def decode(self, data: bytes) -> tuple[bytes, int]:
        """The next output, and how much of `data` it used. Raises ValueError."""


class Coding(NamedTuple):
    stored: "Region"
    decoder: Callable[[], Decoder]


class Region(NamedTuple):
    path: str
    offset: int
    size: int
    within: Coding | bytes | None = None
    """What `offset` counts in, where that is not the file: decoded output, or a few bytes already in memory."""

    def part(self, start: int, size: int) -> "Region":
        if start < 0 or size < 0 or start + size > self.size:
            raise Corrupt(self.path, "the file is cut short", SAVE_AGAIN)
        return Region(self.path, self.offset + start, size, self.within)

    def values(self, dtype: np.dtype[Any], skip: int = 0) -> Source:
        """The elements after `skip` bytes. Unlike sources in general, this one can start at any element."""
        start = self.offset + skip
        if self.within is None:
            return Contiguous(self.path, start, dtype)
        if isinstance(self.within, bytes):
            return InMemory(np.frombuffer(self.within, dtype, (self.size - skip) // dtype.itemsize, start))
        return Decoded(self.within, start, dtype)

    def read(self, files: Files, start: int, size: int) -> bytes:
        """At most `size` bytes."""
        size = min(size, self.size - start)
        if size <= 0:
            return b""
        out = bytearray(size)
        if self.within is None:
            files.read_into(self.path, self.offset + start, memoryview(out))
        else:
            self.values(OCTET).read(files, start, np.frombuffer(out, OCTET))
        return bytes(out)

    def decoded(self, decoder: Callable[[], Decoder], size: int) -> "Region":
        return Region(self.path, 0, size, Coding(self, decoder))


def whole(path: Path) -> Region:
    name, size = filesystem.pin(path)
    return Region(name, 0, size)


class Inflate:
    def __init__(self) -> None:
        self._stream = zlib.decompressobj(-zlib.MAX_WBITS)

    def __copy__(self) -> "Inflate":
        twin = Inflate()
        twin._stream = self._stream.copy()
        return twin

    def decode(self, data: bytes) -> tuple[bytes, int]:
        if self._stream.eof:
            return b"", 0
        try:
            return self._stream.decompress(data, _BLOCK_BYTES), len(data) - len(self._stream.unconsumed_tail)
        except zlib.error as error:
            raise ValueError(error) from error


class Latin1:
    """Pickle protocol 2, which torch.save uses, has no bytes type: it writes each byte as a character, in UTF-8."""

    def decode(self, data: bytes) -> tuple[bytes, int]:
        text, used = codecs.utf_8_decode(data, "strict", False)
        return text.encode("latin-1"), used


class _Cursor:
    """A place in decoded output. It leaves marks on its way, so that going back does not mean starting again."""

    def __init__(self, coding: Coding) -> None:
        self._stored, self._decoder = coding.stored, coding.decoder()
        self._block, self._start, self._used = b"", 0, 0
        self._marks = [(0, 0, coding.decoder())]
        self._spacing = 2 * _BLOCK_BYTES

    def read(self, files: Files, position: int, out: memoryview) -> None:
        start, used, decoder = self._marks[bisect_right(self._marks, position, key=lambda mark: mark[0]) - 1]
        if position < self._start or start > self._start + len(self._block):
            self._block, self._start, self._used, self._decoder = b"", start, used, copy(decoder)
        while out:
            while position >= self._start + len(self._block):
                self._advance(files)
            piece = memoryview(self._block)[position - self._start :][: len(out)]
            out[: len(piece)] = piece
            out, position = out[len(piece) :], position + len(piece)

    def _advance(self, files: Files) -> None:
        self._start += len(self._block)
        self._block = b""
        if self._start >= self._marks[-1][0] + self._spacing:
            self._marks.append((self._start, self._used, copy(self._decoder)))
            if len(self._marks) > _MOST_MARKS:
                self._marks, self._spacing = self._marks[::2], 2 * self._spacing
        wanted = min(_INPUT_BYTES, 256 + 4 * self._used)  # little at first: often only a header is wanted
        try:
            self._block, used = self._decoder.decode(self._stored.read(files, self._used, wanted))
        except ValueError as error:
            raise Corrupt(self._stored.path, "its compressed or encoded values are damaged", SAVE_AGAIN) from error
        if not (self._block or used):
            raise Corrupt(self._stored.path, "its compressed or encoded values end too soon", SAVE_AGAIN)
        self._used += used

    def close(self) -> None:
        self._marks.clear()


@dataclass(frozen=True, slots=True)
class Decoded:
    coding: Coding
    offset: int
    dtype: np.dtype[Any]
    sequential = True

    def read(self, files: Files, start: int, out: Array) -> None:
        cursor = files.resource(self.coding, lambda: _Cursor(self.coding))
        cursor.read(files, self.offset + start * self.dtype.itemsize, out.view(np.uint8).data)

    def paths(self) -> Collection[str] | None:
        return paths_of([self.coding.stored.values(OCTET)])


class RegionFile(io.RawIOBase):
    """A region as a file object, for libraries that would otherwise lock or map the file."""

    def __init__(self, region: Region, files: Files) -> None:
        self._region, self._files, self._position = region, files, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._region.size)[whence])
        return self._position

    def readinto(self, buffer: Any) -> int:
        data = self._region.read(self._files, self._position, len(buffer))
        memoryview(buffer).cast("B")[: len(data)] = data
        self._position += len(data)
        return len(data)
