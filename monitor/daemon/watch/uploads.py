"""When a checkpoint in a bucket can be taken to be whole. Each object is, but they arrive singly and in any order."""

from dataclasses import replace

from monitor.naming.file_set import FileSet
from monitor.store.checkpoints import KnownFiles

_MAY_HAVE_PARTS = (".json", ".metadata", ".onnx")


def may_lack_parts(files: FileSet) -> bool:
    """Whether further objects could make it valid."""
    is_one_object = [item.name for item in files.stats] == [files.entry]
    return not is_one_object or files.entry.lower().endswith(_MAY_HAVE_PARTS)


def is_half_uploaded(files: FileSet, taken: KnownFiles | None, taken_files: FileSet | None) -> bool:
    """Whether a new save has replaced only some objects of the one that was `taken` at this path.

    The index tells nothing, since it may come first, last or not at all. `taken_files` are known until a restart.
    """
    if taken is None or not taken.signature or len(files.stats) < 2:
        return False
    if taken_files is not None and taken_files.path == files.path:
        kept = set(taken_files.stats).intersection(files.stats)
    else:
        kept = {item for item in files.stats if item.changed_ns / 1e9 <= taken.seen_at}
    only_grew = replace(files, stats=tuple(item for item in files.stats if item in kept)).signature == taken.signature
    has_old_parts = any(item.name != files.entry or not item.name.endswith((".json", ".metadata")) for item in kept)
    return has_old_parts and len(kept) < len(files.stats) and not only_grew
