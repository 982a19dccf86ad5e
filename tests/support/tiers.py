"""Marks the tests that `make test-quick` leaves out.

`framework` is for tests that import PyTorch or another training framework, in their module, body or fixtures. They are
also `slow`, as are those that start a daemon or a server, or compile the kernel. Anything else that is `slow` or
`heavy` is marked in its own file.
"""

import inspect
import re
from functools import cache
from pathlib import Path

import pytest

SLOW_FIXTURES = {"any_site", "cluster", "daemons", "minio", "postgres", "public_model", "recorded", "samples", "site"}
SLOW_PATHS = {"end_to_end", "operations", "test_demo.py", "test_doctor.py"}
_SLOW_CASES = re.compile(r"compiled|[\[-]postgres[\]-]")
"""In a new checkout, numba takes seconds to compile the kernel for each pair of dtypes."""
_FRAMEWORKS = r"(torch|transformers|tokenizers|keras|flwr|nvflare|lightning|peft|jax|orbax|deepspeed|sklearn)\b"
_IMPORT = rf"(import |from |.*importorskip\(\"){_FRAMEWORKS}"
_AT_TOP_LEVEL = re.compile(rf"^(?=\S){_IMPORT}", re.MULTILINE)
_AT_ANY_LEVEL = re.compile(rf"^\s*{_IMPORT}", re.MULTILINE)


def pytest_ignore_collect(collection_path, config):
    """A module that imports a framework is not even collected for a run that would deselect it: that takes seconds."""
    leaves_out = config.option.markexpr.startswith("not slow") or config.option.markexpr.endswith("and not framework")
    if leaves_out and collection_path.match("test_*.py") and _module_imports_framework(collection_path):
        return True
    return None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        fixtures = [each.func for found in item._fixtureinfo.name2fixturedefs.values() for each in found]
        if _module_imports_framework(item.path) or any(map(_imports_framework, [item.function, *fixtures])):
            item.add_marker(pytest.mark.framework)
        if (
            item.get_closest_marker("framework")
            or SLOW_FIXTURES.intersection(item.fixturenames)
            or SLOW_PATHS.intersection(item.path.relative_to(config.rootpath).parts)
            or _SLOW_CASES.search(item.name)
        ):
            item.add_marker(pytest.mark.slow)
    # The longest files go first, so that no worker is left alone with one at the end.
    items.sort(key=lambda item: SLOW_PATHS.isdisjoint(item.path.relative_to(config.rootpath).parts))


@cache
def _module_imports_framework(path: Path) -> bool:
    return bool(_AT_TOP_LEVEL.search(path.read_text()))


@cache
def _imports_framework(function) -> bool:
    return bool(_AT_ANY_LEVEL.search(inspect.getsource(function)))
