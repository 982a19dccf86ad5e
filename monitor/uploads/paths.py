"""Takes absolute paths out of what leaves a site."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import PurePath

_ABSOLUTE = re.compile(r"(?:(?<![\w.)\]/-])|\b[a-z][a-z0-9]*:/)(?:/[^\s/]+)+/(?=[^\s/])")
"""The folders of a path or an address, up to its last name."""


@dataclass(frozen=True, slots=True)
class PathHider:
    names: Mapping[str, str]
    """What stands for each known folder: a watched folder's name, or nothing."""

    def path(self, path: str) -> str:
        """A checkpoint's path from its watched folder's name on. Outside those, only its last name."""
        for folder in self._longest_first():
            if path == folder or path.startswith(f"{folder}/"):
                return (self.names[folder] + path[len(folder) :]).lstrip("/")
        return PurePath(path).name

    def known_in(self, text: str) -> str:
        """For text that names tensors, whose names can look like paths."""
        for folder in self._longest_first():
            name, own = self.names[folder].strip("/"), rf"(?<![\w.-]){re.escape(folder)}"
            text = (f"{name}/" if name else "").join(re.split(f"{own}/", text))
            text = (name or "a folder").join(re.split(rf"{own}(?![\w-])", text))
        return text

    def any_in(self, text: str) -> str:
        """For text that can quote an error, and with it any path."""
        return _ABSOLUTE.sub("", self.known_in(text))

    def _longest_first(self) -> list[str]:
        return sorted(filter(lambda folder: folder.strip("/"), self.names), key=len, reverse=True)
