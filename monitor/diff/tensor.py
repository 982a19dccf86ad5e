"""Named tensors whose values can be read in pieces, wherever they are stored."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import ml_dtypes  # noqa: F401  (teaches NumPy the names bfloat16, float8_e4m3fn, ...)
import numpy as np
from numpy.typing import NDArray

from monitor.diff.names import Role
from monitor.storage.files import Files

Array = NDArray[Any]

CHUNK = 1 << 19
"""Elements read at once. Stored fingerprints depend on it, so it cannot change."""


class ReadsFiles(Protocol):
    def paths(self) -> Collection[str] | None:
        """The files that it reads, which a cluster's workers must see too. None if it holds its values in memory."""


class Source(ReadsFiles, Protocol):
    """Flat, row-major values. A source is small, immutable and picklable, so that any machine can read it.

    One that is made of plain runs of bytes may also have `locate(files, start) -> (Contiguous, count) | None`,
    which says where `count` elements from `start` lie. The compiled pass then reads them by itself.
    """

    @property
    def dtype(self) -> np.dtype[Any]:
        """What `read` yields, in native byte order."""

    @property
    def sequential(self) -> bool:
        """True where a seek is costly (compressed data): one thread then reads the tensor from start to end."""

    def read(self, files: Files, start: int, out: Array) -> None:
        """Fill the flat, contiguous `out` with the elements from `start`, which is a multiple of CHUNK."""


@dataclass(frozen=True, slots=True)
class Tensor:
    name: str
    shape: tuple[int, ...]
    dtype: str
    """The type as stored, for people. It differs from `source.dtype` where values are dequantised."""
    size_bytes: int
    source: Source | None
    """None where the file holds no values for it."""
    undecodable: str | None = None
    """Why the values cannot be had. A source then yields the `size_bytes` stored bytes, as uint8."""
    device: str | None = None
    role: Role | None = None
    """Set by a reader that knows it. Otherwise it follows from the name and the dtype."""

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def length(self) -> int:
        """How many elements the source yields."""
        return self.size_bytes if self.undecodable else self.numel


@dataclass(frozen=True, slots=True)
class Contiguous:
    """Elements that lie one after another in a file."""

    path: str
    offset: int
    dtype: np.dtype[Any]
    sequential = False

    def read(self, files: Files, start: int, out: Array) -> None:
        files.read_into(self.path, self.offset + start * self.dtype.itemsize, out.view(np.uint8).data)

    def paths(self) -> Collection[str] | None:
        return (self.path,)


@dataclass(frozen=True, slots=True, eq=False)
class InMemory:
    values: Array
    sequential = False

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.values.dtype.newbyteorder("=")

    def read(self, files: Files, start: int, out: Array) -> None:
        out[:] = self.values[start : start + len(out)]

    def paths(self) -> Collection[str] | None:
        return None


def paths_of(sources: Iterable[ReadsFiles]) -> Collection[str] | None:
    """The files that several sources read. None if any of them holds its values in memory."""
    found: set[str] = set()
    for source in sources:
        if (paths := source.paths()) is None:
            return None
        found.update(paths)
    return found


def chunks(tensor: Tensor) -> Iterator[Array]:
    """The tensor's flat values, CHUNK at a time."""
    if tensor.source is None:
        return
    with Files() as files:
        for start in range(0, tensor.length, CHUNK):
            out = np.empty(min(CHUNK, tensor.length - start), tensor.source.dtype)
            tensor.source.read(files, start, out)
            yield out


def is_integral(dtype: str) -> bool:
    return dtype.startswith(("int", "uint", "bool"))


# One unit in the last place, relative to the value.
_ROUNDING = {"bfloat16": 2.0**-7, "float16": 2.0**-10, "float32": 2.0**-23, "float64": 0.0}
_COARSE_ROUNDING = 2.0**-4


def precision(dtype: str | None) -> float:
    """The relative change that the dtype's rounding alone can make."""
    return _ROUNDING.get(dtype or "", _COARSE_ROUNDING)


# A checkpoint's tensors as columns, so that 150,000 of them are a few arrays and not 450,000 objects.


class Layout(NamedTuple):
    """All of a `Tensor` but its name and where its values are. Most tensors share it with many others."""

    shape: tuple[int, ...]
    dtype: str
    size_bytes: int
    source_dtype: np.dtype[Any] | None
    """What its source yields. None where the file holds no values for it."""
    undecodable: str | None = None
    device: str | None = None
    role: Role | None = None

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def length(self) -> int:
        """How many elements its source yields."""
        return self.size_bytes if self.undecodable else self.numel

    @property
    def is_decoded(self) -> bool:
        return self.source_dtype is not None and not self.undecodable


@dataclass(frozen=True, eq=False)
class Locations:
    """Where the values of each of several tensors are."""

    paths: Sequence[str]
    path: Array
    """Each row's index into `paths`, or -1 if its values do not simply lie one after another in a file."""
    offset: Array
    sources: Mapping[int, Source] = field(default_factory=dict)
    """By row, for those others."""

    def source(self, row: int, dtype: np.dtype[Any]) -> Source:
        path = self.path[row]
        return self.sources[row] if path < 0 else Contiguous(self.paths[path], int(self.offset[row]), dtype)

    def take(self, rows: Array) -> "Locations":
        """These rows, with only the paths that they use."""
        path = self.path[rows]
        used = np.unique(path[path >= 0])
        others = zip(np.flatnonzero(path < 0).tolist(), rows[path < 0].tolist(), strict=True)
        return Locations(
            [self.paths[index] for index in used.tolist()],
            np.where(path < 0, -1, np.searchsorted(used, path)),
            self.offset[rows],
            {new: self.sources[old] for new, old in others if old in self.sources},
        )


@dataclass(frozen=True, eq=False, repr=False)
class TensorColumns(Mapping[str, Tensor]):
    """Tensors by name, in the order of their file. A `Tensor` is made only when one is asked for."""

    names: list[str]
    layouts: Sequence[Layout]
    layout: Array
    """Each row's index into `layouts`."""
    locations: Locations

    @classmethod
    def of(cls, tensors: Mapping[str, Tensor]) -> "TensorColumns":
        if isinstance(tensors, TensorColumns):
            return tensors
        layouts: dict[tuple[Any, ...], int] = {}
        paths: dict[str, int] = {}
        sources: dict[int, Source] = {}
        numbers: list[int] = []
        for row, tensor in enumerate(tensors.values()):
            source = tensor.source
            dtype = None if source is None else source.dtype
            # NumPy takes None for float64 when it compares dtypes, hence the last item.
            key = (tensor.shape, tensor.dtype, tensor.size_bytes, dtype, tensor.undecodable, tensor.device, tensor.role)
            layout = layouts.setdefault((*key, source is None), len(layouts))
            if type(source) is Contiguous:
                numbers += layout, paths.setdefault(source.path, len(paths)), source.offset
            else:
                numbers += layout, -1, 0
                if source is not None:
                    sources[row] = source
        layout_of, path, offset = np.array(numbers, np.int64).reshape(-1, 3).T
        distinct = [Layout._make(key[:-1]) for key in layouts]
        return cls(list(tensors), distinct, layout_of, Locations(list(paths), path, offset, sources))

    @classmethod
    def joined(cls, parts: Sequence["TensorColumns"]) -> "TensorColumns":
        """One or more parts, which share no name, one after another."""
        names: list[str] = []
        paths: list[str] = []
        layouts: dict[tuple[Layout, bool], int] = {}
        sources: dict[int, Source] = {}
        layout, path = [], []
        for part in parts:
            where = part.locations
            codes = [layouts.setdefault((item, item.source_dtype is None), len(layouts)) for item in part.layouts]
            layout.append(np.array(codes, np.int64)[part.layout])
            path.append(np.where(where.path < 0, -1, where.path + len(paths)))
            sources.update({len(names) + row: source for row, source in where.sources.items()})
            names += part.names
            paths += where.paths
        offset = np.concatenate([part.locations.offset for part in parts])
        locations = Locations(paths, np.concatenate(path), offset, sources)
        return cls(names, [item for item, _ in layouts], np.concatenate(layout), locations)

    @cached_property
    def rows(self) -> dict[str, int]:
        return dict(zip(self.names, range(len(self.names)), strict=True))

    def __len__(self) -> int:
        return len(self.names)

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __contains__(self, name: object) -> bool:
        return name in self.rows

    def __getitem__(self, name: str) -> Tensor:
        return self.tensor(self.rows[name])

    def __repr__(self) -> str:
        return f"<{len(self):,} tensors by name>"

    def tensor(self, row: int) -> Tensor:
        shape, dtype, size_bytes, source_dtype, undecodable, device, role = self.layouts[self.layout[row]]
        source = None if source_dtype is None else self.locations.source(row, source_dtype)
        return Tensor(self.names[row], shape, dtype, size_bytes, source, undecodable, device, role)

    def take(self, rows: Array, names: list[str]) -> "TensorColumns":
        """These rows, under the given names."""
        return replace(self, names=names, layout=self.layout[rows], locations=self.locations.take(rows))

    def counted_layouts(self) -> list[tuple[Layout, int]]:
        """Each layout that is in use, and how many tensors have it."""
        counts = np.bincount(self.layout, minlength=len(self.layouts)).tolist()
        return [(layout, count) for layout, count in zip(self.layouts, counts, strict=True) if count]

    def unread(self) -> dict[str, str]:
        """The tensors whose values cannot be decoded, each with the reason."""
        rows = np.flatnonzero(np.array([not layout.is_decoded for layout in self.layouts], bool)[self.layout])
        return {self.names[row]: self.layouts[self.layout[row]].undecodable or NO_VALUES for row in rows.tolist()}


NO_VALUES = "the file holds no values for it"
