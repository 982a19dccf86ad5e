"""Private, immutable copies of checkpoints.

A snapshot is a folder with `files/` and a manifest, which is written last. The manifest's name says whether the
checkpoint is in the database yet, so that after a crash nothing is lost and nothing is recorded twice.
"""

import json
import shutil
import threading
import time
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from uuid import uuid4

from monitor.config.settings import SnapshotSettings
from monitor.daemon.snapshots.copying import copy
from monitor.daemon.watch.system import has_holes
from monitor.naming.file_set import FileStat
from monitor.storage.files import Pace
from monitor.util.text import size_text

_PENDING, _RECORDED = "pending.json", "recorded.json"


class NoRoom(Exception):
    pass


@dataclass(slots=True)
class _Held:
    stream: str
    size: int
    taken_at: float
    recorded: bool = False


def _boot() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


class Snapshots:
    def __init__(self, folder: Path, settings: SnapshotSettings, bytes_per_second: float | None) -> None:
        self._folder, self._settings, self.bytes_per_second = folder, settings, bytes_per_second
        self._lock = threading.Lock()
        self._held: dict[str, _Held] = {}
        self._unwritten = 0
        self._boot = _boot()
        folder.mkdir(mode=0o700, exist_ok=True)  # the copies must not show weights that the originals hide

    def recover(self) -> list[tuple[str, str]]:
        """Remove what a crash left half made. Returns each unrecorded snapshot's token and job, oldest first."""
        pending = []
        for place in sorted(self._folder.iterdir()):
            recorded = (place / _RECORDED).exists()
            try:
                manifest = json.loads((place / (_RECORDED if recorded else _PENDING)).read_bytes())
            except (OSError, ValueError):
                manifest = None
            if manifest is None or not (manifest["boot"] == self._boot or _survived(place / "files", manifest["size"])):
                shutil.rmtree(place, ignore_errors=True)
                continue
            self._held[place.name] = _Held(manifest["stream"], manifest["size"], manifest["taken_at"], recorded)
            pending += [] if recorded else [(place.name, manifest["job"])]
        return pending

    def take(self, folder: str, parts: Sequence[FileStat], stream: str, job: str) -> str:
        """Copy the parts as they were stamped. Raises NoRoom, or a CheckpointError if they changed or went."""
        token, held = f"{time.time_ns():020d}-{uuid4().hex[:8]}", _Held(stream, sum(p.size for p in parts), time.time())
        with self._lock:
            if held.size > (room := self._room()):
                raise NoRoom(f"it needs {size_text(held.size)}, and snapshots may take {size_text(max(room, 0))} more")
            self._held[token] = held
            self._unwritten += held.size
        try:
            pace = Pace(self.bytes_per_second)
            for part in parts:
                copy(Path(folder, part.name), self.files(token) / part.name, part, pace)
            manifest = {"boot": self._boot, "stream": stream, "size": held.size, "taken_at": held.taken_at, "job": job}
            (self._folder / token / _PENDING).write_text(json.dumps(manifest))
        except BaseException as error:
            self.release(token)
            if isinstance(error, OSError):
                raise NoRoom(f"the state folder refuses it: {error.strerror}") from error
            raise
        finally:
            with self._lock:
                self._unwritten -= held.size
        return token

    def files(self, token: str) -> Path:
        return self._folder / token / "files"

    def has(self, token: str | None) -> bool:
        return token in self._held

    def mark_recorded(self, token: str) -> None:
        self._held[token].recorded = True
        with suppress(FileNotFoundError):
            (self._folder / token / _PENDING).rename(self._folder / token / _RECORDED)

    def recorded(self, stream: str | None = None) -> dict[str, str]:
        """The stream of each recorded snapshot."""
        with self._lock:
            return {token: h.stream for token, h in self._held.items() if h.recorded and stream in (None, h.stream)}

    def keep_only(self, stream: str, needed: Collection[str | None]) -> None:
        for token in self.recorded(stream).keys() - set(needed):
            self.release(token)

    def release(self, token: str) -> None:
        with self._lock:
            self._held.pop(token, None)
        for manifest in (_PENDING, _RECORDED):
            with suppress(OSError):
                (self._folder / token / manifest).unlink()
        shutil.rmtree(self._folder / token, ignore_errors=True)

    def expire(self) -> None:
        oldest = time.time() - self._settings.keep_days * 86_400
        with self._lock:
            expired = [token for token, held in self._held.items() if held.recorded and held.taken_at < oldest]
        for token in expired:
            self.release(token)

    @property
    def size(self) -> int:
        with self._lock:
            return sum(held.size for held in self._held.values())

    @property
    def room(self) -> int:
        with self._lock:
            return max(self._room(), 0)

    def _room(self) -> int:
        disk, settings = shutil.disk_usage(self._folder), self._settings
        reserve = min(disk.total // 20, 10 << 30) if settings.min_free is None else settings.min_free
        room = disk.free - reserve - self._unwritten
        if settings.budget is None:
            return room
        return min(room, settings.budget - sum(held.size for held in self._held.values()))


def _survived(files: Path, size: int) -> bool:
    """Copies are not flushed, as most go within minutes. What a power cut takes shows as a short file or a hole."""
    paths = [path for path in files.rglob("*") if path.is_file()]
    return sum(path.stat().st_size for path in paths) == size and not any(has_holes(str(path)) for path in paths)
