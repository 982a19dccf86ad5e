"""A checkpoint's files as they stood at one moment."""

import json
import os
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from xxhash import xxh3_64_hexdigest


class FileStat(NamedTuple):
    """No inode or device number: those change on a remount."""

    name: str
    size: int
    modified_ns: int
    changed_ns: int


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
        """Two halves: sizes with modification times, then the times that even chmod changes."""
        halves = [item[:3] for item in self.stats], [item.changed_ns for item in self.stats]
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

    def is_intact(self, strictly: bool = True) -> bool:
        """Whether the files are still these. Not strictly, a chmod or a new hard link is no change."""
        try:
            now = stat_files(self.folder, (item.name for item in self.stats))
        except OSError:
            return False
        return now == self.stats if strictly else [item[:3] for item in now] == [item[:3] for item in self.stats]

    def to_json(self) -> str:
        return json.dumps([self.path, self.folder, self.entry, self.stats], separators=(",", ":"))

    @staticmethod
    def from_json(text: str) -> "FileSet":
        path, folder, entry, stats = json.loads(text)
        return FileSet(path, folder, entry, tuple(FileStat(*item) for item in stats))


def stat_files(folder: str, names: Iterable[str]) -> tuple[FileStat, ...]:
    return tuple(file_stat(name, Path(folder, name).stat()) for name in names)


def same_but_for_mode(signature: str, other: str) -> bool:
    return signature[:16] == other[:16]
