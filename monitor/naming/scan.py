"""Listing a watched folder: the checkpoints in it, and why everything else is none. Opens no file."""

import os
import re
import stat
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from monitor.diff.names import matches
from monitor.formats import layout
from monitor.formats.layout import Entry
from monitor.naming import patterns
from monitor.naming.file_set import FileSet, FileStat, file_stat
from monitor.naming.settings import Grouping
from monitor.naming.streams import StreamPosition, guess, is_temporary
from monitor.util.text import printable

_NEVER_RUNS = {"__pycache__", "node_modules", "site-packages", "wandb", "lost+found", "__MACOSX"}
# Exports and plain arrays have other tensors than a trainer's own files of the same name.
_APART = (".onnx", ".gguf", ".npy")
_LEAVES = "a link that leaves the watched folder (follow_links allows it)"

Parts = tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Candidate:
    version: FileSet
    place: StreamPosition

    @property
    def order(self) -> tuple[int, int, bool, float]:
        """Within a stream or a federation, where a round's clients come before the model made from them."""
        place = self.place
        return place.epoch, place.step or 0, place.client is None, self.version.modified_at


@dataclass(slots=True)
class Listing:
    folder: Parts
    candidates: list[Candidate] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)
    subfolders: list[Parts] = field(default_factory=list)
    error: OSError | None = None


class Scanner:
    def __init__(self, root: Path, name: str, grouping: Grouping, state_folder: Path | None = None) -> None:
        self.root, self._name, self._grouping = root, name, grouping
        self._state_folder = state_folder and os.path.realpath(state_folder)
        given = filter(None, (grouping.pattern, grouping.federation.global_pattern, grouping.federation.client_pattern))
        self._suffixes = tuple(re.split(r"[*?}]", pattern)[-1].lower() for pattern in given if pattern[-1] not in "*?/")
        # Rescans meet the same names again and again.
        self._places: dict[tuple[Parts, str], StreamPosition | str] = {}
        self._older_places: dict[tuple[Parts, str], StreamPosition | str] = {}

    def age_memory(self) -> None:
        """Call before a full walk: names that it does not meet are forgotten at the next."""
        self._places, self._older_places = {}, self._places

    def walk(self, start: Parts = ()) -> Iterator[Listing]:
        pending, visited = [start], set()
        while pending:
            folder = pending.pop()
            if self._grouping.follow_links:
                if (real := os.path.realpath(self.path_of(folder))) in visited:
                    continue
                visited.add(real)
            listing = self.list_folder(folder)
            pending.extend(sorted(listing.subfolders, reverse=True))
            yield listing

    def path_of(self, parts: Parts) -> str:
        return "/".join([str(self.root).rstrip("/"), *parts]) or "/"

    def enters(self, folder: Parts) -> bool:
        return not any(self._folder_reason(folder[: depth + 1]) for depth in range(len(folder)))

    def list_folder(self, folder: Parts) -> Listing:
        listing, stats = Listing(folder), {}
        try:
            with os.scandir(self.path_of(folder)) as items:
                for item in items:
                    found = self._examine(item, listing)
                    if isinstance(found, str):
                        listing.skipped[item.name] = found
                    elif found:
                        stats[item.name] = found
        except OSError as error:
            return Listing(folder, error=error)
        entries, skipped = layout.arrange({name: item.modified_ns for name, item in stats.items()})
        named = [name for name in skipped if not layout.may_be_part(name)]
        entries += [Entry(name, name, (name,)) for name in named]
        listing.skipped.update({name: reason for name, reason in skipped.items() if name not in named})
        for entry in entries:
            found_at = self._candidate(folder, entry, tuple(stats[name] for name in entry.members))
            if isinstance(found_at, str):
                listing.skipped.update(dict.fromkeys(entry.members, found_at))
            else:
                listing.candidates.append(found_at)
        return listing

    def imagine(self, folder: Parts, name: str) -> Candidate | None:
        """What a file of this name would have been, had we seen it before it went."""
        if not self.enters(folder):
            return None
        found = [self._candidate(folder, entry, ()) for entry in layout.arrange({name: 0})[0]]
        return found[0] if found and isinstance(found[0], Candidate) else None

    def is_named(self, path: str) -> bool:
        """Whether a pattern spells out this file's extension, which need then be none of the usual ones."""
        return path.lower().endswith(self._suffixes) and bool(self._by_pattern([os.path.relpath(path, self.root)]))

    def exists(self, version: FileSet) -> bool:
        return os.path.lexists(version.entry_path)

    def _examine(self, item: os.DirEntry[str], listing: Listing) -> FileStat | str | None:
        """A file's stamp, a reason to skip it, or None for a folder to enter."""
        try:
            is_link, is_folder = item.is_symlink(), item.is_dir()
            if not is_folder and not (layout.may_be_part(item.name) or self.is_named(item.path)):
                return "not a checkpoint's file name"
            status = None if is_folder else item.stat()
        except OSError as error:
            return f"cannot be followed ({(error.strerror or '').lower()})"
        inside = not is_link or Path(os.path.realpath(item.path)).is_relative_to(os.path.realpath(self.root))
        if not inside and not self._grouping.follow_links:
            return _LEAVES
        if status:
            return file_stat(item.name, status) if stat.S_ISREG(status.st_mode) else "not a regular file"
        if is_link and inside:
            return "a link to a folder that is watched under its own name"
        state = self._state_folder
        if state and (is_link or state.endswith(item.name)) and os.path.realpath(item.path) == state:
            return "ckptmon's own state folder"
        if reason := self._folder_reason((*listing.folder, item.name)):
            return reason
        listing.subfolders.append((*listing.folder, item.name))
        return None

    def _folder_reason(self, folder: Parts) -> str | None:
        name = folder[-1]
        is_client = folder[-2:-1] == ("clients",) and not name.startswith(".")
        if is_temporary(name) and name.lower() not in ("tmp", "temp") and not is_client:
            return "a hidden or temporary folder"
        if name in _NEVER_RUNS:
            return "another tool's folder"
        return "excluded" if _any_matches(folder, self._grouping.exclude) else None

    def _candidate(self, folder: Parts, entry: Entry, stats: tuple[FileStat, ...]) -> Candidate | str:
        key = folder, entry.name
        placed = self._places[key] = self._places.get(key) or self._older_places.get(key) or self._place(folder, entry)
        if isinstance(placed, str):
            return placed
        where = self.path_of(folder)
        is_folder = entry.owns_folder and bool(folder) and (entry.multipart or placed.step is not None)
        return Candidate(FileSet(where if is_folder else f"{where}/{entry.name}", where, entry.name, stats), placed)

    def _place(self, folder: Parts, entry: Entry) -> StreamPosition | str:
        name, stem, owns_folder = entry.name, entry.stem, entry.owns_folder
        grouping, parts = self._grouping, (*folder, name)
        if is_temporary(stem):
            return "a hidden or temporary file"
        if owns_folder and folder and name == layout.DCP_INDEX and layout.is_training_state(folder[-1]):
            return layout.TRAINING_STATE
        if _any_matches(parts, grouping.exclude):
            return "excluded"
        if grouping.include and not any(_any_matches(parts[: n + 1], grouping.include) for n in range(len(parts))):
            return "not included"
        place = self._by_pattern([_joined(parts), *([_joined(folder)] if owns_folder else [])])
        if place is None and (grouping.pattern or grouping.federation.client_pattern):
            return "does not match the pattern"
        own = None if owns_folder and folder else stem
        place = place or patterns.usual_federation(self._name, folder, own)
        if place is None:
            place = guess(self._name, folder, own)
            if (suffix := Path(name).suffix.lower()) in _APART:
                place = replace(place, stream=place.stream + suffix)
        return replace(
            place,
            stream=printable(place.stream),
            home=printable(place.home),
            federation=place.federation and printable(place.federation),
            client=place.client and printable(place.client),
        )

    def _by_pattern(self, paths: list[str]) -> StreamPosition | None:
        federation = self._grouping.federation
        for pattern in filter(None, (federation.global_pattern, federation.client_pattern)):
            if place := patterns.match(pattern, self._name, paths):
                return patterns.in_federation(place, place.home)
        place = patterns.match(self._grouping.pattern, self._name, paths) if self._grouping.pattern else None
        return place and replace(place, client=None)


def _joined(parts: Parts) -> str:
    return unicodedata.normalize("NFC", "/".join(parts))


def _any_matches(parts: Parts, globs: tuple[str, ...]) -> bool:
    """A glob is held against the path from the watched folder, and against each of its tails."""
    globs = tuple(_joined((glob,)).removeprefix("./").removeprefix("**/").rstrip("/") for glob in globs)
    return any(matches(_joined(parts[start:]), globs) for start in range(len(parts)))
