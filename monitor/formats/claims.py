"""A folder as formats see it, and the checkpoints that they claim in it."""

import re
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar, cast

from monitor.errors import CheckpointError, Unsupported
from monitor.formats.checkpoint import Checkpoint, ReadOptions
from monitor.storage.files import Files

# Names that libraries give to a folder's one model, the preferred first.
STANDARD_STEMS = ("model", "pytorch_model", "adapter_model", "diffusion_pytorch_model", "tf_model", "flax_model")

_NUMBERS = re.compile(r"\d+")
_SAVE_NUMBERS = re.compile(r"(?:/|steps?|iter|epoch|checkpoint|ckpt|round)[-_=]?\d+", re.IGNORECASE)
_Answer = TypeVar("_Answer")

SetReader = Callable[[Path, tuple[str, ...], Files, ReadOptions], Checkpoint]
"""Opens a checkpoint from its folder and its members."""


@dataclass(frozen=True, slots=True)
class Claim:
    """The files of one checkpoint."""

    entry: str
    """The name to open: a file, an index that may not be there yet, or a name with `*` that stands for a set."""
    stem: str
    """The name from which its stream and step are guessed."""
    members: tuple[str, ...]
    """Paths relative to the folder."""
    multipart: bool = False
    read: SetReader | None = None
    """Opens a set that has no index."""
    subfolders: tuple[str, ...] = ()
    """Folders that belong to it whole, and are not searched for other checkpoints."""
    separable: bool = False
    """Each member can be read by itself, so a user's pattern may take the members apart."""
    open_ended: bool = False
    """The files may not say how many of them there should be."""
    skip_reason: str | None = None
    """Why these files are no checkpoint of their own."""
    unread: "UnreadFormat | None" = None

    @property
    def owns_folder(self) -> bool:
        """Whether libraries load it by its folder's name."""
        if self.stem == "model":
            return self.multipart or self.entry.lower().endswith(".safetensors")
        return self.stem in STANDARD_STEMS


@dataclass(frozen=True, slots=True)
class UnreadFormat:
    """A format that we recognise and do not read."""

    name: str
    remedy: str

    def refusal(self, path: Path) -> Unsupported:
        return Unsupported(path, f"it is in a format that we do not read ({self.name})", self.remedy)


class Memory:
    """Answers that took a look into a file, kept from one scan to the next."""

    def __init__(self) -> None:
        self._current: dict[Hashable, Any] = {}
        self._older: dict[Hashable, Any] = {}

    def age(self) -> None:
        """Forget what has not been asked for since the last call."""
        self._current, self._older = {}, self._current

    def get(self, key: Hashable) -> Any:
        if key in self._older:
            self._current[key] = self._older.pop(key)
        return self._current.get(key)

    def put(self, key: Hashable, answer: object) -> None:
        self._current[key] = answer


@dataclass(slots=True)
class Folder:
    path: Path
    files: dict[str, int]
    """The modification times of the files that no format has claimed yet."""
    subfolders: list[str] = field(default_factory=list)
    memory: Memory = field(default_factory=Memory)

    def matching(self, names: re.Pattern[str]) -> list[re.Match[str]]:
        """The files whose whole names match, in order of name."""
        return sorted(filter(None, map(names.fullmatch, self.files)), key=lambda found: found[0])

    def ask_file(self, name: str, question: Callable[[Path], _Answer]) -> _Answer | None:
        """What a file's content says, asked once for each version of the file. None if it cannot be read yet."""
        key = question, str(self.path), name, self.files[name]
        if (kept := self.memory.get(key)) is None:
            try:
                kept = (question(self.path / name),)
            except CheckpointError:
                kept = (None,)
            self.memory.put(key, kept)
        return cast("_Answer | None", kept[0])

    def ask_series(self, name: str, question: Callable[[Path], bool]) -> bool | None:
        """Like `ask_file`, but one answer serves a run's files whose names differ only in their numbers.

        So a run of a thousand saves costs one look, and a save that is cut short is judged by those before it.
        """
        key = question, _SAVE_NUMBERS.sub("/0", str(self.path)), _NUMBERS.sub("0", name)
        answer: bool | None = self.memory.get(key)
        if answer is None and (answer := self.ask_file(name, question)) is not None:
            self.memory.put(key, answer)
        return answer
