"""Which weights an optimizer's numbered parameter can be.

A torch optimizer stores positions, not names. Each group lists its parameters in the model's order, which a torch file
keeps and a safetensors file does not. Where shapes and order leave a choice, every candidate is returned.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass

Shape = tuple[int, ...]
_BLOCK = re.compile(r"((?:.*?\.)??)(\d+)\.")


@dataclass(frozen=True, slots=True)
class Parameter:
    key: str
    """What the optimizer's table calls it."""
    name: str | None = None
    """Its name in the model, where the file states it."""
    shape: Shape | None = None
    group: tuple[int, int] | None = None
    """The number of its optimizer in the file, and of its group in the optimizer."""
    position: int = 0
    """Within its group."""
    group_size: int = 0


class ParameterNames:
    """`weights` has the shapes of the model's weights, and `ordered` says that they are in the model's order.

    Hand-written groups are often sorted by name, so that order is considered too unless `standard_groups` rules it out.
    """

    def __init__(
        self, parameters: Collection[Parameter], weights: Mapping[str, Shape], *, ordered: bool, standard_groups: bool
    ) -> None:
        self._ordered = ordered
        self._names_by_shape: defaultdict[Shape | None, list[str]] = defaultdict(list)
        self._peers: defaultdict[object, list[Parameter]] = defaultdict(list)
        for name, shape in weights.items():
            self._names_by_shape[shape].append(name)
        for each in sorted(parameters, key=lambda each: each.position):
            self._peers[each.group, each.shape].append(each)
        placed = [each for each in parameters if each.group and each.shape is not None]
        groups = {each.group for each in placed if each.group}
        self._maybe_sorted = not standard_groups and any(index for _, index in groups)
        # State that is sharded, projected or another model's has shapes that these weights cannot supply.
        self._fits = Counter(each.shape for each in placed) <= Counter(weights.values())
        self._by_position = list(weights)
        if not (ordered and len(groups) == 1) or any(
            each.group_size != len(weights) or weights[self._by_position[each.position]] != each.shape
            for each in placed
        ):
            self._by_position = []

    def candidates(self, parameter: Parameter) -> list[str]:
        if parameter.name is not None:
            return [parameter.name]
        alike = self._names_by_shape[parameter.shape]
        if not (self._fits and alike):
            return []
        if parameter.group is None:
            return alike
        if self._by_position:
            return [self._by_position[parameter.position]]
        peers = self._peers[parameter.group, parameter.shape]
        # Weights of this shape that are frozen or in other groups may come before it or after it.
        first = peers.index(parameter)
        last = first + len(alike) - len(peers)
        possible = set(alike[first : last + 1]) if self._ordered else _by_block(alike, first, last)
        if self._maybe_sorted:
            possible.update(sorted(alike)[first : last + 1])
        return [name for name in alike if name in possible]


def _by_block(names: list[str], first: int, last: int) -> set[str]:
    """The names that can have a position from `first` to `last`, when only the order of numbered blocks is known."""
    stacks: defaultdict[str, defaultdict[int, list[str]]] = defaultdict(lambda: defaultdict(list))
    for name in names:
        if found := _BLOCK.match(name):
            stacks[found[1]][int(found[2])].append(name)
    possible = set(names)
    for blocks in stacks.values():
        others, start = len(names) - sum(map(len, blocks.values())), 0
        for _, block in sorted(blocks.items()):
            if start > last or start + len(block) + others <= first:
                possible.difference_update(block)
            start += len(block)
    return possible
