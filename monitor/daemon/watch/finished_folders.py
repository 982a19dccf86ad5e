"""Which folders of a bucket need not be listed at a rescan, because they hold one finished checkpoint.

Requests cost money, and a run may have thousands of such folders. Their parents' listings still show when they go.
"""

import heapq
import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from monitor.naming.scan import Candidate, Listing, Parts

RECHECKS_A_RESCAN = 2
"""So many finished folders are listed all the same, since a resumed run may overwrite one."""
_LEAST_RECHECK_SECONDS = 30.0
_NEWEST = 2
_RESUMED_SECONDS = 86_400.0
_NUMBER = re.compile(r"\d+")


@dataclass(frozen=True, slots=True)
class Listed:
    listing: Listing
    at: float
    """Unix time."""


def step_folder(folder: Parts, candidate: Candidate, watched_name: str) -> Parts | None:
    """The folder that is the checkpoint's own, such as `checkpoint-500`. None where it lies among other steps."""
    position = candidate.position
    home_depth = position.home.count("/") - watched_name.count("/")
    numbered = [depth for depth in range(home_depth, len(folder)) if position.step in _numbers(folder[depth])]
    if not numbered:
        return None
    depth = numbered[-1]
    if position.federation:
        # In clients/site1/round_1.pt the folder's number is the client's.
        return None if position.step in _numbers(candidate.files.entry) else folder[: depth + 1]
    while depth - 1 in numbered:  # checkpoint-500/global_step500
        depth -= 1
    return folder[: depth + 1]


def finished_folders(
    listed: Mapping[Parts, Listed], watched_name: str, waiting: Collection[str], now: float, upload_seconds: float
) -> set[Parts]:
    """The step folders whose last listings will do. `waiting` are the paths of checkpoints that are not taken yet."""
    streams: defaultdict[str, list[tuple[Candidate, Parts]]] = defaultdict(list)
    unfinished: set[Parts] = set()
    for folder, each in listed.items():
        if each.listing.error:
            unfinished.update(_lineage(folder))
        for candidate in each.listing.candidates:
            own = step_folder(folder, candidate, watched_name)
            unfinished.update(above for above in _lineage(folder) if own is None or len(above) < len(own))
            if own is not None:
                streams[candidate.position.stream].append((candidate, own))
                unfinished.update([own] if candidate.files.path in waiting else [])
    ranks: dict[Parts, int] = {}
    for saves in streams.values():
        saves.sort(key=lambda save: save[0].order, reverse=True)
        unfinished.update(_may_change_soon(saves, now, upload_seconds))
        for rank, (_, own) in enumerate(saves, 1):
            ranks[own] = min(rank, ranks.get(own, rank))
    finished = ranks.keys() - unfinished
    ages = {own: now - listed[own].at for own in finished if own in listed}
    due = (own for own, age in ages.items() if age >= _LEAST_RECHECK_SECONDS)
    # A run is more often resumed near its end, so the n-th newest is listed an n-th as often as the newest.
    return ages.keys() - heapq.nlargest(RECHECKS_A_RESCAN, due, key=lambda own: ages[own] / ranks[own])


def _may_change_soon(saves: list[tuple[Candidate, Parts]], now: float, upload_seconds: float) -> list[Parts]:
    """Of a stream's saves, highest step first: those written last, and the one that a resumed run writes next."""
    latest = sorted(range(len(saves)), key=lambda index: -saves[index][0].files.modified_at)[:_NEWEST]
    ages = [now - saves[index][0].files.modified_at for index in latest]
    chosen = [index for index, age in zip(latest, ages, strict=True) if age < upload_seconds]
    chosen += [latest[0] - 1] if latest[0] and ages[0] < _RESUMED_SECONDS else []
    return [saves[index][1] for index in chosen]


def _lineage(folder: Parts) -> list[Parts]:
    return [folder[:depth] for depth in range(len(folder) + 1)]


def _numbers(name: str) -> list[int]:
    return [int(digits) for digits in _NUMBER.findall(name)]
