"""The numbers in one file or folder name, and what each is for: to order, to measure or to identify."""

import re
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from enum import IntEnum


class Role(IntEnum):
    """Roles that order come last, the most trusted at the end."""

    IDENTITY = 0
    MEASURE = 1
    FRACTION = 2
    """A measure or a hyperparameter; its place in the name decides."""
    COUNTER = 3
    TIME = 4
    SAVE = 5
    ROUND = 6
    EPOCH = 7
    STEP = 8


@dataclass(frozen=True, slots=True)
class Number:
    role: Role
    value: int
    label: str
    start: int
    """Where its label starts."""
    digits: int
    end: int


_WORDS = {
    Role.STEP: "step steps gs globalstep iter iters iteration iterations it itr ba update updates timestep timesteps "
    "episode episodes",
    Role.EPOCH: "epoch ep",
    Role.ROUND: "round rnd",
    Role.SAVE: "checkpoint ckpt chkpt ckp chk snapshot",
    Role.COUNTER: "model weights weight net params state save stage phase policy ema batch e r",
    Role.MEASURE: "loss acc accuracy auc auroc map miou iou dice bleu rouge wer cer ppl perplexity psnr ssim fid mse "
    "mae rmse score reward metric error err val f top",
    Role.IDENTITY: "run seed rank client version v ver fold trial exp experiment site worker node gpu device tp pp mp "
    "dp shard part split id job task user party peer agent member lr bs wd alpha beta dropout size dim layer layers "
    "hidden epochs rounds resnet vgg densenet gpt llama",
}
_ROLES = {word: role for role, words in _WORDS.items() for word in words.split()}
_COUNTS = {"steps", "iters", "iterations", "updates", "timesteps", "episodes", "step", "iter", "epoch", "epochs"}
_LARGEST = 1 << 62

_HASH = r"(?<![a-z0-9])(?=\d*[a-f]\d*[a-f])(?=[a-f]*\d)[0-9a-f]{8,}(?![a-z0-9])"
_QUANTISATION = r"(?<![a-z0-9])i?q\d(?:_[0-9a-z]{1,2}(?![a-z0-9]))+"
_NUMBER = re.compile(
    rf"(?P<tag>{_QUANTISATION}|{_HASH})"
    r"""| (?P<key>(?:(?:val|valid|train|test|eval|avg|mean)[-_ ]?)?(?:f1|top[15]|[^\W\d_]+))?
          (?P<gap>[-_=:. ]|\s*=\s*)?"""
    rf"(?!{_HASH})"
    r"""(?: (?P<time>(?:19|20)\d\d[-_.]?[01]\d[-_.]?[0-3]\d
                     (?:[-_t ]{0,2}[0-2]\d[-_:.h]?[0-5]\d(?:[-_:.m]?[0-5]\d)?)?(?!\d))
          | (?P<fraction>(?:(?<=[=_])-)?(?:\d+\.\d+(?:e[-+]?\d+)?|\d+e-\d+) | (?<=[-=_])-?(?:nan|inf)(?![a-z]))
          | (?P<whole>\d+)(?P<thousands>k(?![a-z]))? )""",
    re.IGNORECASE | re.VERBOSE,
)
_LAST_WORD = re.compile(r"[A-Z][a-z]+$")
_NEXT_WORD = re.compile(r"[-_ ]?([a-z]+)(?![-_= ]?\d)(?![a-z])", re.IGNORECASE)
_QUALIFIER = re.compile(r"^(?:val|valid|train|test|eval|avg|mean)[-_ ]?(?=.)")


def numbers_in(name: str) -> list[Number]:
    numbers = [_number(name, found) for found in _NUMBER.finditer(name)]
    labels = [number.label for number in numbers]
    if "e" in labels and "s" in labels:  # e3_s1000; alone, s is as often a seed
        meant = {"e": Role.EPOCH, "s": Role.STEP}
        return [replace(number, role=meant.get(number.label, number.role)) for number in numbers]
    return numbers


def _number(name: str, found: re.Match[str]) -> Number:
    if found["tag"]:  # a quantisation type, or a hash
        return Number(
            Role.IDENTITY if "q" in found["tag"].lower() else Role.FRACTION,
            0,
            "",
            found.start(),
            found.start(),
            found.end(),
        )
    key = found["key"] or ""
    label = _QUALIFIER.sub("", key.lower())
    if label not in _ROLES and (word := _LAST_WORD.search(key)):
        label = word[0].lower()
    role = Role.MEASURE if label in ("f1", "top1", "top5") else _ROLES.get(label)
    digits = found.end("gap") if found["gap"] else found.end("key") if key else found.start()
    start = found.start() if role is not None or "=" in (found["gap"] or "") else digits
    value = 0
    if found["fraction"]:
        role = role if role in (Role.IDENTITY, Role.MEASURE) else Role.FRACTION
        start = start if _ROLES.get(label, Role.MEASURE) == Role.MEASURE else digits
    elif found["time"] and role not in (Role.STEP, Role.IDENTITY) and (moment := _moment(found["time"])):
        role, value = Role.TIME, moment
    else:
        text = found["whole"] or re.sub(r"\D", "", found["time"])
        value = int(text) * (1000 if found["thousands"] else 1)
        role = _whole_role(name, found, role, text) if value < _LARGEST else Role.IDENTITY
    return Number(role, value, label, start, digits, found.end())


def _whole_role(name: str, found: re.Match[str], labelled: Role | None, text: str) -> Role:
    following = _NEXT_WORD.match(name, found.end())
    if labelled in (None, Role.COUNTER) and following and following[1].lower() in _COUNTS:
        return Role.EPOCH if following[1].lower().startswith("epoch") else Role.STEP  # 1000_steps
    if labelled in (None, Role.COUNTER) and name[found.end() : found.end() + 1].isalpha():
        return Role.IDENTITY  # 7b, 3d
    if labelled in (None, Role.COUNTER) and len(text) in (10, 13) and text.startswith(("1", "2")):
        return Role.TIME  # Unix time
    if labelled is not None:
        return labelled
    if "=" in (found["gap"] or ""):
        return Role.IDENTITY
    glued = found["key"] and not found["gap"]
    return Role.IDENTITY if glued and not (text.startswith("0") and len(text) > 2) else Role.COUNTER


def _moment(text: str) -> int | None:
    try:
        return int(
            datetime.strptime(re.sub(r"\D", "", text).ljust(14, "0"), "%Y%m%d%H%M%S").replace(tzinfo=UTC).timestamp()
        )
    except ValueError:
        return None
