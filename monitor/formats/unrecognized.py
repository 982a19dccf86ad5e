"""Saying what a file is when it is in none of our formats."""

import re

from monitor.errors import CheckpointError, Corrupt, NotWeights, Unsupported
from monitor.formats.binary.regions import SAVE_AGAIN
from monitor.formats.registry import OpenFile
from monitor.util.text import some_of

_PAGE = re.compile(rb"(?:\xef\xbb\xbf)?\s*<(?:!doctype|html|head|body|\?xml|!--|script|title)", re.IGNORECASE)
_PACKED = {b"\x1f\x8b\x08": "gzip", b"\xfd7zXZ\0": "xz", b"\x28\xb5\x2f\xfd": "zstd", b"BZh91AY": "bzip2"}
_MODEL_NAME = re.compile(r"(?:pytorch|adapter)_model|-\d+-of-\d+\.", re.IGNORECASE)
_SHORTEST = 16


def refusal(file: OpenFile) -> CheckpointError:
    path, head = file.path, file.head
    if file.is_zip and not file.zip.members:
        return Corrupt(path, "the zip is empty, so its save failed or is unfinished", SAVE_AGAIN)
    if file.is_zip:
        cause = f"it is a zip of other files ({some_of(list(file.zip.members))})"
        return NotWeights(path, cause, "unpack it and name the file with the model's weights")
    if not head:
        return Corrupt(path, "the file is empty", SAVE_AGAIN)
    if head.startswith(b"version https://git-lfs"):
        return Unsupported(path, "it is a Git LFS pointer, not the checkpoint", "run `git lfs pull`")
    if head.startswith(b"/annex/objects/"):
        return Unsupported(path, "it is a git-annex pointer, not the checkpoint", "run `git annex get`")
    if _PAGE.match(head):
        cause = "it is an HTML or XML page, probably from a download that failed"
        return Unsupported(path, cause, "download it again from the file's direct address")
    packing = "tar" if head[257:262] == b"ustar" else next((k for m, k in _PACKED.items() if head.startswith(m)), None)
    if packing:
        return Unsupported(path, f"it is a {packing} archive", "unpack it first")
    if not any(head):
        return Corrupt(path, "it begins with nothing but zeros, as a file does that was never filled", SAVE_AGAIN)
    if len(head.rstrip(b"\0")) < _SHORTEST:
        return Corrupt(path, "the file is cut short within its first bytes", SAVE_AGAIN)
    cause = "its content is in no checkpoint format that we know"
    # Token ids and much else are called .bin. Under any other name, this was meant to be a checkpoint.
    if path.suffix.lower() == ".bin" and not _MODEL_NAME.search(path.name):
        return NotWeights(path, cause, "name the file with the model's weights")
    return Corrupt(path, cause, SAVE_AGAIN)
