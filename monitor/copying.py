"""Copying one file of a checkpoint, which may be changed or deleted meanwhile."""

import fcntl
import os
import threading
from collections.abc import Iterator
from pathlib import Path

from monitor.diff.files import Pace, open_regular
from monitor.errors import Changed, from_os_error
from monitor.watch.version import Stamp, stamp

_FICLONE = 0x40049409
_BLOCK = 1 << 20
_WORTH_A_THREAD = 16 * _BLOCK


def copy(source: Path, target: Path, expected: Stamp, pace: Pace, in_parallel: bool) -> None:
    """A reflink where there are any; never a hard link, which would change with an overwrite.

    Trouble with the source raises CheckpointError, and with the target OSError.
    """
    target.parent.mkdir(parents=True, exist_ok=True)
    with os.fdopen(open_regular(source), "rb", 0) as original, target.open("wb", 0) as duplicate:
        ends = original.fileno(), duplicate.fileno()
        try:
            fcntl.ioctl(duplicate, _FICLONE, original.fileno())
        except OSError:
            _copy_blocks(source, ends, expected.size, pace, in_parallel and expected.size >= _WORTH_A_THREAD)
        # By descriptor and without the change time, so that a deletion during the copy does not spoil it.
        if stamp(expected.name, os.fstat(original.fileno()))[:3] != expected[:3]:
            raise Changed(source)


def _copy_blocks(source: Path, ends: tuple[int, int], size: int, pace: Pace, in_parallel: bool) -> None:
    """Writes to one file take turns, so two threads are enough: one reads while the other writes."""
    if size:
        os.posix_fallocate(ends[1], 0, size)
    offsets = iter(range(0, size, _BLOCK))
    errors: list[Exception] = []

    def work() -> None:
        try:
            _take_turns(source, ends, size, offsets, pace)
        except Exception as error:
            errors.append(error)

    # Not a pool, whose threads would hold up the daemon's exit until a large copy is done.
    second = threading.Thread(target=work, daemon=True)
    if in_parallel:
        second.start()
    work()
    if in_parallel:
        second.join()
    if errors:
        raise errors[0]


def _take_turns(source: Path, ends: tuple[int, int], size: int, offsets: Iterator[int], pace: Pace) -> None:
    buffer = memoryview(bytearray(min(_BLOCK, size)))
    for offset in offsets:
        stop = min(offset + _BLOCK, size)
        while offset < stop:
            try:
                count = os.preadv(ends[0], [buffer[: stop - offset]], offset)
            except OSError as error:
                raise from_os_error(source, error) from error
            if not count:
                raise Changed(source)
            offset += os.pwrite(ends[1], buffer[:count], offset)
            pace.spend(count)
