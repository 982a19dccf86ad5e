"""The tensors that a model wants: from a checkpoint of it, or from what `ckptmon inspect --json` printed."""

import json
from collections.abc import Mapping
from pathlib import Path

from monitor.api import open_location
from monitor.diff.tensor import Tensor
from monitor.errors import Corrupt, Unsupported
from monitor.formats import hub, layout, limits
from monitor.formats.binary.regions import whole
from monitor.storage.files import Files
from monitor.storage.paths import parse_location

_REMEDY = "write it with `ckptmon inspect MODEL --json > model.json`"


def read_model(location: str) -> Mapping[str, Tensor]:
    path = Path(location)
    described = path.suffix.lower() == ".json" and not layout.may_be_part(path.name) and not hub.is_address(location)
    tensors = _read_description(parse_location(location)) if described else open_location(location).tensors
    if not tensors:
        raise Unsupported(location, "the model has no tensors", "give a checkpoint of the whole model")
    return tensors


def _read_description(path: Path) -> dict[str, Tensor]:
    region = whole(path)
    limits.HEADER_BYTES.check(path, region.size)
    try:
        with Files() as files:
            content = json.loads(region.read(files, 0, region.size))
    except (ValueError, RecursionError) as error:
        raise Corrupt(path, f"it is not valid JSON ({error})", _REMEDY) from error
    entries = content.get("tensors") if isinstance(content, dict) else None
    if not isinstance(entries, list):
        raise Corrupt(path, 'it has no list of "tensors"', _REMEDY)
    tensors: dict[str, Tensor] = {}
    for place, entry in enumerate(entries, 1):
        match entry:
            case {"name": str(name), "shape": list(shape), "dtype": str(dtype)} if all(
                type(size) is int and size >= 0 for size in shape
            ):
                if name in tensors:
                    raise Corrupt(path, f"it lists {name} twice", _REMEDY)
                tensors[name] = Tensor(name, tuple(shape), dtype, 0, None)
            case _:
                raise Corrupt(path, f"its tensor number {place} lacks a name, a shape or a dtype", _REMEDY)
    return tensors
