"""Which tensors of a nested checkpoint are the weights, and what they are called."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from monitor.diff.roles import Role
from monitor.diff.tensor import Tensor
from monitor.errors import NotWeights, Unsupported
from monitor.formats.checkpoint import ReadOptions
from monitor.formats.metadata import STEP_TABLES
from monitor.formats.torch.pickled_tensors import Builder, is_parameter, sizes
from monitor.formats.torch.tree import Branch, fields_of, flatten, prune
from monitor.formats.torch.unpickle import Instance
from monitor.util.text import some_of

# Where there are several, the first is the model; the others keep their key in their names.
WRAPPERS = (
    *("state_dict", "model_state_dict", "model", "module", "model_state", "model_weights", "model_dict"),
    *("net", "network", "net_state_dict", "weights", "params", "parameters", "global_model"),
)
_OPTIMIZER = re.compile(r"(?:^|[_.])(?:optimi[sz]er|optims?(?![a-z])|opt(?=_[a-z]$|_state|$))", re.IGNORECASE)
_SETTINGS = {"loops", "callbacks", "hyper_parameters", "hparams", "args", "config", "cfg", "train_conf", *STEP_TABLES}
_SETTINGS.add("frozen_param_fragments")  # DeepSpeed's second copy of the frozen parameters
_BOOKKEEPING = re.compile(
    r"(?:^|_)(?:rng|random_?states?|seeds?|(?:lr_?)?schedulers?|(?:grad|loss|amp)_?scaler|history|metrics?|losses|"
    r"data_?loader)(?:_|$)|^(?:scaler|amp)$|(?:^|_)(?:loss|acc|accuracy|score)$",
    re.IGNORECASE,
)
_MOST_WRAPPERS = 8
_RNG_BYTES = 5056  # the state of torch's generator for the CPU


@dataclass(slots=True)
class Weights:
    tensors: dict[str, Tensor] = field(default_factory=dict)
    pickled: dict[str, Any] = field(default_factory=dict)
    """Each tensor as the file describes it."""
    optimizer_keys: set[str] = field(default_factory=set)
    """Keys under which optimizer state is taken."""
    under: list[str] = field(default_factory=list)
    """The wrapper keys that the names omit."""
    left_out: list[str] = field(default_factory=list)
    """Keys that hold tensors which are not taken."""
    levels: list[dict[Any, Any]] = field(default_factory=list)
    """The tables on the way down to the weights, in which a step may be stated."""


def find_weights(root: object, builder: Builder, options: ReadOptions, left_out: Sequence[str] = ()) -> Weights:
    """`left_out` names what the caller has removed already. Raises NotWeights."""
    tree = prune(root, builder.budget)
    if not isinstance(tree, Branch):
        tree = Branch({} if tree is None else {"tensor": tree}, fields_of(root), False)
    found = Weights(levels=[tree.fields], left_out=list(left_out))
    if options.subtree:
        named = _subtree(tree, options.subtree, builder)
        found.under = [options.subtree]
        if options.optimizer:
            state = [(key, child) for key, child in tree.children.items() if _is_optimizer(key, child)]
            found.optimizer_keys = {key for key, _ in state}
            named += flatten([entry for entry in state if entry[0] != options.subtree], builder.budget)
    else:
        named = _named(tree, found, builder, options)
    for name, value in named:
        if name in found.tensors:
            raise Unsupported(builder.path, f"two of its tensors are both named {name}", "choose one with --subtree")
        found.tensors[name], found.pickled[name] = builder.tensor(name, value), value
    if not found.tensors and (left_out or not _has_empty_table(root)):
        held = f"only {some_of(found.left_out)}" if found.left_out else "no tensors"
        remedy = "name the file with the model's weights"
        if tree.is_optimizer:
            held, remedy = "only optimizer state", f"{remedy}, or pass --optimizer"
        raise NotWeights(builder.path, f"it holds {held}", remedy)
    _mark_placeholders(tree.fields, found.tensors)
    _mark_role(found.tensors, Role.BUFFER, ("batch_stats.",))  # Flax's collection of running statistics
    state_prefixes = ("",) if tree.is_optimizer else tuple(f"{key}." for key in found.optimizer_keys)
    _mark_role(found.tensors, Role.OPTIMIZER, state_prefixes)
    return found


def _mark_role(tensors: dict[str, Tensor], role: Role, prefixes: tuple[str, ...]) -> None:
    tensors |= {name: replace(tensor, role=role) for name, tensor in tensors.items() if name.startswith(prefixes)}


def _subtree(tree: Branch, key: str, builder: Builder) -> list[tuple[str, Any]]:
    near = [(name, child) for name, child in tree.children.items() if name.startswith(key) or key.startswith(name)]
    named = [
        (name.removeprefix(f"{key}."), value)
        for name, value in flatten(near, builder.budget)
        if name == key or name.startswith(f"{key}.")
    ]
    if not named:
        keys = some_of(list(tree.children), 6) or "none"
        raise Unsupported(builder.path, f"it has no tensors under {key}", f"choose among its keys ({keys})")
    return named


def _named(tree: Branch, found: Weights, builder: Builder, options: ReadOptions) -> list[tuple[str, Any]]:
    """Go down through the wrapper keys. Other models met on the way are kept, under their own keys."""
    if tree.is_random_state or (tree.is_optimizer and not options.optimizer):
        found.left_out = ["random state"] if tree.is_random_state else []
        return []
    beside: list[tuple[str, Any]] = []
    kept = tree.children
    while not tree.is_module and not tree.is_optimizer:
        wrapper = _wrapper(tree)
        kept = dict(_sifted(tree, wrapper is not None, found, builder, options))
        models = [key for key, child in kept.items() if not _is_optimizer(key, child)]
        if wrapper is None and len(models) == 1 and _wrapper(kept[models[0]]):
            wrapper = models[0]  # {"app": {"model": ...}}
        if wrapper not in kept or len(found.under) == _MOST_WRAPPERS:
            break
        tree = kept.pop(wrapper)
        beside += kept.items()
        kept = tree.children
        found.under.append(wrapper)
        found.levels.append(tree.fields)
    model, others = list(flatten(kept.items(), builder.budget)), list(flatten(beside, builder.budget))
    if others and not dict(model).keys().isdisjoint(name for name, _ in others):
        prefix, found.under = ".".join(found.under), []
        model = list(flatten([(prefix, Branch(kept, {}, False))], builder.budget))
    return model + others


def _wrapper(tree: object) -> str | None:
    if not isinstance(tree, Branch) or tree.is_module:
        return None
    tables = {key.lower(): key for key, child in tree.children.items() if isinstance(child, Branch)}
    return next((tables[key] for key in WRAPPERS if key in tables), None)


def _is_optimizer(key: str, child: object) -> bool:
    if not isinstance(child, Branch):
        return False
    return child.is_optimizer or _wraps_optimizers(child) or (bool(_OPTIMIZER.search(key)) and not _has_layers(child))


def _has_layers(branch: Branch) -> bool:
    """What a table holds outweighs its name: ArcFace's head is called metric_fc."""
    names = (key.rpartition(".")[2] for key, child in branch.children.items() if not isinstance(child, Branch))
    return branch.is_module or any(name in ("weight", "bias") for name in names)


def _wraps_optimizers(branch: Branch) -> bool:
    return all(isinstance(child, Branch) and child.is_optimizer for child in branch.children.values())


def _sifted(
    tree: Branch, wrapped: bool, found: Weights, builder: Builder, options: ReadOptions
) -> Iterator[tuple[str, Any]]:
    # A table of nothing but tensors is a state dict, whatever their names.
    plain = len(tree.children) >= len(tree.fields) and not any(type(c) is Branch for c in tree.children.values())
    wrapped = wrapped or (bool(tree.fields) and _has_empty_table(tree.fields))
    for key, child in tree.children.items():
        if type(child) is Branch:
            builder.budget.spend(20 + len(key) + 4 * len(child.children))
            if is_state := _is_optimizer(key, child):
                found.optimizer_keys.update([key] if options.optimizer else [])
            keep = options.optimizer if is_state else not _is_bookkeeping(key, child)
        elif "." in key or is_parameter(child) or (plain and len(tree.children) > 1):
            keep = True
        else:
            builder.budget.spend(len(key))
            tensor = builder.tensor(key, child)
            is_random = (tensor.dtype, tensor.shape) == ("uint8", (_RNG_BYTES,))
            # Beside the weights, a lone number is a loss or a count. So is a NumPy scalar among Python's own.
            is_figure = tensor.numel == 1 and (wrapped or (not plain and _is_numpy_scalar(child)))
            keep = not (is_random or is_figure or (not plain and _BOOKKEEPING.search(key)))
        if keep:
            yield key, child
        else:
            found.left_out.append(key)


def _is_bookkeeping(key: str, branch: Branch) -> bool:
    if key.lower() in _SETTINGS:
        return True
    if key.lower() in WRAPPERS or _has_layers(branch):
        return False
    figures = all(map(_is_numpy_scalar, branch.children.values()))
    return figures or branch.is_random_state or bool(_BOOKKEEPING.search(key))


def _is_numpy_scalar(value: object) -> bool:
    return isinstance(value, Instance) and value.kind.endswith("multiarray.scalar")


def _has_empty_table(root: object) -> bool:
    """DeepSpeed with PEFT saves a valid checkpoint whose weights are `{}`."""
    tables = [root, *(fields_of(root).get(key) for key in WRAPPERS)]
    return any(type(table) is dict and not table for table in tables)


def _mark_placeholders(fields: dict[Any, Any], tensors: dict[str, Tensor]) -> None:
    """Mark DeepSpeed's buffers and placeholders.

    ZeRO-3 saves each parameter with size 0; its values are spread over the optimizer's files.
    """
    if not any(key in fields for key in ("ds_version", "ds_config", "param_shapes")):
        return
    groups = fields.get("param_shapes")
    groups = groups[:64] if type(groups) is list else [groups]
    why = "it is a ZeRO-3 placeholder, whose values are in the ranks' *_optim_states.pt files"
    listed = fields.get("buffer_names")
    buffers = {name for name in listed if type(name) is str} if type(listed) is list else set()
    for name, tensor in tensors.items():
        if name in buffers:
            tensors[name] = replace(tensor, role=Role.BUFFER)
        elif tensor.shape == (0,):
            shape = next((sizes(group[name]) for group in groups if type(group) is dict and name in group), None)
            tensors[name] = Tensor(name, (0,) if shape is None else shape, tensor.dtype, 0, None, why, tensor.device)
