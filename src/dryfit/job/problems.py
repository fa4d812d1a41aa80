"""Errors about one key of a job, and help with near misses."""

from collections.abc import Iterable
from difflib import get_close_matches

from dryfit.errors import InputError


class KeyProblem(InputError):
    """A key's value cannot be used. The job's source adds the file and line.

    ``related`` keys are pointed at instead when ``key`` was left at its default.
    """

    def __init__(self, key: str, message: str, related: tuple[str, ...] = ()) -> None:
        super().__init__(key, message, related)
        self.key, self.message, self.related = key, message, related

    def __str__(self) -> str:
        return f"{self.key}: {self.message}"


def nearest(word: object, names: Iterable[str]) -> str | None:
    matches = get_close_matches(str(word).lower().replace("-", "_")[:80], list(names), n=1, cutoff=0.6)
    return matches[0] if matches else None


def did_you_mean(word: object, names: Iterable[str]) -> str:
    """A sentence with a leading space, or nothing."""
    match = nearest(word, names)
    return f" Did you mean {match}?" if match else ""


def divisors(number: int) -> list[int]:
    low = [size for size in range(1, int(number**0.5) + 1) if number % size == 0]
    return sorted({*low, *(number // size for size in low)})


def listed(values: Iterable[object], limit: int = 12) -> str:
    words = [str(value) for value in values]
    return ", ".join(words[:limit]) + (", ..." if len(words) > limit else "")


def shown(value: object) -> str:
    """A value as it would be written in a job file, cut short."""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, (list, tuple, dict)):
        return "a mapping" if isinstance(value, dict) else "a list"
    text = repr(value)
    return text if len(text) <= 60 else f"{text[:57]}..."
