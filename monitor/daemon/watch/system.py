"""What the operating system can tell of writers and mounts, without a lock or a lease."""

import os
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from monitor.errors import CheckpointError
from monitor.storage.files import open_regular

_REMOTE = ("nfs", "cifs", "smb", "fuse", "lustre", "gpfs", "ceph", "beegfs", "9p", "virtiofs", "afs", "wekafs", "panfs")


def open_for_writing(folders: Collection[str]) -> set[str]:
    """Files in these folders that a process which we may inspect holds open for writing."""
    given = {os.path.realpath(folder): folder for folder in folders}
    found = set()
    for process in _names_in("/proc"):
        for descriptor in _names_in(f"/proc/{process}/fd") if process.isdigit() else ():
            link = f"/proc/{process}/fd/{descriptor}"
            try:
                folder, _, name = os.readlink(link).rpartition("/")  # noqa: PTH115
                # The link's own mode mirrors how the file was opened.
                if folder in given and os.lstat(link).st_mode & 0o200:
                    found.add(f"{given[folder]}/{name}")
            except OSError:
                continue
    return found


def _names_in(folder: str) -> list[str]:
    try:
        return os.listdir(folder)  # noqa: PTH208
    except OSError:
        return []


def is_remote(path: Path) -> bool:
    """Whether other hosts can write here, with no event and by another clock."""
    real, kind, longest = Path(os.path.realpath(path)), "", -1
    with suppress(OSError):
        for line in os.fsdecode(Path("/proc/mounts").read_bytes()).splitlines():
            _, point, file_system, *_ = line.split(" ")
            if len(point) >= longest and real.is_relative_to(point.replace("\\040", " ")):
                kind, longest = file_system, len(point)
    return kind.startswith(_REMOTE)


def has_holes(path: str) -> bool:
    """A file that was given its size and not yet all its bytes."""
    try:
        descriptor = open_regular(path)
    except CheckpointError:
        return False
    try:
        return os.lseek(descriptor, 0, os.SEEK_HOLE) < os.fstat(descriptor).st_size
    except OSError:
        return False
    finally:
        os.close(descriptor)
