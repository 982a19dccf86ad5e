"""The times in which a watcher could not have noticed a checkpoint that came and went."""

import math


class Coverage:
    def __init__(self) -> None:
        self._gaps: list[tuple[float, float]] = []
        """When each ended, and its length. One that a later and longer one outdoes is dropped."""

    def note_gap(self, now: float, seconds: float = math.inf) -> None:
        self._gaps = [*(gap for gap in self._gaps if gap[1] > seconds), (now, seconds)]

    def longest_gap_since(self, since: float | None) -> float:
        """0 if everything since then was heard. For a time before this process, None, the gap has no known length."""
        return math.inf if since is None else next((seconds for end, seconds in self._gaps if end > since), 0)
