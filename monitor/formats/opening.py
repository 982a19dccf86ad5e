"""From a path to the reader for its content."""

import os
from dataclasses import replace
from pathlib import Path

from monitor.errors import Corrupt, Unsupported, from_os_error
from monitor.formats import layout, safetensors, sharded
from monitor.formats.checkpoint import Checkpoint, ReadOptions, confined, open_file
from monitor.formats.selection import select
from monitor.text import some_of


def read_checkpoint(path: Path, options: ReadOptions | None = None) -> Checkpoint:
    """Open a checkpoint's file, index or folder. Raises only CheckpointError."""
    options = options or ReadOptions()
    try:
        entry = confined(_entry_of(path) if path.is_dir() else path, options)
        is_index = entry.name.lower().endswith(".json")
        checkpoint = sharded.read(entry, options, _read_file) if is_index else _read_file(entry, options)
    except OSError as error:
        raise from_os_error(error.filename or path, error) from error
    return select(replace(checkpoint, path=path), options)


def _entry_of(folder: Path) -> Path:
    with os.scandir(folder) as listing:
        entries, _ = layout.arrange({item.name: item.stat().st_mtime_ns for item in listing if item.is_file()})
    entries = [entry for entry in entries if entry.owns_folder] or entries
    if not entries:
        raise Unsupported(folder, "the folder holds no checkpoint", "name a checkpoint's file or its own folder")
    if len(entries) > 1:
        names = some_of([entry.name for entry in entries])
        raise Unsupported(folder, f"the folder holds several checkpoints ({names})", "name one of them")
    if entries[0].name not in entries[0].members:
        raise Corrupt(folder, f"its shards lack their index, {entries[0].name}", "finish the save or the copy")
    return folder / entries[0].name


def _read_file(path: Path, options: ReadOptions) -> Checkpoint:
    with open_file(path) as file:
        head = file.read(512)
    if safetensors.recognises(head):
        return safetensors.read(path, options)
    if not head:
        raise Corrupt(path, "the file is empty", "save or copy it again")
    raise Corrupt(path, "its content is in no checkpoint format that we know", "save or copy it again")
