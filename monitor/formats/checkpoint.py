"""What every reader is given, and what it returns."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO

import numpy as np

from monitor.diff.tensor import Array, Tensor, chunks
from monitor.errors import Corrupt, Unsupported
from monitor.storage.files import open_regular


@dataclass(frozen=True, slots=True)
class ReadOptions:
    subtree: str | None = None
    """The dotted key under which the weights are, in place of the usual wrapper keys."""
    optimizer: bool = False
    array_names: tuple[str, ...] = ()
    """Names for arr_0, arr_1, ..."""
    remap: tuple[tuple[str, str], ...] = ()
    """Regular expressions and their replacements, applied in turn to each name."""
    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    links_within: Path | None = None
    """Links are followed only to files under this (resolved) folder. None follows all."""


@dataclass(frozen=True, slots=True)
class Checkpoint:
    """A checkpoint's structure. It holds no file open; values are read on demand."""

    path: Path
    format: str
    tensors: Mapping[str, Tensor]
    files: tuple[Path, ...]
    """Every file that it is read from, links unresolved. A copy of just these opens the same."""
    metadata: Mapping[str, Any] = field(default_factory=dict)
    """Plain JSON values."""
    step: int | None = None
    """The step or round that the file itself states."""

    def read(self, name: str) -> Array:
        """One whole tensor, in memory."""
        tensor = self.tensor(name)
        if tensor.undecodable or tensor.source is None:
            raise Unsupported(self.path, f"{name} cannot be decoded ({tensor.undecodable})", "choose another tensor")
        return np.concatenate([np.empty(0, tensor.source.dtype), *chunks(tensor)]).reshape(tensor.shape)

    def tensor(self, name: str) -> Tensor:
        if name not in self.tensors:
            raise Unsupported(self.path, f"it has no tensor named {name}", "`ckptmon inspect` lists the names")
        return self.tensors[name]


def open_file(path: Path) -> BinaryIO:
    return os.fdopen(open_regular(path), "rb")


def confined(path: Path, options: ReadOptions) -> Path:
    within = options.links_within
    if within is not None and not Path(os.path.realpath(path)).is_relative_to(within):
        raise Unsupported(path, "it is a link that leaves the watched folder", "set follow_links = true to allow that")
    return path


def member(owner: Path, name: object, options: ReadOptions) -> Path:
    """The file that `owner` refers to by `name`. It must lie in the owner's folder or below it."""
    relative = PurePosixPath(name) if isinstance(name, str) and name.isprintable() else None
    if relative is None or relative.is_absolute() or ".." in relative.parts or not relative.parts:
        raise Unsupported(owner, f"it refers to {name!r:.200}, outside its own folder", "keep its files together")
    path = confined(owner.parent / relative, options)
    if not os.path.exists(path):  # noqa: PTH110  (Path.exists raises on a name that is too long)
        raise Corrupt(owner, f"its part {name} is missing", "finish the save or the copy, or fetch that file")
    return path
