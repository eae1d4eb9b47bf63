"""The two ways that bittrue stops, each with its exit code."""

from collections.abc import Iterable
from difflib import get_close_matches


class InputError(ValueError):
    """A mistake in what the user gave. Commands exit with 2."""


class RunError(RuntimeError):
    """A run or a verification that failed. Commands exit with 1."""


def unknown(kind: str, name: str, known: Iterable[str]) -> InputError:
    """The error for a name that does not exist, with the nearest ones that do."""
    known = sorted(known)
    if close := get_close_matches(name, known):
        return InputError(f"Unknown {kind} {name!r}. Did you mean {' or '.join(close)}?")
    more = ", ..." if len(known) > 12 else "."
    return InputError(f"Unknown {kind} {name!r}. Choose from {', '.join(known[:12])}{more}")
