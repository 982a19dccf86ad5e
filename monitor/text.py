"""Users' text, made safe for databases, labels, logs and terminals."""

from collections.abc import Sequence


def printable(text: str) -> str:
    """Spell out control characters and bytes that are not UTF-8, as Python would in a string literal."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def some_of(items: Sequence[str], most: int = 3) -> str:
    """'a, b, c and 4 more'."""
    shown = ", ".join(items[:most])
    return shown if len(items) <= most else f"{shown} and {len(items) - most:,} more"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
