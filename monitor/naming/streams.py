"""From a checkpoint's path to its stream and its place in it.

The path alone decides, never its neighbours, so that a stream has the same name from its first file on.
"""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import IntEnum

from monitor.naming.numbers import Number, Role, numbers_in

_ALIAS = re.compile(r"(?<![a-z])(?:last|latest|best|final|newest|current)(?![a-z])", re.IGNORECASE)
_ALIAS_FOLDER = re.compile(rf"(?:checkpoint|ckpt|model|weights|[-_ ]|{_ALIAS.pattern})+", re.IGNORECASE)
_TEMPORARY = re.compile(
    r"(?<![a-z])(?:tmp(?![a-z])|temp(?![a-z]|[-_=]?\d)|(?:part|partial|incomplete|staging)$)|^tmp\w{6,8}$",
    re.IGNORECASE,
)
_HOLDS_RUNS = {"runs", "logs", "outputs", "multirun", "mlruns", "experiments", "seeds", "trials", "clients", "jobs"}
_SEPARATORS = "-_. ,"


class AliasRank(IntEnum):
    """A checkpoint can only be a duplicate of one with a lower rank."""

    NUMBERED = 0
    PLAIN = 1
    LAST = 2
    BEST = 3


@dataclass(frozen=True, slots=True)
class StreamPosition:
    stream: str
    step: int | None = None
    """None where the path does not say."""
    epoch: int = 0
    """A coarser number, which sorts before the step since some trainers count steps anew in each epoch."""
    alias_rank: AliasRank = AliasRank.NUMBERED
    home: str = ""
    """The folder in which the stream's checkpoints lie side by side."""
    federation: str | None = None
    client: str | None = None

    @property
    def homes(self) -> tuple[str, str]:
        """Where the original of a copy can be: beside it, or beside its folder."""
        return self.home, self.home.rpartition("/")[0]


def is_temporary(name: str) -> bool:
    return name.startswith((".", "~")) or name.endswith("~") or _TEMPORARY.search(name) is not None


def guess(root: str, folders: Sequence[str], stem: str | None) -> StreamPosition:
    """`stem` is the file's name without its extension, or None where the last folder is the checkpoint."""
    parts = [unicodedata.normalize("NFC", part) for part in (*folders, *([] if stem is None else [stem]))]
    numbers = [numbers_in(part) for part in parts]
    last = len(parts) - 1
    at = _ordering_part(parts, numbers, stem is not None)
    ordering: dict[int, list[Number]] = {} if at is None else {at: _ordering(numbers[at])}
    if at is not None:
        for outer in range(at):
            if len(numbers[outer]) == 1 and _leads_to(parts[outer], numbers[outer][0], ordering[at]):
                ordering[outer] = numbers[outer]
    own = last if at is None else at
    names = [
        _template(part, numbers[i], ordering.get(i, [])) if i in ordering or i == own else part
        for i, part in enumerate(parts)
    ]
    depth = min(ordering, default=len(folders))
    place = StreamPosition("/".join([root, *names]), home="/".join([root, *names[:depth]]))
    # A folder such as final_experiment names a run; only one like best_model is an alias.
    telling = parts[depth : len(folders)]
    telling += [part for part in folders[-1:] if _ALIAS_FOLDER.fullmatch(part)] + ([] if stem is None else [stem])
    if aliases := [word.lower() for word in _ALIAS.findall("/".join(telling))]:
        place = replace(place, alias_rank=AliasRank.BEST if "best" in aliases else AliasRank.LAST)
    if at is None:
        return replace(place, alias_rank=max(place.alias_rank, AliasRank.PLAIN))
    *coarser, finest = sorted((number for found in ordering.values() for number in found), key=lambda n: n.role)
    epoch = 0
    for number in coarser:
        if number.role in (Role.ROUND, Role.EPOCH) and number.role != finest.role:
            epoch = (epoch << 24) + number.value
    return replace(place, step=finest.value, epoch=epoch % (1 << 62))


def _ordering_part(parts: list[str], numbers: list[list[Number]], has_file: bool) -> int | None:
    best = [max((number.role for number in found), default=Role.IDENTITY) for found in numbers]
    last = len(parts) - 1
    labelled = [i for i, role in enumerate(best) if role >= Role.SAVE]
    file_counts = has_file and best[last] >= Role.COUNTER
    # In lr0.1_epoch10/model_500.pt the folder names the run; in epoch10/hospital_2.pt it gives the order.
    if labelled and (labelled[-1] == last or len(numbers[labelled[-1]]) == 1 or not file_counts):
        return labelled[-1]
    if file_counts:
        return last
    folder = last - has_file
    if folder < 0 or best[folder] < Role.COUNTER or len(numbers[folder]) != 1:
        return None
    among_runs = folder > 0 and (parts[folder - 1].lower() in _HOLDS_RUNS or best[folder - 1] == Role.TIME)
    return folder if _is_all(parts[folder], numbers[folder][0]) and not among_runs else None


def _ordering(numbers: list[Number]) -> list[Number]:
    if labelled := [number for number in numbers if number.role >= Role.SAVE]:
        after = next((number for number in numbers if number.digits == labelled[-1].end + 1 and not number.label), None)
        if [number.role for number in labelled] == [Role.SAVE] and after and after.role == Role.COUNTER:
            return [replace(labelled[0], role=Role.EPOCH), replace(after, role=Role.STEP)]  # checkpoint_3_5000
        return labelled
    return [max(reversed(numbers), key=lambda number: number.role)]


def _is_all(part: str, number: Number) -> bool:
    return number.end == len(part) and part[: number.start].lower().strip(_SEPARATORS) in ("", "global")


def _leads_to(part: str, number: Number, inner: list[Number]) -> bool:
    """Whether an outer folder belongs to the order too: epoch_2/step_100, or checkpoint-500/global_step500."""
    if number.role < Role.SAVE or not _is_all(part, number):
        return False
    coarser = number.role in (Role.ROUND, Role.EPOCH) and all(number.role < other.role for other in inner)
    return coarser or number.value == inner[-1].value


def _template(part: str, numbers: list[Number], ordering: list[Number]) -> str:
    """The name with N for what orders, and without what else changes from save to save."""
    orders = {number.digits for number in ordering}
    text, done = "", 0
    for number in numbers:
        if number.digits in orders:
            text += part[done : number.start] + part[number.start : number.digits].lower() + "N"
        elif _varies(part, number, min(orders, default=None)):
            text += part[done : number.start].rstrip(_SEPARATORS)
        else:
            continue
        done = number.end
    return (text + part[done:]).strip(_SEPARATORS) or "model"


def _varies(part: str, number: Number, first_ordering: int | None) -> bool:
    if number.role != Role.FRACTION:
        return number.role in (Role.MEASURE, Role.TIME) and (first_ordering is not None or number.role != Role.TIME)
    if first_ordering is not None:
        return number.digits > first_ordering
    return _ALIAS.search(part[: number.start]) is not None
