"""Bounds on what a file may ask of us. Files come from clients that we do not trust."""

from dataclasses import dataclass
from os import PathLike

from monitor.errors import Unsupported


@dataclass(frozen=True, slots=True)
class Limit:
    what: str
    most: int

    def check(self, path: str | PathLike[str], amount: int) -> None:
        if amount > self.most:
            cause = f"it is past the limit on {self.what} ({self.most:,})"
            raise Unsupported(path, cause, "if the file is genuine, save it in smaller parts")


HEADER_BYTES = Limit("header size in bytes", 100_000_000)
TENSORS = Limit("tensor count", 500_000)
DIMENSIONS = Limit("dimensions of a tensor", 32)
