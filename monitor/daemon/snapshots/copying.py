"""Copying one file of a checkpoint, which may be changed or deleted meanwhile."""

import fcntl
import os
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from monitor.errors import Changed, from_os_error
from monitor.naming.file_set import FileStat, file_stat
from monitor.storage.files import Pace, open_regular
from monitor.storage.paths import PinnedUrl, in_bucket

_FICLONE = 0x40049409
_BLOCK = 1 << 20


def copy(source: Path, target: Path, expected: FileStat, pace: Pace) -> None:
    """Copy a file, as a reflink where the file system has them. A hard link would change with an overwrite.

    Trouble with the source raises CheckpointError or BucketUnavailable, and with the target OSError.
    """
    target.parent.mkdir(parents=True, exist_ok=True)
    (_download if in_bucket(source) else _copy_file)(source, target, expected, pace)
    os.utime(target, ns=(expected.modified_ns, expected.modified_ns))


def _download(source: Path, target: Path, expected: FileStat, pace: Pace) -> None:
    from monitor.storage.buckets.ranges import download

    with target.open("wb") as duplicate:
        duplicate.writelines(download(PinnedUrl(str(source), expected.etag, expected.size), pace))


def _copy_file(source: Path, target: Path, expected: FileStat, pace: Pace) -> None:
    with os.fdopen(open_regular(source), "rb", 0) as original, target.open("wb") as duplicate:
        try:
            fcntl.ioctl(duplicate, _FICLONE, original.fileno())
        except OSError:
            _send_in_kernel(original, duplicate, pace)
            shutil.copyfileobj(_PacedSource(source, original, pace), duplicate, _BLOCK)
        status = os.fstat(original.fileno())
    # A deletion during the copy sets the change time, and does not spoil the copy.
    found = file_stat(expected.name, status)
    if not (found == expected if status.st_nlink else found.has_same_bytes(expected)):
        raise Changed(source)


def _send_in_kernel(original: BinaryIO, duplicate: BinaryIO, pace: Pace) -> None:
    """Copy as much as `sendfile` will. Plain reads and writes do the rest, since its errors name neither side."""
    with suppress(OSError):
        while sent := os.sendfile(duplicate.fileno(), original.fileno(), None, _BLOCK):
            pace.spend(sent)


@dataclass(frozen=True, slots=True)
class _PacedSource:
    """Keeps to `read_rate`, and tells the source's errors from the target's."""

    path: Path
    file: BinaryIO
    pace: Pace

    def read(self, size: int = -1, /) -> bytes:
        try:
            block = self.file.read(size)
        except OSError as error:
            raise from_os_error(self.path, error) from error
        self.pace.spend(len(block))
        return block
