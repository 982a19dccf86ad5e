"""Where a zip's members lie.

`zipfile` does not give a member's offset, cannot read a zip inside another file (as DCP stores them),
and puts no bound on the time or memory that a hostile directory takes.
"""

import struct
from dataclasses import dataclass
from typing import NamedTuple

from monitor.errors import Corrupt, Unsupported
from monitor.formats import limits
from monitor.formats.binary.regions import SAVE_AGAIN, Inflate, Region
from monitor.storage.files import Files

MAGICS = (b"PK\3\4", b"PK\5\6")

_END = struct.Struct("<4s6xHIIH")
_LOCATOR64 = struct.Struct("<4s4xQ4x")
_END64 = struct.Struct("<4s28xQQQ")
_ENTRY = struct.Struct("<4s4xHH8xIIHHH8xI")
_LOCAL = struct.Struct("<4s22xHH")
_IN_ZIP64 = 0xFFFFFFFF
_STORED, _DEFLATED = 0, 8
_ENCRYPTED = 1
_MOST_EXTRAS = 8


class Member(NamedTuple):
    size: int
    stored_size: int
    header_offset: int
    method: int


@dataclass(frozen=True, slots=True)
class Archive:
    whole: Region
    files: Files
    members: dict[str, Member]

    def region(self, name: str) -> Region:
        member, path = self.members[name], self.whole.path
        header = self.whole.read(self.files, member.header_offset, _LOCAL.size)
        if len(header) < _LOCAL.size or not header.startswith(MAGICS[0]):
            raise Corrupt(path, f"the zip member {name} is not where its directory says", SAVE_AGAIN)
        _, name_size, extra_size = _LOCAL.unpack(header)
        stored = self.whole.part(member.header_offset + _LOCAL.size + name_size + extra_size, member.stored_size)
        if member.method == _DEFLATED:
            return stored.decoded(Inflate, member.size)
        if member.method != _STORED:
            raise Unsupported(path, f"{name} is compressed with a method other than deflate", "zip it with deflate")
        return stored.part(0, member.size)

    def preload_headers(self) -> None:
        """Have the members' own headers fetched side by side, where each would otherwise cost a request's wait."""
        if self.whole.within is None:
            offsets = (self.whole.offset + member.header_offset for member in self.members.values())
            self.files.preload(self.whole.path, offsets, _LOCAL.size)

    def structure(self, name: str) -> Region:
        """A member that has to be gone through just to open the checkpoint."""
        if self.members[name].method != _STORED:
            limits.DEFLATED_STRUCTURE.check(self.whole.path, self.members[name].size)
        return self.region(name)


def open_archive(whole: Region, files: Files) -> Archive:
    try:
        members = _members(whole.path, *_directory(whole, files))
    except struct.error as error:
        raise Corrupt(whole.path, "the zip's directory is damaged", SAVE_AGAIN) from error
    limits.check_expansion(whole.path, whole.size, sum(member.size for member in members.values()))
    return Archive(whole, files, members)


def _directory(whole: Region, files: Files) -> tuple[bytes, int]:
    reach = _LOCATOR64.size + _END.size + 0xFFFF  # the last record may be followed by a comment
    tail = whole.read(files, max(0, whole.size - reach), reach)
    end = tail.rfind(MAGICS[1], 0, max(0, len(tail) - _END.size + 4))
    if end < 0:
        raise Corrupt(whole.path, "the file is cut short or unfinished (the zip has no directory)", SAVE_AGAIN)
    _, count, size, offset, _ = _END.unpack_from(tail, end)
    if end >= _LOCATOR64.size and tail.startswith(b"PK\6\7", end - _LOCATOR64.size):
        _, place = _LOCATOR64.unpack_from(tail, end - _LOCATOR64.size)
        magic, count, size, offset = _END64.unpack(whole.read(files, place, _END64.size))
        if magic != b"PK\6\6":
            raise struct.error
    directory = whole.part(offset, size)
    limits.ZIP_MEMBERS.check(whole.path, count)
    limits.HEADER_BYTES.check(whole.path, size)
    return directory.read(files, 0, size), count


def _members(path: str, directory: bytes, count: int) -> dict[str, Member]:
    members: dict[str, Member] = {}
    names = limits.Budget(limits.NAME_BYTES, path)
    at = 0
    for _ in range(count):
        magic, flags, method, stored, size, name_size, extra, comment, offset = _ENTRY.unpack_from(directory, at)
        if magic != b"PK\1\2":
            raise struct.error
        if flags & _ENCRYPTED:
            raise Unsupported(path, "the zip is encrypted", "save it without a password")
        names.spend(name_size)
        at += _ENTRY.size + name_size
        name = directory[at - name_size : at].decode(errors="surrogateescape")
        if name in members:
            raise Corrupt(path, f"the zip has two members named {name}", SAVE_AGAIN)
        if _IN_ZIP64 in (size, stored, offset):
            size, stored, offset = _widened(directory[at : at + extra], (size, stored, offset))
        members[name] = Member(size, stored, offset, method)
        at += extra + comment
    if at != len(directory):
        raise struct.error
    return members


def _widened(extras: bytes, values: tuple[int, ...]) -> list[int]:
    at = 0
    for _ in range(_MOST_EXTRAS):
        kind, size = struct.unpack_from("<HH", extras, at)
        if kind == 1:
            wide = iter(struct.unpack_from(f"<{values.count(_IN_ZIP64)}Q", extras, at + 4))
            return [next(wide) if value == _IN_ZIP64 else value for value in values]
        at += 4 + size
    raise struct.error
