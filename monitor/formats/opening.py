"""From a path to the reader for its content."""

import os
from dataclasses import replace
from pathlib import Path

from monitor.errors import CheckpointError, Corrupt, NotWeights, Unsupported, from_os_error
from monitor.formats import dcp, gguf, keras, layout, limits, npy, onnx, pytorch, safetensors, sharded, unrecognized
from monitor.formats.binary import archive
from monitor.formats.binary.regions import SAVE_AGAIN, Region, whole
from monitor.formats.checkpoint import Checkpoint, ReadOptions, confined
from monitor.formats.metadata import plain
from monitor.formats.selection import select
from monitor.storage.files import Files
from monitor.util.text import some_of

_HEAD_BYTES = 4096


def read_checkpoint(path: Path, options: ReadOptions | None = None) -> Checkpoint:
    """Open a checkpoint's file, index or folder. Raises only CheckpointError."""
    options = options or ReadOptions()
    try:
        checkpoint = read_unguarded(path, options)
    except CheckpointError:
        raise
    except OSError as error:
        raise from_os_error(error.filename or path, error) from error
    except Exception as error:  # damage that no reader foresaw must not stop a daemon
        raise Corrupt(path, f"its structure is damaged ({type(error).__name__})", SAVE_AGAIN) from error
    return select(checkpoint, options)


def read_unguarded(path: Path, options: ReadOptions) -> Checkpoint:
    """Fuzzing starts here, where a reader's oversight still shows as the exception that it is."""
    entry = confined(_entry_of(confined(path, options)) if path.is_dir() else path, options)
    with Files() as files:
        region = whole(entry)
        if (
            entry.suffix.lower() == ".json"
            and region.read(files, 0, _HEAD_BYTES).lstrip(b"\xef\xbb\xbf \t\r\n")[:1] == b"{"
        ):
            flat = replace(options, subtree=None)
            checkpoint = sharded.read(region, files, options, lambda shard: _read_shard(shard, files, flat))
        else:
            checkpoint = _read_file(region, files, options)
    stored = sum(file.stat().st_size for file in checkpoint.files)
    limits.check_tensors(entry, checkpoint.tensors.values(), stored)
    return replace(checkpoint, path=path, metadata=plain(checkpoint.metadata))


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


def _read_shard(path: Path, files: Files, options: ReadOptions) -> Checkpoint:
    shard = _read_file(whole(path), files, options)
    if shard.files != (path,):
        raise Unsupported(path, "it has parts of its own", "name it directly")
    return shard


def _read_file(region: Region, files: Files, options: ReadOptions) -> Checkpoint:
    head = region.read(files, 0, _HEAD_BYTES)
    if head.startswith(archive.MAGICS):
        return _read_zip(archive.open_archive(region, files), options)
    if head.startswith(npy.MAGIC):
        return npy.read_npy(region, files, options)
    if head.startswith(keras.MAGIC):
        return keras.read(region, options)
    if head.startswith(gguf.MAGIC):
        return gguf.read(region, files, options)
    if safetensors.recognises(head):
        return safetensors.read(region, files, options)
    if dcp.recognises(head):
        return dcp.read(region, files, options)
    if pytorch.recognises_pickle(head):
        return pytorch.read_pickles(region, files, options)
    if onnx.recognises(head):
        return onnx.read(region, files, options)
    raise unrecognized.refusal(Path(region.path), head)


def _read_zip(zipped: archive.Archive, options: ReadOptions) -> Checkpoint:
    if pytorch.recognises_zip(zipped):
        return pytorch.read_zip(zipped, options)
    if keras.recognises_zip(zipped):
        return keras.read_zip(zipped, options)
    if npy.recognises_zip(zipped):
        return npy.read_npz(zipped, options)
    if not zipped.members:
        raise Corrupt(zipped.whole.path, "the zip is empty, so its save failed or is unfinished", SAVE_AGAIN)
    cause = f"it is a zip of other files ({some_of(list(zipped.members))})"
    raise NotWeights(zipped.whole.path, cause, "unpack it and name the file with the model's weights")
