"""The error for bad input, and help for writing its messages."""

import difflib
from collections.abc import Iterable


class UsageError(ValueError):
    """Bad input. The message names the cause and the repair, so commands print it alone."""


class FallbackWarning(UserWarning):
    """Something runs more slowly than was asked for, or stays as the model wrote it."""


def suggestion(given: object, known: Iterable[str]) -> str:
    """A sentence with the known name nearest to `given`, if one is near, else with all of them."""
    by_folded = {name.casefold(): name for name in known}
    nearest = difflib.get_close_matches(str(given).casefold(), by_folded, n=1, cutoff=0.5)
    if nearest:
        return f"Did you mean {by_folded[nearest[0]]!r}?"
    names = list(by_folded.values())
    return f"Choose from: {', '.join(names[:12])}{', ...' if len(names) > 12 else '.'}"


def briefly(error: Exception) -> str:
    """Its type and its first line, to go inside a sentence."""
    first = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first}".rstrip(".")


def check_choice(what: str, given: object, known: Iterable[str]) -> None:
    known = list(known)
    if given not in known:
        raise UsageError(f"{given!r} is not a valid {what}. {suggestion(given, known)}")
