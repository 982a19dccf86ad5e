"""From what a user typed to the streams that it means."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from difflib import get_close_matches

from sqlalchemy import Connection

from monitor.errors import UserError
from monitor.reports.queries import all_streams
from monitor.store.database import Record
from monitor.util.text import printable

_MOST_CANDIDATES = 12


class Unclear(UserError):
    def __init__(self, message: str, candidates: Iterable[str]) -> None:
        names = list(candidates)
        rest = [f"... and {len(names) - _MOST_CANDIDATES:,} more"] if len(names) > _MOST_CANDIDATES else []
        super().__init__(message, *(f"  {line}" for line in (*names[:_MOST_CANDIDATES], *rest)))

    def lines(self) -> list[str]:
        return list(self.args)


@dataclass(frozen=True, slots=True)
class Subject:
    """One stream, or a federation with all its streams."""

    name: str
    streams: Sequence[Record]
    federation_id: int | None = None

    @property
    def stream_ids(self) -> list[int]:
        return [row.id for row in self.streams]

    @property
    def sites(self) -> list[str]:
        return sorted({row.site for row in self.streams})

    @property
    def global_streams(self) -> list[Record]:
        return [row for row in self.streams if row.client is None]


def natural(name: str) -> list[str | tuple[int, str]]:
    """A sort key that puts layer 2 before layer 10."""
    parts = re.split(r"([0-9]+)", name)
    return [(len(part.lstrip("0")), part.lstrip("0")) if index % 2 else part for index, part in enumerate(parts)]


def streams_at(connection: Connection, site: str | None) -> list[Record]:
    rows = sorted(all_streams(connection), key=lambda row: (natural(row.site), natural(row.name)))
    sites = dict.fromkeys(row.site for row in rows)
    if site is not None and site not in sites:
        raise Unclear(f"no stream is recorded for the site '{site}'" + ("; the sites are:" if sites else "."), sites)
    return [row for row in rows if site in (None, row.site)]


def federations_of(streams: Iterable[Record]) -> list[Subject]:
    members = defaultdict(list)
    for row in streams:
        if row.federation_id:
            members[row.federation_id].append(row)
    return [Subject(rows[0].federation, rows, federation_id) for federation_id, rows in members.items()]


def find(streams: Sequence[Record], text: str) -> list[Subject]:
    """What has the one name that `text` is part of: several subjects only where several sites have that name."""
    federations = federations_of(streams)
    # A federation that sites share also goes by the name of its folder at each.
    named = [(name, each) for each in federations for name in {each.name, *(row.home for row in each.streams)}]
    named += [(row.name, Subject(row.name, [row])) for row in streams]
    for fits in _tests(printable(text)):
        found = list({id(subject): subject for name, subject in named if fits(_normal(name))}.values())
        whole = {subject.federation_id for subject in found} - {None}
        found = [each for each in found if each.federation_id or each.streams[0].federation_id not in whole]
        names = sorted({subject.name for subject in found}, key=natural)
        if len(names) > 1:
            raise Unclear(f"'{text}' fits {len(names):,} names; give more of one:", names)
        if found:
            return found
    if not streams:
        raise UserError("no checkpoint has been recorded yet.")
    known = list(dict.fromkeys(subject.name for _, subject in named))
    if similar := get_close_matches(text, known, _MOST_CANDIDATES):
        raise Unclear(f"no stream has '{text}' in its name; the closest are:", similar)
    tops = [each.name for each in federations] + [row.name for row in streams if not row.federation_id]
    raise Unclear(f"no stream has '{text}' in its name; there are:", sorted(set(tops), key=natural))


def _normal(name: str) -> str:
    return unicodedata.normalize("NFC", name)


def _tests(text: str) -> list[Callable[[str], bool]]:
    """From strict to loose, so that `run1` is not confused with `run10`."""
    part = _normal(text).strip().strip("/")
    return [
        lambda name: name == _normal(text),
        lambda name: bool(part) and f"/{part}/" in f"/{name}/",
        lambda name: bool(part) and part in name,
        lambda name: bool(part) and part.casefold() in name.casefold(),
    ]
