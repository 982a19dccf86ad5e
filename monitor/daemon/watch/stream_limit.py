"""The limit on streams in one watched folder, which a data set of arrays would otherwise fill with thousands."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from monitor.config.settings import Folder
from monitor.naming.scan import Candidate, Parts


@dataclass(frozen=True, slots=True)
class Excess:
    folder: Parts
    """The deepest folder that holds most of the streams."""
    left_out: int

    def message(self, watched: Folder) -> str:
        remedy = (
            f'Add "{"/".join(self.folder)}" to `exclude`' if self.folder else "Narrow it with `include` or `exclude`"
        )
        return (
            f"{watched.path} has more than {watched.max_streams:,} streams, most of them in "
            f"{watched.path.joinpath(*self.folder)}, and {self.left_out:,} are not recorded. {remedy}, or raise "
            "`max_streams`."
        )


class StreamLimit:
    """Over the limit, new streams are left out in the crowded folder only, so that it cannot displace real runs."""

    def __init__(self, root: Path, limit: int) -> None:
        self._depth, self._limit = len(root.parts), limit
        self._admitted: dict[str, str] = {}
        """The folder of each stream's files."""
        self.excess: Excess | None = None

    def admit(self, candidates: Sequence[Candidate], is_all: bool, is_known: Callable[[str], bool]) -> list[Candidate]:
        """The candidates that may be recorded. `is_all` says that they come from a listing of the whole folder."""
        present = {candidate.position.stream: candidate for candidate in candidates}
        if is_all:
            self._admitted = {stream: folder for stream, folder in self._admitted.items() if stream in present}
            self.excess = None
        new = {stream: each for stream, each in present.items() if stream not in self._admitted}
        if len(self._admitted) + len(new) > self._limit:
            new = self._within_limit(new, {each.position.stream for each in candidates if is_known(each.files.path)})
        self._admitted |= {stream: each.files.folder for stream, each in new.items()}
        return [candidate for candidate in candidates if candidate.position.stream in self._admitted]

    def _within_limit(self, new: dict[str, Candidate], recorded: set[str]) -> dict[str, Candidate]:
        if not new:
            return new
        folders = [*self._admitted.values(), *(each.files.folder for each in new.values())]
        crowded = self.excess.folder if self.excess else _most_crowded(map(self._parts, folders))

        def is_favoured(stream: str) -> bool:
            return stream in recorded or self._parts(new[stream].files.folder)[: len(crowded)] != crowded

        ranked = sorted(new, key=lambda stream: (not is_favoured(stream), -new[stream].files.modified_at))
        room = self._limit - len(self._admitted)
        kept = [stream for at, stream in enumerate(ranked) if at < room + self._limit * is_favoured(stream)]
        if left_out := len(new) - len(kept):
            self.excess = Excess(crowded, max(left_out, self.excess.left_out if self.excess else 0))
        return {stream: new[stream] for stream in kept}

    def _parts(self, folder: str) -> Parts:
        return tuple(folder.rstrip("/").split("/")[self._depth :])


def _most_crowded(folders: Iterable[Parts]) -> Parts:
    counts = Counter(parts[:depth] for parts in folders for depth in range(len(parts) + 1))
    return max((parts for parts, count in counts.items() if 2 * count > counts[()]), key=len)
