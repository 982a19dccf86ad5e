"""A checkpoint's files as they stood at one moment."""

import json
import os
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from xxhash import xxh3_64_hexdigest


class Stamp(NamedTuple):
    """No inode or device number: those change on a remount."""

    name: str
    size: int
    modified_ns: int
    changed_ns: int


def stamp(name: str, status: os.stat_result) -> Stamp:
    return Stamp(name, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


@dataclass(frozen=True)
class Version:
    path: str
    """As the history shows it: the file, or the folder where that is the checkpoint."""
    folder: str
    entry: str
    """The name of the file to open."""
    stamps: tuple[Stamp, ...]

    @cached_property
    def signature(self) -> str:
        """Two halves: sizes with modification times, then the times that even chmod changes."""
        halves = [item[:3] for item in self.stamps], [item.changed_ns for item in self.stamps]
        return "".join(xxh3_64_hexdigest(ascii(half).encode()) for half in halves)

    @property
    def entry_path(self) -> Path:
        return Path(self.folder, self.entry)

    @property
    def size(self) -> int:
        return sum(item.size for item in self.stamps)

    @property
    def modified_at(self) -> float:
        return max((item.modified_ns for item in self.stamps), default=0) / 1e9

    @property
    def changed_at(self) -> float:
        return max((item.changed_ns for item in self.stamps), default=0) / 1e9

    def file_paths(self) -> list[str]:
        return [f"{self.folder}/{item.name}" for item in self.stamps]

    def is_intact(self, strictly: bool = True) -> bool:
        """Whether the files are still these. Not strictly, a chmod or a new hard link is no change."""
        try:
            now = stamps_of(self.folder, (item.name for item in self.stamps))
        except OSError:
            return False
        return now == self.stamps if strictly else [item[:3] for item in now] == [item[:3] for item in self.stamps]

    def to_json(self) -> str:
        return json.dumps([self.path, self.folder, self.entry, self.stamps], separators=(",", ":"))

    @staticmethod
    def from_json(text: str) -> "Version":
        path, folder, entry, stamps = json.loads(text)
        return Version(path, folder, entry, tuple(Stamp(*item) for item in stamps))


def stamps_of(folder: str, names: Iterable[str]) -> tuple[Stamp, ...]:
    return tuple(stamp(name, Path(folder, name).stat()) for name in names)


def same_but_for_mode(signature: str, other: str) -> bool:
    return signature[:16] == other[:16]
