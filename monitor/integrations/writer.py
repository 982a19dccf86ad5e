"""Save a federation's rounds in the layout that the daemon reads. It runs inside the trainer, so it imports little."""

import hashlib
import logging
import operator
import os
import re
import stat
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import save_file

Weights = Mapping[str, Any] | Iterable[Any]
"""Arrays or torch tensors, by name or in order."""

log = logging.getLogger("ckptmon.hooks")

_ROUND_FILE = re.compile(r"round-([0-9]+)\.safetensors")
_LOOKS_TEMPORARY = re.compile(
    r"^\.|\.$|~|^t(?=mp)|(?<![a-z])(?=(?:tmp|temp|part|partial|incomplete|staging)(?![a-z]))[a-z]", re.IGNORECASE
)
_LONGEST_NAME = 255


def folder_name(client: object) -> str:
    """Percent-encoded, so that any name is one visible folder, and no two names are the same one."""
    raw = str(client).encode(errors="surrogatepass")
    name = _LOOKS_TEMPORARY.sub(lambda match: f"%{ord(match[0]):02X}", quote(raw, safe=""))
    if 0 < len(name) <= _LONGEST_NAME:
        return name
    # Encoding leaves no plus sign, so this cannot be another client's folder.
    return f"{re.sub(r'%.?$', '', name[:200])}+{hashlib.sha256(raw).hexdigest()[:32]}"


@contextmanager
def never_raising(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        log.warning("ckptmon could not %s, and training goes on: %s: %s", what, type(error).__name__, error)


class RoundWriter:
    """Writes `global/round-N.safetensors` and `clients/NAME/round-N.safetensors` under `folder`.

    A client's round N is what it made of global round N-1; the initial model is global round 0. Saving never
    raises: it logs a warning and returns False.

    `names` are for weights given as a list. `keep_rounds` deletes all but so many of the latest rounds.
    """

    def __init__(
        self, folder: str | os.PathLike[str], *, names: Iterable[str] = (), keep_rounds: int | None = None
    ) -> None:
        if keep_rounds is not None and keep_rounds < 1:
            raise ValueError(f"keep_rounds must be 1 or more, or None to keep all, not {keep_rounds}")
        self._folder = Path(folder).expanduser().absolute()
        self._names = tuple(names)
        self._keep_rounds = keep_rounds
        if len(set(self._names)) < len(self._names):
            raise ValueError("names must all differ; pass the keys of the model's state_dict")

    def save_round(self, round: int, global_weights: Weights, client_weights: Mapping[Any, Weights]) -> bool:
        """Save the clients, then the global model that was made of them."""
        saved = False
        with never_raising(f"save the clients of round {round}"):
            results = [self.save_client(round, client, weights) for client, weights in client_weights.items()]
            saved = all(results)
        return self.save_global(round, global_weights) and saved

    def save_client(self, round: int, client: object, weights: Weights) -> bool:
        with never_raising(f"save round {round} of client {client!r} under {self._folder}"):
            self._write(self._folder / "clients" / folder_name(client), round, weights)
            return True
        return False

    def save_global(self, round: int, weights: Weights) -> bool:
        """Call it after the round's clients are saved: this file is the daemon's sign to judge the round."""
        with never_raising(f"save global round {round} under {self._folder}"):
            folder = self._folder / "global"
            self._write(folder, round, weights)
            if round == 0 and any(number for number, _ in _rounds_in(folder)):
                log.warning("%s holds the rounds of an earlier run; give each run its own folder", self._folder)
            if self._keep_rounds:
                self._clean_up(round - self._keep_rounds + 1)
            return True
        return False

    def _write(self, folder: Path, round: int, weights: Weights) -> None:
        if (number := operator.index(round)) < 0:
            raise ValueError("a round cannot be negative")
        tensors = _named(weights, self._names)
        _make_folder(folder)
        hidden = folder / f".{uuid.uuid4().hex}.tmp"
        try:
            save_file(tensors, hidden)
            with suppress(OSError):  # some network file systems have no modes
                hidden.chmod(0o644)  # safetensors leaves 0600, and the daemon often runs as another user
            hidden.replace(folder / f"round-{number}.safetensors")
        finally:
            hidden.unlink(missing_ok=True)

    def _clean_up(self, oldest: int) -> None:
        with never_raising(f"delete old rounds under {self._folder}"):
            # The oldest clients that are kept started from the global model before theirs.
            _delete_before(oldest - 1, self._folder / "global")
            for folder in self._folder.glob("clients/*/"):
                if not folder.is_symlink() and _delete_before(oldest, folder):
                    with suppress(OSError):
                        folder.rmdir()


def _named(weights: Weights, names: Sequence[str]) -> dict[str, NDArray[Any]]:
    if isinstance(weights, Mapping):
        return {str(name): _array(value) for name, value in weights.items()}
    arrays = [_array(value) for value in ([weights] if hasattr(weights, "shape") else weights)]
    if len(names) != len(arrays):
        if names:
            log.warning("ckptmon got %d arrays for %d names, and saves them as arr_0, ...", len(arrays), len(names))
        names = [f"arr_{index}" for index in range(len(arrays))]
    return dict(zip(names, arrays, strict=True))


def _array(value: Any) -> NDArray[Any]:
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        if value.is_floating_point() and str(value.dtype) not in ("torch.float16", "torch.float64"):
            value = value.float()  # NumPy has no bfloat16 or FP8; float32 holds them exactly
    # safetensors takes the memory as it lies, so a transposed array would be scrambled.
    return np.asarray(value.numpy() if hasattr(value, "numpy") else value, order="C")


def _make_folder(folder: Path) -> None:
    """Make what is missing of the path, and let others enter it. Folders that exist keep their modes."""
    if folder.is_dir():
        return
    _make_folder(folder.parent)
    folder.mkdir(exist_ok=True)
    with suppress(OSError):
        folder.chmod(stat.S_IMODE(folder.stat().st_mode) | 0o055)


def _rounds_in(folder: Path) -> list[tuple[int, Path]]:
    return [(int(match[1]), path) for path in folder.iterdir() if (match := _ROUND_FILE.fullmatch(path.name))]


def _delete_before(oldest: int, folder: Path) -> bool:
    old = [path for number, path in _rounds_in(folder) if number < oldest]
    for path in old:
        path.unlink(missing_ok=True)
    return bool(old)
