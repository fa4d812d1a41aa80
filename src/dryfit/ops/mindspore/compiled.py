"""The overloads that a wheel has only in compiled form, such as ``mint.add``.

The library keeps each overload's signature as text, and logs each by name in the order of the functions that
they belong to. Which function that is must be inferred; a test compares the result with MindSpore at run time.
"""

import mmap
import re
from itertools import groupby
from pathlib import Path

from dryfit.ops.results import Overload, Source
from dryfit.ops.signatures import schema_parameters

_LIBRARIES = ("lib/*mindspore_pynative.*", "*mindspore_pynative.*")


def documented_overloads(docstring: str, source: Source) -> list[Overload]:
    found = re.findall(r"^\s*(?:\.\. function:: )?\w+\((.*)\) *-> *(.+)$", docstring, re.MULTILINE)
    return [Overload(schema_parameters(parameters), returns, source) for parameters, returns in found]


def compiled_overloads(package: Path, documented: dict[str, list[Overload]]) -> dict[str, list[Overload]]:
    """By function, given the documented overloads of every compiled function."""
    library = next(
        (file for pattern in _LIBRARIES for file in sorted(package.glob(pattern)) if file.stat().st_size), None
    )
    if library is None:
        return {}
    found: dict[str, list[Overload]] = {}
    unclaimed: list[list[Overload]] = []
    for function, group in groupby(_signatures(library), key=lambda overload: _namesake(overload, documented)):
        run = list(group)
        if function is not None and len(run) > len(found.get(function, [])):
            found[function], run = run, found.get(function, [])
        unclaimed += [run] if run else []
    for function in documented.keys() - found.keys():
        wanted = [_names(overload) for overload in documented[function]]
        found[function] = next((run for run in unclaimed if any(_names(each) in wanted for each in run)), [])
    return found


def _signatures(library: Path) -> list[Overload]:
    with library.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        logged = list(re.finditer(rb"Call Tensor(\w+)\0", content))
        # The signatures lie near the log messages, and searching the whole library takes seconds.
        nearby = content[max(0, logged[0].start() - 2**20) : logged[-1].end() + 2**20] if logged else b""
        primitives = dict.fromkeys(match[1].decode() for match in logged)
        del logged
    texts = {name.decode(): text.decode() for name, text in re.findall(rb"\0([A-Z]\w+)\(([ -~]*)\)(?=\0)", nearby)}
    source = Source(str(library))
    return [Overload(schema_parameters(texts[name]), "", source, name) for name in primitives if name in texts]


def _namesake(overload: Overload, functions: dict[str, list[Overload]]) -> str | None:
    """The function with the longest name that starts the Primitive's, or that the Primitive's abbreviates."""
    stem = re.sub(r"^Inplace|V\d|(Scalar|Tensor)+$", "", overload.primitive or "").lower()
    words = {name: name.replace("_", "") for name in functions}
    started = [name for name, word in words.items() if stem.startswith(word)]
    return max(started or [name for name, word in words.items() if word.startswith(stem)], key=len, default=None)


def _names(overload: Overload) -> list[str]:
    return [each.name for each in overload.parameters]
