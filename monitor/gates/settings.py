"""What can be set for each gate, and what a gate tells the daemon. Light enough for the configuration to import."""

from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Annotated, Any, Literal, TypeVar

from pydantic import AfterValidator, Field, ValidationError

from monitor.errors import UserError
from monitor.storage.settings import ConfigLocation
from monitor.util.setting_types import ConfigPath, RemapRules, Section, Strings

TOKENIZER_FILES = (
    "tokenizer*.json",
    "tokenizer.model",
    "vocab.txt",
    "vocab.json",
    "merges.txt",
    "bpe.codes",
    "spiece.model",
    "spm.model",
    "sentencepiece*.model",
    "*.spm",
    "tekken.json",
    "special_tokens_map.json",
    "added_tokens.json",
)
PROBE_FILES = ("config.json", *TOKENIZER_FILES)


def is_probe_file(name: str) -> bool:
    """Whether a probe needs this file, of those that lie beside the weights."""
    return any(fnmatchcase(name, pattern) for pattern in PROBE_FILES)


@dataclass(frozen=True, slots=True)
class Verdict:
    passed: bool
    summary: str
    figures: Mapping[str, float]
    """Finite numbers, by the names that the command's JSON gives them. One that is undefined is left out."""


def _castable(name: str) -> str:
    import ml_dtypes  # noqa: F401  (teaches NumPy the name bfloat16)
    import numpy as np

    if name != "model" and not (name in np.sctypeDict and np.can_cast(np.dtype(name), np.complex128)):
        raise ValueError("give `model` or a dtype such as float32, float16 or bfloat16")
    # To NumPy "float" is float64 and to PyTorch float32, so only full names will do.
    if name != "model" and np.dtype(name).name != name:
        raise ValueError("give the dtype's full name, such as float32")
    return name


class VerifySettings(Section):
    reference: ConfigLocation = Field(description="The checkpoint whose values are right: a path or a URL.")
    threshold: float = Field(1e-5, ge=0, description="A tensor passes when its largest difference is below this.")
    strict_shapes: bool = Field(False, description="Fail a tensor of another shape, even with as many elements.")
    allow_partial: bool = Field(False, description="Pass although some of the reference's tensors are missing.")
    remap: RemapRules = Field((), description="Pairs of regular expression and replacement for the candidate's names.")
    include: Strings = Field((), description="Compare only tensors that match one of these globs.")
    exclude: Strings = Field((), description="Leave out tensors that match one of these globs.")


class CheckSettings(Section):
    model: ConfigLocation = Field(description="A checkpoint of the model, or a .json file from `inspect --json`.")
    allow_partial: bool = Field(False, description="Pass although some of the model's tensors are missing.")
    skip_enum_variants: bool = Field(False, description="Let field.weight serve for field.Variant.weight.")
    cast: Annotated[str, AfterValidator(_castable)] | None = Field(
        None, description="Convert floating-point tensors to this dtype, or, with `model`, each tensor to the model's."
    )
    remap: RemapRules = Field((), description="Pairs of regular expression and replacement for the checkpoint's names.")
    include: Strings = Field((), description="Skip the checkpoint's tensors that match none of these globs.")
    exclude: Strings = Field((), description="Skip the checkpoint's tensors that match one of these globs.")


class ProbeSettings(Section):
    texts: ConfigPath = Field(description="Texts or pairs of texts, one to a line: .txt, .tsv, .csv or .jsonl.")
    tokenizer: ConfigLocation | None = Field(None, description="A tokenizer's folder, in place of the checkpoint's.")
    device: str = Field("cpu", description="The PyTorch device that the models run on.")
    id_dtype: Literal["int64", "int32"] = Field("int64", description="The dtype of token ids and masks.")
    batch_size: int = Field(32, ge=1, description="Texts in a batch.")
    max_length: int = Field(512, ge=1, le=1 << 20, description="Tokens to truncate or pad to, if the model takes them.")
    padding: Literal["none", "longest", "max_length"] = Field("longest", description="What to pad a batch to.")
    truncation: Literal["none", "longest_first", "only_first", "only_second"] = Field(
        "longest_first", description="Which text of a pair to shorten."
    )
    token_type_ids: bool = Field(
        False, description="Add token type ids, which BERT needs to tell a pair's texts apart."
    )
    special_tokens_mask: bool = Field(False, description="Add the mask of special tokens to each batch.")
    max_changed: float = Field(0.05, ge=0, le=1, description="Fail when a larger share of top predictions changed.")
    max_kl: float = Field(0.05, ge=0, description="Fail when the mean KL divergence, in nats, is larger.")
    max_relative_change: float = Field(
        0.1, ge=0, description="For encoders and regressors, which predict no class: fail when outputs moved by more."
    )
    timeout_seconds: float = Field(600, gt=0, le=604_800, description="The daemon ends a probe that takes longer.")


_Settings = TypeVar("_Settings", bound=Section)


def settings_from(kind: type[_Settings], **values: Any) -> _Settings:
    """Settings from a command's options or a function's arguments, checked. Raises InvalidSetting."""
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        faults = (f"{fault['loc'][0]}: {fault['msg'].removeprefix('Value error, ')}" for fault in error.errors())
        raise InvalidSetting("; ".join(faults)) from error


class InvalidSetting(UserError, ValueError):
    pass
