"""Keeping other clients' names out of a report that goes to one client."""

import re
from collections.abc import Collection

PLACEHOLDER = "[another client]"


class Redaction:
    """Replaces the `hidden` names wherever they stand as a whole word. A `kept` name may contain one of them."""

    def __init__(self, hidden: Collection[str] = (), kept: Collection[str] = ()) -> None:
        self._hidden = frozenset(hidden) - frozenset(kept) - {""}
        longest_first = sorted({*self._hidden, *kept} - {""}, key=len, reverse=True)
        self._names = re.compile("|".join(map(_whole_word, longest_first)))

    def __bool__(self) -> bool:
        return bool(self._hidden)

    def name(self, text: str) -> str:
        """For a path or a tensor's name. A client that is only a number stays, since here it is a layer or a step."""
        return self._replaced(text, numbers_too=False)

    def prose(self, text: str) -> str:
        """For a message. Where a client is only a number, an equal count is replaced too, which is the safe side."""
        return self._replaced(text, numbers_too=True)

    def _replaced(self, text: str, numbers_too: bool) -> str:
        def replacement(found: re.Match[str]) -> str:
            is_hidden = found[0] in self._hidden and (numbers_too or not found[0].isdigit())
            return PLACEHOLDER if is_hidden else found[0]

        return self._names.sub(replacement, text) if self._hidden else text


def _whole_word(name: str) -> str:
    if name.isdigit():
        return rf"(?<![\w.])(?<!\d,)(?<![Rr]ound )(?<![Ss]tep )(?<!\de-){name}(?![\w%]|[.,]\d)"
    return rf"(?<![^\W_]){re.escape(name)}(?![^\W_])"
