"""Reads a YAML file of named entries, keeping each entry's line and text."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from dryfit.errors import InputError
from dryfit.ops.results import Source

_Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


@dataclass(frozen=True)
class Entry:
    name: str
    value: Any
    text: str
    source: Source


def read_entries(file: Path) -> list[Entry]:
    try:
        text = file.read_text("utf-8-sig")
        loader = _Loader(text)
        root = loader.get_single_node()
        if root is None:
            return []
        if not isinstance(root, yaml.MappingNode):
            raise InputError(f"{file} must map operator names to their entries.")
        lines = text.splitlines()
        starts = [key.start_mark.line for key, _ in root.value] + [len(lines)]
        return [
            Entry(
                str(key.value),
                loader.construct_object(value, deep=True),
                "\n".join(lines[start:end]).rstrip(),
                Source(str(file), start + 1),
            )
            for (key, value), start, end in zip(root.value, starts, starts[1:], strict=False)
        ]
    except (OSError, UnicodeError, yaml.YAMLError) as error:
        raise InputError(f"Cannot read {file}: {' '.join(str(error).split())}. Repair the file.") from error
