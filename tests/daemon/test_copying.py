"""A copy that fails is blamed on the side that failed."""

import errno
import os
from pathlib import Path

import pytest

from monitor.daemon.snapshots.copying import copy
from monitor.errors import Unreadable
from monitor.naming.file_set import FileStat, file_stat
from monitor.storage.files import Pace


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO, errno.EROFS, errno.EINVAL])
def test_a_file_that_can_be_read_is_not_blamed(tmp_path, monkeypatch, code):
    def fail(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "sendfile", fail)
    monkeypatch.setattr("fcntl.ioctl", fail)
    source = tmp_path / "source"
    source.write_bytes(b"weights")
    with pytest.raises(OSError, match=os.strerror(code)):
        copy(source, tmp_path / "target", file_stat("source", source.stat()), Pace(None))


def test_a_file_that_cannot_be_read_is_blamed(tmp_path):
    # A regular file whose first page gives EIO, as a bad sector does.
    with pytest.raises(Unreadable, match="input/output error"):
        copy(Path("/proc/self/mem"), tmp_path / "target", FileStat("mem", 4096, 0, 0), Pace(None))
