"""Reading files and objects by offset. Files are never mapped, locked or left open."""

import os
import stat
import threading
import time
from collections.abc import Callable, Hashable, Iterable
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, Protocol, Self, TypeVar

from monitor.errors import Changed, Unreadable, from_os_error
from monitor.storage.paths import PinnedUrl

if TYPE_CHECKING:
    from monitor.storage.buckets.ranges import RangeReader

Range = tuple[int, int]
"""The offsets of a first byte and of the one after the last."""

_MOST_OPEN = 64
_REPORT_SECONDS = 0.2
_MOST_CREDIT_SECONDS = 1.0  # time without reads allows no longer burst than this


class _Closable(Protocol):
    def close(self) -> object: ...


_Resource = TypeVar("_Resource", bound=_Closable)


def open_regular(path: str | os.PathLike[str]) -> int:
    """A read-only descriptor. Without O_NONBLOCK, opening a pipe would wait for ever."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except OSError as error:
        raise from_os_error(path, error) from error
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        os.close(descriptor)
        raise Unreadable(path, "it is not a regular file", "save the checkpoint to a file first")
    return descriptor


class Pace:
    """Holds the threads that share it to a read rate, and calls `on_progress` while they read or wait."""

    def __init__(self, bytes_per_second: float | None, on_progress: Callable[[], None] = lambda: None) -> None:
        self._rate = bytes_per_second
        self._on_progress = on_progress
        self._lock = threading.Lock()
        self._due = self._reported = time.monotonic()

    def spend(self, size: int) -> None:
        """Count bytes that were read, and wait until the rate allows them."""
        due = now = time.monotonic()
        if self._rate:
            with self._lock:
                due = self._due = max(self._due, now - _MOST_CREDIT_SECONDS) + size / self._rate
        while True:
            if now - self._reported >= _REPORT_SECONDS:
                self._reported = now
                self._on_progress()
            if now >= due:
                return
            time.sleep(min(due - now, _REPORT_SECONDS))
            now = time.monotonic()


class Files:
    """What one thread holds open for one piece of work."""

    def __init__(self, pace: Pace | None = None) -> None:
        self.pace = pace or Pace(None)
        self._descriptors: dict[str, int] = {}
        self._resources: dict[Hashable, Any] = {}
        self._range_reader: RangeReader | None = None

    def descriptor(self, path: str) -> int:
        """The least recently used is closed, so one stays valid while another is fetched."""
        descriptor = self._descriptors.pop(path) if path in self._descriptors else open_regular(path)
        self._descriptors[path] = descriptor
        if len(self._descriptors) > _MOST_OPEN:
            os.close(self._descriptors.pop(next(iter(self._descriptors))))
        return descriptor

    def read_into(self, path: str, offset: int, out: memoryview) -> None:
        """Fill the byte buffer `out`. Readers check sizes first, so a short read means that the file was cut."""
        if isinstance(path, PinnedUrl):
            self._objects().read_into(path, offset, out)
            return self.pace.spend(len(out))
        descriptor, done = self.descriptor(path), 0
        while done < len(out):
            try:
                size = os.preadv(descriptor, [out[done:]], offset + done)
            except OSError as error:
                raise from_os_error(path, error) from error
            if not size:
                raise Changed(path)
            done += size
        return self.pace.spend(done)

    def expect(self, path: str, ranges: Iterable[Range]) -> None:
        """Say which ranges will be read next, in order, so that an object's can be fetched ahead."""
        if isinstance(path, PinnedUrl):
            self._objects().expect(path, ranges)

    def preload(self, path: str, offsets: Iterable[int], size: int) -> None:
        """Say which small records will be read, in any order."""
        if isinstance(path, PinnedUrl):
            self._objects().preload(path, offsets, size)

    def _objects(self) -> "RangeReader":
        if self._range_reader is None:
            from monitor.storage.buckets.ranges import RangeReader

            self._range_reader = RangeReader(self.pace)
        return self._range_reader

    def resource(self, key: Hashable, create: Callable[[], _Resource]) -> _Resource:
        """State that a source keeps between reads, such as a decompressor. The least recently used is closed."""
        resource: _Resource = self._resources.pop(key) if key in self._resources else create()
        self._resources[key] = resource
        if len(self._resources) > _MOST_OPEN:
            self._resources.pop(next(iter(self._resources))).close()
        return resource

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with ExitStack() as stack:
            for descriptor in self._descriptors.values():
                stack.callback(os.close, descriptor)
            for resource in self._resources.values():
                stack.callback(resource.close)
            if self._range_reader:
                stack.callback(self._range_reader.close)
