"""What tensor names say about their tensors."""

import re
from collections import Counter
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase

_WRAPPERS = re.compile(r"(?:^|(?<=\.))(?:module|_orig_mod)\.")
_LAYER = re.compile(r"(.+?)/vars/\d+$|((?:.*?[./])??\d+)[./]|(.+)[./]")
_NUMBERED_BLOCK = 2  # the group of _LAYER
_BUFFERS = re.compile(
    r"(?:running|moving)_(?:mean|var|variance)\b|num_batches_tracked|batch_normalization.*/vars/[23]$"
)
_EXPERTS = re.compile(r"expert|moe|_exps", re.IGNORECASE)
_ONE_EXPERT = re.compile(r"experts?[._/]\d|shared_expert", re.IGNORECASE)


def bare(name: str) -> str:
    """The name without what DataParallel and torch.compile put into it."""
    return _WRAPPERS.sub("", name) if "module." in name or "_orig_mod." in name else name


def bare_all(names: list[str]) -> list[str]:
    """Each name without wrappers. It is the same list if none has any."""
    text = "\n".join(names)
    return list(map(bare, names)) if "module." in text or "_orig_mod." in text else names


def rewrapped(old: Collection[str], new: Collection[str]) -> dict[str, str]:
    """For new names that differ from one old name only by such a wrapper, that old name."""
    gone = [name for name in old if name not in new]
    come = [name for name in new if name not in old]
    if not (gone and come):
        return {}
    before, after = _unambiguous(gone), _unambiguous(come)
    return {name: before[key] for key, name in after.items() if key in before}


def _unambiguous(names: list[str]) -> dict[str, str]:
    counts = Counter(map(bare, names))
    return {key: name for name in names if counts[key := bare(name)] == 1}


def is_buffer(name: str) -> bool:
    """BatchNorm statistics follow the data, not the optimizer."""
    return _BUFFERS.search(name) is not None


def is_fused_experts(name: str) -> bool:
    """Whether a three-dimensional tensor of this name stacks a layer's experts along its first axis."""
    return _EXPERTS.search(name) is not None and _ONE_EXPERT.search(name) is None


def matches(name: str, patterns: Iterable[str]) -> bool:
    return any(name == pattern or fnmatchcase(name, pattern) for pattern in patterns)


def layers_of(bare_names: Iterable[str]) -> list[str]:
    """`layer_of` for each name. It is quick where the names of a numbered block follow one another."""
    layers: list[str] = []
    layer, prefix = "", None
    for name in bare_names:
        if prefix is None or not name.startswith(prefix) or "/vars/" in name:
            found = _LAYER.match(name)
            layer = found[found.lastindex or 0] if found else name
            prefix = found[0] if found and found.lastindex == _NUMBERED_BLOCK else None
        layers.append(layer)
    return layers


def layer_of(name: str) -> str:
    """The numbered block that a tensor is in (`model.layers.3`), or else its module."""
    return layers_of([bare(name)])[0]
