"""Where a restarted run goes on, so that it overwrites none of the earlier rounds.

The first attempt is the writer's folder itself. Later ones are its subfolders `attempt-2`, `attempt-3`, ...
"""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open

from monitor.integrations.arrays import Arrays

_ROUND_FILE = re.compile(r"round-([0-9]+)\.safetensors")
_ATTEMPT_FOLDER = re.compile(r"attempt-([0-9]+)")


@dataclass(frozen=True, slots=True)
class Attempt:
    folder: Path
    offset: int = 0
    """Added to the trainer's round numbers, which may start from 1 again, to give the saved ones."""

    def global_path(self, round: int) -> Path:
        return self.folder / "global" / f"round-{round + self.offset}.safetensors"

    def client_path(self, round: int, folder_name: str) -> Path:
        return self.folder / "clients" / folder_name / f"round-{round + self.offset}.safetensors"

    def global_rounds(self) -> list[int]:
        """The saved global models, by the trainer's numbers."""
        return [number - self.offset for number in rounds_in(self.folder / "global")]


def rounds_in(folder: Path) -> dict[int, Path]:
    paths = folder.glob("round-*")
    return dict(sorted((int(match[1]), path) for path in paths if (match := _ROUND_FILE.fullmatch(path.name))))


def latest_attempt(root: Path) -> Attempt:
    attempts = _attempts(root)
    return Attempt(attempts[max(attempts)])


def new_attempt(root: Path, offset: int = 0) -> Attempt:
    return Attempt(root / f"attempt-{max(_attempts(root)) + 1}", offset)


def resume(root: Path, round: int, model: Arrays) -> Attempt:
    """Where to go on from `model`, which the trainer calls its global round `round`.

    A model that was saved before keeps its number. The run stays in its folder only if nothing was saved after it.
    """
    latest = latest_attempt(root).folder
    for _, folder in sorted(_attempts(root).items(), reverse=True):
        for number, path in reversed(rounds_in(folder / "global").items()):
            if holds(path, model):
                in_place = folder == latest and number == _last_round(folder)
                return Attempt(folder, number - round) if in_place else new_attempt(root, number - round)
    return new_attempt(root)


def holds(path: Path, arrays: Arrays) -> bool:
    """Whether the file has these values. Loading a model may have narrowed its types, which makes no difference."""
    try:
        with safe_open(path, "numpy") as saved, np.errstate(all="ignore"):
            return set(saved.keys()) == arrays.keys() and all(
                np.array_equal(saved.get_tensor(name).astype(array.dtype), array, equal_nan=True)
                for name, array in arrays.items()
            )
    except (OSError, SafetensorError):
        return False


def _attempts(root: Path) -> dict[int, Path]:
    later = {int(match[1]): path for path in root.glob("attempt-*") if (match := _ATTEMPT_FOLDER.fullmatch(path.name))}
    return later | {1: root}


def _last_round(folder: Path) -> int:
    return max(number for each in (folder / "global", *folder.glob("clients/*/")) for number in rounds_in(each))
