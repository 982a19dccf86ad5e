"""Checkpoints that a JSON index holds together: which files are an index's shards."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import msgspec

from monitor.errors import Corrupt, Unsupported
from monitor.formats import limits, sharded
from monitor.formats.binary.regions import SAVE_AGAIN, whole
from monitor.formats.checkpoint import Checkpoint, ReadOptions
from monitor.formats.claims import Claim, Folder
from monitor.formats.opening import read_file
from monitor.formats.registry import Format, OpenFile
from monitor.storage.files import Files

_INDEX = re.compile(r"(.+)\.(safetensors|bin|pt|pth|msgpack)\.index(\.\w+)?\.json", re.IGNORECASE)
_SHARD = re.compile(r"(.+?)[-_.]\d+-of-\d+\.(safetensors|bin|pt|pth|msgpack)", re.IGNORECASE)
_BYTE_ORDER_MARK = b"\xef\xbb\xbf"


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


def listed_shards(index: Path) -> frozenset[str]:
    """The files that an index names. Raises CheckpointError."""
    region = whole(index)
    limits.HEADER_BYTES.check(index, region.size)
    with Files() as files:
        text = region.read(files, 0, region.size).removeprefix(_BYTE_ORDER_MARK)
    limits.TENSORS.check(index, text.count(b",") // 2)
    try:
        return frozenset(name.removeprefix("./") for name in msgspec.json.decode(text, type=_Index).weight_map.values())
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise Corrupt(index, "the index is not valid", SAVE_AGAIN) from error


def _claim(folder: Folder) -> Iterator[Claim]:
    """An index says which files are its shards. Until it can be read, names like x-00001-of-00002 stand in."""
    by_name: defaultdict[tuple[str, str], list[str]] = defaultdict(list)
    for found in folder.matching(_SHARD):
        by_name[found[1], found[2]].append(found[0])
    taken: set[str] = set()
    unlisted: set[str] = set()
    for found in folder.matching(_INDEX):
        index, stem, suffix = found[0], found[1] + (found[3] or ""), found[2]
        alike, listed = by_name.pop((stem, suffix), []), folder.ask_file(found[0], listed_shards)
        shards = sorted(folder.files.keys() & (listed or set()) - {index}) or alike
        if not shards and (single := f"{stem}.{suffix}") in folder.files:
            yield Claim(index, stem, (index,), skip_reason=f"a stale index; {single} has replaced its shards")
            continue
        yield Claim(index, stem, (index, *shards), multipart=True)
        taken.update(shards)
        unlisted.update(alike)
    if stale := sorted(unlisted - taken):
        yield Claim(stale[0], stale[0], tuple(stale), skip_reason="a shard that the index does not list")
    for (stem, suffix), shards in by_name.items():
        if taken.isdisjoint(shards):
            yield Claim(f"{stem}.{suffix}.index.json", stem, tuple(shards), multipart=True)
        elif stale := [name for name in shards if name not in taken]:
            yield Claim(stale[0], stale[0], tuple(stale), skip_reason="a shard that the index does not list")


def _read(file: OpenFile, options: ReadOptions) -> Checkpoint | None:
    if file.path.suffix.lower() != ".json" or file.head.removeprefix(_BYTE_ORDER_MARK).lstrip()[:1] != b"{":
        return None
    flat = replace(options, subtree=None)

    def read_shard(path: Path) -> Checkpoint:
        shard = None if path.suffix.lower() == ".json" else read_file(path, file.files, flat)
        if shard is None or shard.files != (path,):
            raise Unsupported(path, "it has parts of its own", "name it directly")
        return shard

    return sharded.read(file.region, file.files, options, read_shard)


FORMAT = Format(priority=1, part_names=_INDEX, claim=_claim, read=_read)
