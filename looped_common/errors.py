"""The error that users are meant to read."""

import difflib
from collections.abc import Iterable, Sequence


class UserError(ValueError):
    """Bad input. The message is one line that names the file, key or line, and says what to do."""


def suggest(word: str, known: Iterable[str]) -> str:
    """The end of an error message about an unknown name: the nearest known one, or else all of them."""
    names = sorted(known)
    nearest = difflib.get_close_matches(word.lower(), names, n=1)
    return f"did you mean '{nearest[0]}'?" if nearest else f"choose from {', '.join(names)}"


def some_of(names: Sequence[str]) -> str:
    """The first few names, for a message."""
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")
