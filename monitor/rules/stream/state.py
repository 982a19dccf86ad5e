"""What a stream's rules keep from one checkpoint to the next, and how it is stored."""

import json
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, Self

import numpy as np

from monitor.diff.tensor import Array
from monitor.rules.rule import Problem

BASELINE, ROLES = "baseline", "roles"
"""Parts of the state that belong to no single rule."""
_VERSION = 3
"""Release 0.1 stored no version, and version 2 has each array in a place of its own."""
_LARGEST_MAGNITUDE = 3e38
_FIGURES = ("score", "far", "measure", "value", "usual", "limit")
_FEW = 64
"""So few values are not worth compressing."""
_NEVER_INTENDED = ("non_finite", "invalid_tensor")
"""No model can use such weights. Every other rule judges against the stream's past."""


@dataclass(frozen=True, slots=True, eq=False)
class RuleState:
    """One rule's part. Arrays of float32 hold magnitudes, and are stored to 8 significant bits in half the room."""

    version: int = 1
    values: Mapping[str, Any] = field(default_factory=dict)
    columns: Mapping[str, Array] = field(default_factory=dict)
    """The last axis follows `StreamState.names`."""
    arrays: Mapping[str, Array] = field(default_factory=dict)


@dataclass(frozen=True, slots=True, eq=False)
class StreamState:
    names: Sequence[str] = ()
    """The last checkpoint's tensors, without wrappers such as `module.`."""
    rules: Mapping[str, RuleState] = field(default_factory=dict)
    problems: Sequence[Problem] = ()
    """What the last checkpoint showed."""

    def aligned(self, names: Sequence[str]) -> Self:
        """With the columns in the order of `names`. A new tensor starts with zeros."""
        if names == self.names:
            return self
        known = {name: index for index, name in enumerate(self.names)}
        where = np.array([known.get(name, -1) for name in names], np.intp)

        def reordered(column: Array) -> Array:
            return np.concatenate([column, np.zeros((*column.shape[:-1], 1), column.dtype)], axis=-1)[..., where]

        rules = {
            name: replace(state, columns={key: reordered(column) for key, column in state.columns.items()})
            for name, state in self.rules.items()
        }
        return replace(self, names=names, rules=rules)

    def without_baselines(self) -> Self:
        """Forget what was usual, after a change that was intended. That ends the damage measured against it."""
        rules = {name: state for name, state in self.rules.items() if name in (ROLES, *_NEVER_INTENDED)}
        problems = [problem for problem in self.problems if problem.rule in _NEVER_INTENDED]
        return replace(self, rules=rules, problems=problems)

    def to_bytes(self) -> bytes:
        """A line of JSON, then the parts that it points to: the names, and stacks of arrays that are alike."""
        parts = _Writer()
        header = {
            "version": _VERSION,
            "names": parts.add(json.dumps(self.names).encode(), compress=True),
            "problems": [_problem_to_json(problem) for problem in self.problems],
            "rules": {
                name: {
                    "version": state.version,
                    "values": state.values,
                    "columns": {key: parts.add_array(array) for key, array in state.columns.items()},
                    "arrays": {key: parts.add_array(array) for key, array in state.arrays.items()},
                }
                for name, state in self.rules.items()
                if state.values or state.columns or state.arrays
            },
            "stacks": parts.add_stacks(),
        }
        return json.dumps(header, separators=(",", ":")).encode() + b"\n" + parts.data

    @classmethod
    def from_bytes(cls, stored: bytes | None) -> Self:
        if not stored:
            return cls()
        text, _, data = stored.partition(b"\n")
        header = json.loads(text)
        if "version" not in header:
            return cls(*_from_release(header, data))
        if header["version"] > _VERSION:
            return cls()  # a later release wrote it; the rules learn again
        stacks = [_read_array(data, place) for place in header.get("stacks", ())]

        def array_at(place: Any) -> Array:
            array: Array = stacks[place[0]][place[1]] if stacks else _read_array(data, place)
            return array

        rules = {
            name: RuleState(
                state["version"],
                state["values"],
                {key: array_at(place) for key, place in state["columns"].items()},
                {key: array_at(place) for key, place in state["arrays"].items()},
            )
            for name, state in header["rules"].items()
        }
        # Release 0.2 kept the baseline with the spike rule.
        if header["version"] < _VERSION and BASELINE not in rules and "update_spike" in rules:
            rules[BASELINE], rules["update_spike"] = _parted(rules["update_spike"])
        return cls(json.loads(_read(data, header["names"])), rules, list(map(_problem_from_json, header["problems"])))


class _Writer:
    def __init__(self) -> None:
        self.data = bytearray()
        self._stacks: dict[tuple[np.dtype[Any], tuple[int, ...], bool], tuple[int, list[Array]]] = {}

    def add(self, part: bytes, compress: bool) -> dict[str, Any]:
        start = len(self.data)
        self.data += zlib.compress(part, 1) if compress else part
        return {"start": start, "end": len(self.data), "zlib": compress}

    def add_array(self, array: Array) -> tuple[int, int]:
        """Returns the number of its stack, and its place in that."""
        # Measured values hardly compress. Counters, flags and columns that are mostly zero do.
        compress = array.size > _FEW and (array.dtype.kind != "f" or np.count_nonzero(array) < array.size / 4)
        number, stack = self._stacks.setdefault((array.dtype, array.shape, bool(compress)), (len(self._stacks), []))
        stack.append(array)
        return number, len(stack) - 1

    def add_stacks(self) -> list[dict[str, Any]]:
        return [self._add_stack(np.array(stack), compress) for (*_, compress), (_, stack) in self._stacks.items()]

    def _add_stack(self, array: Array, compress: bool) -> dict[str, Any]:
        if array.dtype == np.float32:
            bits = np.minimum(np.maximum(array, -_LARGEST_MAGNITUDE), _LARGEST_MAGNITUDE).view(np.uint32)
            stored = ((bits + 0x8000) >> 16).astype("<u2")
        else:
            stored = array.astype(array.dtype.newbyteorder("<"), copy=False)
        return {"dtype": _name_of(array.dtype), "shape": array.shape, **self.add(stored.tobytes(), compress)}


@cache
def _name_of(dtype: np.dtype[Any]) -> str:
    return dtype.name  # NumPy works it out anew each time


def _read(data: bytes, place: Mapping[str, Any]) -> bytes:
    part = data[place["start"] : place["end"]]
    return zlib.decompress(part) if place["zlib"] else part


def _read_array(data: bytes, place: Mapping[str, Any]) -> Array:
    part, dtype = _read(data, place), np.dtype(place["dtype"])
    if dtype == np.float32:
        return (np.frombuffer(part, "<u2").astype(np.uint32) << 16).view(np.float32).reshape(place["shape"])
    return np.frombuffer(part, dtype.newbyteorder("<")).reshape(place["shape"])


def _problem_to_json(problem: Problem) -> dict[str, Any]:
    return {
        "rule": problem.rule,
        "message": problem.message,
        "lasting": problem.lasting,
        "subject": problem.subject,
        "covers": problem.covers,
        "tensors": problem.tensors,
        "severity": problem.severity,
        "saves_ago": problem.saves_ago,
        "damages": problem.damages,
        "grounds": problem.grounds,
        **{key: value for key in _FIGURES if (value := getattr(problem, key)) is not None},
        "confirmed_by": problem.confirmed_by,
        "meant": problem.meant,
    }


def _problem_from_json(stored: Mapping[str, Any]) -> Problem:
    figures: dict[str, Any] = {key: stored.get(key) for key in _FIGURES}
    return Problem(
        rule=stored["rule"],
        message=stored["message"],
        lasting=stored["lasting"],
        subject=stored["subject"],
        covers=tuple(stored["covers"]),
        tensors=tuple(stored["tensors"]),
        severity=stored["severity"],
        saves_ago=stored["saves_ago"],
        damages=stored["damages"],
        grounds=stored.get("grounds", "proof"),
        **figures,
        confirmed_by=tuple(stored.get("confirmed_by", ())),
        meant=stored.get("meant", False),
    )


def _parted(spike: RuleState) -> tuple[RuleState, RuleState]:
    """The baseline, and the damage that the weights hold."""
    usual = {key: column for key, column in spike.columns.items() if key in ("distances", "peak")}
    damage = {key: column for key, column in spike.columns.items() if key not in usual}
    return RuleState(values=spike.values, columns=usual), RuleState(columns=damage)


def _from_release(header: Mapping[str, Any], data: bytes) -> tuple[list[str], dict[str, RuleState], list[Problem]]:
    """Release 0.1 kept the spike rule's recent distances and peaks, the zeroed tensors, and a rollback flag."""
    names, spans, running, idle, inflated = header["baseline"]
    table = np.frombuffer(data, "<f4").reshape(len(spans) + 1, len(names))
    zeroed = set(header["zeroed"])
    others = sorted(zeroed - set(names))
    table, names = np.pad(table, [(0, 0), (0, len(others))]), [*names, *others]
    rules = {
        BASELINE: RuleState(
            values={"spans": spans, "running": running, "idle": idle, "inflated": inflated},
            columns={"distances": table[:-1], "peak": table[-1]},
        ),
        "zeroed": RuleState(columns={"zero": np.array([name in zeroed for name in names], bool)}),
    }
    return names, rules, [Problem("rollback", "", lasting=False, damages=True)] if header["rolled_back"] else []
