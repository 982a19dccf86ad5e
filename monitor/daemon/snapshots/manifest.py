"""A snapshot on disk: a folder with `files/` and a manifest, which is written last.

The manifest's name says whether the checkpoint is in the database yet, so that after a crash nothing is lost and
nothing is recorded twice.
"""

import json
from dataclasses import dataclass, replace
from pathlib import Path

from monitor.daemon import job as jobs
from monitor.daemon.job import Job

PENDING, RECORDED = "pending.json", "recorded.json"
_VERSION = 2


@dataclass(frozen=True, slots=True)
class Manifest:
    job: Job
    parts: dict[str, int]
    """The size of each file that the weights are read from."""
    taken_at: float
    boot: str
    """The kernel's boot id when it was taken."""
    recorded: bool = False


def snapshots_folder(state_dir: Path) -> Path:
    return state_dir / "snapshots"


def files_of(snapshot: Path) -> Path:
    return snapshot / "files"


def sizes_in(files: Path) -> dict[str, int]:
    return {str(path.relative_to(files)): path.stat().st_size for path in files.rglob("*") if path.is_file()}


def is_whole(snapshot: Path, manifest: Manifest) -> bool:
    try:
        return all((files_of(snapshot) / name).stat().st_size == size for name, size in manifest.parts.items())
    except OSError:
        return False


def write(snapshot: Path, manifest: Manifest) -> None:
    stored = {
        "version": _VERSION,
        "job": jobs.to_stored(manifest.job),
        "parts": manifest.parts,
        "taken_at": manifest.taken_at,
        "boot": manifest.boot,
    }
    (snapshot / (RECORDED if manifest.recorded else PENDING)).write_text(json.dumps(stored))


def read(snapshot: Path) -> Manifest | None:
    """The manifest of a whole snapshot. None for one that is half made or damaged."""
    recorded = (snapshot / RECORDED).exists()
    try:
        stored = json.loads((snapshot / (RECORDED if recorded else PENDING)).read_bytes())
        if "version" in stored:
            job, parts = jobs.from_stored(stored["job"]), stored["parts"]
        else:  # state format 1 has only the total size
            job, parts = jobs.from_first_format(stored["job"]), sizes_in(files_of(snapshot))
            if sum(parts.values()) != stored["size"]:
                return None
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None
    manifest = Manifest(replace(job, snapshot=snapshot.name), parts, stored["taken_at"], stored["boot"], recorded)
    return manifest if is_whole(snapshot, manifest) else None
