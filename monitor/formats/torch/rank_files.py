"""What the readers of one-file-per-rank layouts share."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from monitor.diff.tensor import Tensor
from monitor.errors import CheckpointError, Corrupt, NotWeights
from monitor.formats import limits
from monitor.formats.binary.tiles import WHOLE_AGAIN
from monitor.formats.checkpoint import Checkpoint, Copies
from monitor.util.text import some_of


def require_ranks(folder: Path, present: Collection[int], expected: int, what: str = "files") -> None:
    """Raise Corrupt, for which the daemon waits, unless ranks 0 to `expected` - 1 are all there."""
    expected = max(expected, max(present, default=-1) + 1)
    limits.PARTS.check(folder, expected)
    if missing := [str(rank) for rank in sorted(set(range(expected)).difference(present))]:
        cause = f"it has the {what} of {len(present)} of its {expected} ranks (missing: {some_of(missing)})"
        raise Corrupt(folder, cause, "finish the save, or gather the files of all ranks in one folder")


@contextmanager
def reading_rank(folder: Path, name: str, needed: bool = False) -> Iterator[None]:
    """Report trouble with one rank's file as trouble with the checkpoint. A `needed` file must hold weights."""
    try:
        yield
    except CheckpointError as error:
        kind = Corrupt if needed and isinstance(error, NotWeights) else type(error)
        raise kind(folder, f"{name}: {error.cause}", error.remedy) from error


def common_step(folder: Path, steps: Iterable[int | None]) -> int | None:
    stated = set(steps) - {None}
    if len(stated) > 1:
        raise Corrupt(folder, "its ranks state different steps, so they come from different saves", WHOLE_AGAIN)
    return stated.pop() if stated else None


def copies_of(name: str, by_rank: Mapping[str, Tensor], declared: bool) -> Iterator[Copies]:
    """The ranks' tensors as copies to compare, if they are several and alike."""
    first = next(iter(by_rank.values()))
    alike = all((tensor.shape, tensor.dtype) == (first.shape, first.dtype) for tensor in by_rank.values())
    sources = tuple(tensor.source for tensor in by_rank.values() if tensor.source and not tensor.undecodable)
    if alike and first.numel and len(sources) == len(by_rank) > 1:
        yield Copies(name, declared, tuple(by_rank), sources, first.numel)


def side_by_side(
    folder: Path, format: str, ranks: Mapping[str, Checkpoint], stages: Mapping[str, str] | None = None
) -> Checkpoint:
    """Each rank's tensors under its rank's name, for files that do not say how a tensor was split.

    `stages` gives each rank's pipeline stage: stages number their layers from 0, so only within one stage does a name
    mean the same tensor.
    """
    first = next(iter(ranks.values()))
    if len(ranks) == 1:
        return replace(first, format=format)
    tensors: dict[str, Tensor] = {}
    namesakes: defaultdict[str, dict[str, Tensor]] = defaultdict(dict)
    for rank, part in ranks.items():
        limits.TENSORS.check(folder, len(tensors) + len(part.tensors))
        stage = f"{stages[rank]}." if stages else ""
        for name, tensor in part.tensors.items():
            tensors[f"{rank}.{name}"] = replace(tensor, name=f"{rank}.{name}")
            namesakes[stage + name][rank] = tensor
    return Checkpoint(
        folder,
        format,
        tensors,
        tuple(file for part in ranks.values() for file in part.files),
        {**first.metadata, "ranks": len(ranks)},
        common_step(folder, (part.step for part in ranks.values())),
        tuple(copies for name, by_rank in namesakes.items() for copies in copies_of(name, by_rank, declared=False)),
    )
