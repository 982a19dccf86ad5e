"""The types of settings that name a local path or a bucket's URL."""

from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, ValidationInfo, ValidatorFunctionWrapHandler, WrapValidator

from monitor.errors import Unsupported
from monitor.storage.paths import BucketPath, parse_url
from monitor.util.setting_types import anchored, not_blank


def _url(value: object) -> BucketPath | None:
    try:
        return parse_url(value) if isinstance(value, str | Path) else None
    except Unsupported as error:
        raise ValueError(f"{error.cause}; {error.remedy}") from None


def _folder(value: object, as_local_path: ValidatorFunctionWrapHandler, info: ValidationInfo) -> Path:
    return _url(not_blank(value)) or anchored(as_local_path(value), info)


def _location(text: str, info: ValidationInfo) -> str:
    return text if text.startswith("hf://") else str(_url(text) or anchored(Path(text), info))


ConfigFolder = Annotated[Path, WrapValidator(_folder)]
ConfigLocation = Annotated[str, BeforeValidator(not_blank), AfterValidator(_location)]
"""A checkpoint, which may also be on the Hub."""
