"""Building blocks of the configuration, for the modules that declare their own settings."""

import os
import re
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, ValidationInfo, field_validator

_SCHEME = re.compile(r"[a-z][a-z\d+.-]+://", re.IGNORECASE)


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @field_validator("*", mode="before")
    @classmethod
    def _no_truth_for_a_number(cls, value: object, info: ValidationInfo) -> object:
        """pydantic would read `retention_days = true` as one day."""
        if isinstance(value, bool) and cls.model_fields[info.field_name or ""].annotation is not bool:
            raise ValueError("true and false mean nothing here")
        return value


def anchored(path: Path, info: ValidationInfo) -> Path:
    """Expand `~`, and take a relative path from the configuration file's folder."""
    if "\0" in str(path):
        raise ValueError("a path cannot hold a NUL character")
    folder = (info.context or {}).get("folder", "")
    # abspath, not resolve: a link such as `current` may later point elsewhere, and a mount may hang.
    return Path(os.path.abspath(Path(folder, os.path.expanduser(path))))  # noqa: PTH100, PTH111


def _local(value: object) -> object:
    if isinstance(value, str) and (scheme := _SCHEME.match(value)):
        raise ValueError(f"give a local path; {scheme[0]} is not supported here")
    return value


def not_blank(value: object) -> object:
    if isinstance(value, str) and not value.strip():
        raise ValueError("it is empty")
    return value


def _one_or_many(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _usable_rule(rule: tuple[str, str]) -> tuple[str, str]:
    try:
        re.sub(*rule, "")
    except (re.error, IndexError) as error:
        raise ValueError(f"not a regular expression and its replacement: {error}") from error
    return rule


ConfigPath = Annotated[Path, BeforeValidator(not_blank), BeforeValidator(_local), AfterValidator(anchored)]
Strings = Annotated[tuple[str, ...], BeforeValidator(_one_or_many)]
RemapRules = tuple[Annotated[tuple[str, str], AfterValidator(_usable_rule)], ...]
