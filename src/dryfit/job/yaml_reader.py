"""YAML to plain values, with each key's line, duplicate keys refused, and limits held while parsing.

PyYAML's own loader does none of these, and reads 1e-4 as text and 010 as eight.
"""

import re
from collections.abc import Iterator
from typing import Any

import yaml

from dryfit.errors import InputError
from dryfit.job.values import read_number

MAX_FILE_BYTES = 4 * 2**20
MAX_DEPTH = 64
MAX_VALUES = 300_000  # with every alias expanded

KeyPath = tuple[str | int, ...]

_WORDS: dict[str, Any] = {
    **dict.fromkeys(("", "~", "null"), None),
    **dict.fromkeys(("true", "yes", "on"), True),
    **dict.fromkeys(("false", "no", "off"), False),
    ".inf": float("inf"),
    ".nan": float("nan"),
}
_STANDARD_TAG = re.compile(r"!|tag:yaml.org,2002:(str|int|float|bool|null|map|seq)")


def read_yaml(text: str, name: str, at: KeyPath = ()) -> tuple[Any, dict[KeyPath, int]]:
    """The document's value, and the line of every key. ``at`` is the document's place in a job."""
    # Text pasted from a web page is indented with no-break spaces.
    text = text.replace("\xa0", " ")
    reader = _Reader(yaml.parse(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader)), name)
    try:
        return reader.document(at), reader.lines
    except yaml.MarkedYAMLError as error:
        raise InputError(_syntax_message(error, text, name)) from None
    except yaml.YAMLError as error:
        raise InputError(f"{name}: not valid YAML: {str(error).splitlines()[0]}.") from None


def _syntax_message(error: yaml.MarkedYAMLError, text: str, name: str) -> str:
    lines = text.split("\n")
    number = min(error.problem_mark.line if error.problem_mark else 0, len(lines) - 1)
    context = f" ({error.context}, from line {error.context_mark.line + 1})" if error.context_mark else ""
    hint = " Indent with spaces, not tabs." if re.match(r" *\t", lines[number]) else ""
    if "escape" in (error.problem or "") or "hexdecimal" in (error.problem or ""):
        hint = " Write a path with / or in single quotes."
    return f"{name}:{number + 1}: not valid YAML: {error.problem}{context}.{hint}\n    {lines[number][:120]}".rstrip()


class _Reader:
    def __init__(self, events: Iterator[Any], name: str) -> None:
        self.events, self.name = events, name
        self.lines: dict[KeyPath, int] = {}
        self.anchors: dict[str, tuple[Any, int, int]] = {}  # value, how many values it holds, its depth
        self.count = 0
        self.deepest = 0

    def document(self, at: KeyPath) -> Any:
        found = None
        for event in self.events:
            if isinstance(event, yaml.DocumentStartEvent):
                value = self._value(next(self.events), at)
                if found is not None and value is not None:
                    raise self._error(event, "a second YAML document starts here. A file holds one job.")
                found = found if value is None else value
        return found

    def _error(self, event: Any, message: str) -> InputError:
        return InputError(f"{self.name}:{_line(event)}: {message}")

    def _spend(self, event: Any, values: int, depth: int) -> None:
        self.count += values
        self.deepest = max(self.deepest, depth)
        if depth > MAX_DEPTH:
            raise self._error(event, f"nesting is deeper than the limit of {MAX_DEPTH} levels.")
        if self.count > MAX_VALUES:
            raise self._error(event, f"with aliases expanded, there are more than the limit of {MAX_VALUES:,} values.")

    def _value(self, event: Any, path: KeyPath) -> Any:
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self.anchors:
                raise self._error(event, f"the alias *{event.anchor} is not defined above, or contains itself.")
            value, count, depth = self.anchors[event.anchor]
            self._spend(event, count, len(path) + depth)
            return value
        if event.tag and not _STANDARD_TAG.fullmatch(event.tag):
            raise self._error(event, f"the tag {event.tag} is not supported. Write a plain value.")
        count_before, deepest_before, self.deepest = self.count, self.deepest, 0
        self._spend(event, 1, len(path))
        if isinstance(event, yaml.MappingStartEvent):
            value = self._mapping(path)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = []
            while not isinstance(item := next(self.events), yaml.SequenceEndEvent):
                value.append(self._value(item, (*path, len(value))))
        else:
            # Long text counts by its length, or aliases could multiply it without bound.
            self._spend(event, len(event.value) // 100, len(path))
            value = _scalar(event, verbatim=len(path) == 2 and path[0] == "args")
        if event.anchor:
            self.anchors[event.anchor] = (value, self.count - count_before, self.deepest - len(path))
        self.deepest = max(self.deepest, deepest_before)
        return value

    def _mapping(self, path: KeyPath) -> dict[str, Any]:
        own: dict[str, Any] = {}
        inherited: dict[str, Any] = {}
        while not isinstance(event := next(self.events), yaml.MappingEndEvent):
            if not isinstance(event, yaml.ScalarEvent):
                raise self._error(event, "a key must be a plain name.")
            key = event.value.strip()
            where = (*path, key)
            if key in own:
                dotted = ".".join(map(str, where))
                raise self._error(event, f"{dotted}: duplicate key, first on line {self.lines[where]}. Merge the two.")
            self.lines[where] = _line(event)
            value = self._value(next(self.events), where)
            if key != "<<":
                own[key] = value
                continue
            for base in value if isinstance(value, list) else [value]:
                if not isinstance(base, dict):
                    raise self._error(event, "<< merges mappings only.")
                inherited = base | inherited
        return inherited | own


def _line(event: Any) -> int:
    return event.start_mark.line + 1


def _scalar(event: Any, verbatim: bool) -> Any:
    text, tag = event.value, event.tag or ""
    if verbatim or tag.endswith(":str") or (event.style and not tag):
        return text
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    number = read_number(text)
    return text if number is None else number
