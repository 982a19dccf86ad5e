"""Whether a save is compared with its predecessor's original or with our copy."""

import os
from dataclasses import replace

import pytest

from monitor.diff.compare import ExecutionOptions
from monitor.readers.reading import DiffRequest, diff
from tests.integration.readers.saves import target
from tests.support.daemon import save, weights

LARGE = {"padding": " " * (16 << 20)}


def overwrite_with_the_same_time(path):
    status = path.stat()
    os.utime(save(path, weights(7), LARGE), ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize(
    ("metadata", "change", "reads_original"),
    [
        (LARGE, lambda path: None, True),
        (LARGE, os.unlink, False),
        (LARGE, overwrite_with_the_same_time, False),
        (None, lambda path: None, False),
    ],
)
def test_a_large_original_is_read_while_it_is_untouched(tmp_path, metadata, change, reads_original):
    original = save(tmp_path / "run/step-1.safetensors", weights(1), metadata)
    copy = save(tmp_path / "copy/step-1.safetensors", weights(2), metadata)  # other values, to tell which was read
    base = replace(target(original), snapshot=copy.parent)
    change(original)
    new = target(save(tmp_path / "run/step-2.safetensors", weights(2)))
    result = diff(DiffRequest(new, (base,), 0, ExecutionOptions()), lambda done, total: None)
    assert (result.base_index, result.comparison.diffs.summary.unchanged) == (0, 0 if reads_original else 3)
