"""The parts of an unpickled object that hold tensors, and the dotted names that they get."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from monitor.formats import limits
from monitor.formats.torch.pickled_tensors import is_tensor
from monitor.formats.torch.unpickle import Instance, key_text

_CONTAINERS = {dict, list, tuple, Instance}
_MODULE_TABLES = ("_parameters", "_buffers", "_modules")
_RNG_KEYS = {"python", "random", "numpy", "torch", "cpu", "cuda", "xla", "npu", "mlu", "musa", "hpu", "xpu", "mps"}


@dataclass(slots=True, eq=False)
class Branch:
    children: dict[str, Any]
    """Branches and tensors. Whatever holds no tensor is left out."""
    fields: dict[Any, Any]
    """Everything that it held by key."""
    is_module: bool

    @property
    def is_optimizer(self) -> bool:
        return "param_groups" in self.fields and "state" in self.fields

    @property
    def is_random_state(self) -> bool:
        return 1 < len(self.fields) <= len(_RNG_KEYS) and self.fields.keys() <= _RNG_KEYS


def fields_of(value: object) -> dict[Any, Any]:
    """A dict's entries or an object's attributes."""
    if isinstance(value, Instance):
        state = value.state
        if type(state) is tuple and len(state) == 2 and type(state[1]) is dict:  # with __slots__
            state = state[0] or state[1]
        value = value.entries or state
    return value if type(value) is dict else {}


def _is_module(value: object, fields: dict[Any, Any]) -> bool:
    return isinstance(value, Instance) and "_parameters" in fields and "_modules" in fields


def _module_entries(fields: dict[Any, Any]) -> Iterator[tuple[Any, Any]]:
    """What `state_dict()` would visit."""
    passing = fields.get("_non_persistent_buffers_set")
    if isinstance(passing, Instance):
        passing = passing.args[0] if passing.args else None
    skipped = {name for name in passing[:1000] if type(name) is str} if type(passing) is list else set()
    yield from ((None, None) for _ in skipped)  # so that the work is counted
    for table in _MODULE_TABLES:
        for key, value in _entries(fields.get(table), nested=False):
            yield key, None if table == "_buffers" and type(key) is str and key in skipped else value


def _entries(value: object, nested: bool = True) -> Iterator[tuple[Any, Any]]:
    if isinstance(value, dict):
        yield from value.items()
    elif isinstance(value, list | tuple):
        yield from enumerate(value)
    elif isinstance(value, Instance):
        match value.args:
            case (list(pairs),) if value.kind == "collections.OrderedDict":  # as Python 2 wrote them
                yield from (
                    (p[0], p[1]) if isinstance(p, list | tuple) and len(p) == 2 else (None, None) for p in pairs
                )
            case (dict(table),) | (_, _, dict(table)):
                yield from table.items()
            case args:
                yield from enumerate(args)
        yield from enumerate(value.items or (), len(value.args))
        yield from (value.entries or {}).items()
        match value.state:
            case (dict() | None as attributes, dict(slots)):
                yield from (attributes or {}).items()
                yield from slots.items()
            case (_, _, Instance(kind="numpy.dtype"), _, list(objects)):
                yield from enumerate(objects)
            case state if is_tensor(state) or (type(state) is Instance and nested):
                yield "state", state
            case dict() | list() | tuple() as state:
                yield from _entries(state)


def prune(root: object, budget: limits.Budget) -> Any:
    """A Branch, a tensor, or None. Each object is looked into once, however often it is referred to."""
    known: dict[int, Branch | None] = {}

    def visit(value: object, depth: int) -> Any:
        if id(value) in known:
            return known[id(value)]
        limits.DEPTH.check(budget.path, depth)
        budget.spend(16)
        known[id(value)] = None  # a reference back to it adds nothing
        fields = fields_of(value)
        is_module = _is_module(value, fields)
        children: dict[str, Any] = {}
        for key, child in _module_entries(fields) if is_module else _entries(value):
            budget.spend(2)
            if not is_tensor(child):
                child = visit(child, depth + 1) if type(child) in _CONTAINERS and child else None
            if child is None:
                continue
            name = key if type(key) is str else key_text(key)
            budget.spend(4 if name is key else 8 + len(name) // 4)
            if children.setdefault(name, child) is not child:
                children[f"{name}#{len(children)}"] = child
        known[id(value)] = Branch(children, fields, is_module) if children else None
        return known[id(value)]

    return root if is_tensor(root) else visit(root, 0)


def flatten(entries: Iterable[tuple[str, Any]], budget: limits.Budget) -> Iterator[tuple[str, Any]]:
    """Every tensor under the entries, with its dotted name, in order."""
    lengths = limits.Budget(limits.NAME_BYTES, budget.path)
    pending = [("", iter(entries))]
    while pending:
        prefix, rest = pending[-1]
        for key, value in rest:
            name = prefix + key
            budget.spend(10 + len(name) // (16 if name.isascii() else 4))
            lengths.spend(len(name))
            if type(value) is Branch:
                pending.append((f"{name}.", iter(value.children.items())))
                break
            yield name, value
        else:
            pending.pop()
