"""The snapshots in the state folder: taking, finding and releasing them, within the room that they may use."""

import logging
import shutil
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from uuid import uuid4

from monitor.config.settings import SnapshotSettings
from monitor.daemon.job import Job
from monitor.daemon.snapshots import manifest as manifests
from monitor.daemon.snapshots.copying import copy
from monitor.daemon.snapshots.manifest import PENDING, RECORDED, Manifest, files_of
from monitor.daemon.watch.system import hole_bytes
from monitor.errors import raise_if_out_of_resources
from monitor.naming.file_set import FileStat
from monitor.storage.files import Pace
from monitor.storage.paths import as_path
from monitor.util import logs
from monitor.util.text import size_text

_LARGEST_RESERVE = 10 << 30


class NoRoom(Exception):
    """A snapshot would go past the budget or into the reserve, or the state folder refuses it."""


class SnapshotStore:
    """A snapshot is named by a token, which sorts by age. All methods may be called from any thread."""

    def __init__(
        self, folder: Path, settings: SnapshotSettings, bytes_per_second: float | None, clock: Callable[[], float]
    ) -> None:
        self._folder, self._settings, self._clock, self.bytes_per_second = folder, settings, clock, bytes_per_second
        self._lock = threading.Lock()
        self._manifests: dict[str, Manifest] = {}
        self._sizes: dict[str, int] = {}
        self._recorded: defaultdict[str, set[str]] = defaultdict(set)
        """Tokens by stream."""
        self._unwritten = 0
        self._boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        self.size, self.keep_last = 0, settings.keep_last
        self._make_folder()

    def recover(self) -> None:
        """Take over the last run's snapshots, and remove those that a crash or a power cut has spoilt."""
        for path in sorted(self._folder.iterdir()):
            manifest = manifests.read(path)
            if manifest and (manifest.boot == self._boot or not _lost_data(path, manifest)):
                self._add(path.name, manifest, sum(manifests.sizes_in(files_of(path)).values()))
            else:
                shutil.rmtree(path, ignore_errors=True)

    def take(self, job: Job, parts: Sequence[FileStat]) -> Job:
        """Copy these files of the job's folder. Raises NoRoom, or a CheckpointError if they changed or went."""
        token, size = f"{time.time_ns():020d}-{uuid4().hex[:8]}", sum(part.size for part in parts)
        job, path, pace = replace(job, snapshot=token), self._folder / token, Pace(self.bytes_per_second)
        manifest = Manifest(job, {part.name: part.size for part in parts}, self._clock(), self._boot)
        try:
            with self._room_for(size):
                self._make_folder()
                for part in parts:
                    copy(as_path(job.files.folder, part.name), files_of(path) / part.name, part, pace)
                manifests.write(path, manifest)
                self._add(token, manifest, size)
        except BaseException:
            shutil.rmtree(path, ignore_errors=True)
            raise
        return job

    def add_file(self, token: str, source: Path, part: FileStat) -> None:
        """Copy one more file into a snapshot, in place of an earlier copy. Raises as `take` does."""
        draft, target = self._folder / token / "draft", files_of(self._folder / token) / part.name
        try:
            with self._room_for(part.size):
                copy(source, draft, part, Pace(self.bytes_per_second))
                growth = part.size - (target.stat().st_size if target.exists() else 0)
                target.parent.mkdir(parents=True, exist_ok=True)
                draft.replace(target)
                with self._lock:
                    if token in self._sizes:
                        self._sizes[token] += growth
                        self.size += growth
        finally:
            draft.unlink(missing_ok=True)
            if token not in self._manifests:  # released meanwhile
                self.release(token)

    def files_if_whole(self, token: str | None) -> Path | None:
        """The folder with a snapshot's files. One that someone has deleted or damaged is released."""
        if token is None or (manifest := self._manifests.get(token)) is None:
            return None
        if manifests.is_whole(self._folder / token, manifest):
            return files_of(self._folder / token)
        if token in self._manifests:
            logs.event("snapshot_lost", logging.WARNING, path=manifest.job.files.path)
        self.release(token)
        return None

    def all(self) -> dict[str, Manifest]:
        """The snapshots by token, the oldest first."""
        with self._lock:
            return dict(sorted(self._manifests.items()))

    def manifest(self, token: str) -> Manifest | None:
        return self._manifests.get(token)

    def recorded(self, stream: str) -> set[str]:
        with self._lock:
            return set(self._recorded.get(stream, ()))

    def recorded_counts(self) -> dict[str, int]:
        with self._lock:
            return {stream: len(tokens) for stream, tokens in self._recorded.items()}

    def mark_recorded(self, token: str, recorded: bool = True) -> None:
        with self._lock:
            if (manifest := self._manifests.get(token)) is None:
                return
            self._index(token, replace(manifest, recorded=recorded))
        old, new = (PENDING, RECORDED) if recorded else (RECORDED, PENDING)
        with suppress(OSError):  # a pending snapshot that has a row is recognised at the next start
            (self._folder / token / old).rename(self._folder / token / new)

    def replace_job(self, token: str, job: Job) -> None:
        with self._lock:
            manifest = replace(self._manifests[token], job=job)
            self._index(token, manifest)
        manifests.write(self._folder / token, manifest)

    def release(self, token: str) -> None:
        with self._lock:
            self._index(token, None)
            self.size -= self._sizes.pop(token, 0)
        for name in (PENDING, RECORDED):
            with suppress(OSError):
                (self._folder / token / name).unlink()
        shutil.rmtree(self._folder / token, ignore_errors=True)

    def is_on_disk_of(self, path: Path) -> bool:
        return path.parent.stat().st_dev == self._folder.parent.stat().st_dev

    def _free_beyond_reserve(self) -> int:
        """The disk's free bytes less `min_free`. It is negative once something else has eaten into the reserve."""
        disk, wanted = shutil.disk_usage(self._folder.parent), self._settings.min_free
        return disk.free - (min(disk.total // 20, _LARGEST_RESERVE) if wanted is None else wanted)

    @property
    def room(self) -> int:
        """How many more bytes snapshots may take."""
        room, budget = self._free_beyond_reserve(), self._settings.budget
        return max((room if budget is None else min(room, budget - self.size)) - self._unwritten, 0)

    @contextmanager
    def _room_for(self, size: int) -> Iterator[None]:
        try:
            with self._lock:
                if size > (room := self.room):
                    raise NoRoom(f"it needs {size_text(size)}, and snapshots may take {size_text(room)} more")
                self._unwritten += size
            try:
                yield
            finally:
                with self._lock:
                    self._unwritten -= size
        except OSError as error:
            raise_if_out_of_resources(error)
            raise NoRoom(f"the state folder refuses it: {error.strerror}") from error

    def _make_folder(self) -> None:
        self._folder.mkdir(mode=0o700, exist_ok=True)  # the copies must not show weights that the originals hide

    def _add(self, token: str, manifest: Manifest, size: int) -> None:
        with self._lock:
            self._index(token, manifest)
            self._sizes[token] = size
            self.size += size

    def _index(self, token: str, manifest: Manifest | None) -> None:
        """Replace or remove a snapshot's entries. The caller holds the lock."""
        if old := self._manifests.get(token):
            tokens = self._recorded[old.job.position.stream]
            tokens.discard(token)
            if not tokens:
                del self._recorded[old.job.position.stream]
        if manifest is None:
            self._manifests.pop(token, None)
            return
        self._manifests[token] = manifest
        if manifest.recorded:
            self._recorded[manifest.job.position.stream].add(token)


def _lost_data(snapshot: Path, manifest: Manifest) -> bool:
    """Whether a power cut has left holes that the original lacked. Copies are not flushed, as most go in minutes."""
    return sum(hole_bytes(str(files_of(snapshot) / name)) for name in manifest.parts) > manifest.job.hole_bytes
