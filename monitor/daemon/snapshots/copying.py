"""Copying one file of a checkpoint, which may be changed or deleted meanwhile."""

import fcntl
import os
from pathlib import Path

from monitor.errors import Changed, from_os_error
from monitor.naming.file_set import FileStat, file_stat
from monitor.storage.files import Pace, open_regular

_FICLONE = 0x40049409
_BLOCK = 8 << 20


def copy(source: Path, target: Path, expected: FileStat, pace: Pace) -> None:
    """A reflink where there are any; never a hard link, which would change with an overwrite.

    Trouble with the source raises CheckpointError, and with the target OSError.
    """
    target.parent.mkdir(parents=True, exist_ok=True)
    with os.fdopen(open_regular(source), "rb", 0) as original, target.open("wb", 0) as duplicate:
        try:
            fcntl.ioctl(duplicate, _FICLONE, original.fileno())
        except OSError:
            _send(source, original.fileno(), duplicate.fileno(), expected.size, pace)
        # By descriptor and without the change time, so that a deletion during the copy does not spoil it.
        if file_stat(expected.name, os.fstat(original.fileno()))[:3] != expected[:3]:
            raise Changed(source)


def _send(source: Path, original: int, duplicate: int, size: int, pace: Pace) -> None:
    if size:
        os.posix_fallocate(duplicate, 0, size)  # quicker, and a full disk shows before any copying
    done = 0
    while done < size:
        try:
            sent = os.sendfile(duplicate, original, done, min(_BLOCK, size - done))
        except OSError:
            _require_readable(source, original, done)  # sendfile does not say which side failed
            raise
        if not sent:
            raise Changed(source)
        done += sent
        pace.spend(sent)


def _require_readable(source: Path, original: int, offset: int) -> None:
    try:
        os.pread(original, _BLOCK, offset)
    except OSError as error:
        raise from_os_error(source, error) from error
