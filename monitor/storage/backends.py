"""The `Storage` interface, and the local file system behind it. Buckets are in `buckets/`.

Bytes are read with `Files.read_into`, by the name that `Storage.pin` gives. The Hub needs no back end of its own,
because `formats.hub` fetches its files into a local cache.
"""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from monitor.storage.files import open_regular
from monitor.storage.paths import BucketPath


class Entry(Protocol):
    """A name in a folder, with the methods of `os.DirEntry`."""

    @property
    def name(self) -> str: ...
    @property
    def path(self) -> str: ...
    def is_dir(self, *, follow_symlinks: bool = True) -> bool: ...
    def is_file(self, *, follow_symlinks: bool = True) -> bool: ...
    def is_symlink(self) -> bool: ...
    def stat(self) -> os.stat_result: ...


class Storage(Protocol):
    """What pathlib cannot be asked. Trouble with a bucket as a whole raises BucketUnavailable, and never OSError."""

    def list_folder(self, folder: Path) -> Sequence[Entry]:
        """Raises OSError."""

    def exists(self, path: Path) -> bool: ...

    def real_path(self, path: Path) -> Path:
        """The path with its links resolved."""

    def pin(self, path: Path) -> tuple[str, int]:
        """The name to read a file by, and its size. Raises CheckpointError."""


class LocalStorage:
    def list_folder(self, folder: Path) -> Sequence[Entry]:
        with os.scandir(folder) as entries:
            return list(entries)

    def exists(self, path: Path) -> bool:
        return os.path.exists(path)  # noqa: PTH110  (Path.exists raises on a name that is too long)

    def real_path(self, path: Path) -> Path:
        return Path(os.path.realpath(path))

    def pin(self, path: Path) -> tuple[str, int]:
        """A local file has no versions. Its readers compare its size and times before and after."""
        descriptor = open_regular(path)
        try:
            return str(path), os.fstat(descriptor).st_size
        finally:
            os.close(descriptor)


_LOCAL = LocalStorage()


def storage_of(path: Path) -> Storage:
    return path.bucket if isinstance(path, BucketPath) else _LOCAL
