"""Every question that the readers ask of the file system. Bytes are read through `Region` and `Files`."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from monitor.storage.files import open_regular


def list_folder(folder: Path) -> tuple[dict[str, int], list[str]]:
    """Each file's modification time in nanoseconds, and the subfolders that are not links. Raises OSError."""
    files, subfolders = {}, []
    with os.scandir(folder) as items:
        for item in items:
            with suppress(OSError):  # deleted meanwhile, or a link that leads nowhere
                if item.is_dir(follow_symlinks=False):
                    subfolders.append(item.name)
                elif item.is_file():
                    files[item.name] = item.stat().st_mtime_ns
    return files, sorted(subfolders)


def files_in(folder: Path) -> dict[str, int]:
    """Each file's modification time. Empty for a folder that is gone or cannot be listed."""
    try:
        return list_folder(folder)[0]
    except OSError:
        return {}


def files_under(folder: Path) -> Iterator[str]:
    """The relative paths of all files in a folder's tree."""
    for inner, _, names in os.walk(folder):
        prefix = os.path.relpath(inner, folder)
        yield from (name if prefix == "." else f"{prefix}/{name}" for name in names)


def is_folder(path: Path) -> bool:
    return path.is_dir()


def exists(path: Path) -> bool:
    return os.path.exists(path)  # noqa: PTH110  (Path.exists raises on a name that is too long)


def size_of(path: Path) -> int:
    """The size of a regular file that we may read. Raises CheckpointError."""
    descriptor = open_regular(path)
    try:
        return os.fstat(descriptor).st_size
    finally:
        os.close(descriptor)


def resolves_within(path: Path, folder: Path) -> bool:
    return Path(os.path.realpath(path)).is_relative_to(folder)


def open_file(path: Path) -> BinaryIO:
    return os.fdopen(open_regular(path), "rb")


def tensorstore_address(folder: Path) -> dict[str, str]:
    """A folder as a key-value store of the `tensorstore` library, which does its own reading."""
    return {"driver": "file", "path": f"{folder}/"}
