"""A checkpoint's files as they stood at one moment."""

import json
import os
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from xxhash import xxh3_64_hexdigest


class FileStat(NamedTuple):
    """One file's size and times. It has no inode or device number, because those change on a remount."""

    name: str
    size: int
    modified_ns: int
    changed_ns: int

    def has_same_bytes(self, other: "FileStat") -> bool:
        """Whether size and modification time are equal, as they are after a chmod or a new hard link."""
        return (self.size, self.modified_ns) == (other.size, other.modified_ns)


class Presence(Enum):
    """How a checkpoint's files stand now, beside what was noted of them."""

    SAME = auto()
    TOUCHED = auto()
    """Only a change time differs: by a chmod or a new link, or rarely by a replacement of equal size and time."""
    CHANGED = auto()
    GONE = auto()

    @property
    def has_same_bytes(self) -> bool:
        return self in (Presence.SAME, Presence.TOUCHED)


def file_stat(name: str, status: os.stat_result) -> FileStat:
    return FileStat(name, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


@dataclass(frozen=True)
class FileSet:
    path: str
    """As the history shows it: the file, or the folder where that is the checkpoint."""
    folder: str
    entry: str
    """The name of the file to open."""
    stats: tuple[FileStat, ...]

    @cached_property
    def signature(self) -> str:
        """A stored digest in two halves: of names, sizes and modification times, then of the change times."""
        contents = [(item.name, item.size, item.modified_ns) for item in self.stats]
        halves = contents, [item.changed_ns for item in self.stats]
        return "".join(xxh3_64_hexdigest(ascii(half).encode()) for half in halves)

    @property
    def entry_path(self) -> Path:
        return Path(self.folder, self.entry)

    @property
    def size(self) -> int:
        return sum(item.size for item in self.stats)

    @property
    def modified_at(self) -> float:
        return max((item.modified_ns for item in self.stats), default=0) / 1e9

    @property
    def changed_at(self) -> float:
        return max((item.changed_ns for item in self.stats), default=0) / 1e9

    def file_paths(self) -> list[str]:
        return [f"{self.folder}/{item.name}" for item in self.stats]

    def presence(self) -> Presence:
        try:
            now = stat_files(self.folder, (item.name for item in self.stats))
        except OSError:
            return Presence.CHANGED if any(map(os.path.exists, self.file_paths())) else Presence.GONE
        if now == self.stats:
            return Presence.SAME
        return Presence.TOUCHED if all(map(FileStat.has_same_bytes, now, self.stats)) else Presence.CHANGED

    def to_json(self) -> str:
        files = [[item.name, item.size, item.modified_ns, item.changed_ns] for item in self.stats]
        stored = {"version": 2, "path": self.path, "folder": self.folder, "entry": self.entry, "files": files}
        return json.dumps(stored, separators=(",", ":"))

    @staticmethod
    def from_json(text: str) -> "FileSet":
        stored = json.loads(text)
        if isinstance(stored, list):  # version 1
            stored = dict(zip(("path", "folder", "entry", "files"), stored, strict=True))
        stats = (FileStat(name, size, modified, changed) for name, size, modified, changed in stored["files"])
        return FileSet(stored["path"], stored["folder"], stored["entry"], tuple(stats))


def stat_files(folder: str, names: Iterable[str]) -> tuple[FileStat, ...]:
    return tuple(file_stat(name, Path(folder, name).stat()) for name in names)


def same_but_for_mode(signature: str | None, other: str) -> bool:
    """Whether two signatures have the same sizes and modification times."""
    return (signature or "")[:16] == other[:16]
